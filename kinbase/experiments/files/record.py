"""The record of an experiment: a resolved experiment file that also says what was observed."""

import math
import platform
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import yaml

from kinbase.alignment.settings import Settings
from kinbase.experiments.files.data_sets import ExperimentData
from kinbase.experiments.files.methods import Method
from kinbase.experiments.files.schema import ExperimentSpec, Record
from kinbase.io.atomic import write_atomic
from kinbase.models.sources import resolve_model

RECORD_FILE = "record.yaml"

_LIBRARIES = ("kinbase", "numpy", "onnx", "opencv-python", "openvino", "pillow", "scipy", "torch")
_FIGURE_TOLERANCE = 1e-9


def build_record(
    data_sets: Mapping[str, ExperimentData], methods: Mapping[str, Method], settings: Settings
) -> Record:
    """Return the versions and the hashes of the inputs, without figures."""
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):  # an engine that this machine does not use
            versions[name] = metadata.version(name)
    versions["compute"] = str(settings.compute.resolve_auto_settings())
    hashes = {"detector": resolve_model(settings.detector, "detector").sha256}
    for name, data in data_sets.items():
        hashes |= {f"{part} data of {name}": value for part, value in data.hashes.items()}
    for name, method in methods.items():
        if method.model:
            hashes[f"model of {name}"] = method.model_hash
        hashes |= method.file_hashes
    return Record(versions=versions, hashes=hashes)


def write_record(
    path: Path, spec: ExperimentSpec, methods: Mapping[str, Method], record: Record
) -> None:
    """Write `spec` with complete recipes in place of its sweeps and recipe names, and `record`."""
    method_specs = {label: method.spec for label, method in methods.items()}
    resolved_spec = spec.model_copy(update={"methods": method_specs, "record": record})
    content = resolved_spec.model_dump(mode="json", exclude_defaults=True)
    content = {"root": spec.root, "model": spec.model, "seeds": spec.seeds, **content}
    write_atomic(path, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def list_input_differences(recorded: Record, current: Record) -> Iterator[str]:
    """Yield a sentence for each version or input that is not the recorded one."""
    for name, version in recorded.versions.items():
        if (current_version := current.versions.get(name, "missing")) != version:
            yield f"{name} is {current_version}; the record has {version}."
    for name, recorded_hash in recorded.hashes.items():
        if current.hashes.get(name) != recorded_hash:
            yield f"The {name} is not the recorded one."


def list_figure_differences(recorded: Record, current: Record) -> Iterator[str]:
    """Yield a sentence for each figure that is not the recorded one."""
    for name, recorded_value in recorded.figures.items():
        value = current.figures.get(name, math.nan)
        if not abs(value - recorded_value) <= _FIGURE_TOLERANCE:
            yield f"{name} is {value:.6f}; the record has {recorded_value:.6f}."
