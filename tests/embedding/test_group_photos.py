"""Photos with several faces, with the published SFace and RetinaFace."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import l2_normalize
from PIL import Image
from skimage.data import astronaut

import kinbase
from kinbase.alignment.cropper import Cropper
from kinbase.errors import NoFaceError

FACE = astronaut()[20:220, 130:320]


def compose_photo(*placements, shape=(500, 900)):
    """Paste `FACE` on a gray background, once for each (left, top, scale)."""
    photo = np.full((*shape, 3), 120, np.uint8)
    for left, top, scale in placements:
        face = cv2.resize(FACE, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        photo[top : top + face.shape[0], left : left + face.shape[1]] = face
    return photo


@pytest.fixture(scope="module")
def searched_album(tmp_path_factory, sface, detector):
    """A probe, an album, the result of searching it, and the cache that this filled. Read only."""
    root = tmp_path_factory.mktemp("searched_album")
    album = root / "album"
    album.mkdir()
    three_faces = compose_photo((40, 50, 1), (350, 200, 0.8), (650, 30, 1.2))
    Image.fromarray(three_faces).save(album / "three.png")
    Image.fromarray(compose_photo()).save(album / "wall.png")
    probe = root / "probe.png"
    Image.fromarray(FACE).save(probe)
    home = root / "kinbase-home"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINBASE_HOME", str(home))
        result = kinbase.search(probe, album, model=sface, detector=detector)
    return SimpleNamespace(album=album, probe=probe, home=home, result=result)


@pytest.fixture
def cached_model_flags(searched_album, sface, detector, monkeypatch):
    """Copy the searched album and its cache here, and make any further detection fail."""
    shutil.copytree(searched_album.album, "album")
    shutil.copy(searched_album.probe, "probe.png")
    shutil.copytree(searched_album.home, "kinbase-home")
    monkeypatch.setattr(Cropper, "detect_faces", None)
    return ("--model", sface, "--detector", detector)


def test_search_numbers_faces_from_left_to_right(searched_album):
    left_edges = {match["face"]: match["box"][0] for match in searched_album.result["matches"]}
    np.testing.assert_allclose([left_edges[face] for face in (1, 2, 3)], [90, 390, 710], atol=15)


def test_search_matches_every_face_of_group_photo(searched_album):
    result = searched_album.result
    assert (result["faces"], result["no_face"]) == (3, ["wall.png"])
    assert all(match["score"] > 0.8 and match["same_person"] for match in result["matches"])


def test_verify_ignores_small_bystander(sface, detector):
    photo = compose_photo((200, 20, 2), (750, 100, 0.4))
    assert kinbase.verify(photo, FACE, model=sface, detector=detector)["same_person"]


def test_ambiguous_probe_lists_and_shows_its_faces(cli, cached_model_flags):
    flags = (*cached_model_flags, "--sheet", "choices.html")
    result = cli.run("search", "album/three.png", "album", *flags)
    assert result.exit_code == 1
    assert "--face N" in result.stderr
    assert "  3: " in result.stderr
    assert Path("choices.html").read_text().count("<img") == 3


def test_face_option_selects_probe(cli, cached_model_flags):
    flags = (*cached_model_flags, "--face", 2, "--top", 1)
    [match] = cli.get_json("search", "album/three.png", "album", *flags)["matches"]
    assert match["face"] == 2
    assert match["score"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("people", "expected_fix"),
    [(("probe.png", "album/three.png"), "--face-b N"), (("album", "probe.png"), "crop it")],
)
def test_verify_suggests_fix_for_ambiguous_photo(cli, cached_model_flags, people, expected_fix):
    assert expected_fix in cli.run("verify", *people, *cached_model_flags).stderr


def test_verify_rejects_photo_without_face(cli, cached_model_flags):
    arguments = ("verify", "probe.png", "album/wall.png", *cached_model_flags)
    assert "wall.png" in cli.expect_error(NoFaceError, *arguments)


def test_search_finds_tiny_and_frame_filling_faces_in_large_photos(sface, detector):
    photos = [
        compose_photo((300, 300, 25), (7000, 4000, 0.7), shape=(6000, 8000)),
        cv2.resize(astronaut()[65:170, 180:270], (3000, 3500)),
    ]
    matches = kinbase.search(FACE, photos, model=sface, detector=detector)["matches"]
    assert sorted(match["path"] for match in matches if match["score"] > 0.6) == ["0", "0", "1"]


def test_crop_finds_lone_tiny_face_in_48_megapixels(sface, detector):
    photo = compose_photo((7000, 4000, 0.4), shape=(6000, 8000))
    crops = kinbase.crop(photo, detector=detector).crops
    assert kinbase.verify(crops, FACE, model=sface, detector=detector)["score"] > 0.6


def test_loaded_model_opens_each_network_once_and_matches_functions(sface, detector, monkeypatch):
    mirrored_face = FACE[:, ::-1].copy()
    expected = kinbase.verify(FACE, mirrored_face, model=sface, detector=detector, cache=False)
    model = kinbase.load(sface, detector=detector, cache=False)
    monkeypatch.setattr("kinbase.embedding.encoder.open_runner", None)
    assert model.verify(FACE, mirrored_face) == expected

    monkeypatch.setattr("kinbase.detection.retinaface.open_runner", None)
    [match] = model.search(FACE, mirrored_face)["matches"]
    assert match["score"] == pytest.approx(expected["score"])
    first, second = l2_normalize(model.embed([FACE, mirrored_face]).embeddings)
    assert first @ second == pytest.approx(expected["score"], abs=1e-3)
