"""Find every face in an image, at any scale and in any of the four orientations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kinbase.constants import MAX_TIGHT_CROP_SIDE
from kinbase.detection.face_rotation import (
    MIN_ROTATION_GAIN,
    OrientedFace,
    find_rotated_faces,
    merge_faces,
    select_suspects,
)
from kinbase.detection.mtcnn import MtcnnDetector
from kinbase.detection.multiscale import FacesByImage, MultiScaleDetector
from kinbase.detection.results import DetectedFace
from kinbase.io.decoding import DecodedImage

_MIN_UPRIGHT_FRACTION = 0.5  # of the upright score that perfectly upright faces would have
_MAX_PAGE_FACE_FRACTION = 0.25  # of the long side
# A face is faint if it is below both.
_MIN_CLEAR_CONFIDENCE = 0.85
_MIN_CLEAR_TEMPLATE_FIT = 0.15


@dataclass
class _Search:
    """The faces in one rotation of an image, in that rotation's coordinates."""

    rotated_image: DecodedImage
    quarter_turns: int
    faces: list[DetectedFace]


def find_faces(
    detector: MultiScaleDetector, images: Sequence[DecodedImage], thorough: bool
) -> FacesByImage:
    """Return each image's faces in its stored coordinates, from left to right when upright.

    Faces of different rotations are ordered from left to right in the stored image.

    Args:
        detector: The detector to run.
        images: The images, which may have been saved sideways or upside down.
        thorough: Also run the slow search for tiny faces in the images that show no other.
    """
    if not isinstance(detector.detector, MtcnnDetector):
        return _search_views(detector, images, thorough)
    # MTCNN has its own image pyramid. Only an image in which that shows no face gets other views.
    faces_by_image = detector.detector.detect_at_full_size(images, detector.batch_size)
    empty_indices = [index for index, faces in enumerate(faces_by_image) if not faces]
    retried_faces = _search_views(detector, [images[index] for index in empty_indices], False)
    for index, faces in zip(empty_indices, retried_faces, strict=True):
        faces_by_image[index] = [replace(face, is_retried=True) for face in faces]
    return faces_by_image


def _search_views(
    detector: MultiScaleDetector, images: Sequence[DecodedImage], thorough: bool
) -> FacesByImage:
    """Implement `find_faces` by resizing, padding and rotating the images."""
    faces_by_image = detector.add_small_faces(images, _detect_coarsely(detector, images))
    searches = [
        _Search(image, 0, faces) for image, faces in zip(images, faces_by_image, strict=True)
    ]
    for index, search in _find_better_rotations(detector, images, faces_by_image).items():
        searches[index] = search
    for search in searches:
        search.faces = _discard_if_all_faint(search.faces, search.rotated_image)

    if thorough:
        empty_indices = [index for index, search in enumerate(searches) if not search.faces]
        tiny_faces = detector.detect_tiny_faces([images[index] for index in empty_indices])
        for index, faces in zip(empty_indices, tiny_faces, strict=True):
            faces = _discard_if_all_faint(faces, images[index])
            searches[index] = _Search(images[index], 0, faces)
    detector.add_rotated_detections(
        [search.rotated_image for search in searches if _may_be_page(search)]
    )
    return [
        _orient_each_face(detector, image, search)
        for image, search in zip(images, searches, strict=True)
    ]


def _may_be_page(search: _Search) -> bool:
    """Return False for a close-up, and for an image without faces, which was already rotated."""
    max_width = max((face.width for face in search.faces), default=0)
    is_close_up = max_width > _MAX_PAGE_FACE_FRACTION * search.rotated_image.long_side
    return bool(search.faces) and not is_close_up and not _is_tight_crop(search.rotated_image)


