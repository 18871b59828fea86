"""Embed photos, and optionally write the embeddings to an .npz file."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kinbase.data.face_table import FaceTable
from kinbase.data.images.collection import ImagesLike, collect_images
from kinbase.data.outputs import check_output_paths, check_suffix
from kinbase.distributed import is_main_process, join_process_group
from kinbase.embedding.base import EmbeddingSource
from kinbase.embedding.results import stack_embeddings
from kinbase.io.atomic import replace_atomically
from kinbase.io.paths import PathLike
from kinbase.pipelines.recognizer import Recognizer


@dataclass(frozen=True)
class Embeddings:
    """The result of `kinbase.embed`: a row for each image, or with `all_faces` for each face.

    Attributes:
        paths: The name of each row's image.
        embeddings: Unnormalised float32 embeddings of shape (N, D).
        missed: True where no face was detected, and the whole image was embedded instead.
        passed_over: The number of detected faces that were not their image's main face.
        faces: With `all_faces`, each face's number within its image, from 1.
        boxes: With `all_faces`, each face's left, top, right and bottom edge in pixels.
        no_face: With `all_faces`, the images in which no face was detected.
        damaged: With `all_faces`, the images that could not be decoded.
    """

    paths: list[str]
    embeddings: np.ndarray
    missed: np.ndarray
    passed_over: int = 0
    faces: np.ndarray | None = None
    boxes: np.ndarray | None = None
    no_face: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)

    def arrays(self) -> dict[str, Any]:
        """Return the arrays of the .npz file under their stored keys."""
        arrays = {
            "paths": self.paths,
            "embeddings": self.embeddings,
            "missed": self.missed,
            "faces": self.faces,
            "boxes": self.boxes,
        }
        return {key: value for key, value in arrays.items() if value is not None}


def embed_photos(
    recognizer: Recognizer,
    photos: ImagesLike,
    *,
    output: PathLike | None = None,
    all_faces: bool = False,
) -> Embeddings:
    """Embed the main face or all faces of each photo. `kinbase.embed` documents the arguments."""
    if output:
        check_output_paths([output], [*recognizer.model.local_files])
        check_suffix(output, ".npz")
    source = recognizer.source
    embed_faces = _embed_all_faces if all_faces else _embed_main_faces
    with join_process_group(source.settings.compute.select_gpu):
        result = embed_faces(source, photos)
        if output and is_main_process():
            with replace_atomically(Path(output)) as partial_path, partial_path.open("wb") as file:
                np.savez(file, **result.arrays())
    return result


def _embed_main_faces(source: EmbeddingSource, photos: ImagesLike) -> Embeddings:
    collection = collect_images(photos)
    # Paths identify families only within a single directory tree.
    is_single_path = isinstance(photos, str | os.PathLike)
    face_table = FaceTable(collection.names if is_single_path else ())
    result = source.embed(collection, [face.family for face in face_table.values()])
    return Embeddings(
        paths=result.paths,
        embeddings=result.embeddings,
        missed=result.no_face_mask,
        passed_over=result.ignored_face_count,
    )


def _embed_all_faces(source: EmbeddingSource, photos: ImagesLike) -> Embeddings:
    result = source.embed_all_faces(collect_images(photos))
    faces = result.faces
    return Embeddings(
        paths=[face.image_name for face in faces],
        embeddings=stack_embeddings(faces),
        missed=np.zeros(len(faces), bool),
        faces=np.array([face.face_number for face in faces]),
        boxes=np.array([face.pixel_box_or_full_crop for face in faces]),
        no_face=result.no_face_names,
        damaged=result.damaged_names,
    )
