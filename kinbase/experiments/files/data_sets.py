"""Turn a data set of an experiment file into a protocol, with hashes of all that it reads."""

from dataclasses import dataclass
from pathlib import Path

from kinbase.data.images.collection import ImageCollection
from kinbase.data.images.hashing import hash_images
from kinbase.data.relations import is_relations_file, read_relations
from kinbase.data.sampling.kin_trials import sample_kin_trials
from kinbase.data.sampling.paper_pairs import sample_paper_pairs
from kinbase.data.tree import read_dataset_tree
from kinbase.data.trials.lists import Task, TrialList
from kinbase.data.trials.reading import read_pairs, read_retrieval_list, read_triplets
from kinbase.data.trials.resolving import resolve_labeled_trials, resolve_trials
from kinbase.errors import InsufficientDataError, LeakageError
from kinbase.experiments.files.schema import DataSpec
from kinbase.experiments.protocols import (
    Protocol,
    TrainingData,
    TrialLists,
    build_cross_fitting_protocol,
    build_fold_protocol,
    build_hold_out_protocol,
    read_standard_protocol,
)
from kinbase.io.discovery import is_image, walk_files
from kinbase.io.hashing import compute_fingerprint, hash_files
from kinbase.tracks import Sampling
from kinbase.tracks.search import SearchTrack

# FIW itself repeats a few images across families, so this fraction of test images may be shared.
_MAX_SHARED_IMAGE_FRACTION = 0.05


@dataclass(frozen=True)
class ExperimentData:
    """A protocol, and the content hash of its "training", "validation" and "test" data."""

    protocol: Protocol
    hashes: dict[str, str]


def read_experiment_data(spec: DataSpec, root: Path, use_cache: bool) -> ExperimentData:
    """Read and check every list of `spec`, whose paths start from `root`, and hash every image."""
    protocol = _read_protocol(spec, root)
    validation_lists = [
        trials
        for split in protocol.splits
        for trials in (*split.validation_lists.values(), *split.fitting_lists.values())
    ]
    validation_paths = {path for trials in validation_lists for path in trials.get_paths()}
    test_paths = set(protocol.list_test_images())
    test_texts = [trials.to_csv() for trials in protocol.test_lists.values()]
    if search := protocol.search:
        test_texts += [search.probes.to_csv(), search.gallery.to_csv()]
    validation_images = _hash_images(protocol.validation_root, validation_paths, use_cache)
    test_images = _hash_images(protocol.test_root, test_paths, use_cache)
    if spec.test:
        _check_test_is_held_out(protocol, validation_images, test_images)
    trainings = dict.fromkeys(split.training for split in protocol.splits if split.training)
    validation_texts = [trials.to_csv() for trials in validation_lists]
    hashes = {
        "training": compute_fingerprint([_hash_training(data, use_cache) for data in trainings]),
        "validation": compute_fingerprint(validation_texts, validation_images),
        "test": compute_fingerprint(test_texts, test_images, protocol.is_standard),
    }
    return ExperimentData(protocol, hashes)


def _read_protocol(spec: DataSpec, root: Path) -> Protocol:
    paths = {key: root / Path(value).expanduser() for key, value in spec if isinstance(value, str)}
    if "dataset" in paths:
        return read_standard_protocol(paths["dataset"])
    if "faces" in paths:
        trials = read_pairs(paths["pairs"]) if spec.pairs else read_triplets(paths["triplets"])
        return build_fold_protocol(paths["faces"], trials, spec.restricted)
    training = None
    if "train" in paths:
        training_pairs = read_pairs(paths["train_pairs"]) if spec.train_pairs else None
        families = _select_families(paths["train"], spec.train_families)
        training = TrainingData(paths["train"], training_pairs, families)
    validation_lists = _read_lists(paths, "val")
    if "pairs" not in validation_lists:
        validation_lists = {"pairs": _sample_pairs(paths["val"]), **validation_lists}
    if "test" not in paths:
        search = _read_search(paths, "val")
        return build_cross_fitting_protocol(training, paths["val"], validation_lists, search)
    return build_hold_out_protocol(
        training,
        paths["val"],
        validation_lists,
        paths["test"],
        _read_lists(paths, "test"),
        _read_search(paths, "test"),
    )


