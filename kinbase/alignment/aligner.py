"""Mirror a directory of photos as aligned crops, redoing only what has changed."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from kinbase.alignment.aligned_directory import AlignedDirectory
from kinbase.alignment.crop_writer import NO_FACE_OUTCOMES, CropWriter
from kinbase.alignment.cropper import Cropper
from kinbase.alignment.settings import Settings
from kinbase.constants import CROP_SIZE
from kinbase.data.images.landmarks import read_landmarks
from kinbase.data.images.manifest import (
    AlignmentMethod,
    AlignmentOutcome,
    Manifest,
    ManifestRecord,
    write_manifest,
)
from kinbase.data.relations import is_relations_file
from kinbase.data.table_sources import TableSource
from kinbase.errors import DatasetError, OutputConflictError, format_option, format_truncated_list
from kinbase.io.discovery import find_broken_links, require_images, walk_files
from kinbase.progress import logger


class AlignmentSummary(NamedTuple):
    """The state of an aligned directory after a run.

    Attributes:
        outcome_counts: The number of source images with each outcome.
        unchanged_count: The number of source images whose crops were up to date.
        face_count: The number of faces that have a crop.
        ignored_face_count: The number of detected faces that have none.
        damaged_names: The unreadable source images.
        stale_names: The remaining output files whose sources no longer exist.
        pruned_count: The number of stale files that were deleted.
        preserved_names: The output files that the user added or edited, and that were kept.
    """

    outcome_counts: Counter[AlignmentOutcome]
    unchanged_count: int
    face_count: int
    ignored_face_count: int
    damaged_names: list[str]
    stale_names: list[str]
    pruned_count: int
    preserved_names: list[str]


def align_directory(
    source_directory: Path,
    output_directory: Path,
    settings: Settings,
    *,
    on_miss: Literal["resize", "drop"] = "resize",
    landmarks: TableSource | None = None,
    all_faces: bool = False,
    crop_size: int = CROP_SIZE,
    force: bool = False,
    prune: bool = False,
) -> AlignmentSummary:
    """Write each image's main face as an aligned crop, under the same relative path.

    Args:
        source_directory: The directory of photos.
        output_directory: The directory of crops.
        settings: The detector and how to run it.
        on_miss: For an image without a face, "resize" it whole and flag it, or "drop" it.
        landmarks: A table of known landmarks. Its images skip detection.
        all_faces: Write every face, as `PHOTO_faceN.jpg`. Images without a face are dropped, and
            unreadable images are skipped instead of raising.
        crop_size: The side of each crop, in pixels.
        force: Accept a directory that is in use, and overwrite files that were edited there.
        prune: Delete the output files whose sources no longer exist.
    """
    cropper = Cropper(settings)
    image_names = require_images(source_directory)
    output = AlignedDirectory(output_directory, source_directory, image_names, force)
    file_names = [*walk_files(source_directory)]
    if prune and (broken_links := find_broken_links(source_directory, file_names)):
        raise DatasetError(
            f"{source_directory} has broken links ({format_truncated_list(broken_links)}): fix "
            f"them before passing {format_option('prune', True)}."
        )
    writer = CropWriter(
        output=output,
        cropper=cropper,
        known_landmarks=_read_known_landmarks(landmarks, source_directory, image_names),
        all_faces=all_faces,
        crop_size=crop_size,
        no_face_outcome="resized" if on_miss == "resize" and not all_faces else "dropped",
    )

    images, input_hashes = writer.hash_inputs(source_directory, image_names)
    previous_records = _group_records_by_source(output.manifest)
    outdated_images = {
        name: image
        for name, image in images.items()
        if not writer.is_up_to_date(previous_records[name], input_hashes[name])
    }
    if not force and _describes_other_source(output.manifest, input_hashes):
        raise OutputConflictError(
            f"{output_directory} holds the crops of another directory: choose another, or pass "
            f"{format_option('force', True)} and {format_option('prune', True)} to replace them."
        )
    writer.write_crops(outdated_images, input_hashes)
    output.copy_relations_files(source_directory, file_names)

    records = output.manifest.records
    current_records = [
        record
        for record in records.values()
        if record.input_hash == input_hashes.get(record.source_path)
    ]
    current_names = [
        *(record.path for record in current_records),
        *filter(is_relations_file, file_names),
        *(record.path for name in writer.damaged_names for record in previous_records[name]),
    ]
    stale_names = output.collect_stale_files(current_names)
    if prune:
        output.delete_unedited_files(stale_names)
    remaining_stale_names = output.collect_stale_files(current_names)
    has_detected = any(name not in writer.known_landmarks for name in image_names)
    detector_name = Path(settings.detector).name if has_detected else None
    write_manifest(
        output_directory,
        replace(
            output.manifest,
            records=dict(sorted(records.items())),
            is_complete=True,
            method=AlignmentMethod(detector=detector_name, size=crop_size),
        ),
    )

    # With `all_faces` an image has several records, of which the first gives its outcome.
    outcomes = {record.source_path: record.outcome for record in reversed(current_records)}
    extra_face_count = sum((record.face_count or 1) - 1 for record in current_records)
    summary = AlignmentSummary(
        outcome_counts=Counter(outcomes.values()),
        unchanged_count=len(image_names) - len(outdated_images),
        face_count=sum(record.outcome not in NO_FACE_OUTCOMES for record in current_records),
        ignored_face_count=0 if all_faces else extra_face_count,
        damaged_names=writer.damaged_names,
        stale_names=remaining_stale_names,
        pruned_count=len(stale_names) - len(remaining_stale_names),
        preserved_names=sorted(output.preserved_names),
    )
    _log_warnings(summary, output_directory, prune)
    no_face_names = [name for name, outcome in outcomes.items() if outcome in NO_FACE_OUTCOMES]
    if no_face_names:
        logger.warning(
            "No face was found in %s: %s.",
            format_truncated_list(sorted(no_face_names)),
            writer.no_face_outcome,
        )
    return summary


def _read_known_landmarks(
    table: TableSource | None, source_directory: Path, image_names: list[str]
) -> dict[str, np.ndarray]:
    landmarks = read_landmarks(table) if table else {}
    if missing_names := sorted(landmarks.keys() - set(image_names)):
        raise DatasetError(
            f"{table} lists images that {source_directory} lacks: "
            f"{format_truncated_list(missing_names)}."
        )
    return landmarks


def _group_records_by_source(manifest: Manifest) -> defaultdict[str, list[ManifestRecord]]:
    records_by_source = defaultdict(list)
    for record in manifest.records.values():
        records_by_source[record.source_path].append(record)
    return records_by_source


def _describes_other_source(manifest: Manifest, input_hashes: Mapping[str, str]) -> bool:
    """Return whether no recorded input is unchanged, and at least half of the images are gone."""
    records = manifest.records.values()
    recorded_names = {record.source_path for record in records}
    shared_count = len(recorded_names & input_hashes.keys())
    missing_count = len(recorded_names) - shared_count
    has_unchanged_input = any(
        record.input_hash == input_hashes.get(record.source_path) for record in records
    )
    return missing_count > 0 and missing_count >= shared_count and not has_unchanged_input


def _log_warnings(summary: AlignmentSummary, output_directory: Path, prune: bool) -> None:
    if summary.stale_names and not prune:
        logger.warning(
            "The sources of %s are gone; %s deletes them from %s.",
            format_truncated_list(summary.stale_names),
            format_option("prune", True),
            output_directory,
        )
    if summary.preserved_names:
        logger.warning(
            "Kept your own %s in %s; %s overwrites them.",
            format_truncated_list(summary.preserved_names),
            output_directory,
            format_option("force", True),
        )
    if summary.damaged_names:
        logger.warning(
            "Skipped damaged or unreadable images: %s.",
            format_truncated_list(summary.damaged_names),
        )
