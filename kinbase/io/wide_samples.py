"""Decode, with OpenCV, the samples of more than 8 bits that Pillow rejects or truncates."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Self

import numpy as np

from kinbase.io.pixel_formats import TIFF_UNSIGNED, scale_to_uint8

if TYPE_CHECKING:
    from PIL import Image

_SAMPLE_FORMAT_NAMES = {1: "uint", 2: "int", 3: "float"}
_DECODABLE_SAMPLE_TYPES = ("uint8", "uint16", "int16", "uint32", "int32", "float32", "float64")
# By TIFF's photometric interpretation, number of samples and meaning of the extra samples.
_PILLOW_MODES = {
    (1, 1, ()): "L",
    (2, 3, ()): "RGB",
    (2, 4, ()): "RGBA",
    (2, 4, (0,)): "RGBX",
    (2, 4, (1,)): "RGBa",
    (2, 4, (2,)): "RGBA",
}
_PLANAR = 2
_BIG_TIFF_VERSION = 43
_PNG_BIT_DEPTH_OFFSET = 24
_MAX_12_BIT_HIGH_BYTE = 15


@dataclass(frozen=True)
class TiffHeader:
    """The size and pixel type of a TIFF's first image.

    Attributes:
        size: The width and height.
        sample_type: NumPy's name of the type, such as "float32".
        sample_count: The number of samples in a pixel.
        is_planar: Whether each channel is stored separately.
        mode: The Pillow mode with the same channels, or None.
    """

    size: tuple[int, int]
    sample_type: str
    sample_count: int
    is_planar: bool
    mode: str | None

    @classmethod
    def from_stream(cls, stream: IO[bytes]) -> Self | None:
        """Return None if `stream` does not start with a valid TIFF header."""
        from PIL.ExifTags import Base
        from PIL.TiffImagePlugin import ImageFileDirectory_v2

        stream.seek(0)
        prefix = stream.read(16)
        try:
            tags = ImageFileDirectory_v2(prefix if _BIG_TIFF_VERSION in prefix[2:4] else prefix[:8])
            stream.seek(tags.next)
            tags.load(stream)
            format_name = _SAMPLE_FORMAT_NAMES[tags.get(Base.SampleFormat, [TIFF_UNSIGNED])[0]]
            sample_count = int(tags.get(Base.SamplesPerPixel, 1))
            photometric = tags[Base.PhotometricInterpretation]
            return cls(
                size=(int(tags[Base.ImageWidth]), int(tags[Base.ImageLength])),
                sample_type=f"{format_name}{tags[Base.BitsPerSample][0]}",
                sample_count=sample_count,
                is_planar=sample_count > 1 and tags.get(Base.PlanarConfiguration) == _PLANAR,
                mode=_PILLOW_MODES.get(
                    (photometric, sample_count, tags.get(Base.ExtraSamples, ()))
                ),
            )
        except Exception:  # a malformed tag may have a value of any type
            return None

    @property
    def pixel_type(self) -> str:
        """A description for messages, such as "3 × float16"."""
        return f"{self.sample_count} × {self.sample_type}{', planar' if self.is_planar else ''}"

    @property
    def is_decodable(self) -> bool:
        """Whether OpenCV decodes this type correctly. It scrambles wide planar samples."""
        return (
            bool(self.mode) and self.sample_type in _DECODABLE_SAMPLE_TYPES and not self.is_planar
        )


def decode_wide_samples(content: bytes, mode: str) -> Image.Image | None:
    """Return the image with 8-bit samples in `mode`, or None if it is damaged.

    OpenCV applies a TIFF's orientation, but not a PNG's.
    """
    from PIL import Image

    from kinbase.io.opencv import cv2

    try:
        samples = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        return None
    if samples is None or np.atleast_3d(samples).shape[2] < len(mode):
        return None
    samples = np.atleast_3d(samples)
    channels = [scale_to_uint8(samples[..., :3])[..., ::-1]]
    if len(mode) == 4:
        channels.append(scale_to_uint8(samples[..., 3:]))
    return Image.frombytes(mode, samples.shape[1::-1], np.dstack(channels).tobytes())


def recover_low_bytes(image: Image.Image, content: bytes) -> Image.Image:
    """Decode `image` again if it is black because Pillow kept only each sample's high byte.

    That happens to a 16-bit color PNG or TIFF whose values have at most 12 bits.
    """
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return image
    if image.format == "PNG":
        mode = image.mode if content[_PNG_BIT_DEPTH_OFFSET] == 16 else None
    else:
        header = TiffHeader.from_stream(io.BytesIO(content))
        is_wide = header and header.is_decodable and header.sample_type == "uint16"
        mode = header.mode if header and is_wide else None
    if not mode or np.asarray(image)[..., :3].max() > _MAX_12_BIT_HIGH_BYTE:
        return image
    recovered_image = decode_wide_samples(content, mode) or image
    if image.format == "PNG":
        recovered_image.info = image.info  # for the orientation
    return recovered_image
