"""Measure on real faces the activation ranges for post-training int8 quantization."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from kinbase.alignment.cropper import Cropper
from kinbase.alignment.settings import Settings
from kinbase.backends.compute import ComputeConfig
from kinbase.backends.runner import GraphProvider, open_runner
from kinbase.data.images.collection import ImageCollection
from kinbase.graph.batch_norm import optimize_for_inference
from kinbase.graph.quantization import find_quantizable_inputs
from kinbase.models.loading import Backbone

_SAMPLE_SIZE = 64
_BATCH_SIZE = 2  # small, because every intermediate activation is an output


def measure_int8_ranges(
    backbone: Backbone, root: Path, paths: list[str], settings: Settings
) -> dict[str, tuple[float, float]]:
    """Return the (minimum, maximum) of each quantizable layer's input, by tensor name.

    Each bound is the mean of the per-image extremes, which rare outliers barely move.

    Args:
        backbone: The network to measure, in fp32.
        root: The directory that `paths` are relative to.
        paths: The images, of which at most 64 evenly spaced ones are used.
        settings: How the images are aligned.
    """
    graph = optimize_for_inference(backbone.graph)
    tensor_names = find_quantizable_inputs(graph)
    if not tensor_names:
        return {}
    provider = GraphProvider.from_graph(
        replace(graph, output_names=tensor_names), backbone.preprocessing
    )
    runner = open_runner(provider, ComputeConfig("openvino", "cpu", "fp32"))

    sample_paths = paths[:: max(1, len(paths) // _SAMPLE_SIZE)][:_SAMPLE_SIZE]
    cropper = Cropper(settings)
    images = cropper.classify_images(ImageCollection.from_directory(root, sample_paths))
    batch_ranges = []
    for chunk in cropper.crop_images(images):
        for start in range(0, len(chunk.crops), _BATCH_SIZE):
            batch = backbone.preprocessing.resize_crops(chunk.crops[start : start + _BATCH_SIZE])
            batch_ranges.append(
                [
                    [activation.min((1, 2, 3)).mean(), activation.max((1, 2, 3)).mean()]
                    for activation in runner(batch)
                ]
            )
    mean_ranges = np.mean(batch_ranges, 0).tolist()
    return {name: (low, high) for name, (low, high) in zip(tensor_names, mean_ranges, strict=True)}
