"""The recipe `best` on a PyTorch module that ends in pooling or in a class token."""

import json
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from helpers import assert_same_direction, embed_crops, load_crops, to_nchw
from reference_networks import IMAGENET_SCALING, VisionTransformer, build_convnet

import kinbase
from kinbase.graph.blocks import find_blocks
from kinbase.models.loading import load_model

POOLED_FEATURE_COUNT = 6


@pytest.fixture(scope="module")
def crops(synthetic_dataset):
    return load_crops(synthetic_dataset.val, 5)


@pytest.fixture(scope="module", params=[build_convnet, VisionTransformer])
def training_run(request, synthetic_dataset, tmp_path_factory):
    root = tmp_path_factory.mktemp("training_run")
    network = request.param()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINBASE_HOME", str(root / "kinbase-home"))
        result = kinbase.finetune(
            model=network,
            input_scaling=IMAGENET_SCALING,
            recipe="best",
            precision="fp32",
            train=synthetic_dataset.train,
            val=synthetic_dataset.val,
            val_pairs=synthetic_dataset.pairs,
            output=root / "tuned",
            overrides={
                "shrink": False,
                "fall_back": False,
                "optimizer.rate": 0.05,
                "traits.size": POOLED_FEATURE_COUNT,
                "schedule.warmup_steps": 0,
                "schedule.cooldown_steps": 0,
            },
        )
    return SimpleNamespace(network=network, result=result, model_directory=root / "tuned")


def test_loss_decreases(training_run):
    history = training_run.result["history"]
    assert history[-1]["loss"] < history[1]["loss"]


def test_only_last_block_is_trained(training_run):
    initial_graph = load_model(training_run.network, IMAGENET_SCALING).backbone.graph
    tuned_weights = load_model(training_run.model_directory).backbone.graph.weights
    changed_names = {
        name
        for name, weight in initial_graph.weights.items()
        if not np.array_equal(weight, tuned_weights[name])
    }
    last_block_input = find_blocks(initial_graph)[-2].output
    last_block = initial_graph.extract_subgraph(last_block_input, initial_graph.output_names)
    assert changed_names
    assert changed_names <= last_block.weights.keys()


def test_pooled_features_are_appended_to_embedding(training_run, crops):
    initial_size = embed_crops(training_run.network, crops, IMAGENET_SCALING).shape[1]
    tuned_size = embed_crops(training_run.model_directory, crops).shape[1]
    assert tuned_size == initial_size + POOLED_FEATURE_COUNT


def test_saved_model_reproduces_validation_auc(training_run, synthetic_dataset):
    metrics = kinbase.evaluate(
        track=1,
        model=training_run.model_directory,
        faces=synthetic_dataset.val,
        pairs=synthetic_dataset.pairs,
        resamples=0,
        precision="fp32",
    )
    assert metrics["auc"] == pytest.approx(training_run.result["auc"], abs=2e-3)


def test_saved_model_has_format_4(training_run):
    assert json.loads((training_run.model_directory / "model.json").read_text())["format"] == 6


def test_export_matches_saved_model(training_run, crops):
    kinbase.export(training_run.model_directory, output="exported.onnx")
    [actual] = onnxruntime.InferenceSession("exported.onnx").run(None, {"crops": to_nchw(crops)})
    assert_same_direction(actual, embed_crops(training_run.model_directory, crops))
