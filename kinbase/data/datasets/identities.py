"""Face recognition data sets, such as CASIA-WebFace, which have one directory for each person."""

from collections.abc import Sequence
from typing import override

from kinbase.data.datasets import Dataset, FaceRecord


class IdentityDataset(Dataset):
    """Treats each directory as a family with a single member."""

    name = "identities"

    @override
    def recognises(self, paths: Sequence[str]) -> bool:
        return False  # every tree fits this layout, so a recipe must request it explicitly

    @override
    def describe(self, paths: Sequence[str]) -> list[FaceRecord]:
        return [_describe_identity_path(path) for path in paths]


def _describe_identity_path(path: str) -> FaceRecord:
    directory = path.rpartition("/")[0]
    return FaceRecord(
        path, family=directory, member=directory, family_folder=directory, member_folder=directory
    )
