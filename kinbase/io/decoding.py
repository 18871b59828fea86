"""Image decoding to upright RGB uint8 arrays, at no higher resolution than is needed."""

from __future__ import annotations

import functools
import io
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple, cast, override

import numpy as np

from kinbase.errors import ImageError, KinbaseError, LimitExceededError
from kinbase.io.pixel_formats import convert_to_rgb
from kinbase.io.wide_samples import TiffHeader, decode_wide_samples, recover_low_bytes

if TYPE_CHECKING:
    from PIL import Image
    from PIL.JpegImagePlugin import JpegImageFile

MAX_PIXELS = 100_000_000
MAX_FILE_BYTES = 1 << 30
SUPPORTED_FORMATS = "JPEG, PNG, HEIC, AVIF, WebP, GIF, BMP or TIFF"
UPRIGHT_ORIENTATION = 1
AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
# Pillow's JPEG plugin also opens MPO files.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF")
_MAX_UNCHECKED_BYTES = 1 << 24  # a larger file's header is checked before the file is read
_JPEG_START_MARKER = b"\xff\xd8"
_JPEG_END_MARKER = b"\xff\xd9"
_MAX_JPEG_SEGMENT_BYTES = 1 << 16
_JPEG_EXIF_SIGNATURE = b"Exif\0\0"
_AVIF_EXIF_SIGNATURE = b"\0\0Exif"  # the protection index and the type of its item
# The member of Pillow's `Transpose` that undoes each EXIF orientation.
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


@dataclass(frozen=True)
class LoadedFile:
    """An image file whose bytes are already in memory."""

    path: str | Path
    content: bytes = field(repr=False)

    @override
    def __str__(self) -> str:
        return str(self.path)


ImageFile = str | Path | LoadedFile  # a str is much faster to construct than a Path
ImageInput = ImageFile | np.ndarray  # an array is RGB uint8 of shape (H, W, 3)
ImageSize = tuple[int, int]  # width, height


class ImageHeader(NamedTuple):
    """A file's `stored_size`, the EXIF `orientation` that makes it upright, and its `xmp`."""

    stored_size: ImageSize
    orientation: int
    xmp: bytes

    @property
    def upright_size(self) -> ImageSize:
        """The size of the decoded image."""
        return _orient_size(self.stored_size, self.orientation)


class UnreadableImageError(ImageError):
    """The files in `names` are corrupt, or not in a supported format."""

    def __init__(self, names: object) -> None:
        super().__init__(
            f"Cannot read {names}: replace or convert what is damaged or not {SUPPORTED_FORMATS}."
        )
        self.names = names


class DecodedImage:
    """An upright image that is decoded again only when a higher resolution is requested.

    A JPEG is decoded at 1/2, 1/4 or 1/8 scale where that is enough. Every `min_side` is a lower
    bound in pixels on the longer side; an image is never enlarged to reach it.

    Args:
        image: A file, whose content determines its format, or an RGB uint8 array.
        min_side: The resolution to decode now. The default is full size.

    Attributes:
        size: The width and height at full resolution.

    Raises:
        UnreadableImageError: The file cannot be decoded.
        LimitExceededError: The file exceeds `MAX_FILE_BYTES` or `MAX_PIXELS`.
    """

    size: ImageSize

    def __init__(self, image: ImageInput, min_side: float = math.inf) -> None:
        self._file: LoadedFile | None = None
        self._pyramid: list[np.ndarray] = []  # largest first
        if isinstance(image, np.ndarray):
            self._pixels = image
            self.size = read_header_size(image)
        else:
            self._file = LoadedFile(str(image), read_image_bytes(image))
            self._pixels, self.size = _decode_file(self._file, min_side)

    @property
    def long_side(self) -> int:
        """The longer side at full resolution, in pixels."""
        return max(self.size)

    def get_pixels(self, min_side: float = math.inf) -> np.ndarray:
        """Return an (H, W, 3) array with at least `min_side`. The default is full size."""
        if self._file and _get_long_side(self._pixels) < min(min_side, self.long_side):
            self._pixels, self.size = _decode_file(self._file, min_side)
        return self._pixels

    def get_pyramid_level(self, min_side: float) -> np.ndarray:
        """Return the smallest repeated halving that has at least `min_side`. Levels are cached."""
        from kinbase.io.opencv import cv2

        cached_levels = [level for level in self._pyramid if _get_long_side(level) >= min_side]
        pixels = cached_levels[-1] if cached_levels else self.get_pixels(min_side)
        while _get_long_side(pixels) >= 2 * min_side and min(pixels.shape[:2]) > 1:
            pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            self._pyramid = sorted([*self._pyramid, pixels], key=lambda level: -level.size)
        return pixels

    def rotate(self, quarter_turns: int) -> DecodedImage:
        """Return a view that is rotated anticlockwise by `quarter_turns` times 90 degrees."""
        return _RotatedImage(self, quarter_turns)


