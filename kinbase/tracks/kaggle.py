"""Kaggle's "Recognizing Faces in the Wild": track 1 with scores instead of decisions."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, override

from kinbase.calibration.thresholds import ThresholdOptions
from kinbase.data.trials.submissions import format_kaggle_csv, format_scores_csv
from kinbase.errors import ArgumentError, format_option
from kinbase.tracks import Submission
from kinbase.tracks.pairs import PairTrack

if TYPE_CHECKING:
    from kinbase.pipelines.recognizer import Recognizer


class KaggleTrack(PairTrack):
    """Pairs whose submission has the columns `img_pair` and `is_related`."""

    name = "kaggle"

    @classmethod
    @override
    def default_output(cls) -> str:
        return "kaggle.csv"

    @override
    def submit(self, embedder: Recognizer, root: Path) -> Submission:
        if self.options.threshold_options != ThresholdOptions():
            raise ArgumentError(
                f"Kaggle's file holds scores, not decisions: remove {format_option('threshold')}."
            )
        scores, metadata = self.score(embedder, root)
        return Submission(
            format_kaggle_csv(self.trial_list, scores),
            partial(format_scores_csv, self.trial_list, scores),
            metadata,
        )
