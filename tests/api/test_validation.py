"""An invalid argument of a public function raises a KinbaseError that names it."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kinbase
from kinbase.api.validation import skip_type_validation
from kinbase.errors import ArgumentError, FileAccessError, KinbaseError

FUNCTION_NAMES = [name for name in kinbase.__all__ if name.islower() and name != "list_models"]


@pytest.fixture
def photo(synthetic_dataset):
    return next(synthetic_dataset.val.rglob("*.jpg"))


@pytest.fixture
def model(synthetic_dataset):
    return kinbase.Model(synthetic_dataset.network)


def list_named_parameters(function):
    return [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


def make_required_arguments(function):
    """Return a value of a valid type for each required parameter."""
    if function is kinbase.nearest:
        return {"probes": np.ones((1, 1)), "gallery": np.ones((1, 1)), "top": 1}
    parameters = list_named_parameters(function)
    return {parameter.name: "x" for parameter in parameters if parameter.default is parameter.empty}


@pytest.mark.parametrize("function_name", FUNCTION_NAMES)
def test_argument_of_wrong_type_is_named(function_name):
    function = getattr(kinbase, function_name)
    required_arguments = make_required_arguments(function)
    for parameter in list_named_parameters(function):
        with pytest.raises(ArgumentError, match=f"`{parameter.name}`.* set"):
            function(**{**required_arguments, parameter.name: {1}})


@pytest.mark.parametrize("function_name", FUNCTION_NAMES)
def test_unknown_keyword_is_named(function_name):
    function = getattr(kinbase, function_name)
    with pytest.raises(ArgumentError, match="colour"):
        function(**make_required_arguments(function), colour="red")


def test_missing_argument_is_named(synthetic_dataset):
    with pytest.raises(ArgumentError, match="`photos`"):
        kinbase.embed(model=synthetic_dataset.network)


def test_option_of_wrong_type_is_named(synthetic_dataset, photo):
    with pytest.raises(ArgumentError, match=r"`batch_size`.*'many'"):
        kinbase.embed(photo, model=synthetic_dataset.network, batch_size="many")


def test_path_with_null_character_is_rejected(synthetic_dataset):
    with pytest.raises(ArgumentError, match=r"a\\x00\.jpg"):
        kinbase.embed("a\0.jpg", model=synthetic_dataset.network)


def test_negative_seed_is_rejected(synthetic_dataset):
    with pytest.raises(ArgumentError, match=r"`seed`.*-1"):
        kinbase.pairs(synthetic_dataset.val, output="pairs.csv", seed=-1)


def test_seed_range_is_checked_without_type_validation(synthetic_dataset):
    with skip_type_validation(), pytest.raises(ArgumentError, match="`seed`"):
        kinbase.pairs(synthetic_dataset.val, output="pairs.csv", seed=2**32)


def test_array_of_strings_is_rejected():
    with pytest.raises(ArgumentError):
        kinbase.nearest(np.array([["a"]]), np.array([["b"]]), 1)


def test_method_rejects_fractional_integer(model, photo):
    with pytest.raises(ArgumentError, match=r"`top`.*1\.5"):
        model.search(photo, photo, top=1.5)


def test_method_names_invalid_positional_argument(model, photo):
    with pytest.raises(ArgumentError, match=r"`b`.*None"):
        model.verify(photo, None)


def test_numpy_integer_is_accepted(synthetic_dataset, photo):
    model = kinbase.load(synthetic_dataset.network)
    assert len(model.search(photo, [photo, photo], top=np.int64(1))["matches"]) == 1


def test_file_as_output_directory_is_rejected():
    Path("existing-file").touch()
    with pytest.raises(KinbaseError, match="existing-file"):
        kinbase.demo("existing-file")


def test_os_error_becomes_file_access_error(synthetic_dataset):
    Path("existing-file").touch()
    photos = synthetic_dataset.raw / "val"
    with pytest.raises(FileAccessError, match="existing-file"):
        kinbase.align(photos, "existing-file/aligned", landmarks=photos / "landmarks.csv")


def test_score_without_type_validation_does_not_import_pydantic(synthetic_dataset):
    script = f"""
import sys
import kinbase
from kinbase.api.validation import skip_type_validation

with skip_type_validation():
    kinbase.score(list(map(float, range(280))), track=1, pairs={str(synthetic_dataset.pairs)!r})
assert "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
