"""Synthetic cartoon families, with inherited facial attributes and known landmarks."""

from pathlib import Path

import numpy as np

from kinbase.constants import CROP_SIZE
from kinbase.data.images.landmarks import COORDINATE_COLUMNS
from kinbase.data.relations import RelationCode
from kinbase.detection.geometry import ARCFACE_TEMPLATE
from kinbase.io.atomic import write_atomic
from kinbase.io.images import encode_image
from kinbase.io.opencv import cv2
from kinbase.io.tables import format_rows

_ATTRIBUTE_COUNT = 14
_MEMBER_GENDERS = "mfmf"  # father, mother, son, daughter
_RELATION_MATRIX = (
    (0, RelationCode.SPOUSE, RelationCode.PARENT, RelationCode.PARENT),
    (RelationCode.SPOUSE, 0, RelationCode.PARENT, RelationCode.PARENT),
    (RelationCode.CHILD, RelationCode.CHILD, 0, RelationCode.SIBLING),
    (RelationCode.CHILD, RelationCode.CHILD, RelationCode.SIBLING, 0),
)
_PHOTO_SIZE = 144
_SUBPIXEL_BITS = 4


def generate_families(
    directory: Path, family_ids: range, seed: int = 0, photo_count: int = 3
) -> Path:
    """Write families of two parents and two children, in FIW's directory layout.

    Args:
        directory: The root of the data set.
        family_ids: The families' numbers; 21 gives the directory `F0021`.
        seed: Together with its ID, it determines every pixel of a family.
        photo_count: The number of photos of each member.

    Returns:
        The path of a CSV file with each photo's five landmarks.
    """
    landmark_rows: list[list[object]] = [["path", *COORDINATE_COLUMNS]]
    for family_id in family_ids:
        rng = np.random.default_rng([seed, family_id])
        family_name = f"F{family_id:04d}"
        for member_index, attributes in enumerate(_sample_member_attributes(rng)):
            first_photo_id = (family_id * len(_MEMBER_GENDERS) + member_index) * photo_count
            for photo_id in range(first_photo_id, first_photo_id + photo_count):
                image, landmarks = _render_photo(attributes, _MEMBER_GENDERS[member_index], rng)
                path = f"{family_name}/MID{member_index + 1}/P{photo_id:05d}_face0.jpg"
                write_atomic(directory / path, encode_image(image, ".jpg"), sync=False)
                landmark_rows.append([path, *landmarks.round(2).ravel().tolist()])
        write_atomic(directory / family_name / "mid.csv", _format_relations_csv())
    landmarks_path = directory / "landmarks.csv"
    write_atomic(landmarks_path, format_rows(landmark_rows))
    return landmarks_path


def _sample_member_attributes(rng: np.random.Generator) -> list[np.ndarray]:
    """Sample each member's attributes in (-1, 1). Children vary around their parents' mean."""
    family_component = 0.8 * rng.normal(size=_ATTRIBUTE_COUNT)
    parents = family_component + 0.6 * rng.normal(size=(2, _ATTRIBUTE_COUNT))
    children = parents.mean(0) + 0.3 * rng.normal(size=(2, _ATTRIBUTE_COUNT))
    return [np.tanh(0.7 * latent) for latent in (*parents, *children)]


def _format_relations_csv() -> str:
    header = ("MID", 1, 2, 3, 4, "Name", "Gender")
    rows = [
        (index + 1, *map(int, _RELATION_MATRIX[index]), "", gender)
        for index, gender in enumerate(_MEMBER_GENDERS)
    ]
    return format_rows([header, *rows])


class _Canvas:
    """An image with a random background, drawn on in crop coordinates under a random pose."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._angle = rng.uniform(-15, 15)
        self._scale = rng.uniform(0.9, 1.15)
        self._pose = np.array(cv2.getRotationMatrix2D((56, 64), -self._angle, self._scale), float)
        self._pose[:, 2] += (_PHOTO_SIZE - CROP_SIZE) / 2 + rng.uniform(-6, 6, 2)
        self.pixels = np.full((_PHOTO_SIZE, _PHOTO_SIZE, 3), rng.integers(256, size=3), np.uint8)

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Map `points` of shape (N, 2) from crop coordinates to image coordinates."""
        return points @ self._pose[:, :2].T + self._pose[:, 2]

    def fill_ellipse(
        self,
        center: np.ndarray | tuple[float, float],
        radii: tuple[float, float],
        color: np.ndarray,
    ) -> None:
        cv2.ellipse(
            self.pixels,
            center=_to_fixed_point(self._pose @ (*center, 1)),
            axes=_to_fixed_point(self._scale * np.array(radii)),
            angle=self._angle,
            startAngle=0,
            endAngle=360,
            color=color.tolist(),
            thickness=cv2.FILLED,
            lineType=cv2.LINE_AA,
            shift=_SUBPIXEL_BITS,
        )


def _to_fixed_point(values: np.ndarray) -> list[int]:
    return (values * 2**_SUBPIXEL_BITS).astype(int).tolist()


def _render_photo(
    attributes: np.ndarray, gender: str, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return an RGB photo with random pose, lighting and background, and its five landmarks."""
    skin_tone, skin_warmth, face_width, eye_size = attributes[:4]
    brow_thickness, nose_size, mouth_width, lip_thickness = attributes[4:8]
    skin_color = np.array([200, 160, 130]) + 45 * skin_tone + skin_warmth * np.array([10, 0, -20])
    hair_color = 110 + 90 * attributes[8:11]
    iris_color = 120 + 110 * attributes[11:]

    canvas = _Canvas(rng)
    shirt_color = rng.integers(256, size=3)
    canvas.fill_ellipse((56, 128), (60, 22), shirt_color)
    if gender == "f":
        canvas.fill_ellipse((56, 58), (46, 56), hair_color)
    else:
        canvas.fill_ellipse((56, 40), (46, 38), hair_color)
    canvas.fill_ellipse((56, 66), (36 + 6 * face_width, 44), skin_color)
    for eye_center in ARCFACE_TEMPLATE[:2]:
        canvas.fill_ellipse(eye_center, (9 + 2 * eye_size, 5.5 + 2 * eye_size), np.full(3, 245))
        canvas.fill_ellipse(eye_center, (4.5 + eye_size, 4.5 + eye_size), iris_color)
        canvas.fill_ellipse(eye_center - (0, 11), (10, 2.5 + 2 * brow_thickness), hair_color * 0.7)
    nose_radii = (6 + 3 * nose_size, 7 + 2 * nose_size)
    canvas.fill_ellipse(ARCFACE_TEMPLATE[2] - (0, 2), nose_radii, skin_color * 0.8)
    mouth_radii = (15 + 3 * mouth_width, 4.5 + 3 * lip_thickness)
    canvas.fill_ellipse(ARCFACE_TEMPLATE[3:].mean(0), mouth_radii, np.array([170, 60, 70]))

    channel_gains = rng.uniform(0.75, 1.15) * rng.uniform(0.95, 1.05, 3)
    image = (canvas.pixels * channel_gains.astype(np.float32)).clip(0, 255).astype(np.uint8)
    return image, canvas.transform_points(ARCFACE_TEMPLATE)
