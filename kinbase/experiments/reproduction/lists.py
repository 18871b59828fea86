"""The lists on which the paper's figure and tables are measured."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kinbase.data.relations import read_relations
from kinbase.data.sampling.kin_trials import sample_kin_trials
from kinbase.data.sampling.paper_pairs import sample_paper_pairs
from kinbase.data.sampling.retrieval_lists import sample_retrieval_lists
from kinbase.data.table_sources import ListLike
from kinbase.data.tree import read_dataset_tree
from kinbase.data.trials.lists import TrialList
from kinbase.data.trials.reading import read_pairs, read_retrieval_list
from kinbase.data.trials.resolving import resolve_labeled_trials
from kinbase.errors import ArgumentError, TableError, format_option
from kinbase.io.paths import PathLike
from kinbase.leakage.overlap import check_no_training_families
from kinbase.tracks.search import SearchTrack


def read_held_out_pairs(root: Path, pairs: ListLike, training_families: set[str]) -> TrialList:
    """Read labelled pairs of images, and check that they hold none of `training_families`.

    All directories are of one data set, so family names reveal an overlap before any training.
    """
    trial_list = resolve_labeled_trials(root, read_pairs(pairs)).trial_list
    families = trial_list.faces.get_families()
    check_no_training_families(training_families, families, trial_list.source)
    return trial_list


@dataclass(frozen=True)
class TestLists:
    """The optional test data: a directory of faces, with lists for Table I, Table II or both."""

    root: Path | None = None
    pairs: TrialList | None = None
    search_track: SearchTrack | None = None

    @classmethod
    def read(
        cls,
        faces: PathLike | None,
        pairs: ListLike | None,
        probes: ListLike | None,
        gallery: ListLike | None,
        training_families: set[str],
    ) -> Self:
        """Read the lists, and check that their images exist and are of no training family."""
        _check_test_arguments(
            has_faces=bool(faces),
            has_pairs=pairs is not None,
            has_probes=probes is not None,
            has_gallery=gallery is not None,
        )
        if not faces:
            return cls()
        root = Path(faces)
        search_track = None
        if probes is not None and gallery is not None:
            search_track = SearchTrack(read_retrieval_list(probes), read_retrieval_list(gallery))
            for items in (search_track.probes, search_track.gallery):
                families = set(items.require_families().tolist())
                check_no_training_families(training_families, families, items.source)
            search_track.locate(root)  # raises if an image is missing
        test_pairs = None if pairs is None else read_held_out_pairs(root, pairs, training_families)
        return cls(root, test_pairs, search_track)


def _check_test_arguments(
    *, has_faces: bool, has_pairs: bool, has_probes: bool, has_gallery: bool
) -> None:
    search_options = f"{format_option('test_probes')} and {format_option('test_gallery')}"
    if has_probes != has_gallery:
        raise ArgumentError(f"{search_options} must be passed together.")
    has_lists = has_pairs or has_probes
    if has_faces and not has_lists:
        raise ArgumentError(
            f"{format_option('test')} needs {format_option('test_pairs')}, or {search_options}."
        )
    if has_lists and not has_faces:
        raise ArgumentError(f"The test lists need their directory as {format_option('test')}.")


@dataclass(frozen=True)
class PaperLists:
    """All evaluation lists of a reproduction.

    Attributes:
        val_root: The directory of aligned validation faces.
        sampled_pairs: Validation pairs from the paper's sampler, which have no relation types.
        typed_pairs: Validation pairs with relation types; None if no relations are known.
        search_track: Validation probes and their gallery.
        test: The test data, which replaces validation data in the tables.
    """

    val_root: Path
    sampled_pairs: TrialList
    typed_pairs: TrialList | None
    search_track: SearchTrack
    test: TestLists

    @classmethod
    def sample(
        cls,
        val_root: Path,
        typed_pairs: TrialList | None,
        test: TestLists,
        pair_count: int,
        seed: int,
    ) -> Self:
        """Sample the validation lists. Without `typed_pairs`, those come from `mid.csv` files."""
        if typed_pairs and typed_pairs.types is None:
            raise TableError(f"{typed_pairs.source} has no `ptype` column, which Table I needs.")
        tree = read_dataset_tree(val_root)
        if typed_pairs is None and any(
            read_relations(family.directory) for family in tree.families
        ):
            typed_pairs = sample_kin_trials(tree, pair_count, seed, triplets=False)
        sampled_pairs = sample_paper_pairs(tree, pair_count, seed)
        probes, gallery = sample_retrieval_lists(tree, seed, kin=False)
        return cls(val_root, sampled_pairs, typed_pairs, SearchTrack(probes, gallery), test)
