"""The exceptions that invalid input raises, and helpers that format their messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class KinbaseError(Exception):
    """Invalid input. The message names the cause and the fix, and is shown without a traceback."""


class ArgumentError(KinbaseError):
    """An argument has an invalid value, is missing, or conflicts with another."""


class RecipeError(KinbaseError):
    """A recipe or one of its overrides is invalid."""


class PluginError(KinbaseError):
    """A user's module, class or function cannot be loaded or violates its contract."""


class DependencyError(KinbaseError):
    """A required library or program is missing."""


class FileAccessError(KinbaseError):
    """A file or directory cannot be read or written."""


class OutputConflictError(KinbaseError):
    """Writing the output would replace an input or a file that kinbase did not write."""


class OutputLockedError(OutputConflictError):
    """Another process is writing the output directory."""


class EditConflictError(KinbaseError):
    """An edit of an album refers to faces or people that have changed since they were shown."""


class LimitExceededError(KinbaseError):
    """The input is larger than a documented limit."""


class NewerFormatError(KinbaseError):
    """A stored file has a format version that this release does not know."""


class DownloadError(KinbaseError):
    """A registry model cannot be downloaded."""


class ChecksumError(KinbaseError):
    """A file's SHA-256 differs from the published or recorded one."""


class TableError(KinbaseError):
    """A list, a predictions file or another table is malformed or ambiguous."""


class DatasetError(KinbaseError):
    """A directory of faces or an embeddings file is malformed, or lacks a listed image."""


class InsufficientDataError(KinbaseError):
    """There are too few rows, families or faces for the requested computation."""


class LeakageError(KinbaseError):
    """Evaluation or calibration data overlaps the model's training data."""


class ImageError(KinbaseError):
    """An image cannot be decoded."""


class NoFaceError(KinbaseError):
    """No face was detected where one is required."""


class ModelError(KinbaseError):
    """A model cannot be used."""


class ModelNotFoundError(ModelError):
    """A model name or path does not resolve to a model."""


class CorruptModelError(ModelError):
    """A model file is truncated, damaged or not in the format of its suffix."""


class UnsupportedModelError(ModelError):
    """A model has an operator, architecture, object or role that the operation does not support."""


class InputScalingError(ModelError):
    """A network's input scaling is unknown, malformed or applied twice."""


class NotCalibratedError(ModelError):
    """A model lacks the thresholds or quantisation ranges that the operation requires."""


class DeviceError(KinbaseError):
    """The requested engine, device or precision is unavailable."""


class DeviceMemoryError(DeviceError):
    """A batch does not fit in the device's memory."""


class TrainingError(KinbaseError):
    """Training cannot start or continue."""


class DivergenceError(TrainingError):
    """The loss or a weight became NaN or infinite."""


class CheckpointError(TrainingError):
    """A checkpoint is damaged or belongs to a run with other settings."""


# The flags that are not `--` followed by the parameter's name.
_IRREGULAR_FLAGS: dict[tuple[str, object], str] = {
    ("overrides", None): "--set",
    ("cache", False): "--no-cache",
    ("aligned", False): "--raw",
}
_uses_flag_syntax = False


@contextmanager
def use_flag_syntax() -> Iterator[None]:
    """Make `format_option` return command-line flags inside the block, in every thread."""
    global _uses_flag_syntax
    previous_value = _uses_flag_syntax
    _uses_flag_syntax = True
    try:
        yield
    finally:
        _uses_flag_syntax = previous_value


def format_option(name: str, value: object = None) -> str:
    """Spell an option as the caller writes it: `force=True` in Python, --force in the CLI.

    Args:
        name: The parameter name in the Python API.
        value: The value to suggest, or None to name only the option.
    """
    if not _uses_flag_syntax:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = f"--{name.replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return _IRREGULAR_FLAGS.get((name, value), flag)
    return f"{flag} {value}"


def format_truncated_list(items: Sequence[object], limit: int = 3) -> str:
    """Join the first `limit` items and a count of the others, for a message."""
    text = ", ".join(str(item) for item in items[:limit])
    return text if len(items) <= limit else f"{text} and {len(items) - limit:,} more"
