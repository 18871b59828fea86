"""`reproduce`: the three ROC curves and two tables of Shadrikov's paper."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from kinbase.alignment.settings import Options, Settings
from kinbase.api.validation import validate_arguments
from kinbase.data.table_sources import ListLike
from kinbase.experiments.reproduction.departures import PAPER_DETECTOR, PAPER_MODEL
from kinbase.experiments.reproduction.runner import (
    ReproduceResult,
    Reproduction,
    choose_available_model,
)
from kinbase.io.paths import PathLike
from kinbase.models.registry import DEFAULT_DETECTOR, DEFAULT_MODEL, get_default_detector
from kinbase.models.sources import ModelLike


@validate_arguments
def reproduce(
    *,
    train: PathLike,
    val: PathLike,
    output: PathLike,
    model: ModelLike | None = None,
    classification: PathLike | None = None,
    normalization: PathLike | None = None,
    val_pairs: ListLike | None = None,
    test: PathLike | None = None,
    test_pairs: ListLike | None = None,
    test_probes: ListLike | None = None,
    test_gallery: ListLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    force: bool = False,
    **options: Unpack[Options],
) -> ReproduceResult:
    """Align, fine-tune twice and evaluate as Shadrikov's paper does.

    Args:
        train: The directory of training families, raw or aligned.
        val: The directory of validation families.
        output: The working directory. A rerun resumes.
        model: The backbone. By default the paper's if it is on disk, and otherwise ArcFace-r100.
        classification: A finished +classification model, to use instead of training one.
        normalization: A finished +normalization model, to use instead of training one.
        val_pairs: Typed, labelled pairs in `val`, for Table I.
        test: The directory of test faces.
        test_pairs: Labelled test pairs, for Table I.
        test_probes: Labelled test probes, for Table II.
        test_gallery: The labelled test gallery, for Table II.
        overrides: Recipe values to change, by dotted key, as in {"optimizer.rate": 1e-3}.
        seed: The random seed.
        force: Write into a directory that is not empty.
        **options: The detection and compute settings that `kinbase.Options` lists.

    Returns:
        `complete`; `output`; the `departures` from the paper; `evaluate`'s metrics for each curve
        of the `roc`, each row of Table I (`verification`) and each row of Table II (`retrieval`);
        and all three as text `tables`, with `notes` on their marks. Each of the paper's `claims`
        has its paired `difference` and `interval`, a `verdict` ("held", "not shown" or "failed")
        and a `sentence`.
    """
    available_detector = choose_available_model(PAPER_DETECTOR, DEFAULT_DETECTOR)
    options.setdefault("detector", get_default_detector(available_detector))
    return Reproduction(
        train_root=Path(train),
        val_root=Path(val),
        output_directory=Path(output),
        model=choose_available_model(PAPER_MODEL, DEFAULT_MODEL) if model is None else model,
        trained_models={"+classification": classification, "+normalization": normalization},
        val_pairs=val_pairs,
        test_root=test,
        test_pairs=test_pairs,
        test_probes=test_probes,
        test_gallery=test_gallery,
        overrides=overrides or {},
        settings=Settings(**options),
        seed=seed,
        force=force,
    ).run()
