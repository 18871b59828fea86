"""Assess models and predictions on the same lists, for `evaluate` and `score`.

Model code is imported only if there is a model, so that scoring a file starts quickly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kinbase.alignment.settings import Options, Settings
from kinbase.data.outputs import check_output_paths, check_suffix
from kinbase.data.table_sources import ListLike, ScoresLike, get_table_name, to_score_source
from kinbase.data.trials.submissions import write_submission
from kinbase.errors import ArgumentError, format_option
from kinbase.evaluation.assessment import Assessment
from kinbase.evaluation.comparison import combine_assessments, resolve_labels
from kinbase.evaluation.error_cases import ErrorCase
from kinbase.evaluation.reporting.notes import collect_notes
from kinbase.evaluation.reporting.paper_table import TABLE_SUFFIXES, write_paper_table
from kinbase.evaluation.reporting.table_options import TableOptions, check_method_name
from kinbase.evaluation.reporting.tables import build_tables
from kinbase.evaluation.results import TrackResult
from kinbase.io.paths import PathLike
from kinbase.metrics.bootstrap import Resampling
from kinbase.models.sources import ModelLike, to_list
from kinbase.tracks import Evaluation, Track

if TYPE_CHECKING:
    from kinbase.pipelines.recognizer import Recognizer


@dataclass(frozen=True, kw_only=True)
class ComparisonOutputs:
    """The files to write. Each field is the parameter of `kinbase.evaluate` with that name."""

    scores: PathLike | None = None
    report: PathLike | None
    worst: int = 0
    plots: PathLike | None
    plot_format: str
    table: PathLike | None
    table_options: TableOptions

    def check_conflicts(self, inputs: list[object], model_count: int) -> None:
        """Raise if an output would overwrite one of `inputs`, or cannot be produced."""
        check_output_paths([self.scores, self.report, self.table], inputs)
        check_suffix(self.report, ".html", ".htm")
        check_suffix(self.table, *TABLE_SUFFIXES)
        if self.scores and model_count > 1:
            raise ArgumentError(
                f"{format_option('scores')} writes the scores of one model; got {model_count}: "
                f"pass a single {format_option('model')}."
            )
        if self.table_options != TableOptions() and not self.table:
            raise ArgumentError(f"The table's options need a file: add {format_option('table')}.")
        if self.worst and not self.report:
            raise ArgumentError(
                f"{format_option('worst')} shows faces in the report: add "
                f"{format_option('report')}."
            )


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The systems to assess on one track. A system is a model or a set of predictions.

    Attributes:
        track: The track, with its lists.
        input_tables: Every table that the track has read, which no output may overwrite.
        faces: The directory that the listed paths are relative to.
        models: The models to run, or None to assess only `predictions`.
        predictions: The files or arrays of predictions.
        predictions_first: Whether the predictions precede the models in the result.
        names: The user's label for each system, in that order. A system whose label is None, or
            every system if there are none, is labelled by its own name.
        baseline: The label that paired differences are taken from, or None for the first.
        resampling: The bootstrap settings.
        options: The detection and compute settings of the models.
    """

    track: Track
    input_tables: list[ListLike | None]
    faces: PathLike | None
    models: list[ModelLike] | None
    predictions: list[ScoresLike]
    predictions_first: bool
    names: list[str | None]
    baseline: str | None
    resampling: Resampling
    options: Options

    def run(self, outputs: ComparisonOutputs) -> TrackResult:
        """Assess every system, write `outputs`, and return the combined result."""
        score_sources = [to_score_source(predictions) for predictions in self.predictions]
        root, recognizers = self._open_recognizers()
        system_names = self._order_systems(
            [recognizer.model.name for recognizer in recognizers],
            [str(score_source) for score_source in score_sources],
        )
        labels = self._resolve_labels(system_names)
        if self.baseline is not None:
            check_method_name(self.baseline, labels)
        outputs.table_options.check_method_names(labels)
        self._check_outputs(outputs, root, recognizers)

        file_assessments = [
            self.track.assess_file(score_source, root, self.resampling)
            for score_source in score_sources
        ]
        evaluations = []
        if recognizers and root:
            evaluations = self.track.evaluate(recognizers, root, self.resampling)
        model_assessments = [evaluation.assessment for evaluation in evaluations]
        unlabeled_assessments = self._order_systems(model_assessments, file_assessments)
        assessments = [
            assessment.with_label(label)
            for assessment, label in zip(unlabeled_assessments, labels, strict=True)
        ]
        result = combine_assessments(self.track.name, assessments, self.baseline)

        if outputs.scores:
            write_submission(
                Path(outputs.scores), evaluations[0].format_raw_scores(), use_zip64=True
            )
        if outputs.table:
            write_paper_table(Path(outputs.table), result, outputs.table_options)
        if outputs.report or outputs.plots:
            first_model_index = len(score_sources) if self.predictions_first else 0
            model_labels = labels[first_model_index : first_model_index + len(evaluations)]
            error_cases = _collect_error_cases(model_labels, evaluations, outputs.worst)
            self._write_plots_and_report(outputs, result, assessments, error_cases)
        return result

    def _open_recognizers(self) -> tuple[Path | None, list[Recognizer]]:
        """Return the root of the listed paths, if there is one, and each model's recognizer."""
        if self.models is None:
            if model_options := self.options.keys() - {"detector"}:  # `by` may run the detector
                raise ArgumentError(
                    f"{format_option(min(model_options))} applies only to a "
                    f"{format_option('model')}: remove it."
                )
            return (Path(self.faces) if self.faces else None), []

        from kinbase.embedding.sources import resolve_faces_root
        from kinbase.models.loading import load_models
        from kinbase.pipelines.recognizer import Recognizer

        settings = Settings(**self.options)
        models = load_models(self.models, settings.input_scaling)
        root, models = resolve_faces_root(self.faces, models)
        return root, [Recognizer.from_model(model, settings) for model in models]

    def _resolve_labels(self, system_names: list[str]) -> list[str]:
        default_labels = dict(enumerate(resolve_labels(system_names, [])))
        names = [
            default_labels.get(index, "") if name is None else name
            for index, name in enumerate(self.names)
        ]
        return resolve_labels(system_names, names)

    def _order_systems[T](self, model_items: list[T], prediction_items: list[T]) -> list[T]:
        if self.predictions_first:
            return prediction_items + model_items
        return model_items + prediction_items

    def _check_outputs(
        self, outputs: ComparisonOutputs, root: Path | None, recognizers: list[Recognizer]
    ) -> None:
        if outputs.worst and root and not root.is_dir():
            raise ArgumentError(
                f"{format_option('worst')} shows faces: pass their directory as "
                f"{format_option('faces')}."
            )
        model_files = [path for recognizer in recognizers for path in recognizer.model.local_files]
        inputs: list[object] = [*self.input_tables, *self.predictions, *model_files]
        outputs.check_conflicts(inputs, len(recognizers))

    def _write_plots_and_report(
        self,
        outputs: ComparisonOutputs,
        result: TrackResult,
        assessments: list[Assessment],
        error_cases: list[ErrorCase],
    ) -> None:
        from kinbase.evaluation.reporting.html_report import write_html_report
        from kinbase.evaluation.reporting.plots import create_plots, write_plots

        plots = create_plots(assessments)
        if outputs.plots:
            if not plots:
                raise ArgumentError(
                    f"{format_option('plots')} needs scores, and these files have only decisions."
                )
            write_plots(plots, Path(outputs.plots), [outputs.plot_format])
        if outputs.report:
            list_names = [get_table_name(table) for table in self.input_tables if table is not None]
            title = f"Track {self.track.name} on {' and '.join(list_names)}"
            notes = collect_notes(result)
            tables = build_tables(result)
            write_html_report(Path(outputs.report), title, notes, tables, plots, error_cases)


def require_keyword_order[**P, R](
    first: str, second: str
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that rejects `name` in a call that passes `second` before `first`.

    The labels go to the entries of `first` and then of `second`, which such a call would not show.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            keywords = [keyword for keyword, value in kwargs.items() if to_list(value)]
            order = [keyword for keyword in keywords if keyword in (first, second)]
            if "name" in keywords and order == [second, first]:
                raise ArgumentError(
                    f"`name` labels `{first}` and then `{second}`: pass the two arguments, and "
                    "their labels, in that order."
                )
            return function(*args, **kwargs)

        return call

    return decorate


def _collect_error_cases(
    labels: list[str], evaluations: list[Evaluation], count: int
) -> list[ErrorCase]:
    """Return the `count` worst errors of each method's first seed."""
    return [
        replace(error_case, heading=f"{label}: {error_case.heading}")
        for label in dict.fromkeys(labels)
        for error_case in evaluations[labels.index(label)].find_worst_errors(count)
    ]
