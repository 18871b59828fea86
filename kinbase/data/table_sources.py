"""The sources of lists and predictions: files, pandas objects and NumPy arrays."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from kinbase.data.rows import PackedRows
from kinbase.errors import TableError
from kinbase.io.paths import PathLike
from kinbase.io.tables import Row, iterate_rows, parse_text


@runtime_checkable
class DataFrame(Protocol):
    """A pandas DataFrame or Series, recognised without importing pandas."""

    def to_csv(self, *arguments: Any, **options: Any) -> Any: ...


@dataclass(frozen=True)
class InMemoryTable:
    """Rows of text cells, with a `name` to use in messages in place of a path."""

    name: str
    rows: Sequence[Row] = field(repr=False)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class ScoreArray:
    """Predictions as a 2-D array, whose rows follow the list's rows as the caller passed them."""

    values: np.ndarray = field(repr=False)
    name: ClassVar[str] = "array"

    def __str__(self) -> str:
        return self.name

    def to_finite_rows(self, skip_header: bool) -> tuple[np.ndarray, range]:
        """Return the rows as float64, and their 1-based row numbers.

        Args:
            skip_header: Whether to drop leading rows that are not finite, which is how
                `numpy.genfromtxt` loads a header.

        Raises:
            TableError: Another row contains NaN, infinity or a masked element.
        """
        matrix = np.asarray(np.ma.filled(self.values.astype(np.float64, order="C"), np.nan))
        is_finite = np.isfinite(matrix).all(axis=1)
        start = int(is_finite.argmax()) if skip_header else 0
        if not is_finite[start:].all():
            row = start + int(is_finite[start:].argmin())
            raise TableError(
                f"{self.name}, line {row + 1}: every value must be a number, not NaN or infinity."
            )
        return matrix[start:], range(start + 1, len(matrix) + 1)


# What the public API accepts.
ListLike = PathLike | DataFrame
ScoresLike = PathLike | DataFrame | np.ndarray
# What the readers accept.
TableSource = Path | InMemoryTable
ScoreSource = TableSource | ScoreArray


def read_source_rows(source: TableSource) -> Iterable[Row]:
    """Return the non-empty rows of a file or an in-memory table, to iterate once."""
    return source.rows if isinstance(source, InMemoryTable) else iterate_rows(source)


def to_table_source(value: ListLike | InMemoryTable) -> TableSource:
    """Convert a path, DataFrame or Series to a source that the list readers accept.

    pandas's row labels become the `index` column if they are unique integers and no column has
    that name.
    """
    if isinstance(value, InMemoryTable):
        return value
    if isinstance(value, str | os.PathLike):
        return Path(value)
    frame: Any = value.to_frame() if hasattr(value, "to_frame") else value
    row_labels = frame.index
    column_names = [str(name).lower() for name in frame.columns]
    if all(name.isdigit() for name in column_names):  # pandas read it without a header
        text = frame.to_csv(index=False, header=False)
    elif row_labels.dtype.kind in "iu" and row_labels.is_unique and "index" not in column_names:
        text = frame.to_csv(index_label="index")
    else:
        text = frame.to_csv(index=any(row_labels.names))
    return _parse_csv_text(get_table_name(value), text)


def get_table_name(value: ListLike) -> str:
    """Return the `name` that `to_table_source(value)` would have, without parsing the table."""
    return Path(value).name if isinstance(value, str | os.PathLike) else "the DataFrame"


def to_score_source(value: ScoresLike) -> ScoreSource:
    """Convert a path, pandas object or array to a source that the prediction readers accept.

    Integers and booleans are decisions. Integers of shape (probes, gallery) are a ranking.
    """
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if isinstance(value, np.ndarray):
        return _to_score_array(value)
    frame: Any = value
    if frame.ndim == 1:
        frame = frame.rename(get_prediction_column(frame.dtype))
    elif all(str(name).isdigit() for name in frame.columns):
        return _to_score_array(frame.to_numpy())
    return _parse_csv_text(type(value).__name__, frame.to_csv())


def get_prediction_column(dtype: Any) -> str:
    """Return the column name that a NumPy or pandas dtype implies: `label` or `score`."""
    return "label" if dtype.kind in "iub" else "score"


def _to_score_array(array: np.ndarray) -> ScoreArray:
    if array.dtype.kind not in "fiub":
        raise TableError(f"The array of predictions must be numeric; got dtype {array.dtype}.")
    if array.ndim not in (1, 2) or not array.size:
        raise TableError(
            "The array of predictions must have shape (rows,), or (probes, gallery) for track 3; "
            f"got shape {array.shape}."
        )
    return ScoreArray(array.reshape(len(array), -1))


def _parse_csv_text(name: str, text: str) -> InMemoryTable:
    return InMemoryTable(name, PackedRows.from_rows(parse_text(text, ",", name)))
