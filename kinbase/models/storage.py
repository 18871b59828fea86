"""Read and write a model directory: the network, its fitted artifacts and `model.json`.

Each file is a component, such as "network" or "cohort". `model.json` stores the hash of each
under the key `<component>_sha256`.
"""

import hashlib
import json
import platform
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save

from kinbase.cache.file_hashes import hash_model_file
from kinbase.calibration.likelihood_ratios import LikelihoodRatioCalibrator
from kinbase.errors import (
    ChecksumError,
    CorruptModelError,
    KinbaseError,
    NewerFormatError,
    OutputConflictError,
    format_option,
)
from kinbase.graph import Graph
from kinbase.graph.preprocessing import Preprocessing
from kinbase.io.atomic import remove_partial_files, replace_atomically
from kinbase.io.paths import list_visible_entries
from kinbase.leakage.training_faces import TrainingFaces
from kinbase.matching.identity_space import IdentitySpace
from kinbase.matching.scorers import Scorer, find_scorer_class
from kinbase.models.embeddings_reference import EmbeddingsReference
from kinbase.models.layout import EMBEDDINGS_FILE, METADATA_FILE, NETWORK_FILE
from kinbase.models.metadata import ModelMetadata
from kinbase.models.migrations import migrate_metadata
from kinbase.models.precomputed import PrecomputedEmbeddings
from kinbase.models.stored_objective import StoredObjective
from kinbase.models.training_note import TrainingNote

FORMAT_VERSION = 6

_WRITE_MARKER_FILE = ".kinbase-writing"  # exists while new files are being moved into place
_HASH_KEY_SUFFIX = "_sha256"
_TRAINING_NOTE_KEY = "kinbase.training"  # in the network's `metadata_props`

# Component names. A scorer's weights are stored under the scorer's name.
_NETWORK = "network"
_EMBEDDINGS = "embeddings"  # a copy of the embeddings file, in format 4
_EMBEDDINGS_REFERENCE = "embeddings_reference"
_PROJECTIONS = "projections"
_CALIBRATOR = "cohort"
_IDENTITY_SPACE = "identity"
_TRAINING_FACES = "training_faces"
_OBJECTIVE = "objective"  # also the name of the scorer that runs it, which has the same arrays


class ModelArtifacts(NamedTuple):
    """The fitted objects that a model directory stores beside the network and the metadata."""

    scorer: Scorer
    calibrator: LikelihoodRatioCalibrator | None
    identity_space: IdentitySpace
    training_faces: TrainingFaces
    objective: StoredObjective | None = None


def read_metadata(directory: Path) -> ModelMetadata:
    """Read `model.json`, and verify the hash of every file that it lists.

    Raises:
        CorruptModelError: `model.json` is malformed.
        NewerFormatError: A newer release wrote the directory.
        ChecksumError: A listed file is missing or has changed.
    """
    metadata = _parse_metadata(directory)
    for file_name, expected_hash in metadata.file_hashes.items():
        path = directory / file_name
        if not (path.is_file() and hash_model_file(path) == expected_hash):
            raise ChecksumError(
                f"{path} is missing or is not the file that {METADATA_FILE} describes: restore it."
            )
    return metadata


def read_scorer(directory: Path, metadata: ModelMetadata) -> Scorer:
    """Return the stored scorer with its weights."""
    scorer_class = find_scorer_class(metadata.scorer_name)
    return scorer_class.load(_read_arrays(directory, metadata, metadata.scorer_name))


def read_objective(directory: Path, metadata: ModelMetadata) -> StoredObjective | None:
    """Return the trained objective, or None if the directory stores none."""
    arrays = _read_arrays(directory, metadata, _OBJECTIVE)
    return StoredObjective.from_arrays(arrays) if arrays else None


def read_calibrator(directory: Path, metadata: ModelMetadata) -> LikelihoodRatioCalibrator | None:
    """Return the stored calibrator, or None if the model has no cohort or no pair thresholds."""
    arrays = _read_arrays(directory, metadata, _CALIBRATOR)
    calibration = metadata.calibration.get("pairs")
    if not (arrays and calibration):
        return None
    return LikelihoodRatioCalibrator.from_arrays(
        arrays, calibration.criterion, metadata.member_sizes
    )


def read_precomputed(directory: Path, metadata: ModelMetadata) -> PrecomputedEmbeddings | None:
    """Return the model's embeddings with their projections, or None if it has a network."""
    projection_arrays = _read_arrays(directory, metadata, _PROJECTIONS)
    if arrays := _read_arrays(directory, metadata, _EMBEDDINGS_REFERENCE):
        reference = EmbeddingsReference.from_arrays(arrays)
        return PrecomputedEmbeddings.from_arrays(
            reference.locate_file(directory), projection_arrays, reference
        )
    if EMBEDDINGS_FILE in metadata.file_hashes:
        return PrecomputedEmbeddings.from_arrays(directory / EMBEDDINGS_FILE, projection_arrays)
    return None


