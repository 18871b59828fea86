"""Training on PyTorch gives the results of training on MXNet 1.9.1."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from helpers import assert_same_direction, embed_crops, load_crops, read_csv, to_nchw, write_csv
from mxnet_helpers import (
    MXNET_MARKS,
    build_classifier,
    build_small_symbol,
    mx,
    run_checkpoint,
    save_random_checkpoint,
    to_mxnet,
)

import kinbase
from kinbase.backends.compute import ComputeConfig
from kinbase.models.loading import load_model
from kinbase.training.checkpoint import Checkpoint
from kinbase.training.data.augmentation import (
    BRIGHTNESS,
    CONTRAST,
    SATURATION,
    add_lighting_noise,
    apply_color_jitter,
)
from kinbase.training.data.training_set import TrainingSet
from kinbase.training.objectives.family_head import FamilyHeadObjective
from kinbase.training.optim.schedule import compute_learning_rate
from kinbase.training.recipe_loading import load_recipe
from kinbase.training.samplers import Batch
from kinbase.training.steps.mxnet_step import MXNetStep
from kinbase.training.steps.torch_step import TorchStep

pytestmark = MXNET_MARKS

ENGINES = ("torch", "mxnet")
CROP_COUNT = 96
FAMILY_LABELS = np.arange(CROP_COUNT) // 8
BATCH_SIZE = 64
TWENTY_EPOCHS = {
    "epochs": 20,
    "optimizer.rate": 1e-3,
    "optimizer.clip": 0.05,
    "schedule.warmup_steps": 5,
    "schedule.cooldown_steps": 8,
}


@pytest.fixture(scope="module")
def crops(synthetic_dataset):
    return load_crops(synthetic_dataset.train, CROP_COUNT)


@pytest.fixture(scope="module")
def small_checkpoint(crops, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("small") / "model"
    return save_random_checkpoint(build_small_symbol(), prefix, to_nchw(crops))


def compute_weight_update(initial_graph, trained_weights):
    """Return the change of all trainable weights as one vector."""
    return np.concatenate(
        [
            trained_weights[name].ravel() - initial_graph.weights[name].ravel()
            for name in initial_graph.get_trainable_weight_names()
        ]
    )


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_same_pixels(actual, expected):
    """Compare a (1, 3, H, W) tensor with MXNet's (H, W, 3) image, up to rounding."""
    difference = np.abs(actual[0].permute(1, 2, 0).numpy() - expected.asnumpy())
    assert difference.max() <= 1
    assert difference.mean() < 0.1


@pytest.mark.parametrize("factor", [0.861, 1.137])
@pytest.mark.parametrize(
    ("operation", "mxnet_operator"),
    [
        (BRIGHTNESS, "random_brightness"),
        (CONTRAST, "random_contrast"),
        (SATURATION, "random_saturation"),
    ],
)
def test_color_jitter_matches_mxnet(crops, operation, mxnet_operator, factor):
    pixels = torch.from_numpy(to_nchw(crops[:1]))
    actual = apply_color_jitter(
        pixels, torch.tensor([operation]), torch.from_numpy(np.array([factor]))
    )
    image = to_mxnet(crops[0], dtype="uint8")
    assert_same_pixels(actual, getattr(mx.nd.image, mxnet_operator)(image, factor, factor))


def test_lighting_noise_matches_mxnet(crops):
    coefficients = (0.3, -2.0, 3.0)
    actual = add_lighting_noise(torch.from_numpy(to_nchw(crops[:1])), torch.tensor([coefficients]))
    image = to_mxnet(crops[0], dtype="uint8")
    assert_same_pixels(actual, mx.nd.image.adjust_lighting(image, alpha=coefficients))


def create_objective():
    torch.manual_seed(0)
    training_set = TrainingSet([""] * CROP_COUNT, FAMILY_LABELS, FAMILY_LABELS)
    return FamilyHeadObjective(training_set, 32, FamilyHeadObjective.Options())


def iterate_steps():
    """Yield each step's image indices and learning rate."""
    recipe = load_recipe("paper", TWENTY_EPOCHS)
    for step in range(20):
        indices = np.random.default_rng(step).permutation(CROP_COUNT)[:BATCH_SIZE]
        yield indices, compute_learning_rate(recipe, step, 1)


