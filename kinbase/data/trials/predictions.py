"""Read scores or decisions for pairs and triplets, and match each to its trial."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from kinbase.data.columns import Table, can_parse, parse_finite_float, parse_table
from kinbase.data.headers import is_path
from kinbase.data.relation_types import normalize_relation_type
from kinbase.data.rows import PackedRows
from kinbase.data.table_sources import (
    InMemoryTable,
    ScoreArray,
    ScoreSource,
    TableSource,
    get_prediction_column,
)
from kinbase.data.trials.layouts import PREDICTION_COLUMNS, SCORE_COLUMNS, ListLayout
from kinbase.data.trials.lists import PAIR_COLUMNS, TRIPLET_COLUMNS, TrialList, encode_entries
from kinbase.data.trials.reading import parse_entries
from kinbase.data.trials.submissions import (
    check_no_distance_title,
    check_row_count,
    parse_numeric_row,
    read_submission_rows,
)
from kinbase.errors import TableError, format_truncated_list
from kinbase.io.discovery import is_image
from kinbase.io.tables import Row

_LABEL_COLUMNS = ("label", "is_related")  # a list has its ground truth under these names too
_DECISION_COLUMNS = ("label", *PREDICTION_COLUMNS)
_KNOWN_COLUMNS = (*SCORE_COLUMNS, *PREDICTION_COLUMNS, *_LABEL_COLUMNS)
_ROW_NUMBER_COLUMNS = ("", "unnamed:_0", "id")  # as pandas writes them and reads them back
_NON_PREDICTION_COLUMNS = {
    *("index", "img_pair", "ptype", "fold", "fid1", "fid2"),
    *PAIR_COLUMNS,
    *TRIPLET_COLUMNS,
    *_ROW_NUMBER_COLUMNS,
}
_HEADERLESS_COLUMNS_BY_COUNT = {1: ["label"], 2: ["index", "label"]}
# The other names that say that a higher value means kin, such as `kin_score` and `cosine_sim`.
_SIMILARITY_PATTERN = re.compile(
    r"((kin|kinship|cos|cosine|raw|my|model|pred|predicted|y|similarity)_?)*"
    r"(scores?|sim|similarity|prob|proba|probability|logits?|confidence|label|prediction)"
)
_MAX_NAMED_ROWS = 3
_GROUND_TRUTH_PATTERN = re.compile(r"truth", re.IGNORECASE)


@dataclass(frozen=True)
class Predictions:
    """One prediction for each trial.

    Attributes:
        trial_list: The list that was answered. If it names members and the predictions name
            their images, it has one trial for each prediction.
        values: The scores or decisions as float64, in the order of `trial_list`.
        are_decisions: Whether `values` are 0/1 decisions rather than scores.
        is_reordered: Whether the file's rows were not in the order of the list's index.
        column: The user's name for the column that was read; None for an array.
    """

    trial_list: TrialList
    values: np.ndarray
    are_decisions: bool
    is_reordered: bool
    column: str | None = None


def read_predictions(source: ScoreSource, trial_list: TrialList) -> Predictions:
    """Read predictions for track 1, track 2 or Kaggle.

    Rows are matched to trials by their paths if they have any, otherwise by their index, and
    otherwise by position. Integers in a label or prediction column are decisions.

    Raises:
        TableError: The predictions are malformed, ambiguous, or do not answer `trial_list`.
    """
    if isinstance(source, ScoreArray):
        return _read_prediction_array(source, trial_list)
    table = _read_prediction_table(source, trial_list.path_columns)
    column = _select_prediction_column(table)
    header_cell = table.get_header_cell(column)
    if _GROUND_TRUTH_PATTERN.search(header_cell):
        raise TableError(
            f"{source} has only the ground truth `{header_cell}`: add a `score` column."
        )
    if column in _LABEL_COLUMNS and _is_ground_truth(source, trial_list):
        raise TableError(
            f"{source} is the list itself, and `{column}` is its ground truth: add a `score` "
            "column."
        )
    values = table.parse_floats(column)
    are_decisions = column.endswith(_DECISION_COLUMNS) and _are_integers(values)
    if are_decisions:
        _check_decisions(source, values, table.rows.lines)

    entries = parse_entries(table, trial_list.path_columns)
    if entries and _are_member_images(table, entries, trial_list):
        image_trials = _expand_to_images(table, entries, trial_list)
        return Predictions(image_trials, values, are_decisions, False, header_cell)
    check_row_count(source, len(values), trial_list)
    if entries:
        order = _match_by_entries(table, entries, trial_list)
    else:
        order = _match_by_index(table, trial_list)
    # The order matters only for a file that may be uploaded to RFIW, which matches by position.
    is_rfiw_file = isinstance(source, Path) and "img_pair" not in table
    is_reordered = is_rfiw_file and bool((np.diff(order) < 0).any())
    return Predictions(trial_list, values[order], are_decisions, is_reordered, header_cell)


def _read_prediction_array(source: ScoreArray, trial_list: TrialList) -> Predictions:
    """Read one column of predictions, or two columns of index and prediction."""
    column_count = source.values.shape[1]
    if column_count > 2:
        raise TableError(
            "The array must have one prediction in each row, optionally after the index; got "
            f"shape {source.values.shape}."
        )
    has_index = column_count == 2
    matrix, lines = source.to_finite_rows(skip_header=has_index)
    values = matrix[:, -1]
    is_label_column = has_index or get_prediction_column(source.values.dtype) == "label"
    are_decisions = is_label_column and _are_integers(values)
    if are_decisions:
        _check_decisions(source, values, lines)
    check_row_count(source, len(values), trial_list)
    if has_index:
        values = values[_match_keys(source, matrix[:, 0], trial_list.index, trial_list.source)]
    elif trial_list.file_order is not None:
        values = values[trial_list.file_order]
    return Predictions(trial_list, values, are_decisions, is_reordered=False)


def _read_prediction_table(source: TableSource, path_columns: tuple[str, ...]) -> Table:
    def name_columns(header: list[str] | None, rows: list[Row]) -> Sequence[str] | None:
        if header is None:
            return _HEADERLESS_COLUMNS_BY_COUNT.get(len(parse_numeric_row(rows[0]) or ()))
        # Unknown names are still a header: as a title, `index,distance` would go unread.
        if set(header).isdisjoint(_KNOWN_COLUMNS) and not _names_each_column(header, rows):
            return None
        # Only path columns are inferred: any other guess could grade the wrong column.
        return ListLayout(source, path_columns).name_path_columns(header, rows) or header

    rows = PackedRows.from_rows(read_submission_rows(source))
    table = parse_table(source, rows, name_columns, "index,label or index,score")
    if not table.header_cells:
        for title in rows[: len(rows) - len(table.rows)]:
            check_no_distance_title(source, title)
    return table


def _select_prediction_column(table: Table) -> str:
    """Return the column to grade. `label` is the last resort, since it may be the ground truth."""
    names = table.column_names
    candidates = (
        [name for name in names if name in SCORE_COLUMNS]
        or [name for name in names if name in PREDICTION_COLUMNS]
        or [
            name
            for name in names
            if name not in _NON_PREDICTION_COLUMNS and not _is_remarks_column(table, name)
        ]
    )
    if not candidates:
        raise TableError(f"{table.source} has no predictions: add a `score` column.")
    if len(candidates) > 1:
        raise TableError(
            f"{table.source} has the columns {', '.join(candidates)}: name the predictions "
            "`score`, or remove the others."
        )
    column = candidates[0]
    if column not in _KNOWN_COLUMNS and not _SIMILARITY_PATTERN.fullmatch(column):
        raise TableError(
            f"{table.source} has the column `{table.get_header_cell(column)}`, in which kin could "
            "be high or low: rename it `score` if kin are high, and first negate a distance."
        )
    return column


def _is_remarks_column(table: Table, name: str) -> bool:
    """Return whether a column has no number, and not two words that could be decisions."""
    if name in _KNOWN_COLUMNS:
        return False
    cells = set(table.rows.get_column(table.column_names.index(name)))
    is_binary = len(cells) == 2 and "" not in cells
    return not is_binary and not any(can_parse(parse_finite_float, cell) for cell in cells)


def _names_each_column(header: list[str], rows: list[Row]) -> bool:
    """Return whether `header` is text that is as wide as a following row of predictions."""
    is_number = partial(can_parse, parse_finite_float)
    if not rows or len(header) != len(rows[0].cells) or not any(map(is_number, rows[0].cells)):
        return False
    return all(header[1:]) and not all(map(is_number, header))


def _is_ground_truth(source: TableSource, trial_list: TrialList) -> bool:
    """Return whether `source` is the labelled list itself."""
    if isinstance(source, InMemoryTable):  # a DataFrame of decisions needs no paths
        return any(map(is_path, source.rows[-1].cells)) and "label" in source.rows[0].cells
    return Path(trial_list.source).is_file() and source.samefile(trial_list.source)


def _are_integers(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def _check_decisions(source: ScoreSource, decisions: np.ndarray, lines: range | np.ndarray) -> None:
    invalid_rows = np.flatnonzero(~np.isin(decisions, (0, 1)))
    if len(invalid_rows):
        row = invalid_rows[0]
        raise TableError(
            f"{source}, line {lines[row]}: a decision must be 0 or 1; got {decisions[row]:g}."
        )


def _are_member_images(table: Table, entries: list[tuple[str, ...]], trial_list: TrialList) -> bool:
    """Return whether the list names members, and the table's indexed rows name something else."""
    return (
        "index" in table
        and not all(map(is_image, trial_list.get_paths()))
        and entries[0] not in trial_list.entries
    )


