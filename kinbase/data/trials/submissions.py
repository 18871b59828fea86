"""Submission files and raw scores, as a CSV file or a zip that contains only `predictions.csv`."""

import itertools
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from kinbase.data.columns import parse_finite_float
from kinbase.data.table_sources import InMemoryTable, ScoreSource, TableSource, read_source_rows
from kinbase.data.trials.lists import RetrievalList, TrialList
from kinbase.errors import TableError
from kinbase.io.atomic import replace_atomically
from kinbase.io.tables import Row, format_rows, parse_rows

# CSV text, whole or in chunks that are formatted while the file is written.
type CsvContent = str | Iterable[str]

_ZIP_MEMBER_NAME = "predictions.csv"


def format_decisions_csv(trial_list: TrialList, is_kin: np.ndarray) -> str:
    """Format boolean decisions as `index,label`, the submission layout of tracks 1 and 2."""
    return _format_indexed_column(trial_list, "label", is_kin.astype(int))


def format_scores_csv(trial_list: TrialList, scores: np.ndarray) -> str:
    """Format raw scores as `index,score`."""
    return _format_indexed_column(trial_list, "score", scores)


def format_image_scores_csv(trial_list: TrialList, scores: np.ndarray) -> str:
    """Format raw scores with each trial's image paths.

    The index alone does not identify a trial after members were expanded to their images.
    """
    return replace(trial_list, labels=None, types=None, folds=None).to_csv(score=scores)


def format_kaggle_csv(trial_list: TrialList, scores: np.ndarray) -> str:
    """Format scores as Kaggle's `img_pair,is_related`, mapping [-1, 1] to [0, 1]."""
    # Kaggle asks for probabilities, but its metric depends only on their order.
    probabilities = ((1 + scores) / 2).clip(0, 1)
    rows = zip(map("-".join, trial_list.entries), probabilities.tolist(), strict=True)
    return format_rows(itertools.chain([("img_pair", "is_related")], rows))


def format_matrix_csv(matrix: Iterable[np.ndarray]) -> Iterator[str]:
    """Yield track 3's rankings or scores: one line for each probe, and no header."""
    return (f"{','.join(map(str, row.tolist()))}\n" for row in matrix)


def write_submission(path: Path, content: CsvContent, use_zip64: bool = False) -> None:
    """Write CSV text atomically, inside a zip archive if `path` ends in `.zip`.

    Args:
        path: The file to write.
        content: The text.
        use_zip64: Allow more than 2 GiB in an archive, which raw scores may need.
    """
    text_chunks = [content] if isinstance(content, str) else content
    # File names may not be valid UTF-8.
    chunks = (chunk.encode(errors="surrogateescape") for chunk in text_chunks)
    with replace_atomically(path) as partial_path, partial_path.open("wb") as file:
        if path.suffix.lower() != ".zip":
            file.writelines(chunks)
            return
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            # `open` sets a fixed timestamp, so equal predictions give identical files.
            with archive.open(_ZIP_MEMBER_NAME, "w", force_zip64=use_zip64) as member:
                member.writelines(chunks)
            archive.getinfo(_ZIP_MEMBER_NAME).external_attr = 0o644 << 16


def read_submission_rows(source: TableSource) -> Iterable[Row]:
    """Return the rows of a table, or of the only visible file in a zip archive."""
    if isinstance(source, InMemoryTable) or source.suffix.lower() != ".zip":
        return read_source_rows(source)
    try:
        with zipfile.ZipFile(source) as archive:
            members = [
                member
                for member in archive.infolist()
                if not member.is_dir() and not Path(member.filename).name.startswith(".")
            ]
            if len(members) != 1:
                raise TableError(
                    f"{source} contains {len(members)} files: it must contain only "
                    f"{_ZIP_MEMBER_NAME}."
                )
            with archive.open(members[0]) as file:
                return parse_rows(file, members[0].file_size, source)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise TableError(f"{source} is damaged, encrypted or not a zip file.") from None


def parse_numeric_row(row: Row) -> list[float] | None:
    """Return a row's non-empty cells as finite numbers, or None if one is anything else."""
    try:
        return [parse_finite_float(cell) for cell in row.cells if cell]
    except ValueError:
        return None


def check_no_distance_title(source: TableSource, title: Row) -> None:
    """Raise TableError if a row above unnamed columns calls them distances."""
    if re.search(r"dist(ances?)?\b|dissimilar", " ".join(title.cells), re.IGNORECASE):
        raise TableError(
            f"{source}, line {title.line}: kin must score high, and these are distances: negate "
            "them, and remove this line."
        )


def check_row_count(
    source: ScoreSource, row_count: int, reference: TrialList | RetrievalList
) -> None:
    """Raise TableError unless `source` has as many rows as the list that it answers."""
    if row_count != len(reference):
        raise TableError(
            f"{source} has {row_count:,} rows, but {reference.source} has {len(reference):,}."
        )


def _format_indexed_column(trial_list: TrialList, column_name: str, values: np.ndarray) -> str:
    # Numbers need no quoting or escaping, so this is `format_rows` at three times the speed.
    rows = zip(trial_list.index.tolist(), values.tolist(), strict=True)
    return f"index,{column_name}\n" + "".join([f"{index},{value}\n" for index, value in rows])