@pytest.fixture(scope="module")
def gluon_weights(small_checkpoint, crops):
    """The oracle: the paper's construction, one symbol with the head, after 20 steps."""
    block = build_classifier(small_checkpoint, class_count=12)
    head_weights = {
        f"head_{name}": to_mxnet(tensor.numpy())
        for name, tensor in create_objective().state_dict().items()
    }
    parameters = block.collect_params()
    parameters.load_dict({**mx.nd.load(f"{small_checkpoint}-0000.params"), **head_weights})
    trainer = mx.gluon.Trainer(
        parameters, "sgd", {"momentum": 0.9, "wd": 1e-4, "clip_gradient": 0.05}
    )
    clipped_fractions = []
    for indices, learning_rate in iterate_steps():
        with mx.autograd.record():
            logits = block(to_mxnet(to_nchw(crops[indices])))
            labels = to_mxnet(FAMILY_LABELS[indices])
            loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()(logits, labels)
        loss.backward()
        gradient = parameters["head_weight"].grad() / BATCH_SIZE
        clipped_fractions.append((gradient.abs() > 0.05).mean().asscalar())
        trainer.set_learning_rate(learning_rate)
        trainer.step(BATCH_SIZE)
    mx.nd.waitall()
    assert 0.1 < np.mean(clipped_fractions) < 0.9  # so the comparison covers clipping
    return {name: parameter.data().asnumpy() for name, parameter in parameters.items()}


@pytest.mark.parametrize("step_class", [TorchStep, MXNetStep])
def test_twenty_steps_match_gluon_trainer(small_checkpoint, crops, gluon_weights, step_class):
    backbone = load_model(small_checkpoint).backbone
    step = step_class(
        backbone,
        create_objective(),
        load_recipe("paper", TWENTY_EPOCHS).optimizer,
        ComputeConfig(precision="fp32", device="cpu"),
    )
    for indices, learning_rate in iterate_steps():
        inputs = step.device_context.transfer_images(crops[indices])
        step.train_batch(inputs, Batch(indices), learning_rate, 0)

    weights = step.export_graph().weights
    statistic = "u3_bn3_moving_mean"
    np.testing.assert_allclose(weights[statistic], gluon_weights[statistic], atol=1e-4)
    actual_update = compute_weight_update(backbone.graph, weights)
    expected_update = compute_weight_update(backbone.graph, gluon_weights)
    assert compute_relative_error(actual_update, expected_update) < 1e-3


@pytest.fixture(scope="module", params=["paper", "paper-classification"])
def small_models(request, small_checkpoint, synthetic_dataset, tmp_path_factory):
    """The model directory that each engine gives after 20 steps, by engine."""
    root = tmp_path_factory.mktemp("small_models")
    for engine in ENGINES:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KINBASE_HOME", str(root / "kinbase-home"))
            increasing_aucs = itertools.count()  # so that both engines select the last epoch
            patch.setattr(
                "kinbase.metrics.roc.RocCurve.compute_auc",
                lambda _, aucs=increasing_aucs: next(aucs),
            )
            result = kinbase.finetune(
                train=synthetic_dataset.train,
                val=synthetic_dataset.val,
                val_pairs=synthetic_dataset.pairs,
                model=small_checkpoint,
                recipe=request.param,
                overrides={**TWENTY_EPOCHS, "max_steps": 20},
                precision="fp32",
                engine=engine,
                output=root / engine,
            )
        assert result["best_epoch"] == 20
    return {engine: root / engine for engine in ENGINES}


