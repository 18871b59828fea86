"""The files of an aligned directory. Files that the user added or edited are preserved."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from kinbase.data.images.manifest import Manifest, ManifestRecord, read_manifest, write_manifest
from kinbase.data.relations import is_relations_file
from kinbase.errors import KinbaseError, OutputConflictError
from kinbase.io.atomic import remove_partial_files, write_atomic
from kinbase.io.hashing import hash_bytes
from kinbase.io.images import read_verified_size
from kinbase.io.paths import check_output_directory


class AlignedDirectory:
    """An output directory of crops, with a manifest of the files that kinbase wrote.

    File names are POSIX paths relative to the directory.

    Args:
        path: The output directory.
        source_directory: The input directory, which must not overlap `path`.
        image_names: The images in `source_directory`.
        force: Accept a directory that kinbase did not write, and overwrite the user's files.

    Attributes:
        manifest: The manifest in memory. Callers add the records of the crops that they write.
        preserved_names: The user's files that kinbase would otherwise have replaced or deleted.
    """

    def __init__(
        self, path: Path, source_directory: Path, image_names: list[str], force: bool
    ) -> None:
        # Resolve every subdirectory, because a symlink in either tree can lead into the other.
        subdirectories = {str(Path(name).parent) for name in image_names}
        input_directories = _resolve_directories(source_directory, subdirectories)
        output_directories = _resolve_directories(path, subdirectories)
        if input_directories & output_directories or _are_nested(path, source_directory):
            raise OutputConflictError(
                f"{path} and {source_directory} lie inside one another: choose another output "
                "directory."
            )

        manifest = read_manifest(path)
        was_interrupted = manifest is not None and not manifest.is_complete
        for directory in {*output_directories, *path.glob("**/")} if was_interrupted else [path]:
            remove_partial_files(directory)
        if manifest is None:
            check_output_directory(path, force)

        self.path = path
        self.manifest = manifest or Manifest({}, is_complete=False)
        self.preserved_names: list[str] = []
        self._force = force

    def mark_incomplete(self) -> None:
        """Write a manifest that makes readers refuse the directory until a run finishes."""
        write_manifest(self.path, replace(self.manifest, is_complete=False))

    def has_intact_crop(self, record: ManifestRecord) -> bool:
        """Return whether the file, or its absence, is as `record` says."""
        return self._hash_file(record.path) == record.crop_hash

    def write_crop(self, name: str, content: bytes | None) -> bool:
        """Write a crop, or delete it if `content` is None.

        Returns:
            False if the user's file has that name, in which case nothing is changed.
        """
        previous_record = self.manifest.records.get(name)
        previous_hash = previous_record.crop_hash if previous_record else None
        if self._preserve_user_file(name, previous_hash, hash_bytes(content or b"")):
            return False
        if content is None:
            (self.path / name).unlink(missing_ok=True)
        else:
            # No fsync is needed: a rerun detects a lost crop by its hash.
            write_atomic(self.path / name, content, sync=False)
        return True

    def copy_relations_files(self, source_directory: Path, file_names: list[str]) -> None:
        """Copy those of `file_names` that describe a family's relations."""
        copied_hashes = self.manifest.copied_file_hashes
        relations_names = [*filter(is_relations_file, file_names)]
        orphans_by_directory = {
            Path(name).parent: name for name in copied_hashes.keys() - set(relations_names)
        }
        for name in relations_names:
            orphan = orphans_by_directory.pop(Path(name).parent, None)
            if orphan and self._contains_file(orphan) and not self._hash_file(name):
                (self.path / orphan).rename(self.path / name)  # its source was renamed
                copied_hashes[name] = copied_hashes.pop(orphan)
            content = (source_directory / name).read_bytes()
            content_hash = hash_bytes(content)
            if not self._preserve_user_file(name, copied_hashes.get(name), content_hash):
                if self._hash_file(name) != content_hash:
                    write_atomic(self.path / name, content, sync=False)
                copied_hashes[name] = content_hash

    def collect_stale_files(self, current_names: Iterable[str]) -> list[str]:
        """Return the recorded files outside `current_names`, and forget those that are deleted."""
        records = self.manifest.records
        copied_hashes = self.manifest.copied_file_hashes
        stale_names = []
        for name in sorted((records.keys() | copied_hashes.keys()) - set(current_names)):
            if self._contains_file(name):
                stale_names.append(name)
            else:
                records.pop(name, None)
                copied_hashes.pop(name, None)
        return stale_names

    def delete_unedited_files(self, names: list[str]) -> None:
        """Delete recorded files, except those that the user has edited."""
        for name in names:
            record = self.manifest.records.get(name)
            recorded_hash = record.crop_hash if record else self.manifest.copied_file_hashes[name]
            if self._hash_file(name) == recorded_hash:
                (self.path / name).unlink()
            else:
                self.preserved_names.append(name)

    def _preserve_user_file(self, name: str, *replaceable_hashes: str | None) -> bool:
        """Return whether `name` is the user's file, and if so add it to `preserved_names`."""
        if self._force or self._hash_file(name) in (None, *replaceable_hashes):
            return False
        if name in self.manifest.records and not _is_readable_image(self.path / name):
            return False  # a corrupt crop, not an edit
        self.preserved_names.append(name)
        return True

    def _hash_file(self, name: str) -> str | None:
        path = self.path / name
        return hash_bytes(path.read_bytes()) if path.is_file() else None

    def _contains_file(self, name: str) -> bool:
        """Return False also for a name that resolves to outside the directory."""
        path = self.path / name
        return path.resolve().is_relative_to(self.path.resolve()) and path.is_file()


def round_landmarks(landmarks: np.ndarray | None) -> list[list[float]] | None:
    """Return landmarks as a manifest record stores them."""
    return None if landmarks is None else landmarks.astype(float).round(2).tolist()


def _resolve_directories(root: Path, subdirectories: Iterable[str]) -> set[Path]:
    return {root.resolve(), *((root / subdirectory).resolve() for subdirectory in subdirectories)}


def _are_nested(first: Path, second: Path) -> bool:
    first = first.resolve()
    second = second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)


def _is_readable_image(path: Path) -> bool:
    try:
        read_verified_size(path)
    except KinbaseError:
        return False
    return True
