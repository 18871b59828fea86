"""An `.npz` file of `paths` and `embeddings`, written by `kinbase embed` or by another program."""

import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kinbase.data.columns import normalize_path
from kinbase.errors import DatasetError, KinbaseError, LimitExceededError, format_truncated_list

MAX_UNCOMPRESSED_BYTES = 2 << 30

_MAX_SAMPLE_SIZE = 4096
# The squared length of a row must neither underflow nor overflow in float32.
_MIN_NORM = 1e-18
_MAX_NORM = 1e18
_MAX_DISTINCT_COSINE = 1 - 1e-8
_MIN_COMPARED_ROWS = 3  # two rows may be copies of one image


class EmbeddingsFile(NamedTuple):
    """The validated content of an embeddings file.

    Attributes:
        paths: N distinct, relative POSIX paths.
        embeddings: Finite float32 values of shape (N, D).
        no_face_mask: True for the images without a face, of shape (N,).
    """

    paths: list[str]
    embeddings: np.ndarray
    no_face_mask: np.ndarray


def is_embeddings_file(path: Path) -> bool:
    """Return whether `path` is an existing `.npz` file."""
    return path.suffix.lower() == ".npz" and path.is_file()


def read_array_checksums(path: Path) -> tuple[int, ...]:
    """Return the CRC-32 that the archive records for each array, without reading the arrays."""
    with _translate_read_errors(path), zipfile.ZipFile(path) as archive:
        return tuple(member.CRC for member in archive.infolist())


def read_embedding_paths(path: Path) -> list[str]:
    """Return the file's image paths, normalised, without reading its embeddings."""
    stored_paths = np.asarray(_read_array(path, "paths"))
    try:
        if stored_paths.dtype.kind == "S":
            stored_paths = np.char.decode(stored_paths, "utf-8")
        image_paths = [normalize_path(text).lstrip("/") for text in stored_paths.tolist()]
    except (ValueError, AttributeError, TypeError):
        image_paths = []
    if not image_paths:
        raise DatasetError(f"`paths` in {path} must contain each image's path, as text.")
    if duplicates := [name for name, count in Counter(image_paths).items() if count > 1]:
        raise DatasetError(
            f"{path} has several rows for {format_truncated_list(duplicates)}: keep one of each."
        )
    return image_paths


def read_embeddings_file(path: Path) -> EmbeddingsFile:
    """Read and validate an embeddings file.

    An image has no face if its row is all zeros, or if the optional array `missed` marks it.
    """
    image_paths = read_embedding_paths(path)
    embeddings = _read_embedding_matrix(path, len(image_paths))
    no_face_mask = ~np.asarray(embeddings.any(axis=1))
    stored_mask = _read_array(path, "missed", required=False)
    if stored_mask is not None:
        if stored_mask.shape != (len(image_paths),):
            raise DatasetError(
                f"`missed` in {path} must have one boolean for each of the {len(image_paths):,} "
                f"paths; got shape {stored_mask.shape}."
            )
        no_face_mask |= stored_mask.astype(bool)
    non_finite_mask = ~np.isfinite(embeddings).all(axis=1)
    invalid_paths = [image_paths[row] for row in np.flatnonzero(non_finite_mask & ~no_face_mask)]
    if invalid_paths:
        raise DatasetError(
            f"{path} has NaN or infinity for {format_truncated_list(invalid_paths)}: write zeros "
            "for an image without a face."
        )
    embeddings[non_finite_mask] = 0
    check_informative_rows(embeddings, no_face_mask, str(path))
    return EmbeddingsFile(image_paths, embeddings, no_face_mask)


def check_informative_rows(embeddings: np.ndarray, no_face_mask: np.ndarray, name: str) -> None:
    """Raise DatasetError if no row has a face, or if the rows cannot tell faces apart.

    Args:
        embeddings: Finite values of shape (N, D).
        no_face_mask: True for the rows to ignore.
        name: What holds the rows, for messages.
    """
    face_rows = np.flatnonzero(~no_face_mask)
    if not len(face_rows):
        raise DatasetError(
            f"{name} has only rows of zeros or marked as `missed`, which mean no face: write each "
            "face's embedding."
        )
    norms = np.sqrt(np.einsum("nd,nd->n", embeddings, embeddings, dtype=float))[face_rows]
    if not _MIN_NORM < norms.min() <= norms.max() < _MAX_NORM:
        raise DatasetError(
            f"{name} has rows of lengths {norms.min():.0e} to {norms.max():.0e}, outside "
            f"{_MIN_NORM:.0e} to {_MAX_NORM:.0e}: scale each row to length 1."
        )
    sample = slice(None, None, 1 + len(face_rows) // _MAX_SAMPLE_SIZE)
    directions = embeddings[face_rows[sample]] / norms[sample, None]
    is_parallel = np.abs(directions @ directions[0]) > _MAX_DISTINCT_COSINE
    if len(directions) >= _MIN_COMPARED_ROWS and is_parallel.all():
        raise DatasetError(
            f"{name} has the same row for every image, up to a factor: write each face's embedding."
        )


def _read_embedding_matrix(path: Path, row_count: int) -> np.ndarray:
    embeddings = np.asarray(_read_array(path, "embeddings"))
    if embeddings.dtype.kind not in "fiu":
        raise DatasetError(f"`embeddings` in {path} must be numeric; got dtype {embeddings.dtype}.")
    if embeddings.ndim < 2 or len(embeddings) != row_count:
        raise DatasetError(
            f"`embeddings` in {path} must have one row for each of the {row_count:,} paths; "
            f"got shape {embeddings.shape}."
        )
    with np.errstate(over="ignore"):  # the caller reports the infinite values
        return embeddings.reshape(row_count, -1).astype(np.float32, copy=False)


def _read_array(path: Path, name: str, required: bool = True) -> np.ndarray | None:
    with _translate_read_errors(path, name):
        with zipfile.ZipFile(path) as archive:
            total_bytes = sum(member.file_size for member in archive.infolist())
        if total_bytes > MAX_UNCOMPRESSED_BYTES:
            raise LimitExceededError(
                f"{path} contains more than {MAX_UNCOMPRESSED_BYTES >> 30} GiB: split it."
            )
        with np.load(path) as arrays:
            if name in arrays:
                return np.asarray(arrays[name])
            if required:
                raise DatasetError(
                    f"{path} contains {format_truncated_list(arrays.files) or 'nothing'} and no "
                    f"`{name}`: write it with numpy.savez(file, paths=…, embeddings=…)."
                )
            return None


@contextmanager
def _translate_read_errors(path: Path, array_name: str = "") -> Iterator[None]:
    """Convert the exceptions of zipfile and NumPy to DatasetError."""
    try:
        yield
    except (KinbaseError, MemoryError):
        raise
    except Exception as error:  # the exception type depends on where the archive is damaged
        if "allow_pickle" in str(error):
            raise DatasetError(
                f"`{array_name}` in {path} contains Python objects, which could run code: save it "
                "as text or numbers, such as numpy.array(paths, dtype=str)."
            ) from None
        raise DatasetError(f"{path} is damaged or not an .npz file.") from None
