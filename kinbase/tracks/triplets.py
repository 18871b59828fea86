"""RFIW's track 2, tri-subject verification: is this the child of these two parents?"""

from collections.abc import Sequence
from typing import override

from kinbase.data.sampling.kin_trials import sample_kin_trials
from kinbase.data.table_sources import TableSource
from kinbase.data.tree import DatasetTree
from kinbase.data.trials.lists import TrialList
from kinbase.data.trials.reading import read_triplets
from kinbase.tracks import Sampling, Track, TrackOptions
from kinbase.tracks.comparisons import ComparisonTrack


class TripletTrack(ComparisonTrack):
    """Classifies (father, mother, child) triplets as kin or non-kin."""

    name = "2"
    lists = ("triplets",)
    task = "triplets"

    @classmethod
    @override
    def read(cls, lists: Sequence[TableSource], options: TrackOptions) -> Track:
        return cls(read_triplets(lists[0], options.by), options)

    @classmethod
    @override
    def sample_rows(cls, tree: DatasetTree, count: int, sampling: Sampling) -> TrialList:
        return sample_kin_trials(tree, count, sampling.seed, triplets=True)
