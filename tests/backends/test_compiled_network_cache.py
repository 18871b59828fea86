"""The cache of networks that OpenVINO has compiled."""

import subprocess
import sys

import numpy as np
import torch
from helpers import export_onnx, load_crops, to_nchw
from PIL import Image
from skimage.data import astronaut

import kinbase
from kinbase.cache.directories import get_home_directory

CROP_WITHOUT_PARSING_NETWORK = """
import sys, kinbase
kinbase.crop("astronaut.png", detector=sys.argv[1], device="cpu")
assert not {"torch", "onnx"} & sys.modules.keys()
"""


def list_compiled_networks():
    return list((get_home_directory() / "models/compiled").glob("*.blob"))


def test_cached_detector_loads_without_torch_or_onnx(detector):
    kinbase.crop(astronaut(), detector=detector)
    Image.fromarray(astronaut()).save("astronaut.png")
    subprocess.run([sys.executable, "-c", CROP_WITHOUT_PARSING_NETWORK, detector], check=True)


def test_corrupt_compiled_detector_is_replaced(detector):
    expected = kinbase.crop(astronaut(), detector=detector).crops
    [path] = list_compiled_networks()
    corrupt_content = bytearray(path.read_bytes())
    corrupt_content[900_000:900_099] = bytes(99)
    path.write_bytes(corrupt_content)

    np.testing.assert_array_equal(kinbase.crop(astronaut(), detector=detector).crops, expected)
    assert path.read_bytes() != corrupt_content


def test_compiled_network_is_keyed_by_weights_and_scaling(synthetic_dataset, monkeypatch):
    monkeypatch.setattr("kinbase.backends.openvino_runner._MIN_CACHED_BYTES", 0)
    convolution = torch.nn.Conv2d(3, 4, 8, 8)
    network = torch.nn.Sequential(convolution, torch.nn.Flatten())
    crops = load_crops(synthetic_dataset.val, 2)
    for seed, mean in [(0, [1, 2, 3]), (0, [1, 2, 3]), (0, [90, 2, 3]), (1, [90, 2, 3])]:
        torch.manual_seed(seed)
        convolution.reset_parameters()
        result = kinbase.embed(
            crops,
            model=export_onnx(network, "network.onnx"),
            input_scaling=f"rgb,{','.join(map(str, mean))},50",
            cache=False,
            aligned=True,
            precision="fp32",
        )
        pixels = to_nchw(crops, np.float32(mean)[:, None, None], 50)
        expected = network(torch.tensor(pixels)).detach()
        np.testing.assert_allclose(result.embeddings, expected, atol=1e-4)
    assert len(list_compiled_networks()) == 3
