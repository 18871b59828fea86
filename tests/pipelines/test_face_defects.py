"""A face of which no error rate is true gets a score and a reason, and no verdict or ratio."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kinbase
from kinbase.embedding import network_source

DEFECTS = {
    "narrower than 24 px": {"box": np.array([0, 0, 20, 26])},
    "in profile": {"frontalness": 0.02},
    "cut off": {"visible_fraction": 0.6},
    "too blurred": {"sharpness": 0.1},
}


@pytest.fixture
def add_defect(monkeypatch):
    """Return a function that sets the measures of the face in each file named `defective.jpg`."""
    unpack_faces = network_source._unpack_faces

    def add_defect(**measures):
        def unpack_with_defect(*arguments):
            return [
                replace(face, **measures) if "defective" in face.image_name else face
                for face in unpack_faces(*arguments)
            ]

        monkeypatch.setattr(network_source, "_unpack_faces", unpack_with_defect)

    return add_defect


@pytest.fixture
def child_photo(synthetic_dataset):
    """Write a father's `father/clear.jpg` and `father/defective.jpg`, and return his child's."""
    Path("father").mkdir()
    sources = sorted((synthetic_dataset.val / "F0021/MID1").iterdir())
    for source, name in zip(sources, ("clear.jpg", "defective.jpg"), strict=True):
        shutil.copy(source, Path("father", name))
    return min((synthetic_dataset.val / "F0021/MID3").iterdir())


@pytest.fixture
def model(synthetic_dataset):
    return kinbase.load(synthetic_dataset.model_directory, aligned=True)


@pytest.mark.parametrize("reason", DEFECTS)
def test_defective_face_gets_score_and_reason_only(model, child_photo, add_defect, reason):
    expected_score = model.verify("father/defective.jpg", child_photo)["score"]
    add_defect(**DEFECTS[reason])
    result = model.verify("father/defective.jpg", child_photo)
    assert result["score"] == expected_score
    assert f"defective.jpg is {reason}" in result["note"]
    for key in ("verdict", "likelihood_ratio", "false_positive_rate", "false_negative_rate"):
        assert result[key] is None


def test_defective_photo_among_clear_ones_is_named_and_left_out(model, child_photo, add_defect):
    add_defect(frontalness=0)
    result = model.verify("father", child_photo)
    assert (
        result["likelihood_ratio"]
        == model.verify("father/clear.jpg", child_photo)["likelihood_ratio"]
    )
    assert "defective.jpg" in result["note"]


def test_search_gives_no_ratio_for_defective_match(cli, synthetic_dataset, child_photo, add_defect):
    add_defect(frontalness=0)
    model_options = ("--model", synthetic_dataset.model_directory, "--aligned")
    command = ("search", child_photo, "father", *model_options)
    matches = {match["path"]: match for match in cli.get_json(*command)["matches"]}
    assert matches["clear.jpg"]["likelihood_ratio"] > 0
    assert matches["defective.jpg"]["likelihood_ratio"] is None
    assert "defective.jpg  (the face is in profile" in cli.get_stdout(*command)


def test_search_gives_no_ratio_for_defective_probe(model, child_photo, add_defect):
    add_defect(frontalness=0)
    result = model.search("father/defective.jpg", child_photo)
    assert result["matches"][0]["likelihood_ratio"] is None
    assert "in profile" in result["note"]
