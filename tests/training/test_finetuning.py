"""Whole runs of the recipe `paper`: their results, their output and their checks."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
from click.testing import CliRunner
from helpers import read_csv, read_doc_example

import kinbase
from kinbase.backends.compute import ComputeConfig
from kinbase.cli import main
from kinbase.data.images.manifest import MANIFEST_FILE_NAME
from kinbase.errors import LeakageError, OutputConflictError

SAMPLER_WITHOUT_BASE_CLASS = """
class HalvesSampler:
    def __init__(self, data, batch_size, options):
        self.image_count = len(data.paths)

    def __len__(self):
        return 2

    def epoch(self, rng):
        return rng.permutation(self.image_count).reshape(2, -1)
"""


@pytest.fixture(scope="module")
def paper_run(synthetic_dataset, finetune_command, short_paper_overrides, module_directory):
    """Six epochs, run from the command line."""
    directory = module_directory / "tuned"
    overrides = short_paper_overrides | {"epochs": 6}
    arguments = [
        *finetune_command,
        *(f"--set={key}={value}" for key, value in overrides.items()),
        *("--val-triplets", synthetic_dataset.triplets, "-o", directory, "--json"),
    ]
    process = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert process.exit_code == 0, process.stderr
    return SimpleNamespace(
        directory=directory, result=json.loads(process.stdout), log=process.stderr
    )


def test_log_reports_epoch_and_remaining_time(paper_run):
    assert "Epoch 2/6" in paper_run.log
    assert "left" in paper_run.log


def test_loss_decreases(paper_run):
    history = paper_run.result["history"]
    assert history[-1]["loss"] < history[1]["loss"] / 2


def test_result_has_auc_of_best_epoch(paper_run):
    result = paper_run.result
    assert result["auc"] == max(record["auc"] for record in result["history"][1:])
    assert result["auc"] > result["auc_before"]


def test_model_directory_has_expected_files(paper_run):
    assert {path.name for path in paper_run.directory.iterdir()} == {
        "objective.safetensors",
        "model.json",
        "network.onnx",
        "cohort.safetensors",
        "identity.safetensors",
        "training_faces.safetensors",
        "training.csv",
    }


@pytest.mark.parametrize(("track", "task"), [(1, "pairs"), (2, "triplets")])
def test_evaluation_reproduces_calibration(synthetic_dataset, paper_run, track, task):
    evaluation = kinbase.evaluate(
        track=track,
        model=paper_run.directory,
        faces=synthetic_dataset.val,
        resamples=0,
        **{task: getattr(synthetic_dataset, task)},
    )
    assert evaluation["auc"] == pytest.approx(paper_run.result[task]["auc"], abs=2e-3)
    assert evaluation["fpr"] == pytest.approx(0.2, abs=0.03)


@pytest.fixture
def training_family_options(synthetic_dataset, paper_run):
    """Arguments that apply the trained model to pairs of its own training families."""
    kinbase.pairs(synthetic_dataset.train, output="train-pairs.csv")
    return {
        "model": paper_run.directory,
        "faces": synthetic_dataset.train,
        "pairs": "train-pairs.csv",
    }


def test_calibration_rejects_training_families(training_family_options):
    with pytest.raises(LeakageError, match=r"train-pairs\.csv"):
        kinbase.calibrate(output="recalibrated", **training_family_options)


def test_evaluation_rejects_training_families(training_family_options):
    with pytest.raises(LeakageError, match=r"train-pairs\.csv"):
        kinbase.evaluate(track=1, **training_family_options)


def test_validation_on_training_families_is_rejected(synthetic_dataset, finetune):
    with pytest.raises(LeakageError, match="training families"):
        finetune("model", val=synthetic_dataset.train, val_pairs=None)


@pytest.mark.parametrize("flags", [(), ("--resume",)])
def test_model_of_another_run_is_not_overwritten(cli, finetune_command, paper_run, flags):
    arguments = (*finetune_command, "-o", paper_run.directory, *flags)
    assert "--force" in cli.expect_error(OutputConflictError, *arguments)


def test_saved_weights_are_those_of_best_epoch(finetune, short_paper_overrides, monkeypatch):
    aucs = iter([0.5, 0.9, 0.6, 0.7, 0.5, 0.9])  # epochs 0 to 3 of one run, 0 and 1 of the next
    roc_stub = SimpleNamespace(compute_auc=lambda: next(aucs))
    monkeypatch.setattr("kinbase.pipelines.validation_set.RocCurve", lambda *_: roc_stub)
    assert finetune("three-epochs", short_paper_overrides)["best_epoch"] == 1
    finetune("one-epoch", short_paper_overrides | {"max_steps": 3})
    # The files' notes differ, since only the first run selected among epochs.
    assert onnx.load("three-epochs/network.onnx").graph == onnx.load("one-epoch/network.onnx").graph


def copy_with_three_faceless_images(source, destination):
    manifest = shutil.copytree(source, Path(destination)) / MANIFEST_FILE_NAME
    manifest.write_text(manifest.read_text().replace('"given"', '"resized"', 3))


def test_images_without_a_face_are_not_trained_on(
    synthetic_dataset, finetune, short_paper_overrides, caplog
):
    caplog.set_level("INFO", "kinbase")
    copy_with_three_faceless_images(synthetic_dataset.train, "train")
    finetune("model", short_paper_overrides | {"max_steps": 1}, train="train")
    assert "on 93 images" in caplog.text


def test_images_without_a_face_are_counted_in_evaluation(synthetic_dataset, paper_run):
    copy_with_three_faceless_images(synthetic_dataset.val, "val")
    paths = sorted(path.relative_to("val").as_posix() for path in Path("val").rglob("*.jpg"))
    listed_paths = {row[side] for row in read_csv(synthetic_dataset.pairs) for side in ("p1", "p2")}
    evaluation = kinbase.evaluate(
        track=1, model=paper_run.directory, faces="val", pairs=synthetic_dataset.pairs, resamples=0
    )
    assert evaluation["missed_faces"] == len(listed_paths & set(paths[:3])) > 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_loss_is_close_to_fp32(
    finetune, short_paper_overrides, precision, monkeypatch
):
    # A CPU is refused fp16 only because it is slow, so lift that check to test loss scaling.
    monkeypatch.setattr(ComputeConfig, "_resolve_cpu_precision", lambda config: config.precision)
    overrides = short_paper_overrides | {"max_steps": 2, "optimizer.rate": 1e-4}
    fp32_result = finetune("fp32", overrides, precision="fp32")
    mixed_result = finetune("mixed", overrides, precision=precision)
    fp32_loss = fp32_result["history"][1]["loss"]
    mixed_loss = mixed_result["history"][1]["loss"]
    assert mixed_loss == pytest.approx(fp32_loss, rel=0.02)
    assert mixed_loss != fp32_loss


def test_objective_and_sampler_without_base_classes_train(
    finetune, short_paper_overrides, monkeypatch
):
    objective_source = read_doc_example("extending.md", "my_objective.py")
    Path("my_objective.py").write_text(objective_source + SAMPLER_WITHOUT_BASE_CLASS)
    monkeypatch.syspath_prepend(Path.cwd())
    components = {
        "objective.name": "my_objective:IdentityHead",
        "sampler.name": "my_objective:HalvesSampler",
    }
    history = finetune("model", short_paper_overrides | components)["history"]
    assert history[-1]["loss"] < history[1]["loss"]
