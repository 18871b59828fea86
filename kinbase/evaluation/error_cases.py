"""A model's most confident errors, whose faces the report shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kinbase.data.trials.lists import RetrievalList, TrialList
from kinbase.data.trials.resolving import resolve_paths

_HEADING_BY_LABEL = {0: "strangers taken for kin", 1: "kin taken for strangers"}


@dataclass(frozen=True)
class ErrorCase:
    """One misclassified trial, or one probe whose top match is not a relative.

    Attributes:
        heading: The kind of error. The report groups cases by it.
        score: The model's score.
        image_paths: The image files to show.
        names: The faces' names, as the list spells them.
        relation: The trial's relation type, if it has one.
    """

    heading: str
    score: float
    image_paths: Sequence[Path]
    names: Sequence[str]
    relation: str = ""


def find_verification_errors(
    scores: np.ndarray, is_kin: np.ndarray, trial_list: TrialList, root: Path, count: int
) -> list[ErrorCase]:
    """Return the `count` highest-scoring false positives and lowest-scoring false negatives."""
    cases = []
    for label, heading in _HEADING_BY_LABEL.items():
        error_rows = np.flatnonzero((trial_list.require_labels() == label) & (is_kin != label))
        sort_keys = scores[error_rows] if label else -scores[error_rows]
        for row in error_rows[np.argsort(sort_keys)[:count]]:
            names = trial_list.entries[row]
            image_paths = [root / name for name in names]
            relation = "" if trial_list.types is None else str(trial_list.types[row])
            cases.append(ErrorCase(heading, float(scores[row]), image_paths, names, relation))
    return cases


def find_retrieval_errors(
    scores: np.ndarray,
    relevance: np.ndarray,
    probes: RetrievalList,
    gallery: RetrievalList,
    root: Path,
    count: int,
) -> list[ErrorCase]:
    """Return the `count` highest-scoring top matches that are not relatives of their probes.

    `scores` and `relevance` have a row for each probe and a column for each gallery item.
    """
    top_matches = scores.argmax(1)
    top_scores = scores.max(1)
    error_rows = np.flatnonzero(~relevance[np.arange(len(top_matches)), top_matches])
    cases = []
    for row in error_rows[np.argsort(-top_scores[error_rows])[:count]]:
        names = [probes.paths[row], gallery.paths[top_matches[row]]]
        images_by_name = resolve_paths(root, names, probes.source)
        image_paths = [root / images[0] for images in images_by_name.values()]
        cases.append(
            ErrorCase("strangers ranked first", float(top_scores[row]), image_paths, names)
        )
    return cases
