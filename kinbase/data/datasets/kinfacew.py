"""KinFaceW-I and KinFaceW-II, whose pair lists are MATLAB files such as `fd_pairs.mat`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import override

from kinbase.data.datasets import Dataset, FaceRecord
from kinbase.errors import TableError
from kinbase.io.tables import Row

_DIRECTORY_BY_TYPE = {
    "fd": "father-dau",
    "fs": "father-son",
    "md": "mother-dau",
    "ms": "mother-son",
}
_IMAGE_PATTERN = re.compile(r"(?:^|/)(fd|fs|md|ms)_\d+_[12]\.\w+$", re.IGNORECASE)
_HEADER = ["fold", "label", "p1", "p2", "ptype"]


class KinFaceWDataset(Dataset):
    """Parent-child pairs, with one directory for each relation type and no family IDs."""

    name = "kinfacew"
    image_folder = "images"
    caveat = (
        "KinFaceW's kin pairs are often cut from one photo and its non-kin pairs never are, so "
        "shared lighting and colour give the answer away: these figures overstate kinship "
        "recognition."
    )

    @override
    def recognises(self, paths: Sequence[str]) -> bool:
        return any(map(_IMAGE_PATTERN.search, paths))

    @override
    def describe(self, paths: Sequence[str]) -> list[FaceRecord]:
        return [FaceRecord(path) for path in paths]

    @override
    def read_pairs(self, path: Path) -> list[Row] | None:
        """Read one `.mat` file, or all the `*_pairs.mat` files below a directory."""
        if path.is_dir():
            mat_paths = _find_mat_files(path)
        elif path.suffix.lower() == ".mat":
            mat_paths = [path]
        else:
            return None
        data_rows = [cells for mat_path in mat_paths for cells in _read_mat_file(mat_path)]
        return [Row(line, cells) for line, cells in enumerate([_HEADER, *data_rows])]

    @override
    def read_protocol(self, root: Path, images: Sequence[str]) -> list[Row] | None:
        return self.read_pairs(root)


def _find_mat_files(directory: Path) -> list[Path]:
    mat_paths = sorted(directory.rglob("[fm][ds]_pairs.mat"))
    has_several_datasets = len({path.name for path in mat_paths}) < len(mat_paths)
    if not mat_paths or has_several_datasets:
        raise TableError(
            f"{directory} is a directory: give a list file, or one KinFaceW set with its meta_data."
        )
    return mat_paths


def _read_mat_file(path: Path) -> list[list[str]]:
    """Return the file's pairs as cells in the order of `_HEADER`."""
    from scipy.io import loadmat

    rows = []
    with path.open("rb") as file:
        try:
            for fold, label, *image_names in loadmat(file, squeeze_me=True)["pairs"]:
                image_paths = [f"{_DIRECTORY_BY_TYPE[name[:2]]}/{name}" for name in image_names]
                relation_type = image_names[0][:2]
                rows.append([str(fold), str(label), *image_paths, relation_type])
        except Exception as error:  # SciPy's exception type depends on where the file is damaged
            raise TableError(f"{path} is damaged or not a KinFaceW pair list.") from error
    return rows
