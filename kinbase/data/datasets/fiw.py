"""Families In the Wild, where `F0001/MID1/P00001_face0.jpg` is family, member, photo and face."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import override

from kinbase.data.datasets import Dataset, FaceRecord
from kinbase.data.datasets.generic import build_record, describe_by_depth, describe_path

_MEMBER_PATTERN = re.compile(r"(?<=[^/]/)MID\d+(?=/|$)", re.IGNORECASE)


class FiwDataset(Dataset):
    """Any tree in which members' directories are named `MID1`, `MID2` and so on."""

    name = "fiw"
    precedence = -1

    @override
    def recognises(self, paths: Sequence[str]) -> bool:
        return any(map(_MEMBER_PATTERN.search, paths))

    @override
    def describe(self, paths: Sequence[str]) -> list[FaceRecord]:
        return [describe_fiw_path(path) for path in paths]

    @override
    def describe_tree(self, root: Path, images: Sequence[str]) -> list[FaceRecord]:
        """A family with `MID` directories has no other members; others are read generically."""
        records = {image: describe_fiw_path(image) for image in images}
        family_directories = {face.family_folder for face in records.values() if face.member}
        other_images = [
            image
            for image, face in records.items()
            if not face.member
            and family_directories.isdisjoint(map(str, PurePosixPath(image).parents))
        ]
        family_depth = min((directory or "").count("/") for directory in family_directories)
        records |= {face.path: face for face in describe_by_depth(root, other_images, family_depth)}
        return list(records.values())


def describe_fiw_path(path: str) -> FaceRecord:
    """Return the record of `path`, which has a member only below a `MID` directory."""
    if match := _MEMBER_PATTERN.search(path):
        member_parts = path[: match.end()].split("/")
        return build_record(path, member_parts)._replace(member=match[0].upper())
    return describe_path(path)._replace(member=None)
