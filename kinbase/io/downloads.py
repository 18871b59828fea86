"""HTTP downloads with retries and resumption."""

import os
import re
import time
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

import requests
from requests.adapters import HTTPAdapter, Retry

from kinbase.errors import DownloadError
from kinbase.progress import track_progress

_HUB_ORIGIN = "https://huggingface.co"
_TIMEOUT_SECONDS = 30
_BLOCK_BYTES = 1 << 16
# The delays before successive attempts that receive no new bytes: about a minute in total.
_RESUME_DELAYS_SECONDS = (0, 0.5, 1, 2, 4, 8, 16, 32)
_RETRY_POLICY = Retry(
    total=6,
    connect=1,  # an offline machine fails quickly
    backoff_factor=0.5,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    raise_on_status=False,
    retry_after_max=300,
)
_CONTENT_RANGE = re.compile(r"bytes (?P<start>\d+)-\d+/(?P<total>\d+|\*)")


def download_file(url: str, directory: Path) -> Path:
    """Download `url` into an existing `directory`, and return the file's path.

    HF_ENDPOINT and HF_TOKEN apply to Hugging Face URLs only.

    Raises:
        DownloadError: The download failed. The message is only the reason, such as "HTTP 403", for
            the caller to put in context.
    """
    path = directory / "download"
    with requests.Session() as session, path.open("wb") as file:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=_RETRY_POLICY))
        session.headers["Accept-Encoding"] = "identity"  # byte ranges refer to the encoded form
        if url.startswith(f"{_HUB_ORIGIN}/"):
            # Hugging Face's client library is not used, because it also sends telemetry.
            endpoint = os.environ.get("HF_ENDPOINT") or _HUB_ORIGIN
            url = endpoint.rstrip("/") + url.removeprefix(_HUB_ORIGIN)
            if token := os.environ.get("HF_TOKEN", "").strip():
                session.headers["Authorization"] = f"Bearer {token}"
        try:
            _download_with_resumption(session, url, file)
        except requests.RequestException as error:
            raise DownloadError(_describe_failure(error)) from None
    return path


def _describe_failure(error: requests.RequestException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code}"
    return type(error).__name__


def _download_with_resumption(session: requests.Session, url: str, file: BinaryIO) -> None:
    """Request the rest of the file until it is complete, or attempts stop gaining bytes."""
    max_offset = 0
    delays = iter(_RESUME_DELAYS_SECONDS)
    has_responded = False
    while True:
        failure = requests.RequestException()
        try:
            headers = {"Range": f"bytes={file.tell()}-"}
            response = session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
            has_responded = True
            with response:
                if _write_response(response, file):
                    return
        except requests.RequestException as error:
            if isinstance(error, requests.HTTPError) or not has_responded:
                raise
            failure = error
        if file.tell() > max_offset:
            max_offset = file.tell()
            delays = iter(_RESUME_DELAYS_SECONDS)
        if (delay := next(delays, None)) is None:
            raise failure
        time.sleep(delay)


def _write_response(response: requests.Response, file: BinaryIO) -> bool:
    """Write the body at the offset that the server states. Return whether the file is complete."""
    response.raise_for_status()
    start = 0
    total_size = 0  # unknown
    if response.status_code == HTTPStatus.PARTIAL_CONTENT:
        content_range = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if not content_range or int(content_range["start"]) > file.tell():
            file.truncate(file.seek(0))  # the body would leave a gap, so start again
            return False
        start = int(content_range["start"])
        total_size = int(content_range["total"].replace("*", "0"))
    file.truncate(file.seek(start))
    expected_size = total_size or start + int(response.headers.get("Content-Length", 0))
    with track_progress("Downloading", expected_size, start) as advance:
        for block in response.iter_content(_BLOCK_BYTES):
            advance(file.write(block))
    return file.tell() >= total_size
