"""Select one person's face in each of that person's photos."""

from kinbase.data.images.collection import ImageCollection
from kinbase.embedding.base import EmbeddingSource
from kinbase.embedding.results import CollectionFaces, EmbeddedFace
from kinbase.errors import ArgumentError, format_option

_MIN_RELATIVE_WIDTH = 1 / 3  # to the widest face
# A face is out of focus if its sharpness is below both.
_MIN_SHARPNESS = 0.2
_MIN_RELATIVE_SHARPNESS = 0.85  # to the sharpest face


class AmbiguousFaceError(ArgumentError):
    """A photo has several `faces`, and nothing says which one is meant."""

    def __init__(self, faces: list[EmbeddedFace], fix: str) -> None:
        lines = [f"{faces[0].image_name} shows {len(faces)} faces: {fix}."]
        for face in faces:
            left, top, right, bottom = face.pixel_box or (0, 0, 0, 0)
            size = f"{right - left}×{bottom - top} px"
            lines.append(f"  {face.face_number}: {size} at x={left}, y={top}")
        super().__init__("\n".join(lines))
        self.faces = faces


def select_person_faces(
    collection: ImageCollection, source: EmbeddingSource, face_number: int | None, option_name: str
) -> tuple[list[EmbeddedFace], CollectionFaces]:
    """Embed one person's photos.

    Args:
        collection: The photos.
        source: Embeds the faces.
        face_number: The face to take from a single photo, counted from 1. None takes each photo's
            only face that is not a bystander.
        option_name: The parameter through which the user passes `face_number`, for messages.

    Returns:
        One face from each photo that has any, and all faces of the collection.

    Raises:
        AmbiguousFaceError: A photo has several faces, and not exactly one is selected.
    """
    option = format_option(option_name)
    image_count = len(collection.images)
    if face_number is not None and image_count != 1:
        raise ArgumentError(f"{option} selects a face in one photo; got {image_count:,} photos.")

    all_faces = source.embed_all_faces(collection)
    selected_faces = []
    for faces in all_faces.faces_by_image:
        if face_number is None:
            candidates = _remove_bystanders(faces)
        else:
            candidates = [face for face in faces if face.face_number == face_number]
        if len(candidates) == 1:
            selected_faces += candidates
        elif len(faces) == 1:
            raise ArgumentError(f"{faces[0].image_name} shows one face: drop {option}.")
        elif image_count == 1:
            raise AmbiguousFaceError(faces, f"choose one with {option} N")
        else:
            raise AmbiguousFaceError(faces, "crop it to one person, or leave it out")
    return selected_faces, all_faces


def _remove_bystanders(faces: list[EmbeddedFace]) -> list[EmbeddedFace]:
    """Remove the faces that are truncated, out of focus or small beside a face that is not."""
    faces = [face for face in faces if not face.is_truncated] or faces
    max_sharpness = max(face.sharpness or 0 for face in faces)
    min_sharpness = min(_MIN_SHARPNESS, _MIN_RELATIVE_SHARPNESS * max_sharpness)
    faces = [face for face in faces if (face.sharpness or 0) >= min_sharpness]
    max_width = max(face.width for face in faces)
    return [face for face in faces if face.width >= _MIN_RELATIVE_WIDTH * max_width]
