"""Group a list's rows for `--by`: by its own columns, `--attributes` or the detector's score."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from kinbase.alignment.settings import Settings
from kinbase.data.attributes import AttributeTable
from kinbase.data.headers import normalize_column_name
from kinbase.data.trials.breakdowns import (
    RowGroups,
    Term,
    cross_groups,
    group_rows,
    parse_breakdowns,
)
from kinbase.data.trials.lists import TrialList
from kinbase.data.trials.resolving import resolve_paths
from kinbase.errors import ArgumentError, TableError, format_option
from kinbase.tracks import TrackOptions

QUALITY_COLUMN = "quality"


class RowGrouper:
    """Builds the breakdowns that `options.by` names.

    Args:
        trial_list: The rows, with the columns that `options.by` may refer to.
        options: The user's options.
        root: The directory of faces, or None if there is none.
    """

    def __init__(self, trial_list: TrialList, options: TrackOptions, root: Path | None) -> None:
        self._trial_list = trial_list
        self._options = options
        self._root = root
        if options.attributes is not None and not options.by:
            raise ArgumentError(
                f"{format_option('attributes')} is read only by {format_option('by')}: add that."
            )

    def build_breakdowns(self) -> Mapping[str, RowGroups]:
        """Return the groups of each breakdown, by its name."""
        return {
            name: cross_groups([*map(self._group_rows, terms)], name)
            for name, terms in parse_breakdowns(self._options.by, self._has_column).items()
        }

    @cached_property
    def _attributes(self) -> AttributeTable | None:
        source = self._options.attributes
        return None if source is None else AttributeTable(source)

    def _has_column(self, column: str) -> bool:
        return column in self._trial_list.columns or column in (self._attributes or ())

    def _group_rows(self, term: Term) -> RowGroups:
        trial_list = self._trial_list
        column = term.column
        attributes = self._attributes
        if column in trial_list.columns:
            if attributes and column in attributes:
                raise TableError(
                    f"Both {trial_list.source} and {attributes.source} have a column `{column}`: "
                    "rename one."
                )
            return group_rows(term, trial_list.columns[column], np.arange(len(trial_list))[:, None])
        if attributes and column in attributes:
            cells = attributes.get_categories(column, trial_list.get_paths())
        elif normalize_column_name(column) == QUALITY_COLUMN:
            cells = self._quality_cells
        else:
            other_source = attributes.source if attributes else format_option("attributes")
            raise TableError(
                f"{trial_list.source} has no column `{column}`: name one of its own or of "
                f"{other_source}, or `{QUALITY_COLUMN}` for the detector's score."
            )
        return group_rows(term, np.array(cells), trial_list.path_indices)

    @cached_property
    def _quality_cells(self) -> list[str]:
        """The mean detection score of each listed path's images."""
        from kinbase.alignment.detection_scores import find_detection_scores

        if not (self._root and self._root.is_dir()):
            raise ArgumentError(
                f"`{QUALITY_COLUMN}` is measured on the images: pass their directory as "
                f"{format_option('faces')}."
            )
        trial_list = self._trial_list
        images_by_path = resolve_paths(self._root, trial_list.get_paths(), trial_list.source)
        names = sorted({name for names in images_by_path.values() for name in names})
        scores = find_detection_scores(self._root, names, Settings(**self._options.settings))
        return [
            str(np.mean([scores[name] for name in image_names]))
            for image_names in images_by_path.values()
        ]
