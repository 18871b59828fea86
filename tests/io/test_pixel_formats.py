"""Transparent pixels, and samples of more than 8 bits, in files that other libraries wrote."""

from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image
from skimage.data import astronaut

import kinbase
from kinbase.errors import ImageError
from kinbase.io.decoding import convert_to_upright_rgb
from kinbase.io.images import read_image

PHOTO = np.ascontiguousarray(astronaut()[40:200, 160:288])
GRAY = np.array(Image.fromarray(PHOTO).convert("L"))
LEFT_HALF_ALPHA = np.tile(np.repeat(np.uint8([255, 0]), 64), (160, 1))
TIFF_PATH = Path("a.tif")


def assert_decodes_to(path, expected, tolerance=1):
    difference = read_image(path).astype(int) - np.atleast_3d(expected)
    assert np.abs(difference).max() <= tolerance


def rescale_samples(pixels, dtype, black, white):
    return (black + pixels / 255 * (white - black)).astype(dtype)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.png", "RGBA"),
        ("a.png", "LA"),
        ("a.tif", "RGBA"),
        ("a.tif", "LA"),
        ("a.webp", "RGBA"),
        ("a.avif", "RGBA"),
        ("a.heic", "RGBA"),
    ],
)
def test_transparent_pixels_are_white(name, mode):
    pillow_heif.register_heif_opener()
    image = Image.fromarray(np.dstack([PHOTO, LEFT_HALF_ALPHA])).convert(mode)
    image.save(name, quality=100, exact=True)
    pixels = read_image(Path(name)).astype(int)
    assert pixels[:, 64:].min() > 250
    assert np.abs(pixels - image.convert("RGB"))[:, :64].mean() < 3


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_transparent_palette_entry_is_white(name):
    image = Image.fromarray(np.uint8([[0, 1]]))
    image.putpalette([10, 20, 30, 40, 50, 60])
    image.save(name, transparency=1)
    assert read_image(Path(name)).tolist() == [[[10, 20, 30], [255, 255, 255]]]


def test_translucent_palette_entry_is_blended_with_white():
    image = Image.fromarray(np.uint8([[0, 1]]))
    image.putpalette([0, 0, 0, 55, 155, 255])
    image.save("a.png", transparency=bytes([51, 0]))
    assert read_image(Path("a.png")).tolist() == [[[204] * 3, [255] * 3]]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_transparent_gray_level_is_white(dtype):
    scale = np.iinfo(dtype).max // 255
    Image.fromarray(np.array([[10, 200]], dtype) * scale).save("a.png", transparency=10 * scale)
    assert read_image(Path("a.png"))[0, :, 0].tolist() == [255, 200]


@pytest.mark.parametrize("mode", ["LA", "La", "PA", "RGBA", "RGBa"])
def test_transparent_pillow_image_is_white(mode):
    assert convert_to_upright_rgb(Image.new(mode, (2, 2))).min() == 255


def test_opaque_alpha_changes_no_pixel():
    Image.fromarray(PHOTO).convert("RGBA").save("a.png")
    assert_decodes_to(Path("a.png"), PHOTO, tolerance=0)


@pytest.mark.parametrize(("photometric", "pixels"), [("minisblack", GRAY), ("rgb", PHOTO)])
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("uint16", 0, 255),
        ("uint16", 0, 4095),
        (">u2", 0, 65535),
        ("int16", 0, 32767),
        ("int16", -32768, 32767),
        ("int32", 0, 255),
        ("int32", 0, 65535),
        ("int32", 0, 2**31 - 1),
        ("int32", -(2**31), 2**31 - 1),
        ("uint32", 0, 2**32 - 1),
        ("float32", 0, 1),
        ("float32", -1, 1),
        (">f4", 0, 255),
        ("float32", 0, 65535),
        ("float64", 0, 1),
    ],
)
def test_tiff_samples_are_scaled_from_their_range(photometric, pixels, dtype, black, white):
    samples = rescale_samples(pixels, dtype, black, white)
    tifffile.imwrite(TIFF_PATH, samples, photometric=photometric)
    assert_decodes_to(TIFF_PATH, pixels)


def test_signed_8_bit_tiff_does_not_wrap():
    tifffile.imwrite(TIFF_PATH, rescale_samples(GRAY, np.int8, -128, 127))
    assert_decodes_to(TIFF_PATH, GRAY)


