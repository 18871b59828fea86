"""The integer labels of families, and the files that predict one for each probe."""

import re
from collections.abc import Iterable

import numpy as np

from kinbase.data.columns import can_parse, parse_integer, parse_table
from kinbase.data.headers import normalize_column_name
from kinbase.data.table_sources import InMemoryTable, ScoreArray, ScoreSource, TableSource
from kinbase.data.trials.layouts import PREDICTION_COLUMNS
from kinbase.data.trials.lists import RetrievalList
from kinbase.data.trials.submissions import check_row_count, read_submission_rows
from kinbase.errors import TableError, format_truncated_list
from kinbase.io.tables import Row

_NUMBERED_NAME_PATTERN = re.compile(r"\D*(\d{1,9})")
# The first of these that a file has is graded.
_LABEL_COLUMNS = (*PREDICTION_COLUMNS, "label", "fid")


class FamilyLabels:
    """The classes of a gallery, in ascending order of their labels.

    A family's label is the number in its name, such as 123 for F0123. Unless every name has a
    number of its own, it is the name's 0-based position in alphabetical order.

    Attributes:
        names: The name of each class.
        labels: The label of each class.
    """

    def __init__(self, family_names: Iterable[str]) -> None:
        names = sorted(set(family_names))
        matches = map(_NUMBERED_NAME_PATTERN.fullmatch, names)
        name_by_label = {int(match[1]): match.string for match in matches if match}
        if len(name_by_label) < len(names):
            name_by_label = dict(enumerate(names))
        self.labels = np.array(sorted(name_by_label))
        self.names = [name_by_label[label] for label in self.labels.tolist()]
        self._score_columns = [*map(normalize_column_name, self.names)]
        self._index_by_name = {name.upper(): index for index, name in enumerate(self.names)}
        self._index_by_label = {label: index for index, label in enumerate(self.labels.tolist())}

    def get_class_indices(self, family_names: Iterable[str]) -> np.ndarray:
        """Return the index of each family in `names`, or -1 if it is not a class."""
        return np.array([self._index_by_name.get(name.upper(), -1) for name in family_names])

    def read_predictions(self, source: ScoreSource, probes: RetrievalList) -> np.ndarray:
        """Return each probe's class index, of shape (P,), or its scores, of shape (P, classes).

        Args:
            source: For each probe, a label, a family's name, or a score for each class. A table
                is in the order of the probes' index, unless it has an `index` column. An array is
                in the order in which the list was passed.
            probes: The probes.
        """
        if isinstance(source, ScoreArray):
            matrix, lines = source.to_finite_rows(skip_header=len(source.values) > len(probes))
            rows = [Row(line, [*map(str, row)]) for line, row in zip(lines, matrix, strict=True)]
            table_source: TableSource = InMemoryTable(source.name, rows)
        else:
            table_source = source
        table = parse_table(
            table_source, read_submission_rows(table_source), self._name_columns, "index,label"
        )
        check_row_count(source, len(table.rows), probes)
        if "label" in table:
            expected = f"a family of the gallery, such as {self.labels[0]} for {self.names[0]}"
            predictions = np.array(table.parse_column("label", self._parse_class, expected))
        else:
            predictions = np.column_stack([*map(table.parse_floats, self._score_columns)])

        if isinstance(source, ScoreArray) and probes.file_order is not None:
            return np.asarray(predictions[probes.file_order])
        if "index" not in table:
            return predictions
        index = table.parse_index()
        if missing_indices := np.setdiff1d(probes.index, index).tolist():
            raise TableError(
                f"{source} has no row for the index {format_truncated_list(missing_indices)} of "
                f"{probes.source}."
            )
        return np.asarray(predictions[index.argsort()])

    def _name_columns(self, header: list[str] | None, rows: list[Row]) -> list[str] | None:
        """Implement `Layout` for labels, with or without an index, and for rows of scores."""
        if header is not None:
            names = [header[0] or "index", *header[1:]]  # pandas leaves its index unnamed
            label_columns = [name for name in _LABEL_COLUMNS if name in names]
            if not label_columns:
                return names if set(self._score_columns) <= set(names) else None
            names = ["truth" if name == "label" else name for name in names]
            names[header.index(label_columns[0])] = "label"
            return names
        cells = [cell for cell in rows[0].cells if cell] if rows else []
        if len(cells) == 1:
            return ["label"]
        if len(cells) == 2 and cells[0].isdigit() and can_parse(self._parse_class, cells[1]):
            return ["index", "label"]
        return self._score_columns if len(cells) == len(self.names) else None

    def _parse_class(self, cell: str) -> int:
        if can_parse(parse_integer, cell):
            return self._index_by_label[parse_integer(cell)]
        return self._index_by_name[cell.upper()]