def _orient_each_face(
    detector: MultiScaleDetector, image: DecodedImage, search: _Search
) -> list[DetectedFace]:
    """Return the faces of `search`, corrected and extended by those of the other rotations."""
    faces = OrientedFace.from_rotated_faces(search.faces, image, search.quarter_turns)
    if _is_tight_crop(image) and len(faces) < 2:
        return [oriented.face for oriented in faces]

    suspects = select_suspects(search.faces, detector.raw_detections[search.rotated_image])
    rotated_faces = find_rotated_faces(detector, search.rotated_image, suspects)
    for extra_turns, confirmed_faces in sorted(rotated_faces.items()):
        # A print with one rotated face may have more, so search the whole image in that rotation.
        quarter_turns = (search.quarter_turns + extra_turns) % 4
        rotated_images = [image.rotate(quarter_turns)]
        large_faces = _detect_coarsely(detector, rotated_images, redetect_all=True)
        [all_faces] = detector.add_small_faces(rotated_images, large_faces)
        for candidates in (all_faces, *([face] for face in confirmed_faces)):
            faces = merge_faces(
                faces, OrientedFace.from_rotated_faces(candidates, image, quarter_turns)
            )
    if len({oriented.quarter_turns for oriented in faces}) > 1:
        faces.sort(key=lambda oriented: oriented.face.box[0])
    return [oriented.face for oriented in faces]


def _detect_coarsely(
    detector: MultiScaleDetector, images: Sequence[DecodedImage], redetect_all: bool = False
) -> FacesByImage:
    tight_crops = [image for image in images if _is_tight_crop(image)]
    photos = [image for image in images if not _is_tight_crop(image)]
    crop_faces = iter(detector.detect_in_tight_crops(tight_crops, redetect_all))
    photo_faces = iter(detector.detect_large_faces(photos))
    return [next(crop_faces if _is_tight_crop(image) else photo_faces) for image in images]


def _find_better_rotations(
    detector: MultiScaleDetector, images: Sequence[DecodedImage], faces_by_image: FacesByImage
) -> dict[int, _Search]:
    """Return the best rotation of each image that is upright only when rotated, by index."""
    rotated_images = {
        (index, quarter_turns): images[index].rotate(quarter_turns)
        for index, faces in enumerate(faces_by_image)
        if not _are_upright(faces)
        for quarter_turns in (1, 2, 3)
    }
    if not rotated_images:
        return {}
    coarse_results = _detect_coarsely(detector, [*rotated_images.values()], redetect_all=True)
    coarse_faces = dict(zip(rotated_images, coarse_results, strict=True))

    # Fine views are slow, so use them only for an image's upright rotations. If it has none, use
    # them for all of its rotations, provided that the unrotated image had any face.
    upright_indices = {index for (index, _), faces in coarse_faces.items() if _are_upright(faces)}
    promising_keys = [
        (index, quarter_turns)
        for (index, quarter_turns), faces in coarse_faces.items()
        if (_are_upright(faces) if index in upright_indices else faces_by_image[index])
    ]
    fine_results = detector.add_small_faces(
        [rotated_images[key] for key in promising_keys],
        [coarse_faces[key] for key in promising_keys],
    )

    best_rotations: dict[int, _Search] = {}
    for (index, quarter_turns), faces in zip(promising_keys, fine_results, strict=True):
        if index in best_rotations:
            score_to_beat = _compute_upright_score(best_rotations[index].faces)
        else:
            score_to_beat = MIN_ROTATION_GAIN * _compute_upright_score(faces_by_image[index])
        if _compute_upright_score(faces) > score_to_beat and _are_upright(faces):
            rotated_image = rotated_images[index, quarter_turns]
            best_rotations[index] = _Search(rotated_image, quarter_turns, faces)
    return best_rotations


def _is_tight_crop(image: DecodedImage) -> bool:
    return image.long_side <= MAX_TIGHT_CROP_SIDE


def _compute_upright_score(faces: Sequence[DetectedFace]) -> float:
    """Sum the faces' widths, weighted by how frontal and upright each face is."""
    return sum(face.width * face.upright_score for face in faces)


def _are_upright(faces: Sequence[DetectedFace]) -> bool:
    """Return False if there is no face."""
    return _compute_upright_score(faces) > _MIN_UPRIGHT_FRACTION * sum(face.width for face in faces)


def _discard_if_all_faint(faces: list[DetectedFace], image: DecodedImage) -> list[DetectedFace]:
    """Faint faces count beside a clear one, as in a crowd; alone they are false positives."""
    are_all_faint = all(
        face.relative_confidence < _MIN_CLEAR_CONFIDENCE
        and (face.template_fit or 0) < _MIN_CLEAR_TEMPLATE_FIT
        for face in faces
    )
    return [] if are_all_faint and not _is_tight_crop(image) else faces