def read_identity_space(directory: Path, metadata: ModelMetadata) -> IdentitySpace:
    """Return the stored identity space, or the default one if none is stored."""
    return IdentitySpace.from_arrays(_read_arrays(directory, metadata, _IDENTITY_SPACE))


def read_training_faces(directory: Path, metadata: ModelMetadata) -> TrainingFaces:
    """Return the training faces; only their family names if no perceptual hashes are stored."""
    if arrays := _read_arrays(directory, metadata, _TRAINING_FACES):
        return TrainingFaces.from_text(arrays["text"].tobytes())
    return TrainingFaces(unhashed_families=frozenset(metadata.training_families))


def read_enclosing_note(network_path: Path) -> TrainingNote:
    """Return the note of the model directory that a network file belongs to; empty without one.

    Before format 5, a directory's network file held no note of its own.
    """
    directory = network_path.resolve().parent
    try:
        metadata = _parse_metadata(directory)
    except (CorruptModelError, OSError):  # another program may also name a file `model.json`
        return TrainingNote()
    if metadata.file_hashes.get(NETWORK_FILE) != hash_model_file(network_path):
        return TrainingNote()
    metadata = read_metadata(directory)
    return TrainingNote(read_training_faces(directory, metadata), metadata.get_disclosure())


def is_finished_model(directory: Path) -> bool:
    """Return whether `directory` holds a model whose files are all in place."""
    return (directory / METADATA_FILE).exists() and not (directory / _WRITE_MARKER_FILE).exists()


def check_model_destination(directory: Path, source_path: Path | None, force: bool) -> None:
    """Raise OutputConflictError if a model must not be written to `directory`.

    Args:
        directory: The output directory.
        source_path: The path of the model being read, if any, which is never overwritten.
        force: Allow a directory that is not empty.
    """
    if source_path and _would_overwrite_source(directory, source_path):
        raise OutputConflictError(
            f"{directory} is the model being read: write to another directory."
        )
    if force or not directory.is_dir() or (directory / _WRITE_MARKER_FILE).exists():
        return
    if list_visible_entries(directory):
        contents = "a finished model" if (directory / METADATA_FILE).exists() else "other files"
        raise OutputConflictError(
            f"{directory} contains {contents}: choose another directory or pass "
            f"{format_option('force', True)}."
        )


def write_model_directory(
    directory: Path,
    network: Graph | PrecomputedEmbeddings,
    metadata: ModelMetadata,
    artifacts: ModelArtifacts,
) -> None:
    """Write a model in the newest format, replacing any model in `directory`.

    The stored hashes, scorer name, training families and library versions are derived here, and
    override those in `metadata`.
    """
    if isinstance(network, Graph):
        note = TrainingNote(artifacts.training_faces, metadata.get_disclosure())
        components = _serialize_graph(network, metadata.preprocessing, note)
    else:
        components = _serialize_precomputed(network, directory)
    components |= _serialize_artifacts(artifacts)
    files = {_get_file_name(component): content for component, content in components.items()}
    files[METADATA_FILE] = _serialize_metadata(metadata, artifacts, components)
    stale_paths = [
        directory / name for name in _list_existing_model_files(directory) - files.keys()
    ]
    if isinstance(network, PrecomputedEmbeddings):  # its file may be a format 4 directory's copy
        stale_paths = [path for path in stale_paths if path.resolve() != network.path.resolve()]
    _replace_files(directory, files, stale_paths)


def _get_file_name(component: str) -> str:
    file_names = {_NETWORK: NETWORK_FILE, _EMBEDDINGS: EMBEDDINGS_FILE}
    return file_names.get(component, f"{component}.safetensors")


def _parse_metadata(directory: Path) -> ModelMetadata:
    path = directory / METADATA_FILE
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT_VERSION:
            raise NewerFormatError(f"{directory} was written by a newer kinbase: upgrade kinbase.")
        content = migrate_metadata(content)
        return ModelMetadata.model_validate({**content, "file_hashes": _parse_file_hashes(content)})
    except (ValueError, KeyError, TypeError):
        raise CorruptModelError(
            f"{path} is damaged or was not written by kinbase: restore it."
        ) from None


