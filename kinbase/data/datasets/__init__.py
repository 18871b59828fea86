"""Data set plugins, which interpret image paths and read lists in a data set's own format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from kinbase.data.relations import Relations, read_relations
from kinbase.io.tables import Row
from kinbase.plugins import find_subclasses


class FaceRecord(NamedTuple):
    """What a path says about an image or a member's directory. An unknown field is None.

    Attributes:
        path: The relative POSIX path.
        family: The family's name.
        member: The person's name, unique within the family.
        photo: Identifies, within the family, the photo that the face was cropped from.
        family_folder: The relative path of the family's directory, which may contain `mid.csv`.
        member_folder: The relative path of the member's directory.
    """

    path: str
    family: str | None = None
    member: str | None = None
    photo: str | None = None
    family_folder: str | None = None
    member_folder: str | None = None


class Dataset(ABC):
    """The base class of data sets.

    Attributes:
        name: The plugin's name.
        precedence: If several data sets recognise the same paths, the highest value wins.
        certain: False if the directories might not be families and members, in which case a
            list's labels may override them.
        image_folder: The subdirectory that the paths in the data set's lists are relative to.
        caveat: A warning that is shown with every result measured on this data set.
    """

    name: ClassVar[str]
    precedence: ClassVar[int] = 0
    certain: ClassVar[bool] = True
    image_folder: ClassVar[str] = ""
    caveat: ClassVar[str] = ""

    @abstractmethod
    def recognises(self, paths: Sequence[str]) -> bool:
        """Return whether these relative POSIX paths belong to this data set."""

    @abstractmethod
    def describe(self, paths: Sequence[str]) -> list[FaceRecord]:
        """Return a record for each relative POSIX path, without reading any file."""

    def describe_tree(self, root: Path, images: Sequence[str]) -> list[FaceRecord]:
        """Return a record for each of `images`, which are all the images below `root`.

        An override may inspect the other files below `root`.
        """
        return self.describe(images)

    def read_relations(self, directory: Path, members: Collection[str]) -> Relations | None:
        """Return the relations among a family's `members`: by default, its `mid.csv`, if any."""
        return read_relations(directory)

    def read_pairs(self, path: Path) -> list[Row] | None:
        """Read a pair list in this data set's own format.

        Returns:
            A header row followed by the data rows, or None if `path` is in another format.
        """
        return None

    def read_protocol(self, root: Path, images: Sequence[str]) -> list[Row] | None:
        """Return the standard protocol of the download in `root`, whose images are `images`.

        Returns:
            A header row followed by labelled pairs or triplets with a `fold` column, or None if
            the data set has no such protocol.
        """
        return None


def list_datasets() -> list[Dataset]:
    """Return an instance of every registered data set, highest precedence first."""
    datasets = [dataset_class() for dataset_class in find_subclasses(Dataset).values()]
    return sorted(datasets, key=lambda dataset: -dataset.precedence)
