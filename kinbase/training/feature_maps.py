"""Find an objective's feature maps in the trained layers, and compute them for validation."""

import numpy as np
import torch

from kinbase.backends.torch_device import create_device_context
from kinbase.backends.torch_network import GraphModule
from kinbase.embedding.feature_maps import (
    append_feature_map_outputs,
    build_feature_map_graph,
    find_feature_map_blocks,
)
from kinbase.errors import RecipeError
from kinbase.graph import Graph
from kinbase.graph.blocks import Block, find_blocks
from kinbase.matching.scorers import Scorer
from kinbase.training.components import load_component
from kinbase.training.data.batch_sources import BatchSource
from kinbase.training.recipe import Recipe


def locate_feature_maps(recipe: Recipe, network: Graph) -> dict[str, Block]:
    """Return the block of `network` for each feature map of the recipe's objective."""
    block_indices = load_component(recipe, "objective").component_class.needs_feature_maps
    return dict(zip(block_indices, find_feature_map_blocks(network, block_indices), strict=True))


def count_required_blocks(recipe: Recipe, network: Graph) -> int:
    """Return the shortest `tail.blocks` that contains all feature maps; 0 if there are none.

    Raises:
        RecipeError: The recipe trains a shorter tail.
    """
    blocks = find_blocks(network)
    map_blocks = locate_feature_maps(recipe, network).values()
    block_count = max((len(blocks) - blocks.index(block) for block in map_blocks), default=0)
    if recipe.tail and 0 < recipe.tail.blocks < block_count:
        raise RecipeError(
            f"The objective {recipe.objective.name} reads a feature map before the trained tail: "
            f"set `tail.blocks` to {block_count} or more, or to 0."
        )
    return block_count


def measure_feature_maps(
    batch_source: BatchSource, blocks: dict[str, Block]
) -> dict[str, tuple[int, ...]]:
    """Return the (C, H, W) of each of `blocks`, by running one image."""
    if not blocks:
        return {}
    device_context = create_device_context(batch_source.settings.compute)
    graph = append_feature_map_outputs(batch_source.backbone.graph, blocks.values())
    module = GraphModule(graph, share_weights=True).to(device_context.device).eval()
    with torch.no_grad():
        _, *maps = module(batch_source.load_unaugmented_inputs(np.arange(1), device_context))
    return {name: tuple(tensor.shape[1:]) for name, tensor in zip(blocks, maps, strict=True)}


def compute_validation_maps(
    batch_source: BatchSource, network: Graph, trained_layers: Graph, scorer: Scorer
) -> np.ndarray:
    """Return the argument of `scorer.attach_feature_maps` for the validation images.

    Args:
        batch_source: The input of `trained_layers`.
        network: The whole initial network, whose blocks `scorer` counts.
        trained_layers: Its last layers, with the weights to evaluate.
        scorer: A scorer that reads feature maps.
    """
    blocks = find_feature_map_blocks(network, scorer.feature_map_blocks)
    return batch_source.embed_validation_images(build_feature_map_graph(trained_layers, blocks))
