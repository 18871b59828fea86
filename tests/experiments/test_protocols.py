"""The standard protocols of data sets, on empty files with the names of each download."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from kinbase.data.trials.lists import TrialList
from kinbase.errors import DatasetError, LeakageError
from kinbase.experiments.protocols import (
    build_cross_fitting_protocol,
    build_fold_protocol,
    read_standard_protocol,
)

TSKINFACE_FAMILY_COUNTS = {"FMD": 274, "FMS": 285, "FMSD": 228}


def create_files(paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def get_family(path):
    """Return a file's name without its role, for TSKinFace and KinFaceW."""
    return Path(path).stem[:-2]


def get_families(trial_list):
    return set(map(get_family, trial_list.get_paths()))


@pytest.fixture(scope="module")
def tskinface(tmp_path_factory):
    root = tmp_path_factory.mktemp("TSKinFace_Data")
    create_files([root / "TSKinFace_source/FMD/FMD-1.jpg"])
    for kind, count in TSKINFACE_FAMILY_COUNTS.items():
        directory = root / "TSKinFace_cropped" / kind
        names = (f"{kind}-{number}-{role}.jpg" for number in range(1, count + 1) for role in kind)
        create_files(directory / name for name in names)
    return read_standard_protocol(root)


@pytest.mark.parametrize(
    ("relation_type", "fold_ends"),
    [("fms", [102, 204, 306, 408, 513]), ("fmd", [100, 200, 300, 400, 502])],
)
def test_tskinface_folds_are_the_published_ranges(tskinface, relation_type, fold_ends):
    trials = tskinface.test_lists["triplets"]
    kin = trials.take(np.flatnonzero((trials.types == relation_type) & (trials.labels == 1)))
    for (father, _, _), fold in zip(kin.entries, kin.folds, strict=True):
        kind, number = get_family(father).split("-")
        offset = TSKINFACE_FAMILY_COUNTS[relation_type.upper()] if kind == "FMSD" else 0
        assert fold == 1 + np.searchsorted(fold_ends, offset + int(number))
    assert len(kin) == fold_ends[-1]


def test_tskinface_negative_gives_a_couple_another_child(tskinface):
    trials = tskinface.test_lists["triplets"]
    for (father, mother, child), label in zip(trials.entries, trials.labels, strict=True):
        assert get_family(father) == get_family(mother)
        assert (get_family(father) == get_family(child)) == label
    assert trials.labels.mean() == 0.5


def test_tskinface_family_in_two_folds_is_not_trained_on_while_tested(tskinface):
    for split in tskinface.splits:
        test_families = get_families(
            tskinface.test_lists["triplets"].take(*split.test_rows.values())
        )
        for trials in (split.training.pairs, *split.validation_lists.values()):
            assert test_families.isdisjoint(get_families(trials))


def create_cornell():
    for directory, role in (("Parents", "Parent"), ("Children", "Child")):
        directory = f"Cornell/KinshipVerification/{directory}"
        create_files(f"{directory}/{role}_{number:03}.jpg" for number in range(1, 144))


def test_cornell_has_five_balanced_folds():
    create_cornell()
    trials = read_standard_protocol(Path("Cornell")).test_lists["pairs"]
    assert [parent[-7:] == child[-7:] for parent, child in trials.entries] == list(trials.labels)
    assert Counter(trials.folds[trials.labels == 0].tolist()) == {1: 28, 2: 28, 3: 28, 4: 28, 5: 31}


def test_missing_image_of_a_download_is_named():
    create_cornell()
    Path("Cornell/KinshipVerification/Children/Child_007.jpg").unlink()
    with pytest.raises(DatasetError, match="no image of child in family 007"):
        read_standard_protocol(Path("Cornell"))


def test_kinfacew_trains_on_all_four_other_folds():
    rows = [
        [1 + number // 10, label, f"fd_{number:03}_1.jpg", f"fd_{number ^ (1 - label):03}_2.jpg"]
        for number in range(50)
        for label in (0, 1)
    ]
    create_files(f"KinFaceW-I/images/father-dau/{name}" for row in rows for name in row[2:])
    Path("KinFaceW-I/meta_data").mkdir()
    savemat("KinFaceW-I/meta_data/fd_pairs.mat", {"pairs": np.array(rows, object)})
    split = read_standard_protocol(Path("KinFaceW-I")).splits[2]
    training, validation = (
        {int(family[3:]) for family in get_families(trials)}
        for trials in (split.training.pairs, split.validation_lists["pairs"])
    )
    assert {1 + number // 10 for number in training} == {1, 2, 4, 5}
    assert sorted([*training, *validation]) == [*range(20), *range(30, 50)]
    assert len(validation) == 5


def test_flat_list_with_a_person_in_two_folds_is_rejected():
    entries = [("a.jpg", "b.jpg"), ("a.jpg", "c.jpg"), ("b.jpg", "d.jpg"), ("d.jpg", "e.jpg")]
    create_files(path for entry in entries for path in entry)
    labels = np.array([1, 0, 1, 0])
    trials = TrialList("flat.csv", entries, np.arange(4), labels, folds=np.array([1, 1, 2, 2]))
    with pytest.raises(LeakageError, match=r"flat\.csv has b\.jpg, d\.jpg in two folds"):
        build_fold_protocol(Path(), trials, restricted=False)


def test_cross_fitting_keeps_every_row_and_its_label():
    entries = [
        (f"F{family}/MID1/a.jpg", f"F{(family + offset) % 20}/MID2/b.jpg")
        for family in range(20)
        for offset in (0, 7)
    ]
    trials = TrialList("pairs.csv", entries, np.arange(40), np.tile([1, 0], 20))
    halves = build_cross_fitting_protocol(None, Path(), {"pairs": trials}, None).test_lists["pairs"]
    assert sorted(halves.index) == list(range(40))
    is_kin = [first.split("/")[0] == last.split("/")[0] for first, last in halves.entries]
    assert is_kin == list(halves.labels)
