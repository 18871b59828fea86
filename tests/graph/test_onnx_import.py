"""ONNX models, as various exporters write them, give the outputs of their source."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import (
    assert_same_direction,
    build_narrow_iresnet,
    embed_crops,
    export_onnx,
    l2_normalize,
    load_crops,
    randomize_batch_norm,
    to_nchw,
)
from onnx import TensorProto, helper, numpy_helper
from reference_networks import (
    CENTERED_SCALING,
    CPU_ENGINES,
    VisionTransformer,
    assert_engines_match,
    build_convnet,
    run_module,
)
from torch import nn
from torch.nn import functional as F

from kinbase.errors import UnsupportedModelError
from kinbase.graph.blocks import find_blocks
from kinbase.models.loading import load_model


@pytest.fixture(scope="module")
def crops(synthetic_dataset):
    return load_crops(synthetic_dataset.val, 16)


def convert_weights(weights):
    return [numpy_helper.from_array(array, name) for name, array in weights.items()]


class MixedOperatorNetwork(nn.Module):
    """Uses the operators of mobile networks and transformers, and computes shapes at run time."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 5, stride=4, padding=2)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8)
        self.gate = nn.Conv2d(8, 8, 1)
        self.norm = nn.LayerNorm(16)
        self.value = nn.Linear(16, 16)
        self.output = nn.Linear(48, 12)
        self.prelu = nn.PReLU(12)

    def forward(self, images):
        maps = F.hardswish(self.stem(F.pad(images, (0, 1, 0, 1))))
        maps = F.relu6(self.depthwise(F.max_pool2d(maps, 3, 2, 1)))
        maps = maps * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(maps, 1)))
        maps = torch.cat([maps.tanh(), F.leaky_relu(maps - 0.1)], 1)
        maps = F.avg_pool2d(maps, 3, 2, 1, count_include_pad=False)
        tokens = self.norm(maps.flatten(2).transpose(1, 2))
        tokens = (tokens @ tokens.transpose(1, 2)).softmax(-1) @ F.gelu(self.value(tokens))
        pooled = torch.cat([tokens[:, 20:22], tokens.sigmoid().mean(1).unsqueeze(1)], 1)
        return F.normalize(self.prelu(self.output(pooled.view(pooled.size(0), -1))))


@pytest.fixture(scope="module", params=[11, 14, 17, 20], ids="opset {}".format)
def mixed_operator_model(request, crops, tmp_path_factory):
    """An ONNX file that takes "bgr,100,50", and its module's embeddings."""
    torch.manual_seed(0)
    network = MixedOperatorNetwork().eval().requires_grad_(False)
    path = export_onnx(network, tmp_path_factory.mktemp("mixed") / "m.onnx", opset=request.param)
    return path, run_module(network, crops[..., ::-1], mean=100, std=50)


def test_each_opset_matches_module(crops, mixed_operator_model):
    path, expected = mixed_operator_model
    assert_engines_match(path, crops, expected, "bgr,100,50", tolerance=1e-5)


def test_each_opset_is_exported_again_with_its_scaling(cli, crops, mixed_operator_model):
    path, expected = mixed_operator_model
    cli.get_json("export", path, "--input-scaling", "bgr,100,50", "-o", "exported.onnx")
    onnx.checker.check_model("exported.onnx")
    [actual] = onnxruntime.InferenceSession("exported.onnx").run(None, {"crops": to_nchw(crops)})
    assert_same_direction(actual, expected, 1e-5)
    assert_same_direction(embed_crops("exported.onnx", crops), expected, 1e-5)


def test_arcface_torch_export_needs_no_input_scaling(crops):
    network = randomize_batch_norm(build_narrow_iresnet(), to_nchw(crops, 127.5, 127.5))
    expected = run_module(network, crops)
    path = export_onnx(network, "iresnet.onnx")
    assert_engines_match(path, crops, expected, input_scaling=None)
    assert_engines_match(path, crops[:3], expected[:3], input_scaling=None)


@pytest.fixture
def mxnet_export(crops):
    """A model as MXNet's old exporter wrote it, and the embeddings that it was meant to give.

    It has opset 8, a batch size of 1, `spatial=0`, and 1-D PReLU slopes whose length is also the
    width of the feature map.
    """
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 7, 16, 16), nn.BatchNorm2d(7), nn.PReLU(7), nn.Flatten(), nn.Linear(343, 8)
    )
    randomize_batch_norm(network, to_nchw(crops, 127.5, 128))
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items() if tensor.ndim}
    weights["mean"] = np.float32([127.5])
    weights["scale"] = np.float32([1 / 128])
    weights["shape"] = np.int64([1, -1])
    batch_norm_weights = ["1.weight", "1.bias", "1.running_mean", "1.running_var"]
    nodes = [
        helper.make_node("Identity", ["data"], ["pixels"]),
        helper.make_node("Sub", ["pixels", "mean"], ["centered"]),
        helper.make_node("Mul", ["centered", "scale"], ["scaled"]),
        helper.make_node("Conv", ["scaled", "0.weight", "0.bias"], ["conv"], strides=[16, 16]),
        helper.make_node("BatchNormalization", ["conv", *batch_norm_weights], ["norm"], spatial=0),
        helper.make_node("PRelu", ["norm", "2.weight"], ["activation"]),
        helper.make_node("Dropout", ["activation"], ["dropout"], ratio=0.4),
        helper.make_node("Reshape", ["dropout", "shape"], ["flat"]),
        helper.make_node("Gemm", ["flat", "4.weight", "4.bias"], ["fc1"], transB=1),
    ]
    tensors = convert_weights(weights)
    inputs = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in tensors
    ]
    inputs.append(helper.make_tensor_value_info("data", TensorProto.FLOAT, [1, 3, 112, 112]))
    outputs = [helper.make_tensor_value_info("fc1", TensorProto.FLOAT, [1, 8])]
    graph = helper.make_graph(nodes, "mxnet", inputs, outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 8)], ir_version=3)
    return model, run_module(network, crops, std=128)


