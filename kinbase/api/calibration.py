"""`calibrate`: fit thresholds on labelled lists and store them with the weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from kinbase.alignment.settings import Options, Settings
from kinbase.api.results import CalibrateResult, summarize_thresholds
from kinbase.api.validation import validate_arguments
from kinbase.calibration.thresholds import ThresholdCriterion, ThresholdOptions
from kinbase.data.table_sources import ListLike
from kinbase.embedding.sources import resolve_faces_root
from kinbase.errors import ArgumentError, format_option
from kinbase.io.locks import lock_output_directory
from kinbase.io.paths import PathLike
from kinbase.matching.scorers import find_scorer_class
from kinbase.models.loading import load_models
from kinbase.models.sources import ModelLike
from kinbase.models.storage import check_model_destination
from kinbase.pipelines.recalibration import recalibrate_models
from kinbase.pipelines.validation_set import ValidationSet, read_validation_lists


@validate_arguments
def calibrate(
    *,
    model: ModelLike | Sequence[ModelLike],
    output: PathLike,
    faces: PathLike | None = None,
    pairs: ListLike | None = None,
    triplets: ListLike | None = None,
    fpr: float | None = None,
    tpr: float | None = None,
    best_accuracy: bool = False,
    per_type: bool = False,
    scorer: str | None = None,
    force: bool = False,
    **options: Unpack[Options],
) -> CalibrateResult:
    """Write a model directory with thresholds for pairs, triplets or both.

    With `precision="int8"`, the directory also gets the activation ranges for 8-bit inference.

    Args:
        model: A registry name, a model directory, a weights file, a PyTorch module or an `.npz`
            file of embeddings. A list of networks makes one ensemble.
        output: The model directory to write.
        faces: The directory that the listed paths are relative to. An `.npz` model needs none.
        pairs: Labelled pairs, for track 1 and `verify`.
        triplets: Labelled triplets, for track 2.
        fpr: Fit thresholds at this false positive rate. The default is 0.2.
        tpr: Fit thresholds at this true positive rate instead.
        best_accuracy: Fit thresholds at the highest accuracy instead.
        per_type: Fit a threshold for each relation type that has enough rows.
        scorer: The name of a scorer to fit on these lists, which replaces the model's scorer.
        force: Write into a directory that is not empty.
        **options: The detection and compute settings that `kinbase.Options` lists.

    Returns:
        `output`, and under `pairs` and `triplets` for each list passed: the `threshold`, the
        thresholds `by_type`, the `rule` that selected them, and the list's `rows`, `auc`,
        `accuracy`, `fpr` and `tpr`. `shortfalls` says what the model's training did not deliver.
    """
    threshold_options = ThresholdOptions.from_arguments(
        fpr=fpr, tpr=tpr, best_accuracy=best_accuracy, per_type=per_type
    )
    settings = Settings(**options)
    scorer_class = find_scorer_class(scorer) if scorer else None
    models = load_models(model, settings.input_scaling)
    trial_lists = read_validation_lists(pairs, triplets)
    if not trial_lists:
        raise ArgumentError(
            f"Calibration needs {format_option('pairs')}, {format_option('triplets')} or both."
        )
    root, models = resolve_faces_root(faces, models)
    criterion = threshold_options.resolve_criterion(ThresholdCriterion())
    validation_set = ValidationSet(root, trial_lists, criterion)

    output_directory = Path(output)
    with lock_output_directory(output_directory):
        for loaded_model in models:
            check_model_destination(output_directory, loaded_model.source.path, force)
        metadata = recalibrate_models(
            output_directory, models, validation_set, settings, scorer_class
        )
    calibrations = {task: metadata.calibration[task] for task in trial_lists}
    shortfalls = metadata.get_disclosure().describe_shortfalls()
    return {"output": str(output), "shortfalls": shortfalls, **summarize_thresholds(calibrations)}
