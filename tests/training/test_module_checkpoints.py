"""A run that 0.3.0 started from a PyTorch module resumes, although the module's hash changed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stored.write_93bc809_module import DATA_ARCHIVE, OVERRIDES, build_network, run_finetune

from kinbase.errors import CheckpointError
from kinbase.models.migrations import match_traced_weight_names


@pytest.fixture
def stored_runs():
    shutil.unpack_archive(DATA_ARCHIVE, ".")
    shutil.unpack_archive(DATA_ARCHIVE.with_name("93bc809-module.zip"), ".")


@pytest.mark.parametrize("recipe", OVERRIDES)
def test_030_module_checkpoint_resumes_to_same_history(stored_runs, recipe):
    result = run_finetune(recipe, f"module-{recipe}-interrupted", build_network(), resume=True)
    actual = result["history"]
    expected = json.loads(Path(f"module-{recipe}.json").read_text())["history"]
    assert actual[1] == expected[1]  # including `seconds`, so the epoch was not trained again
    assert actual[2]["loss"] == pytest.approx(expected[2]["loss"], rel=1e-3)
    assert actual[2]["auc"] == pytest.approx(expected[2]["auc"], abs=1e-3)


def test_030_module_checkpoint_rejects_other_initial_weights(stored_runs):
    network = build_network()
    network[0].weight.data.neg_()  # a frozen layer, which the checkpoint does not contain
    checkpoint_path = Path("module-best-interrupted/checkpoint.safetensors")
    expected_content = checkpoint_path.read_bytes()
    with pytest.raises(CheckpointError, match="model changed"):
        run_finetune("best", checkpoint_path.parent, network, resume=True)
    assert checkpoint_path.read_bytes() == expected_content


def test_renamed_weights_match_by_value():
    initial = {"val_1": np.full(2, 1.0), "val_2": np.full(2, 5.0)}
    stored = {"/a/output": np.full(2, 5.1), "/b/output": np.full(2, 0.9)}
    expected = {"/a/output": "val_2", "/b/output": "val_1"}
    assert match_traced_weight_names(stored, initial, [*initial]) == expected


def test_equal_renamed_weights_match_in_layer_order():
    initial = {"val_1": np.ones(2), "val_2": np.ones(2)}
    stored = {"/layer.10/output": np.full(2, 1.1), "/layer.2/output": np.full(2, 0.8)}
    expected = {"/layer.2/output": "val_1", "/layer.10/output": "val_2"}
    assert match_traced_weight_names(stored, initial, [*initial]) == expected


def test_weight_of_other_shape_has_no_match():
    assert match_traced_weight_names({"a": np.ones(2)}, {"a": np.ones(3)}, ["a"]) is None
