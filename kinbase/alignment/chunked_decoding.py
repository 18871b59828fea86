"""Decode images in chunks of bounded size, on background threads."""

import os
from collections.abc import Iterator, Sequence

from kinbase.concurrency import get_worker_count, prefetch_iterator, prefetch_map
from kinbase.constants import MAX_TIGHT_CROP_SIDE
from kinbase.data.images.hashing import ImageErrorHandler
from kinbase.errors import KinbaseError
from kinbase.io.decoding import DecodedImage, ImageInput, LoadedFile

# A 12-megapixel JPEG decodes at half size almost as fast as at a quarter, and half size is enough
# for most faces.
_INITIAL_MIN_SIDE = 1600
_MAX_CHUNK_IMAGES = 256
_MAX_CHUNK_PIXELS = 24_000_000  # as decoded
# A photo counts as at least this, since its views and the detector's outputs take memory too.
_MIN_PHOTO_PIXELS = _MAX_CHUNK_PIXELS // 64
# Python takes longer for a smaller file than the decoder does, and threads do not share that work.
_MIN_THREADED_FILE_BYTES = 1 << 16
_CORES_FOR_NETWORKS = 2


def decode_in_chunks(
    images: Sequence[ImageInput], on_error: ImageErrorHandler | None = None
) -> Iterator[dict[int, DecodedImage]]:
    """Yield chunks of decoded images, each keyed by the index in `images`.

    Args:
        images: The images to decode.
        on_error: Called with the index and error of each unreadable image, which is then skipped.
            With None, the error is raised.
    """
    chunks = _generate_chunks(images, on_error)
    return prefetch_iterator(chunks) if len(images) > 1 else chunks


def _generate_chunks(
    images: Sequence[ImageInput], on_error: ImageErrorHandler | None
) -> Iterator[dict[int, DecodedImage]]:
    chunk: dict[int, DecodedImage] = {}
    # The first chunk has a quarter of the budget, because the consumer idles while it is decoded.
    pixel_count = 3 * _MAX_CHUNK_PIXELS // 4
    for index, result in enumerate(_decode_images(images)):
        if isinstance(result, Exception):
            if not on_error:
                raise result
            on_error(index, result)
            continue
        chunk[index] = result
        height, width, _ = result.get_pixels(min_side=0).shape
        is_photo = result.long_side > MAX_TIGHT_CROP_SIDE
        pixel_count += max(width * height, _MIN_PHOTO_PIXELS if is_photo else 0)
        if len(chunk) == _MAX_CHUNK_IMAGES or pixel_count >= _MAX_CHUNK_PIXELS:
            yield chunk
            chunk = {}
            pixel_count = 0
    if chunk:
        yield chunk


def _decode_images(images: Sequence[ImageInput]) -> Iterator[DecodedImage | Exception]:
    """Decode photos on all spare cores. The first image stands for the size of the others."""
    thread_count = min(get_worker_count() - _CORES_FOR_NETWORKS, len(images))
    if thread_count > 1 and _get_file_size(images[0]) >= _MIN_THREADED_FILE_BYTES:
        return prefetch_map(_try_decode_image, images, thread_count)
    return map(_try_decode_image, images)


def _try_decode_image(image: ImageInput) -> DecodedImage | Exception:
    try:
        return DecodedImage(image, _INITIAL_MIN_SIDE)
    except (KinbaseError, OSError) as error:
        return error


def _get_file_size(image: ImageInput) -> int:
    if isinstance(image, LoadedFile):
        return len(image.content)
    is_file = isinstance(image, str | os.PathLike) and os.path.isfile(image)
    return os.path.getsize(str(image)) if is_file else 0
