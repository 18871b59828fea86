"""Downloading and verifying registry models, from a local server."""

import errno
import hashlib
import os
import shutil
import zipfile
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from download_server import serve_directory

import kinbase
from kinbase.cache.directories import get_home_directory
from kinbase.errors import ChecksumError, DownloadError
from kinbase.models import registry
from kinbase.models.registry import REGISTRY

DOWNLOAD_COMMAND = ("models", "download", "sface")


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def list_stored_files():
    paths = get_home_directory().rglob("*")
    return [str(path) for path in paths if path.is_file() and path.stat().st_size]


@pytest.fixture
def server(synthetic_dataset, tmp_path, monkeypatch):
    """A server of the synthetic network, as `net.onnx` and inside `pack.zip`."""
    directory = tmp_path / "site"
    directory.mkdir()
    shutil.copy(synthetic_dataset.network, directory / "net.onnx")
    with zipfile.ZipFile(directory / "pack.zip", "w") as archive:
        archive.write(synthetic_dataset.network, "inner/net.onnx")
        archive.writestr("../../escaped.txt", "")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_directory(directory) as server:
        yield server


@pytest.fixture
def publish(server, synthetic_dataset, monkeypatch):
    """A function that points the `sface` registry entry at a file on the server."""

    def replace_entry(name, sha256=None):
        is_archive = name.endswith(".zip")
        entry = replace(
            REGISTRY["sface"],
            url=f"{server.url}/{name}",
            file_name="net.onnx",
            sha256=sha256 or compute_sha256(synthetic_dataset.network),
            zip_sha256=compute_sha256(server.directory / name) if is_archive else None,
        )
        monkeypatch.setitem(REGISTRY, "sface", entry)

    return replace_entry


@pytest.fixture
def offline_model_path(server, publish):
    """Where the `sface` entry's file belongs, while its server is down."""
    publish("net.onnx")
    server.stop()
    path = get_home_directory() / "models/sface/net.onnx"
    path.parent.mkdir(parents=True)
    return path


def test_model_list_shows_terms(cli):
    assert "Apache-2.0" in cli.get_stdout("models")


def test_model_list_shows_path_only_after_download(cli, publish):
    publish("net.onnx")
    assert {model["path"] for model in cli.get_json("models", "list")["models"]} == {None}
    path = cli.get_json(*DOWNLOAD_COMMAND)["path"]
    assert path in cli.get_stdout("models")


@pytest.mark.parametrize("name", ["net.onnx", "pack.zip"])
def test_registry_name_gives_embeddings_of_published_file(synthetic_dataset, publish, name):
    publish(name)
    actual = kinbase.embed(synthetic_dataset.val, model="sface", cache=False)
    expected = kinbase.embed(synthetic_dataset.val, model=synthetic_dataset.network, cache=False)
    np.testing.assert_array_equal(actual.embeddings, expected.embeddings)


@pytest.mark.parametrize("name", ["net.onnx", "pack.zip"])
def test_model_is_downloaded_once(cli, server, publish, name):
    publish(name)
    kinbase.download("sface")
    (server.directory / name).unlink()
    path = cli.get_json(*DOWNLOAD_COMMAND)["path"]
    assert list_stored_files() == [path]


def test_only_registered_archive_members_are_extracted(publish, tmp_path):
    publish("pack.zip")
    kinbase.download("sface")
    assert not list(tmp_path.rglob("escaped.txt"))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
def test_downloaded_file_mode_follows_umask(publish):
    publish("net.onnx")
    previous_umask = os.umask(0o027)
    try:
        path = kinbase.download("sface")
    finally:
        os.umask(previous_umask)
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
def test_download_works_without_flock(synthetic_dataset, publish, monkeypatch, error_number):
    flock = Mock(side_effect=OSError(error_number, os.strerror(error_number)))
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    publish("net.onnx")
    assert kinbase.download("sface").read_bytes() == synthetic_dataset.network.read_bytes()


def test_download_with_wrong_hash_is_discarded(cli, publish):
    publish("net.onnx", sha256="0" * 64)
    assert "net.onnx" in cli.expect_error(ChecksumError, *DOWNLOAD_COMMAND)
    assert not list_stored_files()


def test_failed_download_names_status_and_leaves_no_file(cli, server, publish):
    publish("net.onnx")
    server.faults = ["truncate", 403]
    assert "HTTP 403" in cli.expect_error(DownloadError, *DOWNLOAD_COMMAND)
    assert not list_stored_files()


def test_offline_error_names_destination(cli, offline_model_path):
    assert str(offline_model_path) in cli.expect_error(DownloadError, *DOWNLOAD_COMMAND)


def test_manually_installed_file_is_used(cli, synthetic_dataset, offline_model_path):
    shutil.copy(synthetic_dataset.network, offline_model_path)
    assert cli.get_json(*DOWNLOAD_COMMAND)["path"] == str(offline_model_path)


def test_manually_installed_file_with_wrong_hash_is_rejected(cli, offline_model_path):
    offline_model_path.write_bytes(b"another model")
    assert str(offline_model_path) in cli.expect_error(ChecksumError, *DOWNLOAD_COMMAND)


def test_insightface_entry_lists_current_and_former_release():
    releases = [url.split("/")[-2] for url in REGISTRY["arcface-r100"].urls]
    assert releases == ["model-zoo", "v0.7"]


def test_former_release_is_tried_second(server, publish, monkeypatch):
    publish("new/net.onnx")
    monkeypatch.setattr(registry, "_PACKS_URL", f"{server.url}/new")
    monkeypatch.setattr(registry, "_FORMER_PACKS_URL", server.url)
    assert kinbase.download("sface").exists()
    assert len(server.request_headers) == 2


@pytest.fixture
def stage_paths(server, monkeypatch):
    """Where MTCNN's files belong, while its registry entry points at an archive on the server."""
    names = ["pnet.pt", "rnet.pt", "onet.pt"]
    with zipfile.ZipFile(server.directory / "stages.whl", "w") as archive:
        for name in names:
            archive.writestr(f"package/data/{name}", name)
    entry = replace(
        REGISTRY["mtcnn"],
        url=f"{server.url}/stages.whl",
        sha256=hashlib.sha256("".join(names).encode()).hexdigest(),
        zip_sha256=compute_sha256(server.directory / "stages.whl"),
    )
    monkeypatch.setitem(REGISTRY, "mtcnn", entry)
    return [get_home_directory() / "models/mtcnn" / name for name in names]


def test_download_restores_a_missing_stage(cli, stage_paths):
    cli.get_stdout("models", "download", "mtcnn")
    stage_paths[1].unlink()
    cli.get_stdout("models", "download", "mtcnn")
    assert [path.read_text() for path in stage_paths] == [path.name for path in stage_paths]


def test_changed_last_stage_fails_the_checksum(cli, stage_paths):
    cli.get_stdout("models", "download", "mtcnn")
    stage_paths[2].write_text("changed")
    cli.expect_error(ChecksumError, "models", "download", "mtcnn")