def _expand_to_images(
    table: Table, entries: list[tuple[str, ...]], trial_list: TrialList
) -> TrialList:
    """Return one trial for each row of `table`, whose `entries` must be the members' images."""
    index = table.parse_integers("index")
    trial_rows = np.searchsorted(trial_list.index, index).clip(0, len(trial_list) - 1)
    for row, trial_index, images, trial_row in zip(
        table.rows, index, entries, trial_rows, strict=True
    ):
        member_images = zip(trial_list.entries[trial_row], images, strict=True)
        if trial_list.index[trial_row] != trial_index or not all(
            _is_inside_member(member, image) for member, image in member_images
        ):
            raise TableError(
                f"{table.source}, line {row.line}: these are not images of row {trial_index} of "
                f"{trial_list.source}."
            )
    return replace(trial_list.take(trial_rows), entries=entries)


def _is_inside_member(member_path: str, image_path: str) -> bool:
    """Compare only family and member, since a list's leading directories may differ."""
    family_and_member = "/".join(member_path.split("/")[-2:])
    return f"/{family_and_member}/" in f"/{image_path}/"


def _match_by_entries(
    table: Table, entries: list[tuple[str, ...]], trial_list: TrialList
) -> np.ndarray:
    """Return each trial's row in `table`, by its paths.

    Trials with equal paths are distinguished by type and then by index, if the table has those.
    """
    paths = trial_list.get_paths()
    paths += {path for entry in entries for path in entry}.difference(paths)
    columns = [*encode_entries([*entries, *trial_list.entries], paths).T]
    types = trial_list.types if "ptype" in table else None
    if types is not None:
        all_types = np.r_[table.parse_column("ptype", normalize_relation_type), types]
        columns.append(np.unique(all_types, return_inverse=True)[1])
    keys, expected_keys = np.split(_encode_rows(columns), 2)

    def describe_key(key: int) -> str:
        row = int((expected_keys == key).argmax())
        return "-".join(trial_list.entries[row]) + ("" if types is None else f" as {types[row]}")

    if "index" in table:
        index_order = table.parse_integers("index").argsort(kind="stable")
    else:
        index_order = np.arange(len(keys))
    sorted_keys = keys[index_order]
    order = _match_keys(table.source, sorted_keys, expected_keys, trial_list.source, describe_key)
    return np.asarray(index_order[order])


