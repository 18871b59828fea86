"""TSKinFace, where `FMD/FMD-7-M.jpg` is the mother of the seventh family with a daughter."""

import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import override

from kinbase.data.datasets import Dataset, FaceRecord
from kinbase.data.datasets.contiguous_folds import build_protocol_rows, select_one_copy
from kinbase.data.datasets.fiw import describe_fiw_path
from kinbase.data.relations import RelationCode, Relations
from kinbase.io.tables import Row

# A file without a role is the family's whole photo.
_IMAGE_PATTERN = re.compile(
    r"(?:^|/)(?P<family>FM(?:D|S|SD)[-_]\d+)(?:[-_](?P<role>[FMSD]))?\.\w+$", re.IGNORECASE
)
_GENDER_BY_ROLE = {"F": "m", "M": "f", "S": "m", "D": "f"}
_PARENT_ROLES = ("F", "M")
_CROPS_DIRECTORY = "tskinface_cropped/"


class TSKinFaceDataset(Dataset):
    """Parents with one or two children. File names give the family and the member's role."""

    name = "tskinface"
    caveat = (
        "Each of TSKinFace's families is cut from one photo and its non-kin never are, so shared "
        "lighting and colour give the answer away: these figures overstate kinship recognition."
    )

    @override
    def recognises(self, paths: Sequence[str]) -> bool:
        return any(map(_IMAGE_PATTERN.search, paths))

    @override
    def describe(self, paths: Sequence[str]) -> list[FaceRecord]:
        return [_describe_tskinface_path(path) for path in paths]

    @override
    def read_relations(self, directory: Path, members: Collection[str]) -> Relations | None:
        if not _GENDER_BY_ROLE.keys() >= set(members):
            return super().read_relations(directory, members)
        return Relations(
            codes={pair: _get_relation_code(*pair) for pair in itertools.permutations(members, 2)},
            genders={role: _GENDER_BY_ROLE[role] for role in members},
            members=set(members),
            conflicts=[],
        )

    @override
    def read_protocol(self, root: Path, images: Sequence[str]) -> list[Row]:
        """Number each type's families, those with two children last, and cut them into folds."""
        official_crops = [path for path in images if _CROPS_DIRECTORY in path.lower()]
        faces = [face for face in self.describe(official_crops or images) if face.member]
        path_by_person = select_one_copy(
            root, [((face.family or "", face.member), face.path) for face in faces]
        )
        # Sorting by length first puts FMD-9 before FMD-10.
        families = sorted(
            {family for family, _ in path_by_person},
            key=lambda family: (family.startswith("FMSD"), len(family), family),
        )
        people_by_type = {
            f"fm{child.lower()}": [
                [(family, role) for role in (*_PARENT_ROLES, child)]
                for family in families
                if family.startswith((f"FM{child}-", "FMSD-"))
            ]
            for child in ("D", "S")
        }
        columns = ("father", "mother", "child")
        return build_protocol_rows(root, columns, people_by_type, path_by_person)


def _describe_tskinface_path(path: str) -> FaceRecord:
    match = _IMAGE_PATTERN.search(path)
    if not match:
        return describe_fiw_path(path)
    # `photo` stays unknown: excluding trials from one photo would leave no kin at all.
    family = match["family"].upper().replace("_", "-")
    return FaceRecord(path, family, member=match["role"] and match["role"].upper())


def _get_relation_code(first_role: str, second_role: str) -> RelationCode:
    if first_role in _PARENT_ROLES:
        return RelationCode.SPOUSE if second_role in _PARENT_ROLES else RelationCode.PARENT
    return RelationCode.CHILD if second_role in _PARENT_ROLES else RelationCode.SIBLING
