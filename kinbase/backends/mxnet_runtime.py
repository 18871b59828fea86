"""Import MXNet 1.9.1, its last release, under NumPy 2."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NoReturn

import numpy as np

from kinbase.errors import DependencyError, format_option

# MXNet 1.9.1 copies these names from NumPy on import, and NumPy 2 has removed them.
_REMOVED_NUMPY_CONSTANTS = {
    "PZERO": 0.0,
    "NZERO": -0.0,
    "PINF": np.inf,
    "NINF": -np.inf,
    "Inf": np.inf,
    "NAN": np.nan,
    "NaN": np.nan,
}
_REMOVED_NUMPY_FUNCTIONS = (
    *("alltrue", "sometrue", "product", "round_", "in1d", "msort", "trapz"),
    *("mirr", "npv", "pmt", "ppmt", "pv", "rate"),
)


@functools.cache
def import_mxnet() -> ModuleType:
    """Return the `mxnet` module. The `numpy` module is left unchanged.

    Raises:
        DependencyError: MXNet is missing, has another version, or lacks its CUDA libraries.
    """
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # TF32 has only ten mantissa bits
    try:
        with _restore_removed_numpy_names(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # MXNet uses deprecated syntax and modules
            return importlib.import_module("mxnet")
    except (ImportError, AttributeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise DependencyError(
            f"{format_option('engine', 'mxnet')} needs MXNet 1.9.1 ({reason}): run "
            "`pip install --no-deps mxnet==1.9.1 setuptools`."
        ) from None


@contextmanager
def _restore_removed_numpy_names() -> Iterator[None]:
    """Define the removed names on the `numpy` module for the duration of the block."""
    placeholders = {name: _create_placeholder(name) for name in _REMOVED_NUMPY_FUNCTIONS}
    attributes = _REMOVED_NUMPY_CONSTANTS | placeholders
    missing_names = attributes.keys() - vars(np).keys()
    for name in missing_names:
        setattr(np, name, attributes[name])
    try:
        yield
    finally:
        for name in missing_names:
            delattr(np, name)


def _create_placeholder(name: str) -> Callable[..., NoReturn]:
    def placeholder(*arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(f"NumPy {np.__version__} has no function `{name}`.")

    return placeholder
