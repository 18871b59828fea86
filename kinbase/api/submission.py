"""`submit`: write a track's submission file."""

from pathlib import Path
from typing import Unpack

from kinbase.alignment.settings import Options, Settings
from kinbase.api.results import SubmitResult
from kinbase.api.validation import validate_arguments
from kinbase.calibration.thresholds import ThresholdOptions
from kinbase.data.outputs import check_output_paths, check_suffix
from kinbase.data.table_sources import ListLike
from kinbase.data.trials.submissions import write_submission
from kinbase.embedding.sources import resolve_faces_root
from kinbase.io.paths import PathLike
from kinbase.matching.ranking import Aggregate
from kinbase.models.loading import load_model
from kinbase.models.sources import ModelLike
from kinbase.pipelines.recognizer import Recognizer
from kinbase.tracks import TrackOptions, open_track


@validate_arguments
def submit(
    *,
    track: int | str,
    model: ModelLike,
    faces: PathLike | None = None,
    pairs: ListLike | None = None,
    triplets: ListLike | None = None,
    probes: ListLike | None = None,
    gallery: ListLike | None = None,
    threshold: float | None = None,
    aggregate: Aggregate = "mean",
    rerank: bool = False,
    pool: bool = False,
    output: PathLike | None = None,
    scores: PathLike | None = None,
    **options: Unpack[Options],
) -> SubmitResult:
    """Score a track's lists with a model, and write the submission file.

    Args:
        track: 1 for pairs, 2 for triplets, 3 for a search, "family" or "kaggle".
        model: A registry name, a model directory, a weights file, a PyTorch module or an `.npz`
            file of embeddings.
        faces: The directory that the listed paths are relative to. For a model of precomputed
            embeddings, omit it, or pass an `.npz` file of other faces.
        pairs: The list of track 1 and Kaggle.
        triplets: The list of track 2.
        probes: The probes of track 3, or the images to assign to a family.
        gallery: The gallery of track 3, or the images of the families' other members.
        threshold: The lowest score that is classified as kin. By default, the stored one.
        aggregate: How a probe's images are combined: "mean", "max" or "mean-embedding".
        rerank: In track 3, re-rank by the gallery's neighbourhood structure. This is transductive.
        pool: In tracks 1 and 2 and Kaggle, cluster the listed faces by identity and score the
            clusters. This is transductive.
        output: A `.zip` or `.csv` file. The default is `submissions/track<N>.zip`.
        scores: A CSV to write the raw scores to.
        **options: The detection and compute settings that `kinbase.Options` lists.

    Returns:
        `output`; the number of `rows`, of `missed_faces` and of `rows_without_face`, which get the
        lowest score; and whether the submission is `transductive`. Tracks 1 and 2 add the
        `threshold` and the number of rows classified as `kin`. Track 3 adds the size of the
        `gallery`, and `aggregate`. Family classification adds the `classifier`: "head" or "means".
    """
    lists = {"pairs": pairs, "triplets": triplets, "probes": probes, "gallery": gallery}
    track_options = TrackOptions(ThresholdOptions(threshold), aggregate, rerank, pool)
    selected_track = open_track(track, lists, track_options)
    settings = Settings(**options)
    loaded_model = load_model(model, settings.input_scaling)
    output_path = Path(output or Path("submissions", selected_track.default_output()))
    check_output_paths([output_path, scores], [*lists.values(), faces, *loaded_model.local_files])
    check_suffix(output_path, ".zip", ".csv")

    root, [loaded_model] = resolve_faces_root(faces, [loaded_model])
    submission = selected_track.submit(Recognizer.from_model(loaded_model, settings), root)
    write_submission(output_path, submission.content)
    if scores:
        write_submission(Path(scores), submission.format_raw_scores(), use_zip64=True)
    return {"output": str(output_path), **submission.metadata}
