"""The family, member and source photo of each image path."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from kinbase.data.datasets import Dataset, FaceRecord, list_datasets


class FaceTable(Mapping[str, FaceRecord]):
    """Maps relative paths to their records, in the order of `paths`.

    Args:
        paths: POSIX paths of images or of members' directories.
        dataset: Interprets the paths. If None, the first data set that recognises them does.
        root: If not None, `paths` are all the images below this directory, and the data set may
            also inspect its other files.
    """

    def __init__(
        self, paths: Sequence[str] = (), dataset: Dataset | None = None, root: Path | None = None
    ) -> None:
        self.dataset = dataset or next(
            candidate for candidate in list_datasets() if candidate.recognises(paths)
        )
        records = self.dataset.describe_tree(root, paths) if root else self.dataset.describe(paths)
        self._records = dict(zip(paths, records, strict=True))

    def __getitem__(self, path: str) -> FaceRecord:
        return self._records[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def get_families(self) -> set[str]:
        """Return the names of the families that the paths identify."""
        return {face.family for face in self._records.values() if face.family}

    def is_from_same_photo(self, paths: Sequence[str]) -> bool:
        """Return whether the last of `paths` was cropped from the same photo as any other."""
        *other_faces, last_face = (self._records[path] for path in paths)
        return last_face.photo is not None and any(
            (face.photo, face.family) == (last_face.photo, last_face.family) for face in other_faces
        )

    def compute_photo_labels(self) -> np.ndarray:
        """Return an integer label for each face's source photo, unique if that is unknown."""
        faces = self._records.values()
        return _encode_labels(
            [str((face.family, face.photo)) if face.photo else face.path for face in faces]
        )

    def compute_identity_labels(
        self, rows: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return an integer family label and an integer member label for each face.

        A face of no known family is a separate member, and its family is the connected component
        that the kin trials join it to. The same applies to the faces in a directory that `labels`
        show not to be a family.

        Args:
            rows: Trials as indices into this table, of shape (N, 2) or (N, 3).
            labels: 1 for kin and 0 for non-kin, of shape (N,).
        """
        faces = self._records.values()
        family_labels = _encode_labels([face.family or "" for face in faces])
        member_labels = _encode_labels([str((face.family, face.member)) for face in faces])
        has_several_families = family_labels.any()
        has_family = np.array([face.family is not None for face in faces]) & has_several_families
        if not self.dataset.certain:
            contradicted = _find_contradicted_families(family_labels, member_labels, rows, labels)
            has_family &= ~np.isin(family_labels, contradicted)
        elif has_family.all():
            return family_labels, member_labels
        singleton_labels = len(faces) + np.arange(len(faces))
        family_labels = _encode_labels(np.where(has_family, family_labels, singleton_labels))
        member_labels = _encode_labels(np.where(has_family, member_labels, singleton_labels))
        return _merge_related_families(family_labels, rows[labels == 1]), member_labels


def _encode_labels(values: Sequence[str] | np.ndarray) -> np.ndarray:
    """Replace each value with its index among the sorted distinct values."""
    return np.unique(values, return_inverse=True)[1]


def _find_contradicted_families(
    family_labels: np.ndarray, member_labels: np.ndarray, rows: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the families in which a member is labelled non-kin to itself or to a relative."""
    face_pairs = rows[:, [0, -1]]
    lower_members, upper_members = np.sort(member_labels[face_pairs], axis=1).T
    pair_ids = lower_members * len(member_labels) + upper_members
    must_be_kin = (lower_members == upper_members) | np.isin(pair_ids, pair_ids[labels == 1])
    return np.unique(family_labels[face_pairs[must_be_kin & (labels == 0)]])


def _merge_related_families(family_labels: np.ndarray, kin_rows: np.ndarray) -> np.ndarray:
    """Relabel the families by the connected components of the graph of kin trials."""
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    edge_starts = family_labels[kin_rows[:, :-1]].ravel()
    edge_ends = family_labels[kin_rows[:, 1:]].ravel()
    family_count = family_labels.max() + 1
    adjacency = coo_matrix(
        (np.ones(len(edge_starts)), (edge_starts, edge_ends)), shape=(family_count, family_count)
    )
    _, components = connected_components(adjacency, directed=False)
    return np.asarray(components[family_labels])
