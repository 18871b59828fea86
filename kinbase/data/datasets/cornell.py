"""Cornell KinFace, where `Parents/Parent_007.jpg` is the parent of `Children/Child_007.jpg`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import override

from kinbase.data.datasets import Dataset, FaceRecord
from kinbase.data.datasets.contiguous_folds import build_protocol_rows, select_one_copy
from kinbase.io.tables import Row

_IMAGE_PATTERN = re.compile(
    r"(?:^|/)(?:parents|children)/(?P<role>parent|child)_(?P<family>\d{3})\.\w+$", re.IGNORECASE
)


class CornellDataset(Dataset):
    """Parent-child pairs without relation types. The download has neither folds nor negatives."""

    name = "cornell"
    caveat = (
        "Cornell KinFace has no official folds or negatives, so papers' figures are on other rows. "
        "Kin pairs that are cut from one photo overstate kinship recognition."
    )

    @override
    def recognises(self, paths: Sequence[str]) -> bool:
        return any(map(_IMAGE_PATTERN.search, paths))

    @override
    def describe(self, paths: Sequence[str]) -> list[FaceRecord]:
        return [FaceRecord(path) for path in paths]

    @override
    def read_protocol(self, root: Path, images: Sequence[str]) -> list[Row]:
        matches = filter(None, map(_IMAGE_PATTERN.search, images))
        path_by_person = select_one_copy(
            root, [((match["family"], match["role"].lower()), match.string) for match in matches]
        )
        families = sorted({family for family, _ in path_by_person})
        people = [[(family, "parent"), (family, "child")] for family in families]
        return build_protocol_rows(root, ("p1", "p2"), {"": people}, path_by_person)
