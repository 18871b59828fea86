"""Occlusion sensitivity: how far a pair's score falls when a part of one face is covered."""

import itertools
from dataclasses import dataclass

import numpy as np

from kinbase.constants import CROP_SHAPE, CROP_SIZE, FACE_REGIONS
from kinbase.embedding.results import EmbeddedFace, FaceCropReader
from kinbase.pipelines.masking import CropScorer, mask_box
from kinbase.pipelines.recognizer import Recognizer

_PATCH_SIZE = 24
_PATCH_STRIDE = 11  # so that the last patch ends at the crop's edge


@dataclass(frozen=True)
class Explanation:
    """What carries the score of two faces.

    Attributes:
        crops: Their aligned crops, of shape (2, 112, 112, 3).
        score: The model's score of those crops.
        maps: For each pixel of each crop, the mean fall of the score over the patches that cover
            it. Shape (2, 112, 112).
        region_drops: The mean fall when one of `FACE_REGIONS` is masked in either crop.
    """

    crops: np.ndarray
    score: float
    maps: np.ndarray
    region_drops: dict[str, float]


def explain_score(
    recognizer: Recognizer, first: EmbeddedFace, second: EmbeddedFace, relation: str
) -> Explanation:
    """Slide a patch over each face in turn, since covering both would make them more alike.

    `relation` is a relation type, or "" for any.
    """
    crops = np.stack([*map(FaceCropReader().read_crop, (first, second))])
    offsets = range(0, CROP_SIZE - _PATCH_SIZE + 1, _PATCH_STRIDE)
    patches = [
        (left, top, left + _PATCH_SIZE, top + _PATCH_SIZE)
        for top, left in itertools.product(offsets, repeat=2)
    ]
    boxes = [(0, 0, 0, 0), *patches, *FACE_REGIONS.values()]
    masked_crops = [mask_box(crop, box) for crop in crops for box in boxes]
    embeddings, scorer = CropScorer(recognizer, use_cache=False).embed_crops(masked_crops)

    # Each version of the first crop with the unmasked second, and then the reverse.
    first_rows = [(index, len(boxes)) for index in range(len(boxes))]
    second_rows = [(0, len(boxes) + index) for index in range(len(boxes))]
    rows = np.array(first_rows + second_rows)
    scores = scorer.rows(embeddings, rows, np.full(len(rows), relation)).reshape(2, len(boxes))
    score = float(scores[0, 0])
    patch_drops, region_drops = np.hsplit(score - scores[:, 1:], [len(patches)])
    coverage = np.zeros((len(patches), *CROP_SHAPE))
    for mask, (left, top, right, bottom) in zip(coverage, patches, strict=True):
        mask[top:bottom, left:right] = 1
    maps = np.tensordot(patch_drops, coverage, 1) / coverage.sum(0)
    drop_by_region = dict(zip(FACE_REGIONS, region_drops.mean(0).tolist(), strict=True))
    return Explanation(crops, score, maps, drop_by_region)