class _RotatedImage(DecodedImage):
    def __init__(self, original: DecodedImage, quarter_turns: int) -> None:
        self._original = original
        self._quarter_turns = quarter_turns
        self.size = original.size[::-1] if quarter_turns % 2 else original.size

    @override
    def get_pixels(self, min_side: float = math.inf) -> np.ndarray:
        return np.rot90(self._original.get_pixels(min_side), self._quarter_turns)

    @override
    def get_pyramid_level(self, min_side: float) -> np.ndarray:
        from kinbase.io.opencv import cv2

        # OpenCV rotates several times as fast as NumPy copies a rotated view.
        codes = (None, cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE)
        pixels = self._original.get_pyramid_level(min_side)
        code = codes[self._quarter_turns % 4]
        return pixels if code is None else cv2.rotate(pixels, code)


def read_image_bytes(file: ImageFile) -> bytes:
    """Return an image file's content. A file over a limit is rejected before it is read."""
    if isinstance(file, LoadedFile):
        return file.content
    with open(file, "rb", buffering=0) as stream:
        byte_count = os.fstat(stream.fileno()).st_size
        if byte_count > MAX_FILE_BYTES:
            raise LimitExceededError(
                f"{file} is larger than {MAX_FILE_BYTES >> 30} GiB: scale it down."
            )
        if byte_count > _MAX_UNCHECKED_BYTES:
            _open_image(stream, file)
            stream.seek(0)
        return stream.read()


def read_header_size(image: ImageInput) -> ImageSize:
    """Return the width and height without decoding, and without applying the EXIF orientation."""
    if isinstance(image, np.ndarray):
        return image.shape[1], image.shape[0]
    with io.BytesIO(image.content) if isinstance(image, LoadedFile) else open(image, "rb") as file:
        return _open_image(file, image).size


def read_header(path: Path) -> ImageHeader:
    """Return what an image file says of itself. Only a PNG without EXIF has to be decoded."""
    with path.open("rb") as file:
        image = _open_image(file, path)
        # The HEIF plugin applies the orientation, and hides it.
        orientation = image.info.get("original_orientation") or _get_orientation(image)
        is_upright = image.format in ("HEIF", "TIFF")
        stored_size = _orient_size(image.size, orientation) if is_upright else image.size
        xmp = image.info.get("xmp") or b""
    packet = xmp.encode() if isinstance(xmp, str) else bytes(xmp)
    return ImageHeader(stored_size, orientation, packet.rstrip(b"\0 \n"))


def check_pixel_count(width: int, height: int, name: object) -> None:
    """Raise `LimitExceededError` if the image called `name` has more than `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise _create_pixel_limit_error(name)


def convert_to_upright_rgb(image: Image.Image) -> np.ndarray:
    """Return a Pillow image as an RGB uint8 array, with its EXIF orientation applied."""
    from PIL import Image

    image.load()
    transposition = _TRANSPOSITIONS.get(_get_orientation(image))
    image = convert_to_rgb(image)
    return np.array(image.transpose(Image.Transpose[transposition]) if transposition else image)


def _get_long_side(pixels: np.ndarray) -> int:
    return max(pixels.shape[:2])


def _orient_size(size: ImageSize, orientation: int) -> ImageSize:
    return size[::-1] if orientation in AXIS_SWAPPING_ORIENTATIONS else size


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. Without a readable one, the image counts as upright."""
    from PIL import ExifTags

    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, UPRIGHT_ORIENTATION))
    except Exception:  # malformed EXIF raises many exception types
        return UPRIGHT_ORIENTATION


def _create_pixel_limit_error(name: object) -> LimitExceededError:
    return LimitExceededError(f"{name} has more than {MAX_PIXELS:,} pixels: scale it down.")


