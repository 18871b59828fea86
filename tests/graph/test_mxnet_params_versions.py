"""Every version of MXNet's `.params` format is read, and a damaged file is rejected."""

import random
import struct
from pathlib import Path

import numpy as np
import pytest

from kinbase.errors import CorruptModelError, ModelError
from kinbase.graph.formats.mxnet_params import read_params

PARAMS_PATH = Path("model-0000.params")
VALUES = np.arange(6, dtype="<f2").reshape(2, 3)
SHAPE_HEADERS = {
    "legacy": struct.pack("<3I", 2, 2, 3),
    "v1": struct.pack("<2I2q", 0xF993FAC8, 2, 2, 3),
    "v2": struct.pack("<3I2q", 0xF993FAC9, 0, 2, 2, 3),
    "v3": struct.pack("<3I2q", 0xF993FACA, 0, 2, 2, 3),
}


@pytest.fixture(params=SHAPE_HEADERS)
def content(request):
    """A file that stores `VALUES` under the name "w"."""
    file_header = struct.pack("<3Q", 0x112, 0, 1)
    device_and_dtype = struct.pack("<3I", 1, 0, 2)
    names = struct.pack("<2Q", 1, 5) + b"arg:w"
    return file_header + SHAPE_HEADERS[request.param] + device_and_dtype + VALUES.tobytes() + names


def test_params_file_is_read(content):
    PARAMS_PATH.write_bytes(content)
    assert read_params(PARAMS_PATH)["w"].tolist() == VALUES.tolist()


def test_every_truncation_is_rejected(content):
    for length in range(len(content)):
        PARAMS_PATH.write_bytes(content[:length])
        with pytest.raises(CorruptModelError, match=PARAMS_PATH.name):
            read_params(PARAMS_PATH)


def test_corrupted_byte_raises_only_model_errors(content):
    rng = random.Random(0)
    rejection_count = 0
    for _ in range(200):
        offset = rng.randrange(len(content))
        PARAMS_PATH.write_bytes(content[:offset] + rng.randbytes(1) + content[offset + 1 :])
        try:
            read_params(PARAMS_PATH)
        except ModelError:
            rejection_count += 1
    assert rejection_count > 50
