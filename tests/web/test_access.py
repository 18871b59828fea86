"""Who may call the server, and which files it serves."""

import io
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
from helpers import read_csv, write_csv
from PIL import Image

import kinbase
from kinbase.albums.state import StoredFace
from kinbase.errors import ArgumentError, DatasetError
from kinbase.io.hashing import hash_bytes
from kinbase.web.images import render_photo

RENAME_BODY = {"person": "Person 0", "name": {"text": "Ann", "is_listed": False}}


@pytest.mark.parametrize("path", ["", "album", "crops/1", "photos/1", "static/main.js"])
def test_only_the_token_opens_a_path(client, path):
    origin = client.url.rsplit("/", 2)[0]
    assert client.http.get(client.url + path).status_code == 200
    for root in ("/", f"/{'0' * 32}/", "/é/"):
        assert client.http.get(origin + root + path).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "localhost.example.test:80"},
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_foreign_host_or_origin_is_refused(client, headers):
    response = client.http.post(f"{client.url}rename", json=RENAME_BODY, headers=headers)
    assert response.status_code == 403
    assert client.get("history")["actions"] == []


def test_malformed_body_is_refused(client):
    assert client.http.post(f"{client.url}rename", data=RENAME_BODY).status_code == 415
    client.post("rename", 400, person=1)


def test_server_listens_on_loopback_only(client):
    assert client.server._server.socket.getsockname()[0] == "127.0.0.1"


def test_row_that_names_another_file_is_not_served(start_review):
    shutil.copy("album/0-0.png", "private.png")
    rows = read_csv("out/people.csv")
    added_row = {"path": str(Path("private.png").resolve()), "face": "1", "person": "Ann"}
    write_csv("out/people.csv", [*rows, dict.fromkeys(rows[0], "") | added_row])
    client = start_review()
    assert len(read_csv("out/people.csv")) == len(rows) + 1
    for kind in ("photos", "crops"):
        assert client.http.get(f"{client.url}{kind}/{len(rows) + 1}").status_code == 404


def test_photo_that_was_replaced_by_a_link_is_not_served(run_group, start_review):
    run_group()
    Path("album/0-0.png").unlink()
    Path("album/0-0.png").symlink_to(Path("album/1-0.png").resolve())
    client = start_review()
    response = client.http.get(f"{client.url}photos/{client.get_faces()['0-0'][0]}")
    assert response.status_code == 404
    assert "moved or changed" in response.json()["error"]


def test_outline_is_at_the_box_of_a_large_rotated_photo():
    exif = Image.Exif()
    exif[0x0112] = 6  # the upright photo is 3,000 wide and 4,000 high
    Image.new("RGB", (4000, 3000), "blue").save("photo.jpg", exif=exif)
    content_hash = hash_bytes(Path("photo.jpg").read_bytes())
    face = StoredFace("photo.jpg", content_hash, 1, (600, 1000, 1400, 2200))
    pixels = np.array(Image.open(io.BytesIO(render_photo(Path(), face))))
    assert pixels.shape == (2000, 1500, 3)
    rows, columns = np.nonzero(pixels[..., 0] > 200)
    bounds = [columns.min(), rows.min(), columns.max(), rows.max()]
    assert bounds == pytest.approx([300, 500, 700, 1100], abs=4)


def test_changed_model_gives_scores_without_ratios(grouped_album, synthetic_dataset):
    shutil.copytree(synthetic_dataset.model_directory, "model")
    kinbase.group(grouped_album / "album", model="model", output="out")
    shutil.rmtree("model")
    with kinbase.review("out") as server, requests.Session() as http:
        http.trust_env = False
        result = http.get(f"{server.url}relatives?name=person-0001").json()
    assert not result["has_ratios"]
    assert [item["likelihood_ratio"] for item in result["relatives"]] == [None] * 3


def test_directory_that_group_did_not_write_is_refused(cli):
    Path("photos").mkdir()
    assert "kinbase group" in cli.expect_error(DatasetError, "review", "photos")
    assert [*Path("photos").iterdir()] == []


def test_port_in_use_is_reported(cli, run_group):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert str(port) in cli.expect_error(ArgumentError, "review", "out", "--port", port)


@pytest.mark.skipif(sys.platform == "win32", reason="SIGINT cannot be sent to a process")
def test_command_prints_its_address_and_stops_at_an_interrupt(run_group):
    with subprocess.Popen(
        [sys.executable, "-m", "kinbase", "review", "out"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            url = process.stdout.readline().strip()
            assert urlsplit(url).hostname == "127.0.0.1"
            with requests.Session() as http:
                http.trust_env = False
                assert http.post(f"{url}rename", json=RENAME_BODY).ok
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert read_csv("out/people.csv")[0]["person"] == "Ann"
