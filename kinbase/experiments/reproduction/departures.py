"""Describe every way in which a run of `reproduce` departs from the paper's method."""

from collections.abc import Mapping
from typing import Any

from kinbase.alignment.settings import Settings
from kinbase.errors import format_option
from kinbase.experiments.reproduction.lists import PaperLists
from kinbase.io.paths import PathLike
from kinbase.training.recipe import AnyRecipe, Recipe

PAPER_MODEL = "arcface_r100_v1"
PAPER_DETECTOR = "retinaface_r50_v1"


def list_departures(
    *,
    model_name: str,
    settings: Settings,
    was_aligned_by_run: bool,
    trained_models: Mapping[str, PathLike | None],
    recipe: AnyRecipe,
    overrides: Mapping[str, Any],
    lists: PaperLists,
) -> list[str]:
    """Return one sentence for each departure.

    Args:
        model_name: The name or path of the pretrained backbone.
        settings: How faces are detected and networks are run.
        was_aligned_by_run: Whether this run aligned the training or validation faces.
        trained_models: For each fine-tuned variant, the user's model, or None if it is trained.
        recipe: The recipe `paper`, with `overrides` applied.
        overrides: The user's changes to the recipes.
        lists: The evaluation lists.
    """
    departures = []
    if PAPER_MODEL not in model_name:
        departures.append(f"The backbone is {model_name}, not {PAPER_MODEL}.")
    if settings.engine != "mxnet":
        compute = settings.compute.resolve_auto_settings(training=True)
        departures.append(f"The networks train with {compute}, not MXNet.")
    departures += _list_alignment_departures(settings, was_aligned_by_run, lists)
    for name, path in trained_models.items():
        if path:
            departures.append(f"{name} is {path}, not trained here.")
    if not all(trained_models.values()):
        departures += _list_training_departures(model_name, settings, recipe, overrides)
    return departures + _list_evaluation_departures(lists)


def _list_alignment_departures(
    settings: Settings, was_aligned_by_run: bool, lists: PaperLists
) -> list[str]:
    departures = []
    if not was_aligned_by_run:
        departures.append("The faces came aligned, by a detector that is not known here.")
    if was_aligned_by_run or lists.test.root:
        departures.append("The central face is chosen, and a miss is retried at other scales.")
        if PAPER_DETECTOR not in str(settings.detector):
            departures.append(
                f"Raw faces are aligned by {settings.detector}, not {PAPER_DETECTOR}."
            )
    return departures


def _list_training_departures(
    model_name: str, settings: Settings, recipe: AnyRecipe, overrides: Mapping[str, Any]
) -> list[str]:
    departures = []
    changes = {"batch_size": settings.batch_size} if settings.batch_size else {}
    changes.update(overrides)
    if changes:
        assignments = ", ".join(f"{key}={value}" for key, value in changes.items())
        departures.append(f"The recipe is changed: {assignments}.")
    if isinstance(recipe, Recipe) and (tail := recipe.tail):
        layers = "output layer trains" if tail.blocks == 1 else f"last {tail.blocks} blocks train"
        views = "no augmentation" if tail.views == 1 else f"{tail.views} fixed views of each image"
        departures.append(f"Only the {layers}, with {views}; the paper trains all layers.")
    departures.append("The last short batch of each epoch is left out.")
    if PAPER_MODEL not in model_name:
        departures.append("BatchNorm that was folded into the backbone, if any, is restored.")
    return departures


def _list_evaluation_departures(lists: PaperLists) -> list[str]:
    departures = ["The validation pairs are drawn afresh with the paper's sampler."]
    if lists.test.pairs is None:
        departures.append(
            "Table I is on validation families, which also chose epochs and thresholds."
        )
    if lists.typed_pairs:
        departures.append(
            "+different thresholds fits each type at FPR 0.2; the paper lowered just one."
        )
    else:
        departures.append(
            f"+different thresholds is left out: give typed {format_option('val_pairs')}, or "
            "mid.csv files."
        )
    if lists.test.search_track is None:
        departures.append(
            "Table II is on one member of each validation family, not on the test lists."
        )
    return departures
