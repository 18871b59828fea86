"""Resolve the paths in a list to image files."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kinbase.constants import MAX_ROWS
from kinbase.data.datasets import list_datasets
from kinbase.data.trials.listings import Listing, open_listing
from kinbase.data.trials.lists import TrialList, encode_entries
from kinbase.errors import DatasetError, LimitExceededError, format_truncated_list
from kinbase.io.discovery import is_image
from kinbase.progress import logger

_MAX_MISSING_DEPTH = 2  # the number of leading directories that a list's paths may lack
_PROBE_PATH_COUNT = 4  # a prefix rewrite is tried on about this many paths before all of them


@dataclass(frozen=True)
class ResolvedTrials:
    """Trials in which every path is an existing image.

    Attributes:
        trial_list: The trials, with members expanded to their images.
        image_paths: The distinct image paths, sorted.
        image_indices: `trial_list.entries` as indices into `image_paths`.
        skipped_member_count: The number of listed members that have no images.
    """

    trial_list: TrialList
    image_paths: list[str]
    image_indices: np.ndarray
    skipped_member_count: int


class _PrefixRewrite(NamedTuple):
    """Replaces the first `strip_count` directories of a path with `prefix`."""

    strip_count: int
    prefix: str

    def apply(self, path: str) -> str:
        return self.prefix + path.split("/", self.strip_count)[-1]


def resolve_paths(
    root: Path, paths: list[str], source: str, allow_empty: bool = False
) -> dict[str, list[str]]:
    """Map each listed path to its images: the file itself, or all images in that directory.

    If none of the paths exists, the leading directories that they share are rewritten to fit the
    tree, provided that the result is unambiguous.

    Args:
        root: A directory, or an embeddings file. The returned images are relative to it.
        paths: Relative POSIX paths of images or of members' directories.
        source: The list's name, for messages.
        allow_empty: Whether a member without images maps to an empty list instead of failing.

    Raises:
        DatasetError: A path is missing, or the paths fit several subdirectories.
    """
    listing = open_listing(root)
    prefixes = listing.find_nested_roots()
    innermost_root = prefixes[-1]
    prefixes += [
        f"{innermost_root}{dataset.image_folder}/"
        for dataset in list_datasets()
        if dataset.image_folder
    ]
    images_by_path = {path: _find_under_prefixes(listing, path, prefixes) for path in paths}
    missing_paths = _list_missing_paths(images_by_path, allow_empty)
    if not missing_paths:
        return images_by_path
    if not any(images_by_path.values()):
        matches = _resolve_with_rewrites(listing, list(images_by_path), allow_empty)
        if len(matches) > 1:
            directories = sorted(str(root / prefix) for prefix, _ in matches)
            raise DatasetError(
                f"The paths in {source} fit each of {format_truncated_list(directories)}: give "
                "the intended directory."
            )
        if matches:
            _, images_by_path = matches[0]
            return images_by_path
    raise DatasetError(
        f"{source} lists paths that are missing from {root}: "
        f"{format_truncated_list(missing_paths)}. Check the directory or the list."
    )


def resolve_trials(root: Path, trial_list: TrialList) -> ResolvedTrials:
    """Expand each trial of members to all combinations of their images, as FIW's protocol does.

    A trial is dropped, with a warning, if one of its members has no images.
    """
    source = trial_list.source
    paths = trial_list.get_paths()
    images_by_path = resolve_paths(root, paths, source, allow_empty=True)
    empty_members = [path for path, images in images_by_path.items() if not images]
    if empty_members:
        logger.warning(
            "Skipped %d listed members without images: %s.",
            len(empty_members),
            format_truncated_list(empty_members),
        )
    image_counts = np.array([len(images_by_path[path]) for path in paths])
    combination_counts = image_counts[trial_list.path_indices].prod(axis=1)
    trial_count = combination_counts.sum()
    if trial_count <= 0:
        raise DatasetError(f"No row of {source} has images in {root} for all its members.")
    if trial_count > MAX_ROWS:
        raise LimitExceededError(
            f"{source} expands to {trial_count:,} trials of images in {root}; at most "
            f"{MAX_ROWS:,} are supported."
        )
    if all(images == [path] for path, images in images_by_path.items()):
        return ResolvedTrials(trial_list, paths, trial_list.path_indices, skipped_member_count=0)
    entries = [
        combination
        for entry in trial_list.entries
        for combination in itertools.product(*map(images_by_path.__getitem__, entry))
    ]
    original_rows = np.repeat(np.arange(len(trial_list)), combination_counts)
    image_paths = sorted({image for images in images_by_path.values() for image in images})
    return ResolvedTrials(
        trial_list=replace(trial_list.take(original_rows), entries=entries),
        image_paths=image_paths,
        image_indices=encode_entries(entries, image_paths),
        skipped_member_count=len(empty_members),
    )


def resolve_labeled_trials(root: Path, trial_list: TrialList) -> ResolvedTrials:
    """Like `resolve_trials`, but require both kin and non-kin before and after resolving."""
    trial_list.require_labels()
    resolved = resolve_trials(root, trial_list)
    resolved.trial_list.require_labels()
    return resolved


def _find_under_prefixes(listing: Listing, path: str, prefixes: list[str]) -> list[str]:
    for prefix in prefixes:
        if images := listing.find_images(prefix + path):
            return images
    return []


def _list_missing_paths(images_by_path: dict[str, list[str]], allow_empty: bool) -> list[str]:
    empty_paths = [path for path, images in images_by_path.items() if not images]
    if allow_empty and len(empty_paths) < len(images_by_path):
        return [path for path in empty_paths if is_image(path)]
    return empty_paths


def _resolve_with_rewrites(
    listing: Listing, paths: list[str], allow_empty: bool
) -> list[tuple[str, dict[str, list[str]]]]:
    """Return each distinct way to resolve all `paths`, with the first prefix that achieves it."""
    matches: list[tuple[str, dict[str, list[str]]]] = []
    for rewrite in _generate_prefix_rewrites(listing, paths):
        images_by_path = {path: listing.find_images(rewrite.apply(path)) for path in paths}
        is_new = all(images_by_path != earlier for _, earlier in matches)
        if is_new and not _list_missing_paths(images_by_path, allow_empty):
            matches.append((rewrite.prefix, images_by_path))
    return matches


def _generate_prefix_rewrites(listing: Listing, paths: list[str]) -> Iterator[_PrefixRewrite]:
    """Yield the rewrites under which at least one of a few sampled `paths` exists."""
    names_by_depth = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared_levels = itertools.takewhile(lambda names: len(set(names)) == 1, names_by_depth)
    shared_depth = len(list(shared_levels))
    prefixes = listing.find_nested_roots()
    directories = prefixes[-1:]
    for _ in range(_MAX_MISSING_DEPTH):
        directories = [
            child for parent in directories for child in listing.list_subdirectories(parent)
        ]
        prefixes += directories
    probe_paths = paths[:: max(1, len(paths) // _PROBE_PATH_COUNT)]
    for strip_count, prefix in itertools.product(range(shared_depth + 1), prefixes):
        rewrite = _PrefixRewrite(strip_count, prefix)
        if any(listing.find_images(rewrite.apply(path)) for path in probe_paths):
            yield rewrite
