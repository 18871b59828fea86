"""Cross-validate one recipe: an experiment of one run, whose models are named after the folds."""

from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from kinbase.alignment.settings import Settings
from kinbase.evaluation.assessment import Assessment
from kinbase.evaluation.results import Metrics, SystemResult
from kinbase.experiments.assessment import ProtocolEvaluator
from kinbase.experiments.model_tasks import (
    COLOR_HISTOGRAM_NAME,
    ColorHistogramTask,
    ModelReference,
    create_training_tasks,
)
from kinbase.experiments.protocols import Protocol, renumber_rows
from kinbase.experiments.reporting import ListComparison, write_report
from kinbase.experiments.runner import run_tasks
from kinbase.experiments.scoring import ScoringTask
from kinbase.io.atomic import write_atomic
from kinbase.io.paths import PathLike
from kinbase.metrics.bootstrap import Resampling
from kinbase.metrics.deviation import compute_sample_deviation
from kinbase.training.recipe import AnyRecipe


class CrossvalResult(TypedDict):
    """The result of `kinbase.crossval`."""

    output: str
    by_fold: dict[str, SystemResult]
    by_type: dict[str, Metrics]
    auc: float
    auc_std: float
    accuracy: float
    accuracy_std: float
    intervals: dict[str, list[float]]
    notes: list[str]
    color_histogram: NotRequired[Metrics]


@dataclass(frozen=True, kw_only=True)
class CrossValidation:
    """The fields are as in `TrainingTask`. The seed of `resampling` also seeds the training."""

    protocol: Protocol
    initial_model: ModelReference
    recipe: AnyRecipe
    recipe_name: str
    output_directory: Path
    settings: Settings
    resampling: Resampling
    force: bool

    def run(
        self, table: PathLike | None, report: PathLike | None, scores: PathLike | None
    ) -> CrossvalResult:
        """Train or resume each fold, test it, and write the files that are not None."""
        tasks = self._create_tasks()
        results = run_tasks(tasks.values(), self.settings, keep_going=False)
        [(list_name, trials)] = self.protocol.test_lists.items()
        evaluator = ProtocolEvaluator(self.protocol, self.resampling)
        assessments = [
            evaluator.assess(name, results[task])[list_name] for name, task in tasks.items()
        ]
        run_scores = results[next(iter(tasks.values()))]
        comparison = ListComparison(Path(trials.source).name, list_name, assessments)
        if scores:
            score_column = run_scores.scores[list_name]
            write_atomic(Path(scores), renumber_rows(trials).to_csv(score=score_column))
        if table:
            comparison.write_table(Path(table))
        if report:
            write_report(Path(report), "Cross-validation", [comparison])
        return self._summarize(assessments, run_scores.split_results[list_name])

    def _create_tasks(self) -> dict[str, ScoringTask]:
        """Return the task of the recipe, and in a standard protocol that of the baseline."""
        protocol = self.protocol
        name = Path(self.recipe_name).stem
        training_tasks = create_training_tasks(
            protocol,
            self.output_directory,
            name,
            initial_model=self.initial_model,
            recipe=self.recipe,
            recipe_name=self.recipe_name,
            seed=self.resampling.seed,
            resume=not self.force,
            force=self.force,
        )
        for task in training_tasks:
            task.check_directories()
        directories = [self.output_directory / split.name for split in protocol.splits]
        tasks = {
            name: ScoringTask(
                description=f"Scoring {name}",
                dependencies=training_tasks,
                protocol=protocol,
                models=[ModelReference(directory) for directory in directories],
                is_trained_on_splits=True,
            )
        }
        if protocol.is_standard:
            path = self.output_directory / "color-histogram.npz"
            tasks[COLOR_HISTOGRAM_NAME] = ScoringTask(
                description=f"Scoring the {COLOR_HISTOGRAM_NAME}",
                dependencies=[ColorHistogramTask.from_protocol(protocol, path)],
                protocol=protocol,
                models=[ModelReference(path)] * len(directories),
                is_trained_on_splits=False,
            )
        return tasks

    def _summarize(
        self, assessments: list[Assessment], fold_results: list[SystemResult]
    ) -> CrossvalResult:
        overall, *baselines = (assessment.result for assessment in assessments)
        by_fold: dict[str, SystemResult] = {}
        for split, result in zip(self.protocol.splits, fold_results, strict=True):
            fold = split.name.removeprefix("fold-")
            by_fold[fold] = {**result, "intervals": overall["by_fold"][fold].get("intervals", {})}
        summary = CrossvalResult(
            output=str(self.output_directory),
            by_fold=by_fold,
            by_type=overall.get("by_type", {}),
            auc=overall["auc"] or 0,
            auc_std=compute_sample_deviation([result["auc"] or 0 for result in fold_results]),
            accuracy=overall["accuracy"],
            accuracy_std=compute_sample_deviation([result["accuracy"] for result in fold_results]),
            intervals=overall.get("intervals", {}),
            notes=overall["notes"],
        )
        for baseline in baselines:
            summary["color_histogram"] = Metrics(
                auc=baseline["auc"],
                accuracy=baseline["accuracy"],
                intervals=baseline.get("intervals", {}),
            )
        return summary
