"""Find a registry entry's file on disk, or download it and verify its hash."""

import shutil
import zipfile
from pathlib import Path, PurePosixPath

from kinbase.cache.directories import get_home_directory
from kinbase.cache.file_hashes import hash_model_file
from kinbase.errors import ChecksumError, DownloadError
from kinbase.io.atomic import replace_atomically
from kinbase.io.hashing import hash_files
from kinbase.io.locks import acquire_file_lock
from kinbase.models.registry import REGISTRY, RegistryEntry
from kinbase.progress import logger


def get_insightface_directory() -> Path:
    """Return the directory in which the insightface package keeps its models."""
    return Path.home() / ".insightface" / "models"


def get_download_path(entry: RegistryEntry) -> Path:
    """Return the path at which kinbase stores the entry's file."""
    return get_home_directory() / "models" / entry.name / entry.file_name


def find_local_file(entry: RegistryEntry) -> Path | None:
    """Return the entry's file in kinbase's or insightface's directory, without verifying it."""
    directories = [get_download_path(entry).parent]
    if entry.insightface_directory:
        directories.append(get_insightface_directory() / entry.insightface_directory)
    pattern = "*-symbol.json" if entry.file_name.endswith("-symbol.json") else entry.file_name
    for directory in directories:
        for path in sorted(directory.rglob(pattern)):
            if all(path.with_name(name).exists() for name in entry.other_file_names):
                return path
    return None


def fetch_entry(entry: RegistryEntry) -> Path:
    """Return the path of the entry's verified file, downloading it if it is not on disk.

    Raises:
        DownloadError: The download failed, or the entry must be downloaded manually.
        ChecksumError: The file differs from the published one.
    """
    path = find_local_file(entry)
    if path is None:
        path = get_download_path(entry)
        if entry.sha256 is None:
            params_hint = " and its .params file" if entry.file_name.endswith(".json") else ""
            raise DownloadError(
                f"{entry.name} cannot be downloaded: get {entry.file_name}{params_hint} from "
                f"{entry.url} and put it in {path.parent}."
            )
        download_entry(entry)
    if (
        entry.sha256
        and hash_network(path, *map(path.with_name, entry.other_file_names)) != entry.sha256
    ):
        raise ChecksumError(
            f"{path} is not the published {entry.name} (its sha256 differs): delete it to download "
            "it again, or pass its path instead of the name."
        )
    return path


def hash_network(*paths: Path) -> str:
    """Return the SHA-256 of a network's concatenated files. That of a single file is cached."""
    return hash_model_file(paths[0]) if len(paths) == 1 else hash_files(*paths)


def download_entry(entry: RegistryEntry) -> None:
    """Download and install the entry's file, unless a concurrent process has just done so."""
    models_directory = get_home_directory() / "models"
    temporary_directory = models_directory / ".download"
    get_download_path(entry).parent.mkdir(parents=True, exist_ok=True)
    lock = acquire_file_lock(models_directory / ".download-lock")
    try:
        shutil.rmtree(temporary_directory, ignore_errors=True)  # left by a killed process
        temporary_directory.mkdir()
        if not find_local_file(entry):
            _install_download(entry, _download_and_verify(entry, temporary_directory))
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        lock.release()


def _download_and_verify(entry: RegistryEntry, directory: Path) -> Path:
    """Download the first of the entry's URLs that responds into `directory`."""
    from kinbase.io.downloads import download_file

    path = get_download_path(entry)
    extraction_hint = f"extract {', '.join(entry.file_names)}, " if entry.zip_sha256 else ""
    destination = f"them in {path.parent}" if entry.other_file_names else f"it as {path}"
    manual_fix = f"download it elsewhere, {extraction_hint}and save {destination}."
    failures = []
    for url in entry.urls:
        logger.info("Downloading %s (%s) from %s", entry.name, entry.terms, url)
        try:
            downloaded_path = download_file(url, directory)
        except DownloadError as error:
            failures.append(f"{url} ({error})")
            continue
        if hash_files(downloaded_path) != (entry.zip_sha256 or entry.sha256):
            raise ChecksumError(f"The download of {url} has the wrong sha256: {manual_fix}")
        return downloaded_path
    raise DownloadError(f"Cannot download {' or '.join(failures)}: {manual_fix}")


def _install_download(entry: RegistryEntry, downloaded_path: Path) -> None:
    if entry.zip_sha256:
        _extract_entries(downloaded_path, entry.url)
        return
    with replace_atomically(get_download_path(entry)) as partial_path:
        shutil.copyfile(downloaded_path, partial_path)


def _extract_entries(archive_path: Path, url: str) -> None:
    """Extract the file of every registry entry that is published in the archive at `url`.

    Destinations come from the registry, never from the paths in the archive.
    """
    destinations = {
        file_name: get_download_path(entry).with_name(file_name)
        for entry in REGISTRY.values()
        if entry.url == url
        for file_name in entry.file_names
    }
    with zipfile.ZipFile(archive_path) as archive:
        for member_name in archive.namelist():
            if destination := destinations.get(PurePosixPath(member_name).name):
                with (
                    archive.open(member_name) as member_file,
                    replace_atomically(destination) as partial_path,
                    partial_path.open("wb") as output_file,
                ):
                    shutil.copyfileobj(member_file, output_file)
