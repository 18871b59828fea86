"""The default data set: any `family/member/image` tree, and paths that identify nobody."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import override

from kinbase.data.datasets import Dataset, FaceRecord
from kinbase.data.relations import is_relations_file
from kinbase.errors import DatasetError
from kinbase.io.discovery import is_image

_PHOTO_ID_PATTERN = re.compile(r"P\d+(?=_)", re.IGNORECASE)
_YEAR_PATTERN = re.compile(r"(19|20)\d\d(?!\d)")
_PERSON_PATTERN = re.compile(
    r"(m|p|member|person)[ _-]?\d+|(grand)?(dad|mum|mom|ma|pa|father|mother|parent|son|daughter|"
    r"child|kid|brother|sister|wife|husband|uncle|aunt)[ _-]?\d*",
    re.IGNORECASE,
)
# The end of a directory name that describes a split or a version of a data set, not a family.
_SPLIT_PATTERN = re.compile(
    r"(?<![^\W\d_])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|fold|split|images|imgs|faces|"
    r"crops|cropped|aligned|raw|source|originals?|data(set)?)([ _-]?(set|\d+))?$",
    re.IGNORECASE,
)
# A directory that holds many people with one role or relation type, not a member.
_CATEGORY_PATTERN = re.compile(
    r"(parents|children|kids|fathers|mothers|sons|daughters|siblings|brothers|sisters)|"
    r"(father|mother|parent)[ _-](son|dau|daughter|child)|fm[ _-]?(d|s|sd)|[fm]-[ds]",
    re.IGNORECASE,
)
# A file name that is a role, with an optional family number before it: `father`, `012_F`.
_ROLE_FILE_PATTERN = re.compile(
    r"(.*\d[ _-]?)?(?P<role>father|mother|dad|mum|mom|parent|son|daughter|child|(?<=\d[_-])[fmsd])"
    r"[ _-]?\d*\.\w+",
    re.IGNORECASE,
)


class GenericDataset(Dataset):
    """Infers families and members from the directory structure. It recognises any paths."""

    name = "folders"
    precedence = -2
    certain = False

    @override
    def recognises(self, paths: Sequence[str]) -> bool:
        return True

    @override
    def describe(self, paths: Sequence[str]) -> list[FaceRecord]:
        return [describe_path(path) for path in paths]

    @override
    def describe_tree(self, root: Path, images: Sequence[str]) -> list[FaceRecord]:
        records = describe_by_depth(root, images)
        _check_one_person_per_member(root, records)
        return records


def describe_path(path: str) -> FaceRecord:
    """Take a path's last two directories as family and member, ignoring a dated subdirectory."""
    directories = path.split("/")[:-1] if is_image(path) else path.split("/")
    if len(directories) > 2 and _YEAR_PATTERN.match(directories[-1]):
        directories.pop()
    if len(directories) < 2:
        return FaceRecord(path, photo=_parse_photo_id(path))
    return _describe_member_path(path, directories)


def describe_by_depth(root: Path, images: Sequence[str], depth: int = 0) -> list[FaceRecord]:
    """Return a record for each image, descending through collections of families.

    Args:
        root: The directory that `images` are relative to.
        images: Relative POSIX paths.
        depth: The index of the path component that is a family or a collection of families.

    Raises:
        DatasetError: A directory could be either a family or a collection.
    """
    images_by_directory: dict[str, list[str]] = defaultdict(list)
    for image in images:
        parent_parts = image.split("/")[:-1]
        images_by_directory["/".join(parent_parts[: depth + 1])].append(image)
    has_siblings = len(images_by_directory) > 1
    records: dict[str, FaceRecord] = {}
    for directory, directory_images in images_by_directory.items():
        subpaths = [image.split("/")[depth + 1 : -1] for image in directory_images]
        is_at_depth = directory.count("/") == depth
        if is_at_depth and _is_family_collection(root / directory, subpaths, has_siblings):
            nested_records = describe_by_depth(root, directory_images, depth + 1)
            records |= {face.path: face for face in nested_records}
            continue
        for image, subpath in zip(directory_images, subpaths, strict=True):
            member_parts = image.split("/")[: depth + 2]
            records[image] = (
                _describe_member_path(image, member_parts) if subpath else FaceRecord(image)
            )
    return [records[image] for image in images]


def build_record(path: str, member_parts: list[str]) -> FaceRecord:
    """Return the record of `path`, whose member's directory has the components `member_parts`."""
    return FaceRecord(
        path,
        family=member_parts[-2].upper(),
        member=member_parts[-1],
        photo=_parse_photo_id(path),
        family_folder="/".join(member_parts[:-1]),
        member_folder="/".join(member_parts),
    )


def _describe_member_path(path: str, member_parts: list[str]) -> FaceRecord:
    """Like `build_record`, but name nobody if the directories are evidently something else."""
    family, member = member_parts[-2:]
    if _SPLIT_PATTERN.search(family) or _CATEGORY_PATTERN.fullmatch(member):
        return FaceRecord(path, photo=_parse_photo_id(path))
    return build_record(path, member_parts)


def _check_one_person_per_member(root: Path, records: list[FaceRecord]) -> None:
    """Raise DatasetError if the files in a member's directory are named after different roles."""
    roles_by_directory: dict[str, set[str | None]] = defaultdict(set)
    for face in records:
        if face.member_folder and not _PERSON_PATTERN.fullmatch(face.member or ""):
            match = _ROLE_FILE_PATTERN.fullmatch(face.path.rpartition("/")[2])
            roles_by_directory[face.member_folder].add(match["role"].lower() if match else None)
    for directory, roles in roles_by_directory.items():
        if len(roles) > 1 and None not in roles:
            raise DatasetError(
                f"The file names in {root / directory} are of several people: give each person a "
                "directory, as in FAMILY/MEMBER/photo.jpg."
            )


def _is_family_collection(directory: Path, subpaths: list[list[str]], has_siblings: bool) -> bool:
    """Distinguish a collection of families from a family whose members have subdirectories.

    Args:
        directory: The directory to classify.
        subpaths: For each image below it, the names of the directories in between.
        has_siblings: Whether there are images outside `directory` too.
    """
    nested_subpaths = [parts for parts in subpaths if len(parts) > 1]
    if not nested_subpaths or _has_relations_file(directory):
        return False
    child_names = {parts[0] for parts in nested_subpaths}
    grandchild_names = {parts[1] for parts in nested_subpaths}
    if any(_has_relations_file(directory / name) for name in child_names):
        return True
    if all(map(_YEAR_PATTERN.match, grandchild_names)):
        return False
    if all(map(_PERSON_PATTERN.fullmatch, child_names)):
        return False
    if not has_siblings or all(map(_PERSON_PATTERN.fullmatch, grandchild_names)):
        return True
    if any(len(parts) == 1 for parts in subpaths):
        return False
    example_parts = nested_subpaths[0]
    raise DatasetError(
        f"In {directory.joinpath(*example_parts)}, the family could be {directory.name} or "
        f"{example_parts[0]}: arrange images as FAMILY/MEMBER/photo.jpg, or name the members' "
        "directories MID1, MID2 and so on."
    )


def _has_relations_file(directory: Path) -> bool:
    return any(map(is_relations_file, os.listdir(directory)))


def _parse_photo_id(path: str) -> str | None:
    """Return the photo ID that starts FIW's file names, which survives copying to other trees."""
    match = _PHOTO_ID_PATTERN.match(path.rpartition("/")[2])
    return match[0].upper() if match else None
