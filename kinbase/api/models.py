"""`list_models`, `download` and `export`: manage model files."""

from pathlib import Path
from typing import Literal

from kinbase.api.results import ExportResult, ListedModel
from kinbase.api.validation import validate_arguments
from kinbase.errors import ModelNotFoundError
from kinbase.io.paths import PathLike
from kinbase.models.downloads import fetch_entry, find_local_file
from kinbase.models.registry import REGISTRY
from kinbase.models.sources import ModelLike


@validate_arguments
def list_models() -> list[ListedModel]:
    """Describe the published models that can be selected by name.

    Returns:
        For each model, its `name`, `role` ("embedder" or "detector"), `megabytes`, `terms` and
        `url`; whether it is `downloadable`; and its `path` if it is on disk.
    """
    return [
        ListedModel(
            name=entry.name,
            role=entry.role,
            megabytes=entry.megabytes,
            terms=entry.terms,
            url=entry.url,
            downloadable=entry.sha256 is not None,
            path=str(path) if (path := find_local_file(entry)) else None,
        )
        for entry in REGISTRY.values()
    ]


@validate_arguments
def download(name: str) -> Path:
    """Download a published model, unless it is on disk, and verify its hash.

    Args:
        name: One of the names that `list_models` returns.

    Returns:
        The path of the model's file.
    """
    if name not in REGISTRY:
        raise ModelNotFoundError(f"{name} is not in the registry, which has {', '.join(REGISTRY)}.")
    return fetch_entry(REGISTRY[name])


@validate_arguments
def export(
    model: ModelLike,
    *,
    output: PathLike,
    format: Literal["onnx", "mxnet"] = "onnx",
    input_scaling: str | None = None,
) -> ExportResult:
    """Write an `.onnx` file, or `<output>-symbol.json` and `<output>-0000.params`.

    Args:
        model: A registry name, a model directory, a weights file or a PyTorch module.
        output: An `.onnx` file, or an MXNet prefix.
        format: "onnx", or "mxnet" for a model that was imported from MXNet.
        input_scaling: "ORDER,MEAN,STD", for a network whose input scaling cannot be inferred.

    Returns:
        The `files` written, and the `input_scaling` that the exported network expects.
    """
    # These import onnx and pydantic, which `list_models` and `download` do not need.
    from kinbase.models.exporting import export_to_mxnet, export_to_onnx
    from kinbase.models.loading import load_model

    export_network = export_to_onnx if format == "onnx" else export_to_mxnet
    paths, preprocessing = export_network(load_model(model, input_scaling), Path(output))
    return {"files": [str(path) for path in paths], "input_scaling": str(preprocessing)}