def test_old_mxnet_export_matches_its_network(crops, mxnet_export):
    model, expected = mxnet_export
    onnx.save(model, "mxnet.onnx")
    assert_same_direction(embed_crops("mxnet.onnx", crops), expected)


def test_unsupported_operator_is_named(crops, mxnet_export):
    model, _ = mxnet_export
    model.graph.node[5].op_type = "Mish"
    onnx.save(model, "mish.onnx")
    with pytest.raises(UnsupportedModelError, match="Mish"):
        embed_crops("mish.onnx", crops)


@pytest.fixture(scope="module")
def sface_embeddings(sface, crops):
    """ONNX Runtime's embeddings of the first four crops."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = onnx.load(sface)
    del model.graph.input[1:]  # the published file lists removed weights as inputs
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    outputs = [session.run(None, {"data": image[None]})[0] for image in to_nchw(crops[:4])]
    return np.concatenate(outputs)


def test_sface_matches_onnx_runtime(sface, crops, sface_embeddings):
    assert_same_direction(embed_crops(sface, crops[:4]), sface_embeddings)


def test_sface_in_bf16_is_close_to_fp32(sface, crops, sface_embeddings):
    bf16_embeddings = embed_crops(sface, crops[:4], precision="bf16")
    cosines = (l2_normalize(bf16_embeddings) * l2_normalize(sface_embeddings)).sum(1)
    assert 0.999 < cosines.min() < 1 - 1e-6


def test_transformer_exported_for_one_image_accepts_any_batch_size(crops):
    path = export_onnx(VisionTransformer().eval(), "static.onnx", opset=17)
    assert_engines_match(path, crops, run_module(VisionTransformer(), crops))


@pytest.mark.parametrize("engine", CPU_ENGINES)
def test_batch_size_merged_with_attention_heads_becomes_dynamic(crops, engine):
    batch_shape = [2, 3, 112, 112]
    weights = {
        "merged_shape": np.array([-1, 112, 112]),
        "batch_shape": np.array(batch_shape),
        "mask": np.ones((2, 1, 112, 112), np.float32),
    }
    nodes = [
        helper.make_node("Reshape", ["images", "merged_shape"], ["merged"]),
        helper.make_node("Reshape", ["merged", "batch_shape"], ["restored"]),
        helper.make_node("Add", ["restored", "mask"], ["masked"]),
        helper.make_node("Flatten", ["masked"], ["embedding"]),
    ]
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, batch_shape)]
    outputs = [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, [2, None])]
    graph = helper.make_graph(nodes, "attention", inputs, outputs, convert_weights(weights))
    onnx.save(helper.make_model(graph), "static.onnx")
    actual = embed_crops("static.onnx", crops[:5], CENTERED_SCALING, engine=engine)
    expected = to_nchw(crops[:5], 127.5, 127.5).reshape(5, -1) + 1
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_unsorted_nodes_are_accepted(crops):
    network = build_convnet()
    model = onnx.load(export_onnx(network, "sorted.onnx"))
    nodes = random.Random(0).sample(list(model.graph.node), len(model.graph.node))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    onnx.save(model, "shuffled.onnx")
    assert_engines_match("shuffled.onnx", crops, run_module(network, crops))


class HalfPrecisionNetwork(nn.Module):
    """Computes in fp16 between two casts."""

    def __init__(self):
        super().__init__()
        self.network = build_convnet().half()

    def forward(self, images):
        return self.network(images.half()).float()


def test_fp16_model_matches_its_rounded_weights(crops):
    path = export_onnx(HalfPrecisionNetwork().eval(), "fp16.onnx")
    assert_engines_match(path, crops, run_module(build_convnet().half().float(), crops))


def test_fp16_casts_do_not_hide_blocks():
    path = export_onnx(HalfPrecisionNetwork().eval(), "fp16.onnx")
    assert len(find_blocks(load_model(path, CENTERED_SCALING).backbone.graph)) == 3


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_keras_export_matches_onnx_runtime(crops, auto_pad):
    """The model has uint8 NHWC input, built-in scaling, TensorFlow's padding and a Split."""
    window = {"strides": [2, 2], "auto_pad": auto_pad}
    nodes = [
        helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["floats", "scale"], ["scaled"]),
        helper.make_node("Transpose", ["scaled"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "filters"], ["maps"], **window),
        helper.make_node("MaxPool", ["maps"], ["pooled"], kernel_shape=[3, 3], **window),
        helper.make_node("Split", ["pooled"], ["left", "right"], axis=1),
        helper.make_node("Sub", ["left", "right"], ["difference"]),
        helper.make_node("Flatten", ["difference"], ["embedding"]),
    ]
    weights = {
        "scale": np.array(1 / 255, np.float32),
        "filters": np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32),
    }
    inputs = [helper.make_tensor_value_info("image", TensorProto.UINT8, ["n", 112, 112, 3])]
    outputs = [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, ["n", 1568])]
    graph = helper.make_graph(nodes, "keras", inputs, outputs, convert_weights(weights))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(model, "keras.onnx")
    [expected] = onnxruntime.InferenceSession("keras.onnx").run(None, {"image": crops})
    assert_engines_match("keras.onnx", crops, expected, input_scaling=None)
