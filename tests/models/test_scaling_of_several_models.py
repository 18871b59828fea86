"""Each of several compared models gets its own `--input-scaling`."""

import shutil

import pytest
from helpers import export_onnx
from reference_networks import CENTERED_SCALING, build_convnet

from kinbase.errors import InputScalingError

FIRST_MODEL = ("--model", "first.onnx")
SECOND_MODEL = ("--model", "second.onnx")
FIRST_SCALING = ("--input-scaling", CENTERED_SCALING)
SECOND_SCALING = ("--input-scaling", "bgr,100/110/120,60")


@pytest.fixture
def evaluate_command(synthetic_dataset):
    """Also writes two identical networks whose scaling cannot be inferred."""
    shutil.copy(export_onnx(build_convnet(), "first.onnx"), "second.onnx")
    data = ("--faces", synthetic_dataset.val, "--pairs", synthetic_dataset.pairs)
    return ("evaluate", "--track", 1, *data, "--resamples", 0)


def test_scalings_are_assigned_to_models_in_order(cli, evaluate_command, synthetic_dataset):
    def compute_aucs(*options):
        result = cli.get_json(*evaluate_command, *options)
        return [model_result["auc"] for model_result in result.get("models", [result])]

    self_scaling = ("--model", synthetic_dataset.network)
    first = (*FIRST_MODEL, *FIRST_SCALING)
    second = (*SECOND_MODEL, *SECOND_SCALING)
    expected = [*compute_aucs(*self_scaling), *compute_aucs(*first), *compute_aucs(*second)]
    assert len(set(expected)) == 3
    assert compute_aucs(*self_scaling, *first) == expected[:2]
    assert compute_aucs(*self_scaling, *first, *second) == expected
    assert compute_aucs(*self_scaling, "--input-scaling", "auto", *first) == expected[:2]


def test_too_few_scalings_name_the_models_that_need_one(cli, evaluate_command, synthetic_dataset):
    models = ("--model", synthetic_dataset.network, *FIRST_MODEL, *SECOND_MODEL)
    message = cli.expect_error(InputScalingError, *evaluate_command, *models, *FIRST_SCALING)
    assert "(first.onnx, second.onnx)" in message
