"""A graph as a PyTorch module."""

import numpy as np

import kinbase
from kinbase.backends.torch_network import GraphModule
from kinbase.graph import Graph


def test_denormal_weights_are_flushed_to_zero():
    graph = Graph("input")
    graph.output_names = [graph.add_node("Gemm", "output", "input", np.float32([[1e-40, 1e-30]]))]
    [weight] = GraphModule(graph).get_tensors().values()
    assert (weight != 0).tolist() == [[False, True]]


def test_inference_halves_batch_size_until_it_fits(synthetic_dataset, monkeypatch):
    def embed_faces():
        return kinbase.embed(
            synthetic_dataset.val,
            model=synthetic_dataset.network,
            engine="torch",
            precision="fp32",
            cache=False,
        ).embeddings

    expected = embed_faces()
    forward = GraphModule.forward

    def forward_with_memory_limit(module, images):
        if len(images) > 5:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return forward(module, images)

    monkeypatch.setattr(GraphModule, "forward", forward_with_memory_limit)
    np.testing.assert_allclose(embed_faces(), expected, atol=1e-4)
