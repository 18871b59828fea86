"""`align` and `crop`: detect faces and warp them to aligned crops."""

from pathlib import Path
from typing import Literal, Unpack

from kinbase.alignment.aligner import align_directory
from kinbase.alignment.cropper import Cropper
from kinbase.alignment.settings import Options, Settings
from kinbase.api.results import AlignResult, Crops
from kinbase.api.validation import validate_arguments
from kinbase.backends.compute import Engine
from kinbase.data.images.collection import ImagesLike, collect_images
from kinbase.data.table_sources import ListLike, to_table_source
from kinbase.io.paths import PathLike
from kinbase.models.registry import get_default_detector


@validate_arguments
def align(
    source: PathLike,
    destination: PathLike,
    *,
    detector: PathLike | None = None,
    on_miss: Literal["resize", "drop"] = "resize",
    landmarks: ListLike | None = None,
    size: Literal[112, 108] = 112,
    force: bool = False,
    prune: bool = False,
    all_faces: bool = False,
    engine: Engine = "auto",
    device: str = "auto",
    batch_size: int | None = None,
) -> AlignResult:
    """Write the main face of each image as an aligned crop, under the same relative path.

    Args:
        source: The directory of photos.
        destination: The directory of crops. A rerun processes only the images that changed.
        detector: The face detector: a registry name or a path. KINBASE_DETECTOR sets the default.
        on_miss: If no face is detected, "resize" the whole image and flag it, or "drop" it.
        landmarks: A CSV of landmarks, `path,x1,y1,…,x5,y5`, to use instead of detection.
        size: The side of a crop: 112, or Dahan and Keller's 108.
        force: Write into a directory that is not empty, and overwrite files edited there.
        prune: Delete the crops whose source images no longer exist.
        all_faces: Write every face, as `PHOTO_faceN.jpg`. A photo without a face is dropped, and
            a damaged one is skipped.
        engine: "auto", "openvino", "torch" or "mxnet".
        device: "auto", "cpu", "cuda" or "cuda:N".
        batch_size: The number of images in a batch.

    Returns:
        `output`, the destination. The number of `images`, and of those `unchanged` since the last
        run. The number `detected` at the first attempt, `retried` at another size, aligned by
        `given` landmarks, `resized` or `dropped`; `missed` is the sum of the last two. The `stale`
        files, whose sources no longer exist; the number `pruned`; and the files that you added or
        edited, which were `kept`. The number of `faces` with a crop, the number of other faces
        `passed_over`, and the `damaged` files.
    """
    settings = Settings(
        detector or get_default_detector(), engine=engine, device=device, batch_size=batch_size
    )
    summary = align_directory(
        Path(source),
        Path(destination),
        settings,
        on_miss=on_miss,
        landmarks=None if landmarks is None else to_table_source(landmarks),
        all_faces=all_faces,
        crop_size=size,
        force=force,
        prune=prune,
    )
    outcome_counts = summary.outcome_counts
    return AlignResult(
        output=str(Path(destination)),
        images=outcome_counts.total(),
        unchanged=summary.unchanged_count,
        missed=outcome_counts["resized"] + outcome_counts["dropped"],
        detected=outcome_counts["detected"],
        retried=outcome_counts["retried"],
        given=outcome_counts["given"],
        resized=outcome_counts["resized"],
        dropped=outcome_counts["dropped"],
        stale=summary.stale_names,
        pruned=summary.pruned_count,
        kept=summary.preserved_names,
        faces=summary.face_count,
        passed_over=summary.ignored_face_count,
        damaged=summary.damaged_names,
    )


@validate_arguments
def crop(photos: ImagesLike, **options: Unpack[Options]) -> Crops:
    """Return the main face of each photo as an aligned crop, in memory.

    Args:
        photos: A file, a directory, an RGB uint8 array, a PIL image, or a list of those.
        **options: The detection and compute settings that `kinbase.Options` lists.

    Returns:
        An object with `paths`; `crops`, N×112×112×3 RGB uint8; and `missed`, which is True where
        no face was detected and the whole image was resized.
    """
    collection = collect_images(photos)
    crops, no_face_mask = Cropper(Settings(**options)).crop_collection(collection)
    return Crops(collection.names, crops, no_face_mask)
