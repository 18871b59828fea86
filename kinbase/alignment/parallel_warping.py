"""Warp the faces of a chunk of photos on all cores."""

from collections.abc import Callable, Mapping

from kinbase.concurrency import get_worker_count, prefetch_map
from kinbase.io.decoding import DecodedImage

# Python takes longer for a smaller image than OpenCV does, and threads do not share that work.
_MIN_THREADED_SIDE = 512
_MIN_THREAD_COUNT = 4  # fewer cores are busy with the networks


def map_over_images[Key, Result](
    function: Callable[[Key], Result], images: Mapping[Key, DecodedImage]
) -> list[Result]:
    """Return `function(key)` for each image in order, computed in threads where that is faster.

    One call must warp all faces of an image, since each may decode it at a higher resolution.
    """
    thread_count = get_worker_count()
    photo_count = sum(image.long_side >= _MIN_THREADED_SIDE for image in images.values())
    if thread_count >= _MIN_THREAD_COUNT and photo_count > 1:
        return list(prefetch_map(function, images, thread_count))
    return list(map(function, images))
