"""The state dicts of published architectures load, and compute what PyTorch computes."""

import cv2
import numpy as np
import pytest
import torch
from helpers import (
    assert_same_direction,
    build_narrow_iresnet,
    build_projection_shortcut,
    build_residual_layers,
    embed_crops,
    randomize_batch_norm,
    to_nchw,
)
from insightface.model_zoo import get_model
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import kinbase
from kinbase.errors import InputScalingError, UnsupportedModelError
from kinbase.models.loading import load_model


class AdaFaceUnit(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.res_layer = nn.Sequential(*build_residual_layers(in_channels, out_channels, stride))
        if in_channels == out_channels:
            self.shortcut_layer = nn.MaxPool2d(1, stride)
        else:
            self.shortcut_layer = build_projection_shortcut(in_channels, out_channels)

    def forward(self, inputs):
        return self.res_layer(inputs) + self.shortcut_layer(inputs)


@pytest.fixture(scope="module")
def centered_inputs(crops):
    return to_nchw(crops, 127.5, 127.5)


@pytest.fixture(scope="module")
def iresnet(centered_inputs):
    return randomize_batch_norm(build_narrow_iresnet(), centered_inputs)


@pytest.fixture
def iresnet_state(iresnet):
    """The state dict as DataParallel names it."""
    return {f"module.{key}": value for key, value in iresnet.state_dict().items()}


@pytest.fixture(scope="module")
def adaface(centered_inputs):
    unit_shapes = [(4, 4, 2), (4, 4, 1), (4, 6, 2), (6, 8, 2), (8, 9, 2)]
    network = nn.Sequential()
    network.input_layer = nn.Sequential(
        nn.Conv2d(3, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.PReLU(4)
    )
    network.body = nn.Sequential(*(AdaFaceUnit(*shape) for shape in unit_shapes))
    network.output_layer = nn.Sequential(
        nn.BatchNorm2d(9),
        nn.Identity(),
        nn.Flatten(),
        nn.Linear(441, 16),
        nn.BatchNorm1d(16, affine=False),
    )
    return randomize_batch_norm(network, centered_inputs)


@pytest.fixture(scope="module")
def sphereface(crops, tmp_path_factory):
    """The path of random SphereFace weights, and their embeddings of the 96×112 BGR crops."""
    torch.manual_seed(0)
    state = {"fc6.weight": torch.ones(16, 5)}

    def add_layer(inputs, name, stride=1):
        filters = torch.randn(4, inputs.shape[1], 3, 3) / 5
        bias = torch.randn(4) / 20
        slopes = torch.rand(4)
        state[f"conv{name}.weight"] = filters
        state[f"conv{name}.bias"] = bias
        state[f"relu{name}.weight"] = slopes
        return F.prelu(F.conv2d(inputs, filters, bias, stride, 1), slopes)

    features = torch.from_numpy(to_nchw(crops[:, :, 8:104, ::-1], 127.5, 128))
    for stage, layer_count in enumerate((3, 5, 9, 3), 1):
        features = add_layer(features, f"{stage}_1", stride=2)
        for layer_number in range(2, layer_count, 2):
            hidden = add_layer(features, f"{stage}_{layer_number}")
            features = features + add_layer(hidden, f"{stage}_{layer_number + 1}")
    state["fc5.weight"] = torch.randn(16, 168)
    state["fc5.bias"] = torch.zeros(16)
    path = tmp_path_factory.mktemp("sphereface") / "sphereface.pth"
    torch.save(state, path)
    return path, (features.flatten(1) @ state["fc5.weight"].T).numpy()


def test_arcface_torch_backbone_matches_pytorch(iresnet, iresnet_state, crops, centered_inputs):
    torch.save(iresnet_state, "backbone.pth")
    expected = iresnet(torch.from_numpy(centered_inputs)).numpy()
    assert_same_direction(embed_crops("backbone.pth", crops), expected)


def test_arcface_torch_backbone_with_unknown_layer_is_rejected(iresnet_state, crops):
    torch.save({**iresnet_state, "module.layer1.0.se.weight": torch.ones(1)}, "variant.pth")
    with pytest.raises(UnsupportedModelError, match=r"layer1\.0\.se\.weight"):
        embed_crops("variant.pth", crops)


def test_adaface_from_cvlface_matches_pytorch(adaface, crops, centered_inputs):
    state = {f"model.net.{key}": value for key, value in adaface.state_dict().items()}
    save_file(state, "model.safetensors")
    expected = adaface(torch.from_numpy(centered_inputs)).numpy()
    assert_same_direction(embed_crops("model.safetensors", crops), expected)


def test_adaface_without_cvlface_prefix_requires_input_scaling(adaface, crops):
    save_file(adaface.state_dict(), "unprefixed.safetensors")
    with pytest.raises(InputScalingError, match="input_scaling"):
        embed_crops("unprefixed.safetensors", crops)


def test_sphereface_takes_narrow_bgr_crop(sphereface, crops):
    path, expected = sphereface
    assert_same_direction(embed_crops(path, crops), expected)


def test_sphereface_export_runs_in_insightface(cli, sphereface, crops):
    path, expected = sphereface
    cli.get_json("export", path, "-o", "exported.onnx")
    bgr_crops = list(crops[..., ::-1])
    assert_same_direction(get_model("exported.onnx").get_feat(bgr_crops), expected)


def test_sphereface_export_loads_again(sphereface, crops):
    path, expected = sphereface
    kinbase.export(path, output="exported.onnx")
    assert_same_direction(embed_crops("exported.onnx", crops), expected)


def test_sphereface_with_square_output_layer_takes_108_pixels(sphereface):
    state = torch.load(sphereface[0]) | {"fc5.weight": torch.ones(16, 4 * 7 * 7)}
    torch.save(state, "square.pth")
    preprocessing = load_model("square.pth").preprocessing
    assert (preprocessing.height, preprocessing.width) == (108, 108)


@pytest.mark.parametrize("engine", ["openvino", "torch"])
def test_vgg_face_gives_the_input_of_its_classifier(crops, engine):
    torch.manual_seed(0)
    state = {"fc8.weight": torch.ones(5, 16), "fc8.bias": torch.ones(5)}

    def add_layer(function, inputs, name, shape, **options):
        weight = state[f"{name}.weight"] = nn.init.kaiming_normal_(torch.empty(shape))
        bias = state[f"{name}.bias"] = torch.rand(shape[0])
        return function(inputs, weight, bias, **options).relu()

    resized_crops = np.stack([cv2.resize(crop, (224, 224)) for crop in crops])
    means = torch.tensor([129.1863, 104.7624, 93.5940])[:, None, None]
    features = torch.from_numpy(to_nchw(resized_crops)) - means
    for stage, layer_count in enumerate((2, 2, 3, 3, 3), 1):
        for layer_number in range(1, layer_count + 1):
            shape = (4, features.shape[1], 3, 3)
            features = add_layer(
                F.conv2d, features, f"conv{stage}_{layer_number}", shape, padding=1
            )
        features = F.max_pool2d(features, 2)
    features = add_layer(F.linear, features.flatten(1), "fc6", (16, 196))
    expected = add_layer(F.linear, features, "fc7", (16, 16)).numpy()
    torch.save(state, "vgg_face_dag.pth", _use_new_zipfile_serialization=False)
    actual = embed_crops("vgg_face_dag.pth", crops, engine=engine)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.max())
