"""MXNet 1.9.1 is imported under NumPy 2."""

import numpy as np
from mxnet_helpers import MXNET_MARKS

pytestmark = MXNET_MARKS


def test_import_leaves_numpy_unchanged():
    assert int(np.__version__.partition(".")[0]) >= 2
    assert not {"NaN", "PINF", "alltrue", "rate"} & vars(np).keys()
