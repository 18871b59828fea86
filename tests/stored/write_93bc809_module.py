"""Write a 0.3.0 run that starts from a PyTorch module: write_93bc809_module.py OUTPUT.zip

Run it with commit 93bc809 installed. It trains on the synthetic faces in `93bc809.zip`.
"""

import importlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import kinbase

DATA_ARCHIVE = Path(__file__).resolve().with_name("93bc809.zip")
# The recipe overrides of each run. `best` trains a tail, and `paper` trains every layer.
OVERRIDES = {
    "best": {"traits.size": 4},
    "paper": {"optimizer.rate": 0.1},
}


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 8, 8, bias=False), nn.BatchNorm2d(6), nn.PReLU(6)),
        *(nn.Conv2d(6, 6, 3, 2), nn.PReLU(6)),
        *(nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 6)),  # on the last axis, as in a transformer
        *(nn.Flatten(), nn.Linear(216, 12), nn.BatchNorm1d(12)),
    )


def run_finetune(recipe, output, model, **options):
    return kinbase.finetune(
        recipe=recipe,
        overrides={"epochs": 2, "batch_size": 8, "fall_back": False, **OVERRIDES[recipe]},
        model=model,
        input_scaling="rgb,127.5,127.5",
        train="train",
        val="val",
        val_pairs="pairs.csv",
        output=output,
        precision="fp32",
        device="cpu",
        cache=False,
        **options,
    )


def write_runs():
    """Write each run's first checkpoint, and the `model.json` that it finishes with."""
    checkpoint_class = importlib.import_module("kinbase.training.gradient.checkpoint").Checkpoint
    save = checkpoint_class.save

    def save_and_copy_first_checkpoint(checkpoint, directory):
        save(checkpoint, directory)
        destination = Path("stored", f"{directory}-interrupted")
        if not destination.exists():
            destination.mkdir(parents=True)
            shutil.copy(Path(directory, "checkpoint.safetensors"), destination)

    checkpoint_class.save = save_and_copy_first_checkpoint
    for recipe in OVERRIDES:
        run_finetune(recipe, f"module-{recipe}", build_network())
        shutil.copy(Path(f"module-{recipe}", "model.json"), Path("stored", f"module-{recipe}.json"))


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.chdir(scratch_directory)
        shutil.unpack_archive(DATA_ARCHIVE)
        write_runs()
        shutil.make_archive(str(archive.with_suffix("")), "zip", "stored")
