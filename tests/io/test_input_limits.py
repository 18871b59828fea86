"""Input beyond a documented limit is rejected before it is loaded into memory."""

import os
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")

MEMORY_LIMIT = 600 << 20


def assert_rejected_within_memory_limit(arguments, expected_limit):
    import resource

    process = subprocess.run(
        [sys.executable, "-m", "kinbase", *arguments],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT)),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1, process.stderr
    assert expected_limit in process.stderr


def build_png_prefix(width, height):
    """Return the start of a PNG file that declares this size."""

    def build_chunk(chunk_type, content):
        checksum = struct.pack(">I", zlib.crc32(chunk_type + content))
        return struct.pack(">I", len(content)) + chunk_type + content + checksum

    header = build_chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + build_chunk(b"IDAT", zlib.compress(bytes(999)))


def write_sparse_file(path, size, prefix=b""):
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "wb") as file:
        file.write(prefix)
        file.truncate(size)


@pytest.mark.parametrize(
    ("name", "file_size", "prefix", "expected_limit"),
    [
        ("a.png", 999, build_png_prefix(30_000, 30_000), "100,000,000 pixels"),
        ("a.png", 900 << 20, build_png_prefix(20_000, 15_000), "100,000,000 pixels"),
        ("a.jpg", 3 << 30, b"", "1 GiB"),
    ],
    ids=["pixels in small file", "pixels in large file", "bytes"],
)
def test_oversized_image_is_rejected(synthetic_dataset, name, file_size, prefix, expected_limit):
    write_sparse_file(f"photos/{name}", file_size, prefix)
    arguments = ("embed", "photos", "-o", "e.npz", "--model", synthetic_dataset.network)
    assert_rejected_within_memory_limit(arguments, expected_limit)


def test_oversized_model_is_rejected(synthetic_dataset):
    write_sparse_file("huge.onnx", 3 << 30)
    arguments = ("embed", synthetic_dataset.val, "-o", "e.npz", "--model", "huge.onnx")
    assert_rejected_within_memory_limit(arguments, "2 GiB")


def test_oversized_list_is_rejected():
    write_sparse_file("long.csv", 2 << 30)
    Path("predictions.csv").write_text("1\n")
    arguments = ("score", "predictions.csv", "--track", "1", "--pairs", "long.csv")
    assert_rejected_within_memory_limit(arguments, "1,024 MiB")


def test_archive_with_too_many_rows_is_rejected(synthetic_dataset):
    with zipfile.ZipFile("rows.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("predictions.csv", b"1\n" * 21_000_000)
    arguments = ("score", "rows.zip", "--track", "1", "--pairs", synthetic_dataset.pairs)
    assert_rejected_within_memory_limit(arguments, "20,000,000 rows")
