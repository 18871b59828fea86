"""Measure how a network reacts to the quality, framing and occlusion of real crops."""

from collections.abc import Sequence

import numpy as np

from kinbase.alignment.cropper import Cropper
from kinbase.alignment.settings import Settings
from kinbase.calibration.calibrator_fitting import NuisanceEstimate
from kinbase.calibration.mask_detection import MaskDetector
from kinbase.calibration.occlusion import OcclusionDetector
from kinbase.data.images.collection import ImageCollection
from kinbase.embedding.encoder import CropEncoder
from kinbase.matching.nuisance import NuisanceProjection
from kinbase.matching.vectors import average_by_label, unit
from kinbase.models.loading import Backbone

_MAX_CROPS = 3000
_MIN_CROPS_PER_PERTURBED_FACE = 12  # so that a small validation set is calibrated quickly
_MAX_MASKED_CROPS = 1000
_MAX_MASKS_PER_CROP = 3
_SHARPEST_FRACTION = 0.15
_SHARPNESS_SHIFT = 3  # in standard deviations, which makes it as long as a perturbation's


def select_crop_indices(member_labels: np.ndarray) -> np.ndarray:
    """Return the indices of a sample of the faces, which has all faces of its members."""
    member_ranks = np.random.default_rng(0).permutation(member_labels.max() + 1)
    return np.sort(np.argsort(member_ranks[member_labels], kind="stable")[:_MAX_CROPS])


def estimate_nuisance(
    backbone: Backbone,
    collection: ImageCollection,
    embeddings: np.ndarray,
    member_labels: np.ndarray,
    *,
    settings: Settings,
    member_sizes: Sequence[int],
    max_face_count: int,
) -> NuisanceEstimate:
    """Embed perturbed copies of some faces, and fit what discounts or detects the perturbations.

    Args:
        backbone: The network.
        collection: The images to select from.
        embeddings: Their embeddings, of shape (N, D).
        member_labels: The person in each.
        settings: How they are cropped and embedded.
        member_sizes: The embedding size of each ensemble member. It is empty for a single model.
        max_face_count: The most faces that each perturbation is applied to.
    """
    from kinbase.calibration import perturbations  # imports OpenCV

    crops, _ = Cropper(settings).crop_collection(collection)
    encoder = CropEncoder(backbone, settings)
    embeddings = unit(embeddings)
    rng = np.random.default_rng(0)
    face_count = int(np.clip(len(crops) // _MIN_CROPS_PER_PERTURBED_FACE, 1, max_face_count))

    def embed_perturbed(
        functions: Sequence[perturbations.Perturbation], candidates: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the unit embeddings and their shifts, both of shape (function, face, D)."""
        indices = np.resize(rng.permutation(candidates), (len(functions), face_count))
        perturbed_crops = [
            perturbations.apply_perturbation(crops[index], function, rng)
            for function, row in zip(functions, indices, strict=True)
            for index in row
        ]
        outputs = unit(encoder.encode(np.stack(perturbed_crops))).reshape(*indices.shape, -1)
        return outputs, outputs - embeddings[indices]

    sharpness = np.array([perturbations.measure_fine_detail(crop) for crop in crops])
    by_sharpness = np.argsort(-sharpness)
    sharpest = by_sharpness[: max(face_count, round(_SHARPEST_FRACTION * len(crops)))]
    general_outputs, general_shifts = embed_perturbed(
        [*perturbations.QUALITY.values(), *perturbations.FRAMING.values()], by_sharpness
    )
    _, detail_shifts = embed_perturbed([*perturbations.FINE_DETAIL.values()], sharpest)
    _, mask_shifts = embed_perturbed([*perturbations.MASKS.values()], by_sharpness)
    _, sunglasses_shifts = embed_perturbed([perturbations.draw_sunglasses], by_sharpness)

    shifts = np.vstack([general_shifts, detail_shifts, mask_shifts, sunglasses_shifts])
    sharpness_shift = _regress_within_members(embeddings, sharpness, member_labels)
    projection = NuisanceProjection.fit(
        embeddings,
        np.vstack([shifts.mean(1), _SHARPNESS_SHIFT * sharpness_shift]),
        np.square(shifts).mean((0, 1)),
        member_sizes,
    )
    occlusion_detector = OcclusionDetector.fit(
        np.vstack([embeddings, *general_outputs]),
        np.stack([mask_shifts.mean((0, 1)), sunglasses_shifts.mean((0, 1))]),
    )
    return NuisanceEstimate(projection, occlusion_detector, fit_mask_detector(crops))


def fit_mask_detector(crops: np.ndarray) -> MaskDetector:
    """Fit a detector to unmasked `crops`, and to copies of them with synthetic masks.

    Both classes get the same random changes of quality and framing, so that those predict nothing.
    """
    from kinbase.calibration import perturbations  # imports OpenCV

    rng = np.random.default_rng(0)
    functions = [*perturbations.QUALITY.values(), *perturbations.FRAMING.values()]

    def perturb_randomly(crop: np.ndarray) -> np.ndarray:
        return perturbations.apply_perturbation(crop, functions[rng.integers(len(functions))], rng)

    sample_count = min(_MAX_MASKED_CROPS, _MAX_MASKS_PER_CROP * len(crops))
    samples = crops[np.resize(rng.permutation(len(crops)), sample_count)]
    masked_crops = [
        perturbations.apply_perturbation(crop, perturbations.draw_random_mask, rng)
        for crop in samples
    ]
    return MaskDetector.fit(
        [*samples, *map(perturb_randomly, samples)], [*map(perturb_randomly, masked_crops)]
    )


def _regress_within_members(
    embeddings: np.ndarray, measures: np.ndarray, member_labels: np.ndarray
) -> np.ndarray:
    """Return the shift of one person's embedding for each standard deviation of `measures`.

    No filter can add real detail, so the direction of a sharper photo is taken from real ones.
    """
    member_indices = np.unique(member_labels, return_inverse=True)[1]
    deviations = measures - average_by_label(measures, member_indices)[member_indices]
    return np.asarray(measures.std() * deviations @ embeddings / max(deviations @ deviations, 1e-9))