def _parse_file_hashes(content: Mapping[str, str]) -> dict[str, str]:
    component_hashes = {
        key.removesuffix(_HASH_KEY_SUFFIX): value
        for key, value in content.items()
        if key.endswith(_HASH_KEY_SUFFIX) and value
    }
    if component_hashes.keys().isdisjoint([_NETWORK, _EMBEDDINGS, _EMBEDDINGS_REFERENCE]):
        raise ValueError("Neither a network nor embeddings are listed.")
    if any(Path(component).name != component for component in component_hashes):
        raise ValueError("A listed file is outside the model directory.")
    return {_get_file_name(component): value for component, value in component_hashes.items()}


def _read_arrays(directory: Path, metadata: ModelMetadata, component: str) -> dict[str, np.ndarray]:
    file_name = _get_file_name(component)
    return load_file(directory / file_name) if file_name in metadata.file_hashes else {}


def _would_overwrite_source(directory: Path, source_path: Path) -> bool:
    resolved_source = source_path.resolve()
    is_model_content = source_path.is_dir() or source_path.name in (NETWORK_FILE, EMBEDDINGS_FILE)
    return is_model_content and directory.resolve() in (resolved_source, resolved_source.parent)


def _serialize_graph(
    graph: Graph, preprocessing: Preprocessing, note: TrainingNote
) -> dict[str, bytes]:
    from kinbase.graph.formats.onnx_export import graph_to_onnx

    properties = {_TRAINING_NOTE_KEY: note.to_text()} if note.training_faces else {}
    onnx_model = graph_to_onnx(graph, preprocessing.height, preprocessing.width, properties)
    return {_NETWORK: onnx_model.SerializeToString()}


def _serialize_precomputed(network: PrecomputedEmbeddings, directory: Path) -> dict[str, bytes]:
    reference = network.create_reference(directory)
    components = {_EMBEDDINGS_REFERENCE: _serialize_arrays(reference.to_arrays())}
    if network.projections:
        components[_PROJECTIONS] = _serialize_arrays(network.to_arrays())
    return components


def _serialize_artifacts(artifacts: ModelArtifacts) -> dict[str, bytes]:
    scorer, calibrator, identity_space, training_faces, objective = artifacts
    arrays_by_component = {
        _OBJECTIVE: objective.to_arrays() if objective else {},
        scorer.name: scorer.arrays(),
        _CALIBRATOR: calibrator.to_arrays() if calibrator else {},
        _IDENTITY_SPACE: identity_space.to_arrays(),
    }
    if len(training_faces.perceptual_hashes):
        text = np.frombuffer(training_faces.to_text().encode(), np.uint8)
        arrays_by_component[_TRAINING_FACES] = {"text": text}
    return {
        component: _serialize_arrays(arrays)
        for component, arrays in arrays_by_component.items()
        if arrays
    }


def _serialize_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    return save({name: np.require(array, requirements="C") for name, array in arrays.items()})


def _serialize_metadata(
    metadata: ModelMetadata, artifacts: ModelArtifacts, components: Mapping[str, bytes]
) -> bytes:
    training_faces = artifacts.training_faces
    training_families = training_faces.hashed_families | training_faces.unhashed_families
    stored_metadata = metadata.model_copy(
        update={
            "scorer_name": artifacts.scorer.name,
            "provenance": {**metadata.provenance, "versions": _get_library_versions()},
            "training_families": sorted(training_families),
        }
    )
    hashes = {
        component + _HASH_KEY_SUFFIX: hashlib.sha256(content).hexdigest()
        for component, content in components.items()
    }
    fields = stored_metadata.model_dump(mode="json", exclude={"file_hashes"})
    return json.dumps({"format": FORMAT_VERSION, **hashes, **fields}, indent=1).encode()


def _get_library_versions() -> dict[str, str]:
    from importlib.metadata import version

    versions = {package: version(package) for package in ("kinbase", "torch", "numpy", "onnx")}
    return {"python": platform.python_version(), **versions}


def _replace_files(directory: Path, files: dict[str, bytes], stale_paths: list[Path]) -> None:
    """Write every file before moving any into place, so a full disk leaves the old model intact."""
    remove_partial_files(directory)
    with ExitStack() as pending_moves:
        for file_name in reversed(files):  # the stack unwinds in reverse, so model.json moves last
            partial_path = pending_moves.enter_context(replace_atomically(directory / file_name))
            partial_path.write_bytes(files[file_name])
        (directory / _WRITE_MARKER_FILE).touch()
    for path in stale_paths:
        path.unlink(missing_ok=True)
    (directory / _WRITE_MARKER_FILE).unlink()


def _list_existing_model_files(directory: Path) -> set[str]:
    try:
        return set(_parse_metadata(directory).file_hashes)
    except (KinbaseError, OSError):
        return set()
