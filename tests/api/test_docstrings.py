"""Each public function documents its parameters and the keys of its result."""

import inspect
import re
import typing

import pytest

import kinbase

PUBLIC_FUNCTION_NAMES = [name for name in kinbase.__all__ if name.islower()]


@pytest.mark.parametrize("name", PUBLIC_FUNCTION_NAMES)
def test_docstring_describes_each_parameter(name):
    function = getattr(kinbase, name)
    for parameter in inspect.signature(function).parameters:
        assert re.search(rf"^ +\**{parameter}: ", function.__doc__, re.MULTILINE), parameter


@pytest.mark.parametrize("name", PUBLIC_FUNCTION_NAMES)
def test_docstring_names_each_result_key(name):
    function = inspect.unwrap(getattr(kinbase, name))
    return_type = function.__annotations__["return"]
    if isinstance(return_type, str):
        return_type = eval(return_type, function.__globals__)
    assert typing.get_origin(return_type) is not dict  # whose keys could not be checked

    docstring = function.__doc__
    if name in ("finetune", "score"):  # their docstrings refer to these two
        docstring += kinbase.calibrate.__doc__ + kinbase.evaluate.__doc__
    for key in return_type.__annotations__ if typing.is_typeddict(return_type) else ():
        documented_key = re.sub("^rank[0-9]+", "rank1", key)  # "`rank1` to `rank50`"
        assert f"`{documented_key}`" in docstring, key
