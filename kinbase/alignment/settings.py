"""The options shared by every command that aligns or embeds faces."""

from dataclasses import dataclass, field
from typing import TypedDict

from kinbase.backends.compute import ComputeConfig, Engine, Precision
from kinbase.errors import ArgumentError, format_option
from kinbase.io.paths import PathLike
from kinbase.models.registry import get_default_detector
from kinbase.models.sources import InputScalings


class Options(TypedDict, total=False):
    """How faces are detected and networks run, as keyword arguments.

    Attributes:
        detector: The face detector: a registry name or a path. KINBASE_DETECTOR sets the default.
        aligned: True uses images as they are, and False aligns them all. By default all but
            aligned 112×112 faces are aligned.
        input_scaling: "ORDER,MEAN,STD", for a network whose file does not declare its input
            scaling. MEAN and STD may be three numbers each. For several networks, pass a list.
        engine: "auto", "openvino", "torch" or "mxnet".
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "fp32", "bf16", "fp16" or "int8".
        batch_size: The number of images in a batch.
        cache: False neither reads nor writes cached embeddings.
    """

    detector: PathLike
    aligned: bool | None
    input_scaling: InputScalings
    engine: Engine
    device: str
    precision: Precision
    batch_size: int | None
    cache: bool


@dataclass(frozen=True)
class Settings:
    """`Options` with the defaults filled in."""

    detector: PathLike = field(default_factory=get_default_detector)
    aligned: bool | None = None
    input_scaling: InputScalings = None
    engine: Engine = "auto"
    device: str = "auto"
    precision: Precision = "auto"
    batch_size: int | None = None
    cache: bool = True

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise ArgumentError(
                f"{format_option('batch_size')} must be at least 1; got {self.batch_size}."
            )

    @property
    def compute(self) -> ComputeConfig:
        return ComputeConfig(self.engine, self.device, self.precision)