@pytest.fixture(scope="module")
def mobilefacenet_models(published_models, synthetic_dataset, tmp_path_factory):
    """The model directory that each engine gives after 3 steps from real weights, by engine."""
    root = tmp_path_factory.mktemp("mobilefacenet_models")
    for family in sorted(synthetic_dataset.train.glob("F*"))[:3]:
        shutil.copytree(family, root / "train" / family.name)
    write_csv(root / "pairs.csv", read_csv(synthetic_dataset.pairs)[:12])
    overrides = {"max_steps": 3, "batch_size": 8, "schedule.warmup_steps": 0, "fall_back": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINBASE_HOME", str(root / "kinbase-home"))
        patch.setattr("kinbase.pipelines.calibration._NUISANCE_FACE_COUNT", 1)
        for engine in ENGINES:
            kinbase.finetune(
                train=root / "train",
                val=synthetic_dataset.val,
                val_pairs=root / "pairs.csv",
                model=published_models / "mobilefacenet",
                overrides=overrides,
                precision="fp32",
                aligned=True,
                engine=engine,
                output=root / engine,
            )
    return {engine: root / engine for engine in ENGINES}


def compute_update_difference(initial_model, trained_models):
    """Return the distance between the engines' weight updates, relative to MXNet's update."""
    initial_graph = load_model(initial_model).backbone.graph
    updates = {
        engine: compute_weight_update(initial_graph, load_model(directory).backbone.graph.weights)
        for engine, directory in trained_models.items()
    }
    return compute_relative_error(updates["torch"], updates["mxnet"])


def assert_engines_submit_same_scores(cli, *arguments, header_row_count):
    scores = {}
    for engine in ENGINES:
        cli.get_json(
            "submit", *arguments, "--engine", engine, "--precision", "fp32", "--scores", "s.csv"
        )
        scores[engine] = np.loadtxt("s.csv", delimiter=",", skiprows=header_row_count)
    np.testing.assert_allclose(scores["torch"], scores["mxnet"], rtol=0, atol=1e-4)


def assert_export_runs_on_mxnet(cli, model_directory, crops):
    cli.get_json("export", model_directory, "--format", "mxnet", "-o", "exported")
    [actual] = run_checkpoint("exported", to_nchw(crops))
    assert_same_direction(actual, embed_crops(model_directory, crops))


def test_finetune_gives_same_weights_on_both_engines(small_checkpoint, small_models):
    assert compute_update_difference(small_checkpoint, small_models) < 1e-3


def test_finetuned_model_gives_same_scores_on_both_engines(cli, small_models, synthetic_dataset):
    assert_engines_submit_same_scores(
        cli,
        *("--model", small_models["torch"], "--faces", synthetic_dataset.val),
        *("--track", 1, "--pairs", synthetic_dataset.pairs),
        header_row_count=1,
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_finetuned_model_exports_to_mxnet(cli, small_models, crops, engine):
    assert_export_runs_on_mxnet(cli, small_models[engine], crops)


def test_mobilefacenet_gets_same_weights_on_both_engines(published_models, mobilefacenet_models):
    initial_model = published_models / "mobilefacenet"
    assert compute_update_difference(initial_model, mobilefacenet_models) < 0.02


def test_mobilefacenet_gives_same_scores_on_both_engines(
    cli, mobilefacenet_models, synthetic_dataset
):
    options = ("--model", mobilefacenet_models["torch"], "--faces", synthetic_dataset.val)
    pairs = ("--track", 1, "--pairs", synthetic_dataset.pairs)
    search = ("--probes", synthetic_dataset.probes, "--gallery", synthetic_dataset.gallery)
    assert_engines_submit_same_scores(cli, *options, "--aligned", *pairs, header_row_count=1)
    assert_engines_submit_same_scores(
        cli, *options, "--aligned", "--track", 3, *search, header_row_count=0
    )


def test_finetuned_mobilefacenet_exports_to_mxnet(cli, mobilefacenet_models, crops):
    assert_export_runs_on_mxnet(cli, mobilefacenet_models["mxnet"], crops[::12])


def test_mxnet_run_with_dropout_resumes_exactly(cli, synthetic_dataset, crops, monkeypatch):
    save_random_checkpoint(build_small_symbol(dropout_ratio=0.4), "model", to_nchw(crops))
    command = (
        "finetune",
        *("--train", synthetic_dataset.train, "--val", synthetic_dataset.val),
        *("--val-pairs", synthetic_dataset.pairs, "--model", "model", "--engine", "mxnet"),
        *("--set=epochs=3", "--set=optimizer.rate=1"),
    )
    save_checkpoint = Checkpoint.save

    def save_and_copy_first_step(checkpoint, directory):
        save_checkpoint(checkpoint, directory)
        if checkpoint.progress.step == 1:
            shutil.copytree(directory, "interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_and_copy_first_step)
        expected_history = cli.get_json(*command, "-o", "uninterrupted")["history"]
    resumed_history = cli.get_json(*command, "-o", "interrupted", "--resume")["history"]
    expected_losses = [epoch["loss"] for epoch in expected_history[1:]]
    resumed_losses = [epoch["loss"] for epoch in resumed_history[1:]]
    assert resumed_losses == pytest.approx(expected_losses, rel=1e-5)