def _select_families(root: Path, count: int | None) -> set[str] | None:
    """Return the first `count` family names below `root`, or None for all."""
    if count is None:
        return None
    families = read_dataset_tree(root).families
    if count > len(families):
        raise InsufficientDataError(
            f"`train_families` is {count:,}, but {root} has {len(families):,}: lower it."
        )
    return {family.name for family in families[:count]}


def _read_lists(paths: dict[str, Path], split: str) -> TrialLists:
    trial_lists: dict[Task, TrialList] = {}
    if path := paths.get(f"{split}_pairs"):
        trial_lists["pairs"] = read_pairs(path)
    if path := paths.get(f"{split}_triplets"):
        trial_lists["triplets"] = read_triplets(path)
    return {
        task: resolve_labeled_trials(paths[split], trials).trial_list
        for task, trials in trial_lists.items()
    }


def _read_search(paths: dict[str, Path], split: str) -> SearchTrack | None:
    if f"{split}_probes" not in paths:
        return None
    probes = read_retrieval_list(paths[f"{split}_probes"])
    return SearchTrack(probes, read_retrieval_list(paths[f"{split}_gallery"]))


def _sample_pairs(root: Path) -> TrialList:
    """Sample typed blood relatives if `mid.csv` files name them, and otherwise as in the paper."""
    tree = read_dataset_tree(root)
    if any(read_relations(family.directory) for family in tree.families):
        return sample_kin_trials(tree, Sampling.count, Sampling.seed, triplets=False)
    return sample_paper_pairs(tree, Sampling.count, Sampling.seed)


def _hash_images(root: Path, paths: set[str], use_cache: bool) -> dict[str, str]:
    """Return each image's content hash, which is empty for a crop in which no face was found."""
    collection = ImageCollection.from_directory(root, sorted(paths))
    hashes = hash_images(collection, use_cache).hashes
    return {
        path: "" if path in collection.no_face_names else content_hash
        for path, content_hash in zip(collection.names, hashes, strict=True)
    }


def _hash_training(data: TrainingData, use_cache: bool) -> str:
    if data.pairs is not None:
        paths = set(resolve_trials(data.root, data.pairs).image_paths)
        return compute_fingerprint(data.pairs.to_csv(), _hash_images(data.root, paths, use_cache))
    names = set(walk_files(data.root))
    image_hashes = _hash_images(data.root, set(filter(is_image, names)), use_cache)
    relation_hashes = {
        name: hash_files(data.root / name)
        for name in names
        if is_relations_file(name.rpartition("/")[2])
    }
    return compute_fingerprint(sorted(data.families or ()), image_hashes, relation_hashes)


def _check_test_is_held_out(
    protocol: Protocol, validation_images: dict[str, str], test_images: dict[str, str]
) -> None:
    """Raise `LeakageError` if the test data has the validation data's images or families."""
    validation_hashes = set(validation_images.values()) - {""}
    shared_count = sum(image_hash in validation_hashes for image_hash in test_images.values())
    has_shared_families = protocol.test_root.samefile(protocol.validation_root) and any(
        len(test_trials.faces.get_families() & trials.faces.get_families()) > 1
        for trials in protocol.splits[0].validation_lists.values()
        for test_trials in protocol.test_lists.values()
    )
    if has_shared_families or shared_count > _MAX_SHARED_IMAGE_FRACTION * len(test_images):
        raise LeakageError(
            f"The test lists in {protocol.test_root} have faces of the validation families, which "
            "select the models: remove the `test` keys, to cross-fit on validation instead."
        )
