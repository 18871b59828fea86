"""Export a model's network as an ONNX file or an MXNet checkpoint."""

from pathlib import Path
from typing import NamedTuple

from kinbase.data.outputs import check_output_paths, check_suffix
from kinbase.graph.batch_norm import optimize_for_inference
from kinbase.graph.formats.mxnet_export import get_checkpoint_paths, write_mxnet_checkpoint
from kinbase.graph.formats.onnx_export import graph_to_standalone_onnx
from kinbase.graph.preprocessing import RAW_PIXELS, Preprocessing
from kinbase.io.atomic import write_atomic
from kinbase.matching.scorers.cosine import CosineScorer
from kinbase.models.loading import LoadedModel
from kinbase.models.training_note import TrainingNote, add_note_to_mxnet_symbol
from kinbase.progress import logger


class ExportedNetwork(NamedTuple):
    """The files that an export wrote, and the input that their network expects."""

    paths: list[Path]
    preprocessing: Preprocessing


def export_to_onnx(model: LoadedModel, output_path: Path) -> ExportedNetwork:
    """Write an `.onnx` file that includes the input scaling, and so takes raw RGB pixels."""
    check_suffix(output_path, ".onnx")
    check_output_paths([output_path], [*model.local_files])
    onnx_model = graph_to_standalone_onnx(
        optimize_for_inference(model.backbone.graph),
        model.backbone.preprocessing,
        TrainingNote(model.training_faces, model.disclosure).to_text(),
    )
    write_atomic(output_path, onnx_model.SerializeToString())
    _warn_if_scorer_is_lost(model)
    return ExportedNetwork([output_path], RAW_PIXELS)


def export_to_mxnet(model: LoadedModel, output_path: Path) -> ExportedNetwork:
    """Write a symbol file and a params file. `output_path` is their prefix or the symbol file."""
    prefix = Path(str(output_path).removesuffix("-symbol.json"))
    paths = list(get_checkpoint_paths(prefix))
    check_output_paths([*paths], [*model.local_files])
    note = TrainingNote(model.training_faces, model.disclosure)
    graph = add_note_to_mxnet_symbol(model.backbone.graph, note)
    write_mxnet_checkpoint(graph, prefix)
    _warn_if_scorer_is_lost(model)
    return ExportedNetwork(paths, model.backbone.preprocessing)


def _warn_if_scorer_is_lost(model: LoadedModel) -> None:
    if not isinstance(model.scorer, CosineScorer):
        logger.warning(
            "The export computes embeddings only; its scorer stays in the directory %s.", model.name
        )
