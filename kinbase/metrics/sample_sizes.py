"""The effective sample size behind a metric: how many independent families its rows amount to."""

import numpy as np


def count_effective_families(
    row_families: np.ndarray, group_indices: np.ndarray, group_count: int
) -> np.ndarray:
    """Return Kish's effective number of families in each group of rows, at most its row count.

    That is the number of families if they have equally many rows, and less if a few have most.

    Args:
        row_families: The indices of each row's two families, of shape (N, 2).
        group_indices: Each row's group, of shape (N,).
        group_count: The length of the result. A group without rows has the size 0.
    """
    family_count = int(row_families.max(initial=0)) + 1
    group_offsets = group_indices[:, None].astype(np.int64) * family_count
    keys, face_counts = np.unique(group_offsets + row_families, return_counts=True)
    square_sums = np.bincount(keys // family_count, face_counts.astype(float) ** 2, group_count)
    row_counts = np.bincount(group_indices, minlength=group_count)
    return np.asarray(np.minimum(row_counts, (2.0 * row_counts) ** 2 / square_sums.clip(1)))


def compute_verification_sample_sizes(
    row_families: np.ndarray, labels: np.ndarray, group_indices: np.ndarray, group_count: int
) -> dict[str, np.ndarray]:
    """Return each verification metric's effective sample size in each group of rows.

    `labels` has 1 for kin and 0 for non-kin. `count_effective_families` explains the rest.
    """
    class_sizes = count_effective_families(
        row_families, 2 * group_indices + labels, 2 * group_count
    ).reshape(group_count, 2)
    return {
        "accuracy": count_effective_families(row_families, group_indices, group_count),
        "fpr": class_sizes[:, 0],
        "tpr": class_sizes[:, 1],
        **dict.fromkeys(("auc", "best_accuracy", "tpr_at_fpr", "cllr"), class_sizes.min(1)),
    }
