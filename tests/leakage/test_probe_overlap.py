"""A gallery must not contain the probes' images, which would be ranked first."""

import shutil
from pathlib import Path

import pytest
from helpers import read_csv, write_csv

from kinbase.errors import LeakageError


@pytest.fixture
def probe_images(synthetic_dataset):
    """One image of each probe, relative to the validation directory."""
    root = synthetic_dataset.val
    probes = read_csv(synthetic_dataset.probes)
    return [min((root / probe["path"]).iterdir()).relative_to(root) for probe in probes]


def write_extended_gallery(dataset, families_by_path):
    """Append images to the gallery, and return the arguments that name the lists."""
    extra_rows = [
        {"index": index, "path": path, "fid": family}
        for index, (path, family) in enumerate(families_by_path.items(), start=100)
    ]
    write_csv("gallery.csv", read_csv(dataset.gallery) + extra_rows)
    return ("--track", 3, "--probes", dataset.probes, "--gallery", "gallery.csv")


def test_evaluate_rejects_probe_image_in_gallery(cli, synthetic_dataset, probe_images):
    lists = write_extended_gallery(synthetic_dataset, {probe_images[0]: "F0021"})
    model_arguments = ("--model", synthetic_dataset.network, "--faces", synthetic_dataset.val)
    assert "gallery.csv" in cli.expect_error(LeakageError, "evaluate", *lists, *model_arguments)


def test_evaluate_rejects_copies_of_probe_images_in_gallery(cli, synthetic_dataset, probe_images):
    faces = shutil.copytree(synthetic_dataset.val, Path("faces"))
    families_by_path = {}
    for index, path in enumerate(probe_images):
        shutil.copy(faces / path, faces / f"{index}.jpg")
        families_by_path[f"{index}.jpg"] = path.parts[0]
    lists = write_extended_gallery(synthetic_dataset, families_by_path)
    model_arguments = ("--model", synthetic_dataset.network, "--faces", faces)
    assert "gallery.csv" in cli.expect_error(LeakageError, "evaluate", *lists, *model_arguments)


def test_score_rejects_probe_image_in_gallery(cli, synthetic_dataset, probe_images):
    lists = write_extended_gallery(synthetic_dataset, {probe_images[0]: "F0021"})
    assert "gallery.csv" in cli.expect_error(LeakageError, "score", "ranking.csv", *lists)
