"""Tests on a real NVIDIA GPU. They are skipped without one."""

import pytest
import torch
from helpers import build_narrow_iresnet, load_crops, randomize_batch_norm, to_nchw


@pytest.fixture(scope="session", autouse=True)
def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def crops(synthetic_dataset):
    return load_crops(synthetic_dataset.train, 32)


@pytest.fixture(scope="session")
def iresnet(crops, tmp_path_factory):
    """The file of a narrow IResNet."""
    network = randomize_batch_norm(build_narrow_iresnet(), to_nchw(crops, 127.5, 127.5))
    path = tmp_path_factory.mktemp("iresnet") / "iresnet.pth"
    torch.save(network.state_dict(), path)
    return path


@pytest.fixture
def replayed_graphs(monkeypatch):
    """A list with the identity of the graph of each replay."""
    graph_ids = []
    original_replay = torch.cuda.CUDAGraph.replay

    def record_replay(graph):
        graph_ids.append(id(graph))
        original_replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_replay)
    return graph_ids