@pytest.mark.parametrize("pixels", [GRAY, PHOTO], ids=["gray", "color"])
@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
def test_16_bit_png_is_scaled_from_its_range(pixels, white):
    cv2.imwrite("a.png", rescale_samples(np.atleast_3d(pixels)[..., ::-1], np.uint16, 0, white))
    assert_decodes_to(Path("a.png"), pixels)


@pytest.mark.parametrize(("dtype", "white"), [("uint16", 65535), ("float32", 1)])
def test_dark_photo_is_not_brightened(dtype, white):
    tifffile.imwrite(TIFF_PATH, rescale_samples(GRAY // 4, dtype, 0, white))
    assert_decodes_to(TIFF_PATH, GRAY // 4)


@pytest.mark.parametrize(("dtype", "white"), [("uint16", 65535), ("float32", 1)])
def test_white_is_zero_tiff_is_inverted(dtype, white):
    tifffile.imwrite(TIFF_PATH, rescale_samples(GRAY, dtype, white, 0), photometric="miniswhite")
    assert_decodes_to(TIFF_PATH, GRAY)


def test_float_overshoot_and_non_finite_samples_are_clipped():
    tifffile.imwrite(TIFF_PATH, np.float32([[-0.05, 0.5, 1.1, np.nan, np.inf]]))
    assert_decodes_to(TIFF_PATH, [[0, 128, 255, 0, 255]])


def test_unconventional_float_range_is_stretched():
    ramp = np.tile(np.arange(256), (8, 1))
    tifffile.imwrite(TIFF_PATH, rescale_samples(ramp, np.float32, -2, 3))
    assert_decodes_to(TIFF_PATH, ramp)


def test_float_alpha_is_applied():
    samples = rescale_samples(np.dstack([PHOTO, LEFT_HALF_ALPHA]), np.float32, 0, 1)
    tifffile.imwrite(TIFF_PATH, samples, photometric="rgb", extrasamples=["unassalpha"])
    assert_decodes_to(TIFF_PATH, np.where(LEFT_HALF_ALPHA[..., None], PHOTO, 255))


@pytest.mark.parametrize(("photometric", "pixels"), [("minisblack", GRAY), ("rgb", PHOTO)])
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_orientation_of_wide_tiff_is_applied_once(photometric, pixels, dtype):
    orientation_tag = (ExifTags.Base.Orientation, "H", 1, 6)
    samples = np.rot90(pixels).astype(dtype)
    tifffile.imwrite(TIFF_PATH, samples, photometric=photometric, extratags=[orientation_tag])
    assert_decodes_to(TIFF_PATH, pixels)


def test_16_bit_cmyk_tiff_decodes_to_rgb():
    inks = rescale_samples(np.dstack([255 - PHOTO, 0 * GRAY]), np.uint16, 0, 65535)
    tifffile.imwrite(TIFF_PATH, inks, photometric="separated")
    assert_decodes_to(TIFF_PATH, PHOTO)


@pytest.mark.parametrize(
    ("samples", "options", "pixel_type"),
    [
        (GRAY.astype(np.float16), {}, "1 × float16"),
        (PHOTO.T.astype(np.float32), {"photometric": "rgb"}, "3 × float32, planar"),
    ],
)
def test_unsupported_pixel_type_is_named(cli, synthetic_dataset, samples, options, pixel_type):
    tifffile.imwrite(TIFF_PATH, samples, **options)
    flags = ("--model", synthetic_dataset.network, "--aligned", "-o", "e.npz")
    message = cli.expect_error(ImageError, "embed", TIFF_PATH, *flags)
    assert f"a.tif (unsupported pixel type: {pixel_type})" in message


def test_align_redoes_png_crop_after_pixel_format_version_changes(monkeypatch):
    Path("raw").mkdir()
    header = "path," + ",".join(f"{axis}{point}" for point in range(1, 6) for axis in "xy")
    rows = [header]
    for name in ("a.jpg", "a.png"):
        Image.fromarray(PHOTO).save(f"raw/{name}")
        rows.append(f"{name},44,61,86,64,64,87,42,101,84,103")
    Path("points.csv").write_text("\n".join(rows))
    kinbase.align("raw", "out", landmarks="points.csv")
    monkeypatch.setattr("kinbase.alignment.crop_writer.PIXEL_FORMAT_VERSION", 0)
    assert kinbase.align("raw", "out", landmarks="points.csv")["unchanged"] == 1
