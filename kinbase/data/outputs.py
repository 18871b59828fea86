"""Checks that keep a command's output files from replacing its inputs or data set files."""

import os
from collections.abc import Iterable
from pathlib import Path

from kinbase.data.images.manifest import MANIFEST_FILE_NAME
from kinbase.data.relations import is_relations_file
from kinbase.errors import ArgumentError, OutputConflictError
from kinbase.io.atomic import remove_partial_files
from kinbase.io.discovery import is_image, is_unsupported_image
from kinbase.io.paths import PathLike


def check_output_paths(outputs: list[PathLike | None], inputs: Iterable[object]) -> None:
    """Validate output files before any work, and delete partial files of an interrupted run.

    Args:
        outputs: The files to write. None stands for an output that was not requested.
        inputs: The command's inputs. Those that are not paths are ignored.

    Raises:
        OutputConflictError: An output would replace an input, another output or a data set file,
            or its path cannot be a file.
    """
    used_paths = {os.path.realpath(path) for path in inputs if isinstance(path, str | os.PathLike)}
    for output in (Path(path) for path in outputs if path is not None):
        real_path = os.path.realpath(output)
        if real_path in used_paths:
            raise OutputConflictError(
                f"{output} is also an input or another output: choose another name."
            )
        if _is_dataset_file(output):
            raise OutputConflictError(
                f"{output} has the name of a data set file: choose another name."
            )
        if output.is_dir():
            raise OutputConflictError(f"{output} is a directory: give a file name.")
        for parent in output.parents:
            if parent.is_file():
                raise OutputConflictError(f"{output} cannot be written: {parent} is a file.")
        used_paths.add(real_path)
        remove_partial_files(output.parent, output)


def check_suffix(path: PathLike | None, *suffixes: str) -> None:
    """Raise ArgumentError unless `path` is None or ends in one of the lower-case `suffixes`."""
    if path and Path(path).suffix.lower() not in suffixes:
        raise ArgumentError(f"{path} must end in {' or '.join(suffixes)}.")


def _is_dataset_file(path: Path) -> bool:
    name = path.name.lower()
    if is_image(name) or is_unsupported_image(name) or name == MANIFEST_FILE_NAME:
        return True
    if not is_relations_file(name):
        return False
    # A name such as `f1.csv` is a relation matrix only inside a family's directory.
    directory = path.absolute().parent
    is_named_after_directory = path.stem.lower() == directory.name.lower()
    return name == "mid.csv" or is_named_after_directory or any(directory.glob("MID*/"))
