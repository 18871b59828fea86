"""Capturing functions as CUDA graphs, and the fall-back to eager calls."""

import pytest
import torch

from kinbase.backends.cuda_graphs import CapturedFunction


def test_each_shape_is_replayed_on_new_values(replayed_graphs):
    function = CapturedFunction(lambda values: [values.square() + 1], "a function")
    inputs = [torch.randn(size, device="cuda") for size in (3, 700) * 5]
    outputs = [function(values)[0] for values in inputs]
    assert len(set(replayed_graphs)) == 2
    for values, output in zip(inputs, outputs, strict=True):
        assert output.equal(values.square() + 1)


@pytest.mark.parametrize(
    "synchronize",
    [torch.Tensor.tolist, lambda _: torch.cuda.synchronize(), lambda _: torch.ones(2).cuda()],
    ids=["download", "device synchronisation", "upload"],
)
def test_synchronizing_function_runs_eagerly_once_for_each_call(synchronize, replayed_graphs):
    total = torch.zeros(1, device="cuda")

    def accumulate(values):
        total.add_(values + 0 * torch.rand_like(values))
        synchronize(total)
        return [total.clone()]

    function = CapturedFunction(accumulate, "a function")
    assert [function(torch.ones(1, device="cuda"))[0].item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert not replayed_graphs
