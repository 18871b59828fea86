"""Read track 3's scores or rankings: one row for each probe, one column for each gallery image."""

import numpy as np

from kinbase.data.table_sources import ScoreArray, ScoreSource, TableSource
from kinbase.data.trials.lists import RetrievalList
from kinbase.data.trials.submissions import (
    check_no_distance_title,
    check_row_count,
    parse_numeric_row,
    read_submission_rows,
)
from kinbase.errors import TableError, format_truncated_list
from kinbase.io.tables import split_rows_at_spaces


def read_retrieval_scores(
    source: ScoreSource, probes: RetrievalList, gallery: RetrievalList
) -> np.ndarray:
    """Return float64 scores of shape (probes, gallery), with both axes sorted by index.

    A ranking, best match first, is converted to scores by negating each image's rank.

    Args:
        source: A table is in index order, and is a ranking of the gallery's indices if all its
            values are integers. An array is in the order in which the lists were passed, and is a
            ranking of positions in the gallery if it has an integer dtype.
        probes: The probes.
        gallery: The gallery.

    Raises:
        TableError: The shape is wrong, a value is not finite, or a ranking is not a permutation.
    """
    if isinstance(source, ScoreArray):
        return _read_score_array(source, probes, gallery)
    return _read_score_table(source, probes, gallery)


def _read_score_table(
    source: TableSource, probes: RetrievalList, gallery: RetrievalList
) -> np.ndarray:
    matrix = np.empty((len(probes), len(gallery)))
    lines: list[int] = []
    is_ranking = True
    for row in split_rows_at_spaces(read_submission_rows(source)):
        values = parse_numeric_row(row)
        if values is None and not lines:
            check_no_distance_title(source, row)
            continue
        if values is None:
            raise TableError(f"{source}, line {row.line}: every cell must be a finite number.")
        if len(lines) < len(matrix):
            _check_value_count(source, row.line, len(values), gallery)
            matrix[len(lines)] = values
            is_ranking = is_ranking and all(map(float.is_integer, values))
        lines.append(row.line)
    if not lines:
        raise TableError(f"{source} has no row in which every cell is a finite number.")
    check_row_count(source, len(lines), probes)
    if not is_ranking:
        return matrix
    for line, ranking in zip(lines, matrix, strict=True):
        missing_indices = np.setdiff1d(gallery.index, ranking).tolist()
        if missing_indices:
            raise TableError(
                f"{source}, line {line}: the ranking is not a permutation of the gallery's "
                f"indices; it lacks {format_truncated_list(missing_indices)}."
            )
        ranking[:] = _convert_rankings_to_scores(ranking)
    return matrix


def _read_score_array(
    source: ScoreArray, probes: RetrievalList, gallery: RetrievalList
) -> np.ndarray:
    matrix, lines = source.to_finite_rows(skip_header=True)
    check_row_count(source, len(matrix), probes)
    _check_value_count(source, lines[0], matrix.shape[1], gallery)
    # Integers that start with a negative value, and a single column, are scores.
    is_ranking = source.values.dtype.kind in "iu" and matrix[0, 0] >= 0 and len(gallery) > 1
    if is_ranking:
        if (np.sort(matrix, axis=1) != np.arange(len(gallery))).any():
            raise TableError(
                f"Each row of a ranking must be a permutation of 0 to {len(gallery) - 1}, the "
                "positions in the gallery."
            )
        matrix = _convert_rankings_to_scores(matrix)
    if probes.file_order is not None:
        matrix = matrix[probes.file_order]
    if gallery.file_order is not None:
        matrix = matrix[:, gallery.file_order]
    return matrix


def _check_value_count(
    source: ScoreSource, line: int, value_count: int, gallery: RetrievalList
) -> None:
    if value_count != len(gallery):
        raise TableError(
            f"{source}, line {line}: {value_count:,} values, but {gallery.source} has "
            f"{len(gallery):,} images; a ranking is a permutation of them all."
        )


def _convert_rankings_to_scores(rankings: np.ndarray) -> np.ndarray:
    """Invert each permutation to get every gallery image's rank, and negate it."""
    return -rankings.argsort(axis=-1).astype(float)
