"""Validate the arguments of public functions against their annotations, with pydantic."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from kinbase.errors import ArgumentError, FileAccessError, format_option

if TYPE_CHECKING:
    from pydantic import ValidationError

_CallArguments = tuple[tuple[Any, ...], dict[str, Any]]

_UINT32_PARAMETERS = ("seed", "worst")
_MAX_UINT32 = 2**32 - 1
_MAX_VALUE_LENGTH = 80  # of a value that a message quotes

_validates_types = ContextVar("validates_types", default=True)


@contextmanager
def skip_type_validation() -> Iterator[None]:
    """Trust the argument types inside the block, which saves the time to import pydantic."""
    token = _validates_types.set(False)
    try:
        yield
    finally:
        _validates_types.reset(token)


def validate_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise ArgumentError for invalid arguments, and FileAccessError for OSError.

    The pydantic validator is built at the first call, not at import time.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        if _validates_types.get():
            args, kwargs = _validate_types(function, args, kwargs)
        _check_ranges(kwargs)
        try:
            return function(*args, **kwargs)
        except BrokenPipeError:
            raise
        except OSError as error:
            location = f"{error.filename}: " if error.filename else ""
            raise FileAccessError(f"{location}{error.strerror or error}.") from error

    return call


def _validate_types(
    function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _CallArguments:
    from pydantic import ValidationError

    try:
        validated_args, validated_kwargs = _build_validator(function)(*args, **kwargs)
    except ValidationError as error:
        raise ArgumentError(_format_validation_error(function, error)) from None
    for value in (*args, *kwargs.values()):
        _check_path_text(value)
    return validated_args, validated_kwargs


@functools.cache
def _build_validator(function: Callable[..., object]) -> Callable[..., _CallArguments]:
    """Return a function with the same parameters that returns its validated arguments.

    Validating separately from the call keeps a ValidationError inside `function` from being
    reported as an invalid argument.
    """
    from pydantic import ConfigDict, validate_call

    @functools.wraps(function)
    def return_arguments(*args: Any, **kwargs: Any) -> _CallArguments:
        return args, kwargs

    # The return annotation may name a class that is imported only for type checkers.
    return_arguments.__annotations__ = {**function.__annotations__, "return": Any}
    config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")
    return validate_call(config=config)(return_arguments)


def _format_validation_error(function: Callable[..., object], error: "ValidationError") -> str:
    """Describe the first invalid argument. For a union, pydantic reports one error a member."""
    all_details = error.errors()
    location = all_details[0]["loc"][0]
    subject = f"{function.__name__}(): `{_get_parameter_name(function, location)}`"
    details = [detail for detail in all_details if detail["loc"][0] == location]
    if details[0]["type"].startswith("missing"):
        return f"{subject} is required."
    reasons = "; ".join(dict.fromkeys(detail["msg"] for detail in details))
    return f"{subject} is {_describe_value(details[0]['input'])}. {reasons}."


def _get_parameter_name(function: Callable[..., object], location: int | str) -> str:
    """pydantic locates an argument by its keyword, or by its index if it is positional."""
    if isinstance(location, str):
        return location
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        is_match = index == location and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if is_match or parameter.kind is parameter.VAR_POSITIONAL:
            return parameter.name
    return f"args[{location}]"


def _describe_value(value: object) -> str:
    if isinstance(value, str | numbers.Real | None):
        return repr(value)[:_MAX_VALUE_LENGTH]
    return f"of type {type(value).__name__}"


def _check_path_text(value: object) -> None:
    """Reject bytes, which pydantic would decode as a path, and null characters in a path."""
    if isinstance(value, list | tuple):
        for item in value:
            _check_path_text(item)
    elif isinstance(value, bytes | bytearray):
        raise ArgumentError(f"Expected text or a path; got a value of type {type(value).__name__}.")
    elif isinstance(value, str | os.PathLike) and "\0" in str(value):
        raise ArgumentError(f"{str(value)[:_MAX_VALUE_LENGTH]!r} contains a null character.")


def _check_ranges(kwargs: Mapping[str, Any]) -> None:
    for name in _UINT32_PARAMETERS:
        if not 0 <= (kwargs.get(name) or 0) <= _MAX_UINT32:
            raise ArgumentError(
                f"{format_option(name)} must be from 0 to {_MAX_UINT32:,}; got {kwargs[name]}."
            )
