"""BatchNorm in training: restored after folding, synchronised between processes, or frozen."""

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_direction,
    build_narrow_iresnet,
    export_onnx,
    load_crops,
    randomize_batch_norm,
    to_nchw,
)

from kinbase.backends.torch_device import DeviceContext
from kinbase.backends.torch_network import GraphModule
from kinbase.graph.batch_norm import optimize_for_inference
from kinbase.models.loading import load_model
from kinbase.training.batch_norm import restore_batch_norm
from kinbase.training.steps.distributed import apply_sync_batch_norm


@pytest.fixture(scope="module")
def inputs(synthetic_dataset):
    return torch.from_numpy(to_nchw(load_crops(synthetic_dataset.val, 16), 127.5, 127.5))


@pytest.fixture(scope="module")
def iresnet(inputs):
    return randomize_batch_norm(build_narrow_iresnet(), inputs.numpy())


@pytest.fixture(scope="module")
def restored_graph(iresnet, inputs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("iresnet")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINBASE_HOME", str(directory))
        graph = load_model(export_onnx(iresnet, directory / "iresnet.onnx")).backbone.graph
    cpu = DeviceContext(torch.device("cpu"), torch.float32)
    indices = np.arange(len(inputs))
    return restore_batch_norm(optimize_for_inference(graph), inputs.__getitem__, indices, cpu)


def test_batch_norm_is_restored_after_every_linear_layer(restored_graph):
    consumers = restored_graph.get_consumers()
    linear_layers = [node for node in restored_graph.nodes if node.op_type in ("Conv", "Gemm")]
    assert {consumers[node.output][0].op_type for node in linear_layers} == {"BatchNormalization"}


# The statistics are those of `inputs`, so even training mode reproduces the outputs.
@pytest.mark.parametrize(("training", "tolerance"), [(False, 1e-4), (True, 1e-3)])
def test_restored_batch_norm_preserves_outputs(
    restored_graph, iresnet, inputs, training, tolerance
):
    with torch.no_grad():
        [actual] = GraphModule(restored_graph).train(training)(inputs)
    assert_same_direction(actual.numpy(), iresnet(inputs).numpy(), tolerance)


def test_sync_batch_norm_updates_the_tensors_that_it_is_given():
    torch.manual_seed(0)
    layer = torch.nn.BatchNorm2d(3, momentum=0.1)
    batch = torch.randn(4, 3, 5, 5)
    scale, shift, mean, variance, _ = (tensor.clone() for tensor in layer.state_dict().values())
    actual = apply_sync_batch_norm(batch, scale.requires_grad_(), shift, mean, variance, 1e-5, 0.9)
    expected = layer(batch)
    actual.pow(3).sum().backward()
    expected.pow(3).sum().backward()
    torch.testing.assert_close(
        [actual, scale.grad, mean, variance],
        [expected, layer.weight.grad, layer.running_mean, layer.running_var],
    )


def test_output_scale_of_arcface_torch_stays_frozen_after_onnx_import(cli, synthetic_dataset):
    pixels = to_nchw(load_crops(synthetic_dataset.train, 8), 127.5, 127.5)
    network = randomize_batch_norm(build_narrow_iresnet(), pixels)
    network.features.weight.fill_(1)
    initial_weights = load_model(export_onnx(network, "iresnet.onnx")).backbone.graph.weights
    overrides = ("max_steps=2", "tail.blocks=1", "fall_back=false", "optimizer.rate=1")
    cli.get_json(
        "finetune",
        *("--train", synthetic_dataset.train, "--val", synthetic_dataset.val),
        *("--val-pairs", synthetic_dataset.pairs),
        *("--model", "iresnet.onnx", "--device", "cpu", "-o", "tuned"),
        *(f"--set={override}" for override in overrides),
    )
    tuned_weights = load_model("tuned").backbone.graph.weights
    assert (tuned_weights["features.weight"] == 1).all()
    assert (tuned_weights["features.bias"] != initial_weights["features.bias"]).any()
