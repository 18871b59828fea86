"""Finding and decoding photos in the formats, color modes and states in which users have them."""

from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from skimage.data import astronaut

import kinbase
from kinbase.errors import ImageError, KinbaseError
from kinbase.io.decoding import DecodedImage
from kinbase.io.discovery import find_images
from kinbase.io.images import read_image

PHOTO = np.ascontiguousarray(astronaut()[40:200, 160:290])
GRAY_PHOTO = np.array(Image.fromarray(PHOTO).convert("L").convert("RGB"))


def assert_similar_pixels(actual, expected):
    assert np.abs(actual.astype(int) - expected).mean() < 3


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        ("Großvater 李.JPG", "RGB", PHOTO),
        ("a.jpg", "L", GRAY_PHOTO),
        ("a.jpg", "CMYK", PHOTO),
        ("a.tif", "CMYK", PHOTO),
        ("a.jfif", "RGB", PHOTO),
        ("a.PNG", "RGBA", PHOTO),
        ("a.png", "LA", GRAY_PHOTO),
        ("a.png", "P", PHOTO),
        ("a.webp", "RGBA", PHOTO),
        ("a.bmp", "RGB", PHOTO),
    ],
)
def test_every_color_mode_decodes_to_rgb(name, mode, expected):
    Image.fromarray(PHOTO).convert(mode, palette=Image.Palette.ADAPTIVE).save(name, quality=95)
    assert find_images(Path()) == [name]
    assert_similar_pixels(read_image(Path(name)), expected)
    assert kinbase.check(".")["sizes"] == {"130×160": 1}


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_image_decodes_to_8_bits(name):
    cv2.imwrite(name, PHOTO[..., ::-1].astype(np.uint16) * 257)
    assert (read_image(Path(name)) == PHOTO).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(
    ("orientation", "stored_pixels"),
    [(2, PHOTO[:, ::-1]), (3, PHOTO[::-1, ::-1]), (6, np.rot90(PHOTO)), (8, np.rot90(PHOTO, -1))],
)
def test_exif_orientation_is_applied(suffix, orientation, stored_pixels):
    path = Path(f"a.{suffix}")
    Image.fromarray(stored_pixels).save(path, exif=make_exif(orientation), quality=95)
    assert_similar_pixels(read_image(path), PHOTO)


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "GIF", "MPO", "JPEG"])
@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg", "a.gif", "a.avif", "a.mpo"])
def test_format_is_detected_from_content(image_format, name):
    pillow_heif.register_heif_opener()
    save_options = {}
    if image_format in ("GIF", "MPO"):
        save_options = {"save_all": True, "append_images": [Image.fromarray(255 - PHOTO)]}
    Image.fromarray(PHOTO).save(name, image_format, quality=95, **save_options)
    assert find_images(Path()) == [name]
    assert_similar_pixels(read_image(Path(name)), PHOTO)


@pytest.mark.parametrize(
    ("image_format", "expected_shape"),
    [("JPEG", (40, 33)), ("HEIF", (160, 130)), ("AVIF", (160, 130))],
)
def test_rotated_photo_is_upright_at_reduced_and_full_size(image_format, expected_shape):
    pillow_heif.register_heif_opener()
    exif = make_exif(6).tobytes()
    Image.fromarray(np.rot90(PHOTO)).save("a.heic", image_format, exif=exif, quality=95)
    image = DecodedImage(Path("a.heic"), min_side=40)
    assert image.size == (130, 160)
    assert image.get_pixels(40).shape[:2] == expected_shape
    assert_similar_pixels(image.get_pixels(), PHOTO)


@pytest.fixture(params=[False, True], ids=["baseline", "progressive"])
def jpeg_path(request):
    path = Path("a.jpg")
    Image.fromarray(PHOTO).save(path, progressive=request.param)
    return path


def test_jpeg_with_missing_end_marker_or_zero_padding_is_decoded(jpeg_path):
    content = jpeg_path.read_bytes()
    expected = read_image(jpeg_path)
    for variant in (content[:-2], content[:-1], content + bytes(999), content[:-2] + bytes(999)):
        jpeg_path.write_bytes(variant)
        assert (read_image(jpeg_path) == expected).all()


def test_jpeg_with_missing_data_is_reported(jpeg_path):
    content = jpeg_path.read_bytes()
    for missing_count in (40, 700, len(content) // 2):
        for padding_count in (0, missing_count, 99_999):
            jpeg_path.write_bytes(content[:-missing_count] + bytes(padding_count))
            assert "Cannot read" in kinbase.check(".")["problems"][0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp"])
def test_corrupt_header_yields_pixels_or_error_naming_file(suffix):
    rng = np.random.default_rng(0)
    path = Path(f"a.{suffix}")
    Image.fromarray(PHOTO[:24, :24]).save(path)
    content = path.read_bytes()
    named_error_count = 0
    for _ in range(100):
        offset = rng.integers(min(200, len(content)))
        path.write_bytes(content[:offset] + rng.bytes(2) + content[offset + rng.integers(4) :])
        try:
            assert kinbase.crop(path, aligned=True).crops.shape == (1, 112, 112, 3)
        except KinbaseError as error:
            named_error_count += path.name in str(error)
    assert named_error_count > 10


def test_system_directories_are_skipped():
    for directory in ("@eaDir/a.jpg", "$RECYCLE.BIN/S-1", "#recycle", ".thumbnails", "@home"):
        Path(directory).mkdir(parents=True)
        Path(directory, "a.jpg").touch()
    assert find_images(Path()) == ["@home/a.jpg"]


@pytest.fixture
def mixed_directory_alignment(cli):
    """The CLI's result for `a.jpg`, its negative `a.png`, a camera raw file and a symlink loop."""
    Path("raw").mkdir()
    Image.fromarray(PHOTO).save("raw/a.jpg")
    Image.fromarray(255 - PHOTO).save("raw/a.png")
    Path("raw/b.DNG").write_bytes(b"\0\0\0\x18ftypheic")
    Path("raw/loop").symlink_to(".")
    header = "path," + ",".join(f"{axis}{point}" for point in range(1, 6) for axis in "xy")
    rows = [f"a.{suffix},44,61,86,64,64,87,42,101,84,103" for suffix in ("jpg", "png")]
    Path("points.csv").write_text("\n".join([header, *rows]))
    return cli.run("align", "raw", "out", "--landmarks", "points.csv")


def test_files_differing_only_in_suffix_get_separate_crops(mixed_directory_alignment):
    result = kinbase.crop("out")
    assert result.paths == ["a.jpg", "a.png"]
    assert np.abs(result.crops.astype(int).sum(0)[30:90, 30:90] - 255).mean() < 6


def test_align_warns_about_camera_raw_file(mixed_directory_alignment):
    assert "b.DNG" in mixed_directory_alignment.stderr


def test_verify_rejects_camera_raw_file(cli, synthetic_dataset, mixed_directory_alignment):
    flags = ("--model", synthetic_dataset.model_directory)
    message = cli.expect_error(ImageError, "verify", "raw/b.DNG", "out", *flags)
    assert "b.DNG" in message
    assert "JPEG, PNG" in message
