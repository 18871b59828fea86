"""RFIW's track 1, kinship verification: are two people related?"""

from collections.abc import Sequence
from typing import override

from kinbase.data.sampling.kin_trials import sample_kin_trials
from kinbase.data.sampling.paper_pairs import sample_paper_pairs
from kinbase.data.table_sources import TableSource
from kinbase.data.tree import DatasetTree
from kinbase.data.trials.lists import TrialList
from kinbase.data.trials.reading import read_pairs
from kinbase.tracks import Sampling, Track, TrackOptions
from kinbase.tracks.comparisons import ComparisonTrack


class PairTrack(ComparisonTrack):
    """Classifies pairs of images or members as kin or non-kin."""

    name = "1"
    lists = ("pairs",)
    task = "pairs"

    @classmethod
    @override
    def read(cls, lists: Sequence[TableSource], options: TrackOptions) -> Track:
        return cls(read_pairs(lists[0], options.by), options)

    @classmethod
    @override
    def sample_rows(cls, tree: DatasetTree, count: int, sampling: Sampling) -> TrialList:
        if sampling.kin:
            return sample_kin_trials(tree, count, sampling.seed, triplets=False)
        return sample_paper_pairs(tree, count, sampling.seed)
