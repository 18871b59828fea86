"""The outputs of a network's blocks, for the objectives and scorers that declare them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from kinbase.alignment.cropper import Cropper
from kinbase.alignment.parallel_cropping import crop_images_in_parallel
from kinbase.alignment.settings import Settings
from kinbase.cache.activations import ActivationStore
from kinbase.constants import CROP_SHAPE
from kinbase.data.images.collection import ImageCollection
from kinbase.embedding.cache import compute_embedding_cache_key
from kinbase.embedding.encoder import CropEncoder
from kinbase.errors import UnsupportedModelError
from kinbase.graph import Graph
from kinbase.graph.blocks import Block, find_blocks
from kinbase.io.hashing import compute_fingerprint, hash_bytes
from kinbase.models.loading import Backbone, LoadedModel
from kinbase.progress import track_progress


def find_feature_map_blocks(graph: Graph, block_indices: Mapping[str, int]) -> list[Block]:
    """Return the block of each named feature map, in the order of `block_indices`.

    Raises:
        UnsupportedModelError: The network has too few blocks.
    """
    blocks = find_blocks(graph)
    for name, index in block_indices.items():
        if not -len(blocks) <= index < len(blocks):
            raise UnsupportedModelError(
                f"The feature map `{name}` is block {index}, but the model has only "
                f"{len(blocks)} blocks."
            )
    return [blocks[index] for index in block_indices.values()]


def append_feature_map_outputs(graph: Graph, blocks: Iterable[Block]) -> Graph:
    """Return `graph` with a further output of shape (N, C, H, W) for each of `blocks`."""
    graph = graph.copy()
    for index, block in enumerate(blocks):
        output = block.output
        if block.is_token_sequence:
            shape = np.array([0, -1, 1, block.channel_count], np.int64)
            tokens = graph.add_node("Reshape", f"feature_map{index}:tokens", output, shape)
            output = graph.add_node("Transpose", f"feature_map{index}", tokens, perm=[0, 3, 1, 2])
        graph.output_names.append(output)
    return graph


def build_feature_map_graph(graph: Graph, blocks: Iterable[Block]) -> Graph:
    """Return the layers that compute `blocks`, with one output: all maps, flattened and joined."""
    graph = append_feature_map_outputs(graph, blocks)
    rows = [graph.add_node("Flatten", f"{name}:flat_map", name) for name in graph.output_names[1:]]
    output = graph.add_node("Concat", "feature_maps", *rows, axis=1) if rows[1:] else rows[0]
    return replace(graph.extract_subgraph(graph.input_name, [output]), mxnet_symbol=None)


class FeatureMapSource:
    """Computes and caches the feature maps that a model's scorer declares.

    Each result has a row for each face, as `Scorer.attach_feature_maps` takes it.
    """

    def __init__(self, model: LoadedModel, settings: Settings) -> None:
        if settings.engine == "mxnet":  # which can run only a whole symbol
            settings = replace(settings, engine="auto")
        self._model = model
        self._cropper = Cropper(settings)
        self._store = ActivationStore(settings.cache)
        block_indices = list(model.scorer.feature_map_blocks.values())
        self._cache_key = compute_embedding_cache_key(model, settings, "maps", block_indices)
        self._encoder = CropEncoder(self._build_backbone, settings, self._cache_key)

    def encode_images(self, collection: ImageCollection) -> np.ndarray:
        """Return the maps of each image's main face."""
        images = self._cropper.classify_images(collection)
        tags = [self._cropper.get_cache_tag(size, True) for size in (CROP_SHAPE, None)]
        contents = [(image.content_hash, image.assume_aligned) for image in images]

        def generate_crops() -> Iterator[np.ndarray]:
            with track_progress("Computing feature maps", len(images)) as advance:
                for chunk in crop_images_in_parallel(self._cropper, images):
                    yield chunk.crops
                    advance(len(chunk.crops))

        return self._encode([contents, tags], len(images), generate_crops)

    def encode_crops(self, crops: np.ndarray) -> np.ndarray:
        """Return the maps of aligned RGB uint8 crops, of shape (N, 112, 112, 3)."""
        return self._encode(hash_bytes(crops.tobytes()), len(crops), lambda: [crops])

    def _encode(
        self, content_key: object, face_count: int, get_crops: Callable[[], Iterable[np.ndarray]]
    ) -> np.ndarray:
        key = compute_fingerprint(self._cache_key, content_key)
        if blob := self._store.load(key):
            return blob.array
        chunks = (np.ascontiguousarray(self._encoder.encode(crops)) for crops in get_crops())
        return self._store.save(key, chunks, face_count)

    def _build_backbone(self) -> Backbone:
        backbone = self._model.backbone
        blocks = find_feature_map_blocks(backbone.graph, self._model.scorer.feature_map_blocks)
        return replace(backbone, graph=build_feature_map_graph(backbone.graph, blocks))
