"""Write what commit b9f3d6e stores: write_b9f3d6e.py OUTPUT.zip DETECTOR.pth

That is model directory format 5 and album store format 1. Run it with that commit on PYTHONPATH.
The inputs are those in 93bc809.zip, over which the archive is unpacked.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from write_93bc809 import COMPUTE_OPTIONS, DATA_OPTIONS, RUNS, write_album

import kinbase

UNIFIED_OVERRIDES = {
    "epochs": 1,
    "objective.width": 8,
    "tail.views": 1,
    "fall_back": False,
}


def write_models():
    runs = {**RUNS, "unified": {**RUNS["best"], "recipe": "unified"}}
    runs["unified"]["overrides"] = UNIFIED_OVERRIDES
    photos = sorted(Path("val").rglob("*.jpg"))
    verdicts = {}
    for name, run in runs.items():
        model = f"b9f3d6e/{name}"
        kinbase.finetune(**DATA_OPTIONS, **run, output=model, **COMPUTE_OPTIONS)
        for suffix, pool in (("", False), ("-pooled", True)):
            outputs = {"output": f"{model}{suffix}.csv", "scores": f"{model}{suffix}-scores.csv"}
            inputs = {"model": model, "faces": "val", "pairs": "pairs.csv"}
            kinbase.submit(track=1, pool=pool, **inputs, **outputs, **COMPUTE_OPTIONS)
        if name != "projected":
            verdicts[name] = kinbase.verify(photos[0], photos[2], model=model, **COMPUTE_OPTIONS)
    Path("b9f3d6e/verdicts.json").write_text(json.dumps(verdicts, indent=1))


if __name__ == "__main__":
    archive, detector = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch_directory:
        shutil.unpack_archive(Path(__file__).with_name("93bc809.zip"), scratch_directory)
        os.chdir(scratch_directory)
        Path("b9f3d6e").mkdir()
        write_models()
        write_album("b9f3d6e/crops", "b9f3d6e/crops-people", "train", aligned=True)
        write_album("b9f3d6e/album", "b9f3d6e/people", "raw/val", detector=detector)
        shutil.make_archive(str(archive.with_suffix("")), "zip", base_dir="b9f3d6e")
