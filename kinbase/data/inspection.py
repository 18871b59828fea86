"""Summarise a directory of faces and its lists, and report every problem with them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from kinbase.concurrency import prefetch_map
from kinbase.constants import ALIGNED_SHAPES
from kinbase.data.face_table import FaceTable
from kinbase.data.images.manifest import read_no_face_names
from kinbase.data.relation_types import RELATION_TYPES, TRIPLET_TYPES
from kinbase.data.relations import Relations
from kinbase.data.table_sources import TableSource
from kinbase.data.tree import DatasetTree, Family
from kinbase.data.trials.lists import RetrievalList, TrialList
from kinbase.data.trials.reading import read_any_list
from kinbase.data.trials.resolving import resolve_paths
from kinbase.errors import KinbaseError, format_truncated_list
from kinbase.io.decoding import SUPPORTED_FORMATS, ImageSize
from kinbase.io.discovery import find_broken_links, is_image, is_unsupported_image, walk_files
from kinbase.io.images import hash_image, read_verified_size
from kinbase.progress import track_progress

_IMAGES_PER_BATCH = 256


class DirectorySummary(TypedDict):
    """Counts that describe a directory of faces."""

    images: int
    aligned: int  # images of a crop's size
    sizes: dict[str, int]  # images of each of the five most common sizes
    missed_faces: int
    families: int
    members: int
    relations: dict[str, int]  # pairs of members of each relation type


class ListSummary(TypedDict, total=False):
    """Counts that describe a list. Only pairs and triplets have `kin`, `types` and `families`."""

    path: str
    kind: str
    rows: int
    kin: int | None
    types: dict[str, int]
    families: int


@dataclass
class DatasetInspector:
    """Inspects a data set, and collects its findings instead of raising at the first.

    Attributes:
        root: The directory of faces.
        problems: Findings that would make a command fail.
        notes: Findings that would not.
    """

    root: Path
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def inspect_directory(self) -> DirectorySummary:
        """Read every image and relation matrix below `root`."""
        image_paths = self._find_images()
        no_face_names = sorted(self._try_call(read_no_face_names, self.root, image_paths) or ())
        self._add_note("Crops in which `align` found no face", no_face_names)
        tree = self._try_call(DatasetTree.from_images, self.root, image_paths)
        if tree is None:
            tree = DatasetTree(self.root, FaceTable(image_paths), [])
        size_counts = self._inspect_images(tree.faces)
        if tree.families:
            unassigned = sorted(tree.find_unassigned_images())
            self._add_note("Images of no member, or in a duplicated directory", unassigned)
        if len(tree.families) < 2:
            self.notes.append("Training needs two families or more, as F0001/MID1/photo.jpg.")
        common_sizes = size_counts.most_common(5)
        return {
            "images": len(image_paths),
            "aligned": sum(size_counts[shape] for shape in ALIGNED_SHAPES),
            "sizes": {f"{width}×{height}": count for (width, height), count in common_sizes},
            "missed_faces": len(no_face_names),
            "families": len(tree.families),
            "members": sum(len(family.members) for family in tree.families),
            "relations": self._inspect_relations(tree),
        }

    def inspect_list(self, source: TableSource) -> ListSummary:
        """Read a list of any kind, and check its paths against `root`."""
        parsed_list = self._try_call(read_any_list, source)
        if parsed_list is None:
            return {"path": str(source), "kind": "unreadable", "rows": 0}
        if isinstance(parsed_list, RetrievalList):
            self._try_call(resolve_paths, self.root, parsed_list.paths, parsed_list.source)
            return {"path": str(source), "kind": "probes or gallery", "rows": len(parsed_list)}
        self._inspect_trial_paths(parsed_list)
        self._inspect_trial_types(parsed_list)
        self._inspect_trial_labels(parsed_list)
        return _summarize_trials(parsed_list)

    def _try_call[**P, T](
        self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """Return the function's result, or record its error as a problem and return None."""
        try:
            return function(*args, **kwargs)
        except (KinbaseError, OSError) as error:
            self.problems.append(str(error))
            return None

    def _add_note(self, description: str, items: Sequence[object], limit: int = 5) -> None:
        """Add a note with the count of `items` and the first `limit` of them, if there are any."""
        if items:
            examples = format_truncated_list(items, limit)
            self.notes.append(f"{description} ({len(items):,}): {examples}.")

    def _find_images(self) -> list[str]:
        file_paths = sorted(walk_files(self.root))
        unsupported_paths = list(filter(is_unsupported_image, file_paths))
        self._add_note(f"Skipped images that are not {SUPPORTED_FORMATS}", unsupported_paths)
        for path in find_broken_links(self.root, file_paths):
            self.problems.append(f"{self.root / path} is a broken link.")
        image_paths = list(filter(is_image, file_paths))
        if not image_paths:
            self.problems.append(f"{self.root} contains no images ({SUPPORTED_FORMATS}).")
        return image_paths

    def _inspect_images(self, faces: FaceTable) -> Counter[ImageSize]:
        """Decode and hash every image, and return the number of images of each size."""

        def read_size_and_hash(path: str) -> tuple[ImageSize, str]:
            return read_verified_size(self.root / path), hash_image(self.root / path)

        def read_batch(paths: Sequence[str]) -> dict[str, tuple[ImageSize, str] | None]:
            return {path: self._try_call(read_size_and_hash, path) for path in paths}

        size_counts: Counter[ImageSize] = Counter()
        paths_by_hash: dict[str, list[str]] = defaultdict(list)
        problem_count = len(self.problems)
        with track_progress("Checking", len(faces)) as advance:
            for batch in prefetch_map(read_batch, itertools.batched(faces, _IMAGES_PER_BATCH)):
                for path, size_and_hash in batch.items():
                    if size_and_hash is not None:
                        size, image_hash = size_and_hash
                        size_counts[size] += 1
                        paths_by_hash[image_hash].append(path)
                advance(len(batch))
        # The threads append their problems in a nondeterministic order.
        self.problems[problem_count:] = sorted(self.problems[problem_count:])
        shared_images = [
            " = ".join(paths)
            for paths in paths_by_hash.values()
            if len({(faces[path].family, faces[path].member) for path in paths}) > 1
        ]
        self._add_note("One image under several members", shared_images)
        return size_counts

    def _inspect_relations(self, tree: DatasetTree) -> dict[str, int]:
        """Return, for each relation type, the number of pairs whose members both have images."""
        type_counts: Counter[str] = Counter()
        families_without_relations = []
        findings: dict[str, list[str]] = defaultdict(list)
        for family in tree.families:
            relations = self._try_call(tree.read_family_relations, family)
            if relations is None:
                families_without_relations.append(family.name)
                continue
            type_counts.update(
                relation_type
                for first, second, relation_type in relations.list_typed_pairs()
                if first in family.members and second in family.members
            )
            for description, members in _find_relation_issues(family, relations).items():
                findings[description] += [f"{family.name}/{member}" for member in members]
        self._add_note("Families without a readable mid.csv", families_without_relations)
        for description, members in findings.items():
            self._add_note(description, members)
        return dict(sorted(type_counts.items()))

    def _inspect_trial_paths(self, trial_list: TrialList) -> None:
        source = trial_list.source
        paths = trial_list.get_paths()
        images_by_path = self._try_call(resolve_paths, self.root, paths, source, allow_empty=True)
        empty_members = [path for path, images in (images_by_path or {}).items() if not images]
        self._add_note(f"{source}: members without images", empty_members)
        repeated_rows = [
            "+".join(entry)
            for entry, count in Counter(trial_list.entries).items()
            for _ in range(count - 1)
        ]
        self._add_note(f"{source}: repeated rows", repeated_rows, limit=1)
        same_photo_entries = filter(trial_list.faces.is_from_same_photo, trial_list.entries)
        same_photo_rows = ["+".join(entry) for entry in same_photo_entries]
        self._add_note(f"{source}: rows from one photo", same_photo_rows, limit=1)

    def _inspect_trial_types(self, trial_list: TrialList) -> None:
        if trial_list.types is None:
            return
        unknown_types = set(trial_list.types.tolist()) - {"", *RELATION_TYPES, *TRIPLET_TYPES}
        self._add_note(
            f"{trial_list.source}: types that are not RFIW's, and get the overall threshold",
            sorted(unknown_types),
        )

    def _inspect_trial_labels(self, trial_list: TrialList) -> None:
        source = trial_list.source
        labels = self._try_call(trial_list.get_labels)
        if labels is None:
            return
        if labels.min() == labels.max():
            self.notes.append(f"{source} has only one class: it cannot validate or calibrate.")
        faces = trial_list.faces
        cross_family_rows = [
            "+".join(entry)
            for entry, is_kin in zip(trial_list.entries, labels, strict=True)
            if is_kin and faces[entry[0]].family != faces[entry[-1]].family
        ]
        self._add_note(f"{source}: kin from two families", cross_family_rows, limit=1)


def _find_relation_issues(family: Family, relations: Relations) -> dict[str, list[str]]:
    """Return the members, or pairs of members, that each kind of note applies to."""
    members_with_images = set(family.members)
    without_gender = (relations.members & members_with_images) - relations.genders.keys()
    conflicts = [f"{first} and {second}" for first, second in relations.conflicts if first < second]
    return {
        "Members without a row in mid.csv": sorted(members_with_images - relations.members),
        "Members in mid.csv without images": sorted(relations.members - members_with_images),
        "Members without typed pairs, since mid.csv has no gender M or F": sorted(without_gender),
        "Relations skipped, since their two cells disagree": conflicts,
    }


def _summarize_trials(trial_list: TrialList) -> ListSummary:
    return {
        "path": trial_list.source,
        "kind": "pairs" if len(trial_list.path_columns) == 2 else "triplets",
        "rows": len(trial_list),
        "kin": None if trial_list.labels is None else int(trial_list.labels.sum()),
        "types": {} if trial_list.types is None else dict(Counter(trial_list.types.tolist())),
        "families": len(trial_list.faces.get_families()),
    }
