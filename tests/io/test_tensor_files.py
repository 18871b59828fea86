"""Written safetensors files, as the library reads them."""

import numpy as np
from safetensors import safe_open

from kinbase.io.tensor_files import write_tensor_file


def test_library_reads_every_array_and_the_metadata(tmp_path):
    arrays = {
        "mask": np.array([True, False, True]),
        "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "scalar": np.array(0.1),
        "empty": np.empty((0, 3), np.float16),
        "größe/0": np.arange(5, dtype=np.uint8),
        "indices": np.array([-1, 2**40]),
    }
    write_tensor_file(tmp_path / "arrays", arrays, {"position": '{"name": "é"}'})
    with safe_open(tmp_path / "arrays", "numpy") as file:
        assert file.metadata() == {"position": '{"name": "é"}'}
        assert set(file.keys()) == set(arrays)
        for name, expected in arrays.items():
            np.testing.assert_array_equal(file.get_tensor(name), expected, strict=True)
