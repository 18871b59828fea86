"""The pipeline that looks images up in the cache, and crops, encodes and caches the others."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from kinbase.alignment.cropper import CropChunk, CroppedImage, Cropper, InputImage
from kinbase.alignment.crops import compute_sharpness
from kinbase.alignment.parallel_cropping import can_crop_in_processes, crop_images_in_parallel
from kinbase.alignment.settings import Settings
from kinbase.cache.versions import EMBEDDING_VERSION
from kinbase.concurrency import prefetch_iterator
from kinbase.constants import CROP_SHAPE
from kinbase.data.images.hashing import ImageErrorHandler
from kinbase.embedding.cache import AllFacesCache, AllFacesEntry, MainFaceCache, MainFaceEntry
from kinbase.embedding.encoder import CropEncoder
from kinbase.io.decoding import ImageSize, UnreadableImageError
from kinbase.io.hashing import compute_fingerprint
from kinbase.io.images import read_verified_sizes, try_read_sizes
from kinbase.models.loading import LoadedModel
from kinbase.progress import track_progress

# Called with an image's content hash, a face number (from 1) and that face's crop.
type CropCallback = Callable[[str, int, np.ndarray], None]
# A chunk, and a function that waits for the embeddings of its crops.
type _PendingChunk = tuple[CropChunk, Callable[[], np.ndarray]]

_QUEUED_CHUNK_COUNT = 2


class EmbeddingPipeline:
    """Embeds each image once. Its methods take distinct images, and key results by content hash."""

    def __init__(self, model: LoadedModel, settings: Settings, cropper: Cropper) -> None:
        self._model = model
        self._settings = settings
        self._cropper = cropper
        self._main_face_cache = MainFaceCache(model, settings)
        int8_ranges = model.int8_ranges if settings.precision == "int8" else None
        network_key = compute_fingerprint(EMBEDDING_VERSION, model.cache_key, int8_ranges)
        self._encoder = CropEncoder(lambda: model.backbone, settings, network_key, log_compute=True)

    def load_network(self) -> None:
        """Load the network now, instead of at the first cache miss."""
        self._encoder.load()

    def copy_cache_from(
        self, other: "EmbeddingPipeline", transform: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Cache the main-face embeddings that `other` has cached, after `transform`."""
        self._main_face_cache.copy_from(other._main_face_cache, transform)

    def embed_main_faces(self, images: Sequence[InputImage]) -> dict[str, MainFaceEntry]:
        """Embed each image's main face. One error names all the unreadable images."""
        # An image's content fixes its size, so at most one of the two lookups can find it.
        entries = self._get_cached_main_faces(images, CROP_SHAPE)
        entries |= self._get_cached_main_faces(_exclude_hashes(images, entries), None)
        uncached_images = _exclude_hashes(images, entries)
        files = [input_image.image for input_image in uncached_images]
        # Verifying first saves a long run that would fail, but takes as long as a GPU's whole run.
        is_quick_run = (
            can_crop_in_processes(uncached_images) and self._encoder.load().is_asynchronous
        )
        if files and not is_quick_run:
            read_verified_sizes(files)
        try:
            return entries | self._compute_main_faces(uncached_images)
        except UnreadableImageError:
            read_verified_sizes(files)
            raise

    def embed_all_faces(
        self,
        images: Sequence[InputImage],
        thorough: bool,
        on_error: ImageErrorHandler,
        on_crop: CropCallback | None,
    ) -> dict[str, MainFaceEntry | AllFacesEntry]:
        """Embed every face. See `EmbeddingSource.embed_all_faces` for `thorough` and `on_crop`.

        Returns:
            A `MainFaceEntry` for each already aligned image, and an `AllFacesEntry` for each other.
            An unreadable image goes to `on_error`, and has no entry.
        """
        aligned_entries = self._embed_aligned_images(images)
        photos = _exclude_hashes(images, aligned_entries)
        cropper_tag = self._cropper.get_cache_tag(None, assume_aligned=False)
        cache = AllFacesCache(self._model, self._settings, cropper_tag, thorough)
        photo_entries = cache.get_entries([photo.content_hash for photo in photos])

        uncached_photos = _exclude_hashes(photos, photo_entries)
        chunks = self._cropper.crop_all_faces(
            [photo.image for photo in uncached_photos], thorough, on_error
        )
        if uncached_photos and self._settings.compute.resolve_auto_settings().engine == "openvino":
            # Detection's small batches leave cores idle, so embed meanwhile.
            chunks = prefetch_iterator(chunks)
        for results in self._encode_chunks(chunks, "Finding faces", len(uncached_photos)):
            new_entries = {}
            for cropped_image, embeddings in results:
                content_hash = uncached_photos[cropped_image.input_index].content_hash
                new_entries[content_hash] = _build_all_faces_entry(cropped_image, embeddings)
                if on_crop:
                    for face_number, crop in enumerate(cropped_image.crops, 1):
                        on_crop(content_hash, face_number, crop)
            cache.put_entries(new_entries)
            photo_entries |= new_entries
        return {**aligned_entries, **photo_entries}

    def _embed_aligned_images(self, images: Sequence[InputImage]) -> dict[str, MainFaceEntry]:
        """Embed the readable images that need no detection."""
        candidates = [input_image for input_image in images if input_image.assume_aligned]
        entries = self._get_cached_main_faces(candidates, CROP_SHAPE)
        uncached_images = _exclude_hashes(candidates, entries)
        sizes = try_read_sizes([input_image.image for input_image in uncached_images])
        aligned_images = [
            input_image
            for input_image, size in zip(uncached_images, sizes, strict=True)
            if size and not self._cropper.needs_detection(size, assume_aligned=True)
        ]
        return entries | self._compute_main_faces(aligned_images)

    def _get_cached_main_faces(
        self, images: Sequence[InputImage], size: ImageSize | None
    ) -> dict[str, MainFaceEntry]:
        """Look images up as if they had `size`; None stands for any size but 112×112."""
        tags = {flag: self._cropper.get_cache_tag(size, flag) for flag in (False, True)}
        return self._main_face_cache.get_entries(
            (content_hash, tags[assume_aligned]) for _, content_hash, assume_aligned in images
        )

    def _compute_main_faces(self, images: Sequence[InputImage]) -> dict[str, MainFaceEntry]:
        if not images:
            return {}
        self.load_network()  # so that an unusable model fails before detection starts
        entries = {}
        chunks = crop_images_in_parallel(self._cropper, images)
        for results in self._encode_chunks(chunks, "Embedding", len(images)):
            tagged_entries = []
            for cropped_image, embeddings in results:
                _, content_hash, assume_aligned = images[cropped_image.input_index]
                tag = self._cropper.get_cache_tag(cropped_image.size, assume_aligned)
                entries[content_hash] = MainFaceEntry(embeddings[0], cropped_image.face_count)
                tagged_entries.append((content_hash, tag, entries[content_hash]))
            self._main_face_cache.put_entries(tagged_entries)
        return entries

    def _encode_chunks(
        self, chunks: Iterable[CropChunk], description: str, image_count: int
    ) -> Iterator[list[tuple[CroppedImage, np.ndarray]]]:
        """Yield, for each chunk, its images paired with the embeddings of their crops."""
        with track_progress(description, image_count) as advance:
            for chunk, wait_for_embeddings in self._start_chunks(chunks):
                embeddings = wait_for_embeddings()
                boundaries = pairwise(
                    accumulate((len(image.crops) for image in chunk.images), initial=0)
                )
                image_embeddings = [embeddings[start:stop] for start, stop in boundaries]
                yield [*zip(chunk.images, image_embeddings, strict=True)]
                advance(len(chunk.images))

    def _start_chunks(self, chunks: Iterable[CropChunk]) -> Iterator[_PendingChunk]:
        """Start to encode each chunk. A GPU is given further chunks before one is yielded."""
        pending_chunks: deque[_PendingChunk] = deque()
        for chunk in chunks:
            if len(chunk.crops):
                pending_chunks.append((chunk, self._encoder.start_encoding(chunk.crops)))
            else:  # a chunk without any face must not load the network
                pending_chunks.append((chunk, lambda: np.empty(0)))
            if len(pending_chunks) > _QUEUED_CHUNK_COUNT or not self._encoder.is_asynchronous:
                yield pending_chunks.popleft()
        yield from pending_chunks


def _exclude_hashes(images: Iterable[InputImage], hashes: Container[str]) -> list[InputImage]:
    return [input_image for input_image in images if input_image.content_hash not in hashes]


def _build_all_faces_entry(image: CroppedImage, embeddings: np.ndarray) -> AllFacesEntry:
    measures = [
        (
            face.score,
            compute_sharpness(crop),
            face.compute_visible_fraction(image.size),
            face.frontalness,
        )
        for face, crop in zip(image.faces, image.crops, strict=True)
    ]
    return AllFacesEntry(
        embeddings=np.array(embeddings, np.float32),
        boxes=np.array([face.box for face in image.faces], np.float32),
        landmarks=np.array([face.landmarks for face in image.faces], np.float32),
        measures=np.array(measures, np.float32),
    )
