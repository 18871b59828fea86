"""A directory tree of images, grouped into families and members."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kinbase.data.datasets.identities import IdentityDataset
from kinbase.data.face_table import FaceTable
from kinbase.data.images.manifest import read_no_face_names
from kinbase.data.relations import Relations
from kinbase.errors import DatasetError, InsufficientDataError, format_truncated_list
from kinbase.io.discovery import require_images
from kinbase.io.images import hash_image
from kinbase.progress import logger


@dataclass(frozen=True)
class Family:
    """A family's directory, and its members' image paths relative to the tree's root."""

    name: str
    directory: Path
    members: dict[str, list[str]]

    def list_images(self) -> list[str]:
        """Return the image paths of all members."""
        return [path for image_paths in self.members.values() for path in image_paths]


@dataclass(frozen=True)
class DatasetTree:
    """The images below `root`, and the families that they form."""

    root: Path
    faces: FaceTable
    families: list[Family]

    @classmethod
    def from_images(
        cls, root: Path, image_paths: list[str], excluded: frozenset[str] = frozenset()
    ) -> Self:
        """Group images into families, sorted by name.

        Args:
            root: The data set's directory.
            image_paths: All images below `root`, as relative paths.
            excluded: The paths to keep in `faces` but assign to no family.
        """
        faces = FaceTable(image_paths, root=root)
        families = _group_into_families(root, faces, excluded)
        return cls(root, faces, sorted(families, key=lambda family: family.name))

    def find_unassigned_images(self) -> set[str]:
        """Return the paths that belong to no member, or are excluded or duplicates."""
        assigned = {path for family in self.families for path in family.list_images()}
        return self.faces.keys() - assigned

    def read_family_relations(self, family: Family) -> Relations | None:
        """Return the relations among the members of `family`, or None if they are unknown."""
        return self.faces.dataset.read_relations(family.directory, family.members)

    def read_relations(self) -> dict[str, Relations]:
        """Read each family's `mid.csv`, keyed by family name. Families without one are skipped.

        Raises:
            DatasetError: No family has one.
        """
        relations_by_family = {
            family.name: relations
            for family in self.families
            if (relations := self.read_family_relations(family))
        }
        if not relations_by_family:
            raise DatasetError(f"No family in {self.root} has a mid.csv to give its relations.")
        if skipped_count := len(self.families) - len(relations_by_family):
            logger.warning("Skipped %d families without a mid.csv.", skipped_count)
        return relations_by_family


def read_dataset_tree(root: Path) -> DatasetTree:
    """Read the families below `root`, excluding crops in which `align` detected no face.

    Raises:
        InsufficientDataError: There are fewer than two families.
    """
    no_face_names = read_no_face_names(root)
    tree = DatasetTree.from_images(root, require_images(root), no_face_names)
    unassigned = sorted(tree.find_unassigned_images() - no_face_names)
    if tree.families and unassigned:
        logger.warning(
            "Skipped %s in %s: they belong to no member, or are duplicates.",
            format_truncated_list(unassigned),
            root,
        )
    if len(tree.families) < 2:
        raise InsufficientDataError(
            f"{root} contains fewer than two families: arrange images as F0001/MID1/photo.jpg."
        )
    return tree


def read_identity_tree(root: Path) -> DatasetTree:
    """Read each directory of images below `root` as a family with a single member.

    Raises:
        InsufficientDataError: There are fewer than two such directories.
    """
    faces = FaceTable(require_images(root), IdentityDataset())
    people = _group_into_families(root, faces, read_no_face_names(root))
    if len(people) < 2:
        raise InsufficientDataError(
            f"{root} contains fewer than two people: give each a directory of images."
        )
    return DatasetTree(root, faces, people)


def _group_into_families(root: Path, faces: FaceTable, excluded: frozenset[str]) -> list[Family]:
    families_by_name: dict[str, dict[str, Family]] = defaultdict(dict)
    for face in faces.values():
        if face.path in excluded or face.family is None or face.member is None:
            continue
        directory = face.family_folder or ""
        family_by_directory = families_by_name[face.family]
        if directory not in family_by_directory:
            family_by_directory[directory] = Family(face.family, root / directory, {})
        family_by_directory[directory].members.setdefault(face.member, []).append(face.path)
    return [
        family
        for family_by_directory in families_by_name.values()
        for family in _resolve_name_collision(root, family_by_directory)
    ]


def _resolve_name_collision(root: Path, family_by_directory: dict[str, Family]) -> list[Family]:
    """Merge or rename the families that have the same name in different directories.

    Directories that share an image are one family, as when an archive was extracted twice. If
    several families remain, each is named after its directory's relative path.
    """
    if len(family_by_directory) == 1:
        return list(family_by_directory.values())
    hashes_by_directory: dict[str, set[str]] = {}  # of each distinct family
    for directory, family in family_by_directory.items():
        hash_by_path = {path: hash_image(root / path) for path in family.list_images()}
        hashes = set(hash_by_path.values())
        for original_directory, original_hashes in hashes_by_directory.items():
            if original_hashes & hashes:
                original = family_by_directory[original_directory]
                for member, paths in family.members.items():
                    new_paths = [
                        path for path in paths if hash_by_path[path] not in original_hashes
                    ]
                    if new_paths:
                        original.members.setdefault(member, []).extend(new_paths)
                original_hashes.update(hashes)
                break
        else:
            hashes_by_directory[directory] = hashes
    if len(hashes_by_directory) == 1:
        return [family_by_directory[directory] for directory in hashes_by_directory]
    return [
        replace(family_by_directory[directory], name=directory) for directory in hashes_by_directory
    ]
