"""`explain`: draw which regions of two faces carry their score."""

from pathlib import Path
from typing import TypedDict, Unpack

from kinbase.alignment.settings import Options, Settings
from kinbase.api.validation import validate_arguments
from kinbase.data.images.collection import ImagesLike, collect_images
from kinbase.data.outputs import check_suffix
from kinbase.data.relation_types import parse_requested_relation
from kinbase.embedding.face_selection import select_person_faces
from kinbase.errors import ArgumentError
from kinbase.evaluation.reporting.occlusion_plot import plot_occlusion_maps
from kinbase.evaluation.reporting.plots import check_replaces_only_plot
from kinbase.io.atomic import write_atomic
from kinbase.io.paths import PathLike
from kinbase.models.sources import ModelLike
from kinbase.pipelines.explanation import explain_score
from kinbase.pipelines.recognizer import open_recognizer


class ExplainResult(TypedDict):
    """The result of `kinbase.explain`, which documents the keys."""

    output: str | None
    score: float
    regions: dict[str, float]
    maps: list[list[list[float]]]


@validate_arguments
def explain(
    a: ImagesLike,
    b: ImagesLike,
    *,
    model: ModelLike,
    output: PathLike | None = None,
    relation: str | None = None,
    face_a: int | None = None,
    face_b: int | None = None,
    **options: Unpack[Options],
) -> ExplainResult:
    """Find which regions of two faces carry their score, by covering each with a 24-pixel patch.

    Args:
        a: One photo, as a file, an RGB uint8 array or a PIL image.
        b: The other photo.
        model: A registry name, a model directory, a weights file or a PyTorch module.
        output: A `.png` or `.pdf` file to draw the faces and their maps in.
        relation: The RFIW relation type to score, such as "fd", with `a` as the elder.
        face_a: The face to use if `a` is a group photo, numbered from 1 at the left.
        face_b: The same for `b`.
        **options: The detection and compute settings that `kinbase.Options` lists.

    Returns:
        The `output`, and the model's `score`. `maps` has 112×112 numbers for each aligned face:
        how far the score falls when that pixel's surroundings are covered. `regions` has its mean
        fall when the eyes, the nose or the mouth of either face are masked.
    """
    relation_type = parse_requested_relation(relation)
    collections = {"a": collect_images(a), "b": collect_images(b)}
    for name, collection in collections.items():
        if len(collection.images) > 1:
            raise ArgumentError(f"`{name}` must be one photo; got {len(collection.images):,}.")
    check_suffix(output, ".png", ".pdf")
    if output:
        photo_paths = [path for images in collections.values() for path in images.file_paths]
        check_replaces_only_plot(Path(output), photo_paths)
    recognizer = open_recognizer(model, Settings(**options))
    recognizer.model.require_network()

    [first], _ = select_person_faces(collections["a"], recognizer.source, face_a, "face_a")
    [second], _ = select_person_faces(collections["b"], recognizer.source, face_b, "face_b")
    explanation = explain_score(recognizer, first, second, relation_type)
    if output:
        title = f"Score {explanation.score:.3f}"
        plot = plot_occlusion_maps(explanation.crops, explanation.maps, title)
        write_atomic(Path(output), plot.render(Path(output).suffix[1:].lower()))
    return ExplainResult(
        output=str(Path(output)) if output else None,
        score=explanation.score,
        regions=explanation.region_drops,
        maps=explanation.maps.round(6).tolist(),
    )
