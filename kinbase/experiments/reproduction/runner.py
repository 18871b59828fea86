"""Run the reproduction: align FIW's faces, fine-tune twice, evaluate, and write the report."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

from kinbase.alignment.aligner import align_directory
from kinbase.alignment.settings import Settings
from kinbase.constants import CROP_SHAPE
from kinbase.data.table_sources import ListLike
from kinbase.data.tree import read_dataset_tree
from kinbase.data.trials.lists import TrialList
from kinbase.evaluation.assessment import Assessment
from kinbase.evaluation.reporting.html_report import write_html_report
from kinbase.evaluation.reporting.plots import create_plots, write_plots
from kinbase.evaluation.results import SystemResult
from kinbase.experiments.model_tasks import ModelReference, TrainingTask
from kinbase.experiments.protocols import TrainingData
from kinbase.experiments.reproduction.claims import Claim
from kinbase.experiments.reproduction.departures import list_departures
from kinbase.experiments.reproduction.lists import PaperLists, TestLists, read_held_out_pairs
from kinbase.experiments.reproduction.results import PaperResults
from kinbase.experiments.runner import run_tasks
from kinbase.io.atomic import write_atomic
from kinbase.io.discovery import require_images
from kinbase.io.images import read_verified_sizes
from kinbase.io.paths import PathLike, check_output_directory
from kinbase.metrics.bootstrap import DEFAULT_RESAMPLE_COUNT, Resampling
from kinbase.models.downloads import find_local_file
from kinbase.models.registry import REGISTRY
from kinbase.models.sources import ModelLike, get_model_name, resolve_model
from kinbase.pipelines.recognizer import Recognizer, open_recognizer
from kinbase.training.recipe_loading import load_recipe

_RESULTS_FILE = "reproduction.json"
_RECIPE_BY_VARIANT = {"+classification": "paper-classification", "+normalization": "paper"}
_SIZE_SAMPLE_COUNT = 100  # images whose sizes tell whether a directory is aligned


class ReproduceResult(TypedDict):
    """The result of `reproduce`, which is also written to `reproduction.json`."""

    complete: bool
    output: str
    claims: list[Claim]
    departures: list[str]
    notes: list[str]
    roc: dict[str, SystemResult]
    verification: dict[str, SystemResult]
    retrieval: dict[str, SystemResult]
    tables: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Reproduction:
    """A resumable reproduction of the paper.

    Attributes:
        train_root: The directory of training families, raw or aligned.
        val_root: The directory of validation families, raw or aligned.
        output_directory: Receives the aligned faces, the models and the results.
        model: The pretrained backbone.
        trained_models: For `+classification` and `+normalization`, a model, or None to train it.
        val_pairs: Typed validation pairs for Table I; None to sample them.
        test_root: The directory of test faces.
        test_pairs: Labelled test pairs for Table I.
        test_probes: Labelled test probes for Table II.
        test_gallery: The labelled test gallery for Table II.
        overrides: Changes to both recipes.
        settings: How faces are detected and networks are run.
        seed: The random seed.
        force: Write into a directory that is already in use.
    """

    train_root: Path
    val_root: Path
    output_directory: Path
    model: ModelLike
    trained_models: Mapping[str, PathLike | None]
    val_pairs: ListLike | None
    test_root: PathLike | None
    test_pairs: ListLike | None
    test_probes: ListLike | None
    test_gallery: ListLike | None
    overrides: Mapping[str, Any]
    settings: Settings
    seed: int
    force: bool

    def run(self) -> ReproduceResult:
        """Run every stage that has not finished yet, and write the results."""
        # Every input is checked before the hours of training.
        recipe = load_recipe("paper", self.overrides)
        check_output_directory(self.output_directory, self.force, _RESULTS_FILE)
        for model in filter(None, (self.model, *self.trained_models.values())):
            resolve_model(model, "embedder")
        typed_pairs, test_lists = self._read_lists()
        results_path = self.output_directory / _RESULTS_FILE
        if not results_path.exists():  # marks the directory as one that a later run may resume
            write_atomic(results_path, json.dumps({"complete": False}))

        val_root = self._ensure_aligned(self.val_root, "val")
        train_root = self.train_root
        if not all(self.trained_models.values()):
            train_root = self._ensure_aligned(train_root, "train")
        settings = self.settings
        if settings.aligned is False:  # the faces are aligned now, and a second warp would blur
            settings = replace(settings, aligned=None)

        lists = PaperLists.sample(
            val_root, typed_pairs, test_lists, recipe.validation.pair_count, self.seed
        )
        write_atomic(self.output_directory / "sampled-pairs.csv", lists.sampled_pairs.to_csv())
        departures = list_departures(
            model_name=get_model_name(self.model),
            settings=settings,
            was_aligned_by_run=(train_root, val_root) != (self.train_root, self.val_root),
            trained_models=self.trained_models,
            recipe=recipe,
            overrides=self.overrides,
            lists=lists,
        )
        recognizers = self._prepare_recognizers(train_root, val_root, settings)
        resampling = Resampling(DEFAULT_RESAMPLE_COUNT, self.seed)
        return self._write_results(PaperResults.compute(recognizers, lists, resampling), departures)

    def _read_lists(self) -> tuple[TrialList | None, TestLists]:
        """Return the user's typed validation pairs and test lists."""
        training_families = {family.name for family in read_dataset_tree(self.train_root).families}
        typed_pairs = None
        if self.val_pairs is not None:
            typed_pairs = read_held_out_pairs(self.val_root, self.val_pairs, training_families)
        test_lists = TestLists.read(
            self.test_root, self.test_pairs, self.test_probes, self.test_gallery, training_families
        )
        return typed_pairs, test_lists

    def _ensure_aligned(self, root: Path, split: str) -> Path:
        """Return `root` if it holds aligned crops, and otherwise an aligned copy of it.

        Only a sample is inspected. Stray raw images among crops are aligned when they are read.
        """
        settings = self.settings
        names = require_images(root)
        stride = max(1, len(names) // _SIZE_SAMPLE_COUNT)
        sizes = set(read_verified_sizes([root / name for name in names[::stride]]))
        if settings.aligned or (settings.aligned is None and sizes == {CROP_SHAPE}):
            return root
        is_mxnet_detector = resolve_model(settings.detector, "detector").is_mxnet
        engine = settings.engine if is_mxnet_detector else "auto"
        detector_settings = Settings(settings.detector, engine=engine, device=settings.device)
        aligned_root = self.output_directory / "aligned" / split
        align_directory(root, aligned_root, detector_settings)
        return aligned_root

    def _prepare_recognizers(
        self, train_root: Path, val_root: Path, settings: Settings
    ) -> dict[str, Recognizer]:
        """Open the pretrained model and both variants, training those that are missing."""
        models: dict[str, PathLike] = {}
        tasks = []
        for variant, recipe_name in _RECIPE_BY_VARIANT.items():
            directory = self.output_directory / recipe_name
            models[variant] = self.trained_models[variant] or directory
            if not self.trained_models[variant]:
                task = TrainingTask(
                    description=f"Training {variant}",
                    initial_model=ModelReference(self.model, settings.input_scaling),
                    recipe=load_recipe(recipe_name, self.overrides, settings.batch_size),
                    seed=self.seed,
                    training=TrainingData(train_root),
                    validation_root=val_root,
                    lists_by_directory={directory: {}},
                    force=self.force,
                )
                tasks.append(task)
        run_tasks(tasks, settings, keep_going=False)
        recognizers = {"pretrained": open_recognizer(self.model, settings, "pretrained")}
        # A model directory stores its input scaling.
        variant_settings = replace(settings, input_scaling=None)
        for variant, model in models.items():
            recognizers[variant] = open_recognizer(model, variant_settings, variant)
        return recognizers

    def _write_results(self, results: PaperResults, departures: list[str]) -> ReproduceResult:
        tables = results.build_tables()
        plots = create_plots(list(results.figure_1.values()))
        write_plots(plots, self.output_directory, ["png", "pdf"])
        claims = results.evaluate_claims()
        table_notes = results.list_notes()
        notes = [*table_notes, *(claim["sentence"] for claim in claims)]
        notes += [f"Departure: {departure}" for departure in departures]
        report_path = self.output_directory / "report.html"
        write_html_report(report_path, "Shadrikov 2020, reproduced", notes, tables, plots)
        result = ReproduceResult(
            complete=True,
            output=str(self.output_directory),
            claims=claims,
            departures=departures,
            notes=table_notes,
            roc=_get_results(results.figure_1),
            verification=_get_results(results.table_i),
            retrieval=_get_results(results.table_ii),
            tables=[asdict(table) for table in tables],
        )
        write_atomic(self.output_directory / _RESULTS_FILE, json.dumps(result, indent=1))
        return result


def choose_available_model(paper_model: str, fallback_model: str) -> str:
    """Return the registry name `paper_model` if it is on disk, since it cannot be downloaded."""
    return paper_model if find_local_file(REGISTRY[paper_model]) else fallback_model


def _get_results(assessments: dict[str, Assessment]) -> dict[str, SystemResult]:
    return {name: assessment.result for name, assessment in assessments.items()}
