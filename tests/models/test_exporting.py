"""The published SFace network keeps its embeddings through a model directory and an export."""

import pytest
from helpers import assert_same_direction, embed_crops
from insightface.model_zoo import get_model

import kinbase
from kinbase.errors import UnsupportedModelError


@pytest.fixture(scope="module")
def sface_directory(sface, synthetic_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sface")
    pairs = directory / "pairs.csv"
    pairs.write_text("".join(synthetic_dataset.pairs.read_text().splitlines(keepends=True)[:71]))
    output = directory / "model"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("KINBASE_HOME", str(directory / "kinbase-home"))
        kinbase.calibrate(model=sface, faces=synthetic_dataset.val, pairs=pairs, output=output)
    return output


def test_onnx_export_reports_raw_pixel_input(cli, sface_directory):
    command = ("export", sface_directory, "--format", "onnx", "-o", "exported.onnx")
    assert "rgb,0,1" in cli.get_stdout(*command)


def test_onnx_export_runs_in_insightface(sface, sface_directory, crops):
    kinbase.export(sface_directory, output="exported.onnx")
    insightface_model = get_model("exported.onnx")
    assert insightface_model.input_shape == ["batch", 3, 112, 112]
    bgr_crops = list(crops[..., ::-1])
    assert_same_direction(insightface_model.get_feat(bgr_crops), embed_crops(sface, crops))


def test_onnx_export_loads_again(sface, sface_directory, crops):
    kinbase.export(sface_directory, output="exported.onnx")
    assert_same_direction(embed_crops("exported.onnx", crops), embed_crops(sface, crops))


def test_mxnet_export_of_onnx_network_is_rejected(cli, sface_directory):
    command = ("export", sface_directory, "--format", "mxnet", "-o", "exported")
    assert "MXNet" in cli.expect_error(UnsupportedModelError, *command)
