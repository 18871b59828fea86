"""Retries, resumption and credentials, against a local server."""

import random
import time
from pathlib import Path

import pytest
from download_server import RETRY_AFTER_SECONDS, ShiftedRange, parse_range_start, serve_directory

from kinbase.errors import DownloadError
from kinbase.io.downloads import download_file

CONTENT = random.Random(0).randbytes(600_000)
URL_PATH = "owner/name/resolve/main/net.onnx"


@pytest.fixture
def server(tmp_path, monkeypatch):
    path = tmp_path / "site" / URL_PATH
    path.parent.mkdir(parents=True)
    path.write_bytes(CONTENT)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_directory(tmp_path / "site") as server:
        yield server


@pytest.fixture
def delays(monkeypatch):
    """The seconds of each `time.sleep` call, none of which waits."""
    recorded_delays = []
    monkeypatch.setattr(time, "sleep", recorded_delays.append)
    return recorded_delays


def download_content(server):
    return download_file(f"{server.url}/{URL_PATH}", Path()).read_bytes()


def test_download_retries_after_server_error(server):
    server.faults = [503]
    assert download_content(server) == CONTENT
    assert [parse_range_start(headers) for headers in server.request_headers] == [0, 0]


def test_download_resumes_from_byte_offset(server):
    server.faults = ["truncate", "truncate"]
    assert download_content(server) == CONTENT
    first, second, third = map(parse_range_start, server.request_headers)
    assert first == 0 < second < third


@pytest.mark.parametrize("fault", ["disconnect", 503])
def test_download_survives_outage_in_mid_file(server, monkeypatch, fault):
    server.faults = ["truncate", *[fault] * 1000]
    recorded_delays = []

    def sleep_until_outage_ends(seconds):
        recorded_delays.append(seconds)
        if sum(recorded_delays) >= 20:
            server.faults.clear()

    monkeypatch.setattr(time, "sleep", sleep_until_outage_ends)
    assert download_content(server) == CONTENT
    assert parse_range_start(server.request_headers[-1]) > 0


def test_download_fails_after_permanent_outage(server, delays):
    server.faults = ["truncate", *["disconnect"] * 1000]
    with pytest.raises(DownloadError, match="ConnectionError"):
        download_content(server)
    assert 20 < sum(delays) < 600


def test_download_honors_retry_after(server, delays):
    server.faults = ["rate-limit"]
    assert download_content(server) == CONTENT
    assert delays == [RETRY_AFTER_SECONDS]


@pytest.mark.parametrize("byte_count", [-1000, 1000])
def test_download_follows_content_range(server, delays, byte_count):
    server.faults = ["truncate", ShiftedRange(byte_count)]
    assert download_content(server) == CONTENT


def test_hub_url_uses_configured_endpoint_and_token(server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", "test-token")
    path = download_file(f"https://huggingface.co/{URL_PATH}", Path())
    assert path.read_bytes() == CONTENT
    [headers] = server.request_headers  # one request, so no telemetry
    assert headers["Authorization"] == "Bearer test-token"


def test_hub_token_is_not_sent_to_other_publishers(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "test-token")
    download_content(server)
    assert "Authorization" not in server.request_headers[0]