@functools.cache
def _register_heif_plugin() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def _open_image(stream: IO[bytes], name: object, allow_fallback: bool = True) -> Image.Image:
    """Parse the header and check the pixel count. Pillow does not decode the pixels yet."""
    from PIL import Image

    _register_heif_plugin()
    try:
        image = Image.open(stream, formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError:
        raise _create_pixel_limit_error(name) from None
    except (OSError, ValueError, RuntimeError):
        if not allow_fallback:
            raise UnreadableImageError(name) from None
        return _open_rejected_image(stream, name)
    check_pixel_count(image.width, image.height, name)
    return image


def _open_rejected_image(stream: IO[bytes], name: object) -> Image.Image:
    """Open a file that Pillow rejects only for its pixel type or its malformed EXIF."""
    stream.seek(0)
    prefix = stream.read(8)
    if prefix.startswith(_JPEG_START_MARKER):
        content = prefix + stream.read()
        image = _open_without_exif(content, _JPEG_EXIF_SIGNATURE, name)
        image.info["exif"] = content[content.find(_JPEG_EXIF_SIGNATURE) :][:_MAX_JPEG_SEGMENT_BYTES]
        return image
    if prefix.endswith(b"ftyp"):  # an AVIF has its orientation outside the EXIF
        return _open_without_exif(prefix + stream.read(), _AVIF_EXIF_SIGNATURE, name)

    header = TiffHeader.from_stream(stream)
    if header and header.mode and header.is_decodable:
        check_pixel_count(*header.size, name)
        stream.seek(0)
        if decoded_image := decode_wide_samples(stream.read(), header.mode):
            return decoded_image
    elif header:
        name = f"{name} (unsupported pixel type: {header.pixel_type})"
    raise UnreadableImageError(name) from None


def _open_without_exif(content: bytes, exif_signature: bytes, name: object) -> Image.Image:
    """Open a copy in which the EXIF has an unknown signature, so that the decoder skips it."""
    content = content.replace(exif_signature, exif_signature.replace(b"Exif", b"skip"), 1)
    return _open_image(io.BytesIO(content), name, allow_fallback=False)


def _decode_file(file: LoadedFile, min_side: float) -> tuple[np.ndarray, ImageSize]:
    """Return the pixels and the full-resolution size, both upright."""
    try:
        image, size = _load_image(file, min_side)
        return convert_to_upright_rgb(image), _orient_size(size, _get_orientation(image))
    except (KinbaseError, MemoryError):
        raise
    except Exception:  # each format's decoder has its own exception types
        raise UnreadableImageError(file) from None


def _load_image(file: LoadedFile, min_side: float) -> tuple[Image.Image, ImageSize]:
    """Return the decoded image and its full-resolution size, before the EXIF orientation."""
    stream = io.BytesIO(file.content)
    image = _open_image(stream, file)
    if image.format not in ("JPEG", "MPO"):
        image.load()
        image = recover_low_bytes(image, file.content)
        return image, image.size  # read after `load`, in which some decoders rotate the image

    width, height = image.size
    scale = min_side / max(width, height)
    if file.content.rfind(_JPEG_END_MARKER, stream.tell()) < 0:
        image = _open_unterminated_jpeg(file)
    elif scale <= 0.5:
        image.draft("RGB", (max(1, int(width * scale)), max(1, int(height * scale))))
    # Decode in one block, since each further one would wait for the GIL.
    cast("JpegImageFile", image).decodermaxblock = len(file.content)
    image.load()
    return image, (width, height)


def _open_unterminated_jpeg(file: LoadedFile) -> Image.Image:
    """Open a JPEG that lacks its end marker, unless it also lacks image data.

    The decoder pads missing data silently, and reads trailing zeros as data. So the file is decoded
    with two different paddings: only a complete image gives the same pixels with both.
    """
    content_length = len(file.content.rstrip(b"\0")) + 4  # valid data may end in a few zeros
    content = file.content[:content_length].removesuffix(_JPEG_END_MARKER[:1])
    image = _open_image(io.BytesIO(content + _JPEG_END_MARKER), file)
    padded_image = _open_image(io.BytesIO(content + b"\x5a" * 256 + _JPEG_END_MARKER), file)
    if image.tobytes() != padded_image.tobytes():
        raise UnreadableImageError(file)
    return image
