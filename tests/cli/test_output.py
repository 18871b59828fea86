"""Text on standard output."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from kinbase.cli.output import print_table


def run_with_cp1252_stdout(*arguments):
    command = [sys.executable, "-m", "kinbase", *map(str, arguments)]
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    return subprocess.run(command, env=environment, capture_output=True).stdout


def test_table_is_left_aligned_and_keeps_number_formatting(capsys):
    print_table(("Fold", "AUC"), [(1, "0.5000"), ("median", "")], "Title")
    assert capsys.readouterr().out == "Title\nFold    AUC\n1       0.5000\nmedian\n\n"


def test_unencodable_file_name_is_escaped(synthetic_dataset):
    Path("album").mkdir()
    shutil.copy(next(synthetic_dataset.val.rglob("*.jpg")), "album/孙.jpg")
    probe = synthetic_dataset.val / "F0021/MID1"
    model = synthetic_dataset.model_directory
    # Without --aligned, the subprocess would download the default detector to check the crop.
    stdout = run_with_cp1252_stdout("search", probe, "album", "--model", model, "--aligned")
    assert rb"\u5b59.jpg" in stdout


def test_comparison_with_unencodable_symbols_is_printed(synthetic_dataset):
    stdout = run_with_cp1252_stdout(
        *("evaluate", "--track", 1, "--resamples", 0),
        *("--model", synthetic_dataset.model_directory, "--model", synthetic_dataset.network),
        *("--faces", synthetic_dataset.val, "--pairs", synthetic_dataset.pairs),
    )
    assert b"Paired difference" in stdout
