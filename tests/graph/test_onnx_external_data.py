"""ONNX models that store their weights in a separate file."""

from pathlib import Path

import onnx
import pytest
from helpers import embed_crops, export_onnx, load_crops
from reference_networks import CENTERED_SCALING, assert_engines_match, build_convnet, run_module

from kinbase.errors import CorruptModelError, UnsupportedModelError
from kinbase.models.loading import load_model

DATA_PATH = Path("m.data")


@pytest.fixture(scope="module")
def crops(synthetic_dataset):
    return load_crops(synthetic_dataset.val, 5)


@pytest.fixture
def model_path():
    model = onnx.load(export_onnx(build_convnet(), "single_file.onnx"))
    onnx.save(
        model, "m.onnx", save_as_external_data=True, location=DATA_PATH.name, size_threshold=0
    )
    return "m.onnx"


def test_external_weights_are_loaded(model_path, crops):
    assert_engines_match(model_path, crops, run_module(build_convnet(), crops))


def test_cache_key_depends_on_external_weights(model_path):
    original_key = load_model(model_path).cache_key
    DATA_PATH.write_bytes(DATA_PATH.read_bytes()[:-4] + bytes(4))
    assert load_model(model_path).cache_key != original_key


def test_truncated_data_file_is_named(model_path, crops):
    DATA_PATH.write_bytes(DATA_PATH.read_bytes()[:-4])
    with pytest.raises(CorruptModelError, match=r"m\.data.*truncated"):
        embed_crops(model_path, crops, CENTERED_SCALING)


def test_missing_data_file_is_named(model_path, crops):
    DATA_PATH.unlink()
    with pytest.raises(CorruptModelError, match=r"m\.data.*missing"):
        embed_crops(model_path, crops, CENTERED_SCALING)


@pytest.mark.parametrize("location", ["../m.data", "{working_directory}/m.data", "link.data"])
def test_data_file_outside_model_directory_is_rejected(model_path, crops, location):
    location = location.format(working_directory=Path.cwd())
    model = onnx.load(model_path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    Path("inner").mkdir()
    Path("inner/m.onnx").write_bytes(model.SerializeToString())
    Path("inner/link.data").symlink_to("../m.data")
    with pytest.raises(UnsupportedModelError) as error_info:
        embed_crops("inner/m.onnx", crops, CENTERED_SCALING)
    assert repr(location) in str(error_info.value)
