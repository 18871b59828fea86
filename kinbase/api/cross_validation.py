"""`crossval`: train and test a recipe over family-disjoint folds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from kinbase.alignment.settings import Options, Settings
from kinbase.api.validation import validate_arguments
from kinbase.data.outputs import check_output_paths, check_suffix
from kinbase.data.table_sources import ListLike
from kinbase.data.trials.reading import read_pairs, read_triplets
from kinbase.errors import ArgumentError, format_option
from kinbase.evaluation.reporting.paper_table import TABLE_SUFFIXES
from kinbase.experiments.cross_validation import CrossValidation, CrossvalResult
from kinbase.experiments.model_tasks import ModelReference
from kinbase.experiments.protocols import Protocol, build_fold_protocol, read_standard_protocol
from kinbase.io.paths import PathLike
from kinbase.metrics.bootstrap import DEFAULT_RESAMPLE_COUNT, Resampling
from kinbase.models.registry import DEFAULT_MODEL
from kinbase.models.sources import ModelLike
from kinbase.training.recipe_loading import load_recipe


@validate_arguments
def crossval(
    *,
    faces: PathLike,
    output: PathLike,
    pairs: ListLike | None = None,
    triplets: ListLike | None = None,
    model: ModelLike = DEFAULT_MODEL,
    recipe: PathLike = "unified",
    restricted: bool = False,
    overrides: Mapping[str, Any] | None = None,
    table: PathLike | None = None,
    report: PathLike | None = None,
    scores: PathLike | None = None,
    resamples: int = DEFAULT_RESAMPLE_COUNT,
    seed: int = 0,
    force: bool = False,
    **options: Unpack[Options],
) -> CrossvalResult:
    """Test on each fold, after training on the others. An eighth of their families validate.

    Args:
        faces: The directory that the listed paths are relative to. Without a list, the download of
            KinFaceW-I or II, TSKinFace or Cornell KinFace, whose standard protocol is run.
        output: Each fold's model is written to `output/fold-N`. A rerun resumes.
        pairs: Labelled pairs with a `fold` column.
        triplets: Labelled triplets with a `fold` column, instead of pairs.
        model: A registry name, a model directory, a weights file or a PyTorch module.
        recipe: The name of a shipped recipe, a YAML file or a model directory.
        restricted: Train on the listed rows only, not on their whole families.
        overrides: Recipe values to change, by dotted key, as in {"optimizer.rate": 1e-3}.
        table: A `.tex`, `.md` or `.csv` file to write the table for a paper to.
        report: An HTML page to write, with all tables and plots.
        scores: A CSV to write each row to, with its score from the model of its fold.
        resamples: The number of bootstrap resamples of the families; 0 skips the intervals.
        seed: The random seed.
        force: Restart in directories that are not empty.
        **options: The detection and compute settings that `kinbase.Options` lists.

    Returns:
        `output`; `by_fold`, each fold's metrics as `evaluate` returns them; the mean `auc` and
        `accuracy` over the folds, with their 95% `intervals` and the sample standard deviations
        `auc_std` and `accuracy_std`; the metrics `by_type`; and `notes`. In a standard protocol,
        `accuracy` is also averaged over the types, and `color_histogram` has that baseline's `auc`
        and `accuracy`.
    """
    settings = Settings(**options)
    initial_model = ModelReference(model, settings.input_scaling)
    inputs = [pairs, triplets, recipe, *initial_model.load().local_files]
    check_output_paths([table, report, scores], inputs)
    check_suffix(table, *TABLE_SUFFIXES)
    check_suffix(report, ".html", ".htm")
    return CrossValidation(
        protocol=_read_protocol(Path(faces), pairs, triplets, restricted),
        initial_model=initial_model,
        recipe=load_recipe(recipe, overrides, settings.batch_size),
        recipe_name=str(recipe),
        output_directory=Path(output),
        settings=settings,
        resampling=Resampling(resamples, seed),
        force=force,
    ).run(table=table, report=report, scores=scores)


def _read_protocol(
    root: Path, pairs: ListLike | None, triplets: ListLike | None, restricted: bool
) -> Protocol:
    if pairs is not None and triplets is not None:
        raise ArgumentError(
            f"{format_option('pairs')} and {format_option('triplets')} conflict: pass one list."
        )
    if pairs is not None:
        return build_fold_protocol(root, read_pairs(pairs), restricted)
    if triplets is not None:
        return build_fold_protocol(root, read_triplets(triplets), restricted)
    return read_standard_protocol(root)
