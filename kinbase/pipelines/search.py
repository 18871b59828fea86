"""Rank the faces in a gallery of photos by their resemblance to one person."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np

from kinbase.calibration.reference import PersonFeatures, ReferenceCohort
from kinbase.calibration.same_person import select_distinct_photos
from kinbase.data.images.collection import ImagesLike, collect_images
from kinbase.data.outputs import check_output_paths, check_suffix
from kinbase.embedding.face_selection import AmbiguousFaceError, select_person_faces
from kinbase.embedding.results import EmbeddedFace, stack_embeddings
from kinbase.errors import ArgumentError, format_option
from kinbase.io.paths import PathLike
from kinbase.matching.ranking import Aggregate, rank_gallery, score_probes
from kinbase.matching.scorers import Scorer
from kinbase.matching.scorers.cosine import CosineScorer
from kinbase.matching.shortlist import rescore_shortlists
from kinbase.matching.vectors import split_into_chunks
from kinbase.models.loading import LoadedModel
from kinbase.pipelines.face_defects import find_defects, select_usable_faces
from kinbase.pipelines.messages import (
    RESEMBLANCE_NOTICE,
    explain_defects,
    explain_missing_ratios,
    explain_outdated_calibration,
    join_notes,
)
from kinbase.pipelines.recognizer import Recognizer
from kinbase.progress import logger

_FACES_PER_CHUNK = 8192


class Match(TypedDict):
    """One ranked face in the result of `kinbase.search`, which documents the keys."""

    rank: int
    path: str
    face: int
    box: list[int] | None
    score: float
    adjusted_score: float | None
    likelihood_ratio: float | None
    expected_strangers: float | None
    same_person: bool
    defect: str | None


class SearchResult(TypedDict):
    """The result of `kinbase.search`, which documents the keys."""

    matches: list[Match]
    photos: int
    faces: int
    no_face: list[str]
    damaged: list[str]
    sheet: str | None
    note: str | None
    notice: str


@dataclass(frozen=True)
class Candidate:
    """A gallery face and its scores. A field is None if the calibration does not support it.

    Attributes:
        gallery_index: The face's row in the gallery.
        score: The score of the model's scorer.
        adjusted_score: The cohort-centred score, normalised by the gallery's people.
        likelihood_ratio: Of relatives against similar-looking unrelated people.
        expected_false_matches: How many unrelated faces would score as high in a gallery of
            this size.
    """

    gallery_index: int
    score: float
    adjusted_score: float | None = None
    likelihood_ratio: float | None = None
    expected_false_matches: float | None = None


def search_photos(
    recognizer: Recognizer,
    probe: ImagesLike,
    gallery: ImagesLike,
    *,
    top: int = 10,
    face: int | None = None,
    aggregate: Aggregate = "mean",
    sheet: PathLike | None = None,
) -> SearchResult:
    """Find the faces most like the person in `probe`. `kinbase.search` documents the arguments."""
    if top < 1:
        raise ArgumentError(f"{format_option('top')} must be at least 1; got {top}.")
    check_suffix(sheet, ".html", ".htm")
    model = recognizer.model
    probe_collection = collect_images(probe)
    gallery_collection = collect_images(gallery)
    if sheet:
        image_paths = [*probe_collection.file_paths, *gallery_collection.file_paths]
        check_output_paths([sheet], [*image_paths, *model.local_files])

    try:
        probe_faces, all_probe_faces = select_person_faces(
            probe_collection, recognizer.source, face, "face"
        )
    except AmbiguousFaceError as error:
        if sheet:
            choices = [(choice, f"Face {choice.face_number}") for choice in error.faces]
            _write_sheet(sheet, {"Choices": choices})
            logger.warning("%s shows the choices.", sheet)
        raise
    all_gallery_faces = recognizer.source.embed_all_faces(gallery_collection)
    gallery_faces = all_gallery_faces.faces
    use_cache = recognizer.source.settings.cache
    usable_probe_faces, probe_defects = select_usable_faces(
        probe_faces, model.calibrator, use_cache=use_cache
    )
    probe_faces = usable_probe_faces or probe_faces
    probe_embeddings = stack_embeddings(probe_faces)
    gallery_embeddings = stack_embeddings(gallery_faces)

    shortlist_size = 0 if model.calibrator else model.scorer.shortlist_size
    candidates = find_candidates(
        model, probe_embeddings, gallery_embeddings, aggregate, max(top, shortlist_size)
    )
    if model.scorer.shortlist_size:
        candidates = _rescore(recognizer, probe_faces, gallery_faces, candidates, aggregate)[:top]
    matched_faces = [gallery_faces[candidate.gallery_index] for candidate in candidates]
    defects = find_defects(matched_faces, model.calibrator, use_cache=use_cache)
    matches: list[Match] = []
    for candidate, matched_face, defect in zip(candidates, matched_faces, defects, strict=True):
        is_usable = bool(usable_probe_faces) and not defect
        is_same_person = recognizer.is_same_person(probe_embeddings, matched_face.embedding[None])
        matches.append(
            Match(
                rank=len(matches) + 1,
                path=matched_face.image_name,
                face=matched_face.face_number,
                box=matched_face.pixel_box,
                score=candidate.score,
                adjusted_score=candidate.adjusted_score,
                likelihood_ratio=candidate.likelihood_ratio if is_usable else None,
                expected_strangers=candidate.expected_false_matches if is_usable else None,
                same_person=is_usable and is_same_person,
                defect=defect,
            )
        )
    if sheet:
        sections = {
            "Probe": [(probe_face, "") for probe_face in probe_faces],
            "Most alike": list(zip(matched_faces, map(_format_caption, matches), strict=True)),
        }
        _write_sheet(sheet, sections)
    return SearchResult(
        matches=matches,
        photos=len(gallery_collection.images),
        faces=len(gallery_faces),
        no_face=all_probe_faces.no_face_names + all_gallery_faces.no_face_names,
        damaged=all_probe_faces.damaged_names + all_gallery_faces.damaged_names,
        sheet=str(sheet) if sheet else None,
        note=join_notes(
            explain_defects(probe_defects, bool(usable_probe_faces)),
            explain_missing_ratios(model) if candidates[0].likelihood_ratio is None else None,
            explain_outdated_calibration(model),
        ),
        notice=RESEMBLANCE_NOTICE,
    )


def find_candidates(
    model: LoadedModel, probe: np.ndarray, gallery: np.ndarray, aggregate: Aggregate, top: int
) -> list[Candidate]:
    """Return the `top` gallery faces, by adjusted score if the model has a calibrator.

    Args:
        model: The model that computed the embeddings.
        probe: The embeddings of one person's photos.
        gallery: The embeddings of the faces to rank.
        aggregate: How the probe's photos are combined.
        top: The largest number of candidates to return.
    """
    scorer = CosineScorer() if model.scorer.shortlist_size else model.scorer
    calibrator = model.calibrator
    if not calibrator:
        scores = _score_gallery(scorer, probe, gallery, aggregate)
        top_indices = rank_gallery(scores[None])[0, :top]
        return [Candidate(index, scores[index].item()) for index in top_indices.tolist()]

    distinct_probe, photo_count = select_distinct_photos(probe, calibrator)
    reference = ReferenceCohort.from_faces(calibrator, model.identity_space, gallery)
    person = PersonFeatures.from_people(calibrator, [distinct_probe])

    def compute_adjusted_scores(embeddings: np.ndarray, aggregate: Aggregate) -> np.ndarray:
        faces = PersonFeatures.from_faces(calibrator, embeddings)
        [scores] = score_probes(calibrator.scorer, [distinct_probe], faces.features, aggregate)
        return np.asarray(scores - reference.compute_offsets(person, faces))

    chunks = split_into_chunks(gallery, _FACES_PER_CHUNK)
    ranking_scores = np.concatenate([compute_adjusted_scores(chunk, aggregate) for chunk in chunks])
    top_indices = rank_gallery(ranking_scores[None])[0, :top]
    top_faces = gallery[top_indices]
    # The distributions describe mean scores, whichever aggregate ranked the gallery.
    adjusted_scores = compute_adjusted_scores(top_faces, "mean")

    # The columns are in the order of Candidate's fields, of which the later ones may be missing.
    scores = _score_gallery(scorer, probe, top_faces, aggregate)
    columns = [top_indices, scores, adjusted_scores]
    if test := calibrator.build_test(photo_counts=(photo_count, 1)):
        columns.append(test.compute_likelihood_ratios(adjusted_scores))
        columns.append(len(gallery) * (1 - test.negatives.compute_cdf(adjusted_scores)))
    return [Candidate(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def _rescore(
    recognizer: Recognizer,
    probe_faces: list[EmbeddedFace],
    gallery_faces: list[EmbeddedFace],
    candidates: list[Candidate],
    aggregate: Aggregate,
) -> list[Candidate]:
    """Replace cosines by the model's scores. Adjusted scores, if there are any, keep the order."""
    faces = probe_faces + [gallery_faces[candidate.gallery_index] for candidate in candidates]
    [scores] = rescore_shortlists(
        np.zeros((1, len(candidates))),
        [range(len(probe_faces))],
        [[index] for index in range(len(probe_faces), len(faces))],
        partial(recognizer.load_face_scorer(faces).rows, stack_embeddings(faces)),
        shortlist_size=len(candidates),
        aggregate=aggregate,
    ).tolist()
    candidates = [
        replace(candidate, score=score) for candidate, score in zip(candidates, scores, strict=True)
    ]
    if recognizer.model.calibrator:
        return candidates
    return sorted(candidates, key=lambda candidate: -candidate.score)


def _score_gallery(
    scorer: Scorer, probe: np.ndarray, gallery: np.ndarray, aggregate: Aggregate
) -> np.ndarray:
    return np.concatenate(
        [
            score_probes(scorer, [probe], scorer.features(chunk), aggregate)[0]
            for chunk in split_into_chunks(gallery, _FACES_PER_CHUNK)
        ]
    )


def _format_caption(match: Match) -> str:
    caption = f"{match['rank']}. {match['score']:.3f}"
    if ratio := match["likelihood_ratio"]:
        caption += f", likelihood ratio {ratio:.3g}"
    if match["defect"]:
        caption += f", {match['defect']}"
    return f"{caption}, same person?" if match["same_person"] else caption


def _write_sheet(path: PathLike, sections: dict[str, list[tuple[EmbeddedFace, str]]]) -> None:
    from kinbase.embedding.contact_sheet import write_contact_sheet  # imports Jinja

    write_contact_sheet(Path(path), RESEMBLANCE_NOTICE, sections)