def _encode_rows(columns: list[np.ndarray]) -> np.ndarray:
    """Return an integer for each distinct combination of the non-negative integers in `columns`."""
    keys = columns[0]
    for column in columns[1:]:
        keys = np.unique(keys * (column.max() + 1) + column, return_inverse=True)[1]
    return keys


def _match_by_index(table: Table, trial_list: TrialList) -> np.ndarray:
    """Return each trial's row in `table`, by its index, its row number or its position."""
    if "index" in table:
        return _match_keys(table.source, table.parse_index(), trial_list.index, trial_list.source)
    positions = np.arange(len(trial_list))
    row_number_columns = [name for name in _ROW_NUMBER_COLUMNS if name in table]
    # Of several such columns, the last was saved first and has moved with its row since.
    row_numbers = table.parse_integers(row_number_columns[-1]) if row_number_columns else positions
    if not np.array_equal(np.sort(row_numbers), positions):
        return _match_keys(table.source, row_numbers, trial_list.index, trial_list.source)
    if trial_list.file_order is not None:
        raise TableError(
            f"{table.source} has no `index`, and {trial_list.source} is not sorted by its index, "
            "so the rows could be in either order: add the list's `index` column."
        )
    return np.argsort(row_numbers)


def _match_keys(
    source: ScoreSource,
    keys: np.ndarray,
    expected_keys: np.ndarray,
    list_name: str,
    describe_key: Callable[[int], str] = str,
) -> np.ndarray:
    """Return the stable permutation that turns `keys` into `expected_keys`."""
    order = np.arange(len(keys))
    order[expected_keys.argsort(kind="stable")] = keys.argsort(kind="stable")
    if (keys[order] != expected_keys).any():
        missing_keys = np.setdiff1d(expected_keys, keys).tolist()
        names = [
            *map(describe_key, missing_keys[:_MAX_NAMED_ROWS]),
            *missing_keys[_MAX_NAMED_ROWS:],
        ]
        missing = format_truncated_list(names, _MAX_NAMED_ROWS) or "a repeated pair"
        raise TableError(f"{source} has no row for {missing}, which {list_name} lists.")
    return order
