"""Read the lists of RFIW, FIW, Kaggle and data set plugins, in every layout in use."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from kinbase.data.columns import (
    Table,
    UnknownLayoutError,
    normalize_path,
    parse_binary_label,
    parse_table,
)
from kinbase.data.datasets import list_datasets
from kinbase.data.face_table import FaceTable
from kinbase.data.headers import normalize_column_name
from kinbase.data.relation_types import normalize_relation_type
from kinbase.data.rows import PackedRows
from kinbase.data.table_sources import (
    InMemoryTable,
    ListLike,
    TableSource,
    read_source_rows,
    to_table_source,
)
from kinbase.data.trials.breakdowns import list_possible_columns
from kinbase.data.trials.layouts import UNCONFIRMED_LABEL_COLUMN, ListLayout
from kinbase.data.trials.lists import PAIR_COLUMNS, TRIPLET_COLUMNS, RetrievalList, TrialList
from kinbase.io.tables import Row

_KAGGLE_PAIR_PATTERN = re.compile(r"(.+?\.\w{3,4})-(.+)")


def read_pairs(source: ListLike | InMemoryTable, by: Sequence[str] = ()) -> TrialList:
    """Read a list of pairs, sorted by its index.

    Args:
        source: A file, a DataFrame, or a path in a data set's own format.
        by: The values of `--by`. The columns that they name are kept in `columns`.
    """
    table_source = to_table_source(source)
    layout = ListLayout(table_source, PAIR_COLUMNS)
    rows = _read_pair_rows(table_source)
    table = parse_table(table_source, rows, layout, "index,p1,p2,ptype,label")
    return _build_trial_list(table, parse_entries(table, PAIR_COLUMNS), by)


def read_triplets(source: ListLike | InMemoryTable, by: Sequence[str] = ()) -> TrialList:
    """Read a list of father, mother and child triplets. The arguments are as in `read_pairs`."""
    table_source = to_table_source(source)
    layout = ListLayout(table_source, TRIPLET_COLUMNS)
    rows = read_source_rows(table_source)
    table = parse_table(table_source, rows, layout, "father,mother,child,label")
    return _build_trial_list(table, parse_entries(table, TRIPLET_COLUMNS), by)


def read_retrieval_list(
    source: ListLike | InMemoryTable, is_classified: bool = False
) -> RetrievalList:
    """Read probes or a gallery. Families come from the `fid` column, or else from the paths.

    With `is_classified`, the list is for family classification: it may call that column `label`,
    and may have a `fold` column.
    """
    table_source = to_table_source(source)
    layout = ListLayout(table_source, ("path",))
    table = parse_table(table_source, read_source_rows(table_source), layout, "index,path,fid")
    paths = table.parse_paths("path")
    index = table.parse_index()
    family_column = "label" if is_classified and "fid" not in table else "fid"
    if family_column in table:
        families = table.parse_column(family_column, lambda cell: cell.upper() or None)
    else:
        faces = FaceTable(paths)
        families = [faces[path].family for path in paths]
    file_order = index.argsort()
    has_folds = is_classified and "fold" in table
    return RetrievalList(
        source=str(table_source),
        paths=[paths[row] for row in file_order],
        index=index[file_order],
        families=[families[row] for row in file_order],
        file_order=file_order,
        folds=table.parse_integers("fold")[file_order] if has_folds else None,
    )


def read_any_list(source: ListLike | InMemoryTable) -> TrialList | RetrievalList:
    """Read a list as pairs, triplets or a retrieval list, whichever layout matches first."""
    table_source = to_table_source(source)
    rows = PackedRows.from_rows(_read_pair_rows(table_source))
    loaded_table = InMemoryTable(str(table_source), rows)
    for read_list in (read_pairs, read_triplets, read_retrieval_list):
        with suppress(UnknownLayoutError):
            return read_list(loaded_table)
    raise UnknownLayoutError(
        f"{table_source} is in no known layout: give it the header p1,p2 or father,mother,child "
        "or path."
    )


def parse_entries(table: Table, path_columns: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each row's paths, from `path_columns` or else from Kaggle's `img_pair` column.

    The result is empty if the table has neither.
    """
    if all(name in table for name in path_columns):
        return list(zip(*map(table.parse_paths, path_columns), strict=True))
    if "img_pair" in table:
        return table.parse_column("img_pair", _parse_kaggle_pair, "like a.jpg-b.jpg")
    return []


def _parse_kaggle_pair(cell: str) -> tuple[str, ...]:
    if match := _KAGGLE_PAIR_PATTERN.fullmatch(cell):
        return tuple(map(normalize_path, match.groups()))
    raise ValueError(cell)


def _read_pair_rows(source: TableSource) -> Iterable[Row]:
    """Read the rows with a data set's own reader if one accepts the path, and otherwise as text."""
    if isinstance(source, Path):
        for dataset in list_datasets():
            if rows := dataset.read_pairs(source):
                return rows
    return read_source_rows(source)


def _build_trial_list(table: Table, entries: list[tuple[str, ...]], by: Sequence[str]) -> TrialList:
    labels, label_columns = _parse_labels(table)
    types = None
    if "ptype" in table:
        types = np.array(table.parse_column("ptype", normalize_relation_type))
    folds = table.parse_integers("fold") if "fold" in table else None
    index = table.parse_index()
    trial_list = TrialList(
        source=str(table.source),
        entries=entries,
        index=index,
        labels=labels,
        types=types,
        folds=folds,
        columns=_parse_columns(table, list_possible_columns(by)),
        label_column=" and ".join(map(table.get_header_cell, label_columns)) or None,
    )
    if (np.diff(index) >= 0).all():
        return trial_list
    file_order = index.argsort()
    return replace(trial_list.take(file_order), file_order=file_order)


def _parse_labels(table: Table) -> tuple[np.ndarray | None, list[str]]:
    """Return the labels, and the columns that they came from or that are in doubt."""
    if "label" in table and any(table.parse_column("label", str)):
        return np.array(table.parse_column("label", parse_binary_label, "0 or 1")), ["label"]
    # In Kaggle's sample submission, `is_related` is a constant placeholder.
    if "is_related" in table and len(set(table.parse_column("is_related", str))) > 1:
        labels = table.parse_column("is_related", parse_binary_label, "0 or 1")
        return np.array(labels), ["is_related"]
    if "fid1" in table and "fid2" in table:
        first_families = np.char.upper(table.parse_column("fid1", normalize_path, "a family"))
        second_families = np.char.upper(table.parse_column("fid2", normalize_path, "a family"))
        return np.asarray(first_families == second_families, dtype=int), ["fid1", "fid2"]
    return None, [UNCONFIRMED_LABEL_COLUMN] if UNCONFIRMED_LABEL_COLUMN in table else []


def _parse_columns(table: Table, columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Return those of `columns` that `table` has. Values that differ in case get one spelling."""
    # A column may have been renamed after its content.
    header = map(normalize_column_name, table.header_cells)
    names = dict(zip(header, table.column_names, strict=False))
    names |= {name: name for name in table.column_names}
    return {
        column: np.array(table.parse_categories(name))
        for column in dict.fromkeys(columns)
        if (name := names.get(normalize_column_name(column)))
    }
