"""EXIF orientation of Pillow images, and malformed EXIF in files."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from kinbase.io.decoding import LoadedFile, convert_to_upright_rgb
from kinbase.io.images import read_image

PIXELS = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)
UPRIGHT_PIXELS_BY_ORIENTATION = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS, -1),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS),
    9: PIXELS,  # invalid, so it is ignored
}


def open_png_with_exif(exif):
    buffer = io.BytesIO()
    Image.fromarray(PIXELS).save(buffer, "png", exif=exif)
    return Image.open(buffer)


def open_oriented_png(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return open_png_with_exif(exif)


@pytest.mark.parametrize("orientation", UPRIGHT_PIXELS_BY_ORIENTATION)
def test_orientation_is_applied(orientation):
    pixels = convert_to_upright_rgb(open_oriented_png(orientation))
    np.testing.assert_array_equal(pixels, UPRIGHT_PIXELS_BY_ORIENTATION[orientation])


def test_input_image_is_not_modified():
    image = open_oriented_png(6)
    convert_to_upright_rgb(image)
    np.testing.assert_array_equal(image, PIXELS)
    assert image.getexif()[ExifTags.Base.Orientation] == 6


def test_orientation_is_applied_despite_malformed_tag():
    header = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2)
    orientation_tag = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    text_resolution_tag = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 4, b"abc")
    image = open_png_with_exif(header + orientation_tag + text_resolution_tag + bytes(4))
    np.testing.assert_array_equal(convert_to_upright_rgb(image), UPRIGHT_PIXELS_BY_ORIENTATION[6])


def encode_with_exif(image_format, exif):
    pillow_heif.register_heif_opener()
    buffer = io.BytesIO()
    Image.fromarray(PIXELS.repeat(8, 0).repeat(8, 1)).save(buffer, image_format, exif=exif)
    return buffer.getvalue()


def decode_content(content):
    return read_image(LoadedFile("a", content))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "payload", [b"not a TIFF header", b"II*", b"II*\0\xff\xff\xff\xff", b"II+\0\x08\0\0\0"]
)
def test_malformed_exif_is_ignored(image_format, payload):
    actual = decode_content(encode_with_exif(image_format, b"Exif\0\0" + payload))
    np.testing.assert_array_equal(actual, decode_content(encode_with_exif(image_format, b"")))


@pytest.mark.parametrize("image_format", ["AVIF", "HEIF"])
def test_container_orientation_is_applied_despite_malformed_exif(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Make] = "Camera"
    content = encode_with_exif(image_format, exif.tobytes())
    assert b"MM\0*" in content
    actual = decode_content(content.replace(b"MM\0*", b"junk"))
    assert actual.shape == (48, 32, 3)
    np.testing.assert_array_equal(actual, decode_content(content))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize(("image_format", "byte_order"), [("JPEG", ">"), ("TIFF", "<")])
def test_orientation_is_applied_despite_tag_offset_past_end(image_format, byte_order):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.XResolution] = 72.0
    content = encode_with_exif(image_format, exif)
    entry = struct.pack(f"{byte_order}HHI", ExifTags.Base.XResolution, 5, 1)
    offset_index = content.index(entry) + len(entry)
    actual = decode_content(content[:offset_index] + b"\x7f" * 4 + content[offset_index + 4 :])
    assert actual.shape == (48, 32, 3)
    np.testing.assert_array_equal(actual, decode_content(content))
