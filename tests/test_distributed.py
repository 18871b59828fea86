"""Two CPU processes under torchrun give the results of one process."""

import os
import subprocess
import sys

import numpy as np
import pytest

import kinbase
from kinbase.models.loading import load_model

# With an odd batch size, the two processes' shards differ in size.
OVERRIDES = {"max_steps": 2, "batch_size": 23, "optimizer.rate": 0.01, "schedule.warmup_steps": 0}
RECIPES = ("paper", "best")
OPTIONS = {"precision": "fp32", "cache": False}
WORKER_SCRIPT = f"""
import sys, kinbase
train, val, pairs, model = sys.argv[1:]
kinbase.embed(val, model=model, output="embeddings.npz", **{OPTIONS!r})
for recipe in {RECIPES!r}:
    kinbase.finetune(model=model, train=train, val=val, val_pairs=pairs, recipe=recipe,
                     output=recipe, overrides={OVERRIDES!r}, **{OPTIONS!r})
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the loopback interface `lo`")


@pytest.fixture(scope="module")
def torchrun_directory(synthetic_dataset, tmp_path_factory):
    """The directory of the outputs that `WORKER_SCRIPT` writes in two processes."""
    directory = tmp_path_factory.mktemp("torchrun")
    (directory / "worker.py").write_text(WORKER_SCRIPT)
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("worker.py", synthetic_dataset.train, synthetic_dataset.val),
        *(synthetic_dataset.pairs, synthetic_dataset.network),
    ]
    environment = {
        **os.environ,
        "KINBASE_HOME": str(directory / "kinbase-home"),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return directory


def compute_weight_update(initial_model, trained_model):
    """Return the change of all weights, as one vector."""
    initial_weights = load_model(initial_model).backbone.graph.weights
    weights = load_model(trained_model).backbone.graph.weights
    return np.concatenate(
        [(weights[name] - initial_weights[name]).ravel() for name in initial_weights]
    )


def test_two_processes_give_same_embeddings(synthetic_dataset, torchrun_directory):
    expected = kinbase.embed(
        synthetic_dataset.val, model=synthetic_dataset.network, device="cpu", **OPTIONS
    )
    actual = np.load(torchrun_directory / "embeddings.npz")
    assert actual["paths"].tolist() == expected.paths
    np.testing.assert_allclose(actual["embeddings"], expected.embeddings, atol=1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_two_processes_give_same_weight_update(synthetic_dataset, torchrun_directory, recipe):
    kinbase.finetune(
        model=synthetic_dataset.network,
        train=synthetic_dataset.train,
        val=synthetic_dataset.val,
        val_pairs=synthetic_dataset.pairs,
        recipe=recipe,
        overrides=OVERRIDES,
        output="single-process",
        device="cpu",
        **OPTIONS,
    )
    expected = compute_weight_update(synthetic_dataset.network, "single-process")
    actual = compute_weight_update(synthetic_dataset.network, torchrun_directory / recipe)
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)
