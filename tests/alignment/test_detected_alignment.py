"""`align` and `embed` on real photos, with the published RetinaFace."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import ASTRONAUT_LANDMARKS, l2_normalize
from PIL import ExifTags, Image
from skimage.data import astronaut, coffee

import kinbase


@pytest.fixture(scope="module")
def aligned_photos(tmp_path_factory, detector):
    """One blank image and five of one face, at various sizes, after `align`. Read only."""
    root = tmp_path_factory.mktemp("aligned_photos")
    raw = root / "raw"
    raw.mkdir()
    photo = astronaut()
    tight_crop = photo[55:179, 170:278]
    images = {
        "photo.png": photo,
        "tight.jpg": tight_crop,
        "huge.JPG": cv2.resize(tight_crop, None, fx=12, fy=12),
        "tiny.png": np.pad(photo[::2, ::2], ((900, 900), (900, 900), (0, 0))),
        "blank.png": np.full((124, 108, 3), 128, np.uint8),
    }
    for name, pixels in images.items():
        Image.fromarray(pixels).save(raw / name)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(photo)).save(raw / "rotated.jpg", exif=exif)

    output = root / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINBASE_HOME", str(root / "kinbase-home"))
        result = kinbase.align(raw, output, detector=detector)
    lines = (output / "manifest.jsonl").read_text().splitlines()[1:]
    records = {record["path"]: record for record in map(json.loads, lines)}
    return SimpleNamespace(raw=raw, output=output, result=result, records=records)


def test_image_without_face_is_resized_and_counted(aligned_photos):
    assert aligned_photos.result["missed"] == 1
    assert aligned_photos.records["blank.png"]["outcome"] == "resized"


def test_tiny_face_is_found_on_retry(aligned_photos):
    assert aligned_photos.records["tiny.png"]["outcome"] == "retried"


@pytest.mark.parametrize(
    ("name", "offset"), [("photo.png", 0), ("rotated.jpg", 0), ("tight.jpg", (170, 55))]
)
def test_detected_landmarks_match_reference(aligned_photos, name, offset):
    landmarks = np.add(aligned_photos.records[name]["landmarks"], offset)
    assert np.abs(landmarks - ASTRONAUT_LANDMARKS).max() < 6


def test_aligned_and_raw_images_embed_alike(aligned_photos, sface, detector):
    aligned = kinbase.embed(aligned_photos.output, model=sface)
    raw = kinbase.embed(aligned_photos.raw, model=sface, detector=detector)
    assert aligned.missed.tolist() == raw.missed.tolist() == [True] + [False] * 5
    cosines = (l2_normalize(aligned.embeddings) * l2_normalize(raw.embeddings)).sum(1)
    assert cosines[1:].min() > 0.98


def test_one_face_embeds_alike_at_every_size(aligned_photos, sface):
    embeddings = l2_normalize(kinbase.embed(aligned_photos.output, model=sface).embeddings)
    assert (embeddings[1:] @ embeddings[2]).min() > 0.8


def test_on_miss_drop_deletes_resized_crop(cli, aligned_photos, detector):
    shutil.copytree(aligned_photos.output, "out")
    flags = ("--detector", detector, "--on-miss", "drop")
    result = cli.get_json("align", aligned_photos.raw, "out", *flags)
    assert (result["dropped"], result["unchanged"]) == (1, 5)
    assert not Path("out/blank.png").exists()


@pytest.fixture
def commands(sface, detector):
    """`embed` and `align` for an album that has one photo of two faces and one of none."""
    face = astronaut()[20:220, 130:320]
    two_faces = np.pad(np.hstack([face, face[:, ::-1]]), ((60, 60), (60, 0), (0, 0)), "edge")
    Path("album").mkdir()
    Image.fromarray(two_faces).save("album/two.png")
    Image.fromarray(coffee()).save("album/cup.png")
    return {
        "embed": ("embed", "album", "--model", sface, "--detector", detector, "-o", "e.npz"),
        "align": ("align", "album", "out", "--detector", detector),
    }


@pytest.mark.parametrize("command_name", ["embed", "align"])
def test_ignored_faces_are_reported_on_first_and_cached_run(cli, commands, command_name):
    for _ in range(2):
        assert "Passed over 1 other" in cli.get_stdout(*commands[command_name])


def test_embed_all_faces_saves_each_face_and_skips_damaged_photo(cli, commands):
    Path("album/broken.jpg").write_bytes(b"half")
    assert cli.get_json(*commands["embed"], "--all-faces")["damaged"] == ["broken.jpg"]
    saved = np.load("e.npz")
    assert saved["paths"].tolist() == ["two.png"] * 2
    assert saved["faces"].tolist() == [1, 2]


def test_align_all_faces_replaces_main_crops_and_skips_damaged_photo(cli, commands, sface):
    cli.get_json(*commands["align"])
    Path("album/broken.jpg").write_bytes(b"half")
    result = cli.get_json(*commands["align"], "--all-faces", "--prune")
    assert (result["faces"], result["passed_over"], result["damaged"]) == (2, 0, ["broken.jpg"])
    assert kinbase.embed("out", model=sface).paths == ["two.png_face1.jpg", "two.png_face2.jpg"]


def test_align_all_faces_crops_match_embed_all_faces(cli, commands, sface):
    cli.get_json(*commands["embed"], "--all-faces")
    cli.get_json(*commands["align"], "--all-faces")
    actual = l2_normalize(kinbase.embed("out", model=sface).embeddings)
    expected = l2_normalize(np.load("e.npz")["embeddings"])
    assert (actual * expected).sum(1).min() > 0.98


def test_align_all_faces_rerun_is_up_to_date(cli, commands):
    Path("album/broken.jpg").write_bytes(b"half")
    cli.get_json(*commands["align"], "--all-faces")
    assert cli.get_json(*commands["align"], "--all-faces")["unchanged"] == 2
