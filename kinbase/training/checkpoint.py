"""The checkpoint: everything needed to resume a run, in one atomically replaced file."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open

from kinbase.errors import CheckpointError, NewerFormatError, format_option
from kinbase.io.atomic import remove_partial_files
from kinbase.io.tensor_files import write_tensor_file
from kinbase.matching.scorers import Scorer, find_scorer_class
from kinbase.matching.scorers.cosine import CosineScorer
from kinbase.models.layout import CHECKPOINT_FILE
from kinbase.models.metadata import EpochRecord
from kinbase.models.migrations import (
    infer_checkpoint_scorer_name,
    is_former_best_recipe,
    is_former_module_run,
    migrate_recipe,
)
from kinbase.models.stored_objective import StoredObjective
from kinbase.progress import logger
from kinbase.training.recipe import Recipe

CHECKPOINT_FORMAT = 1
_PROGRESS_KEY = "position"  # in the safetensors header


class TrainingProgress(BaseModel):
    """The JSON part of a checkpoint. A field's alias, or else its name, is its stored key.

    Attributes:
        format_version: The version of the checkpoint format.
        run_signature: The inputs that must not change before a resume.
        step: The number of completed steps.
        elapsed_seconds: The training time so far.
        epoch_losses: The loss of each completed step of the current epoch.
        step_records: The loss and the learning rate of the steps up to `step`.
        named_losses: The terms of the loss of the steps up to `step`; empty if they have no names.
        history: The validation results before training and after each epoch.
        best_scorer_name: The plugin name of the best epoch's scorer.
        freezes_output_scale: Whether the scale of the last BatchNorm is left untrained. Earlier
            releases trained it in ONNX models, which shifts the indices of their optimizer state.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format_version: Annotated[int, Field(alias="format")] = CHECKPOINT_FORMAT
    run_signature: Annotated[dict[str, Any], Field(alias="run")]
    step: int = 0
    elapsed_seconds: Annotated[float, Field(alias="seconds")] = 0.0
    epoch_losses: Annotated[list[float], Field(alias="losses")] = []
    step_records: Annotated[list[tuple[float, float]], Field(alias="steps")] = []
    named_losses: list[dict[str, float]] = []
    history: list[EpochRecord] = []
    best_scorer_name: Annotated[str | None, Field(alias="best_scorer")] = None
    freezes_output_scale: Annotated[bool, Field(alias="keeps_fixed_scale")] = False


@dataclass
class Checkpoint:
    """The mutable state of a run.

    Attributes:
        progress: Its counters and history.
        state: The result of `TrainingStep.export_state`. Empty until the first save.
        best_weights: The weights of the trained layers at the best epoch so far.
        best_scorer: The scorer at that epoch.
        best_objective: The objective at that epoch, if it has weights.
    """

    progress: TrainingProgress
    state: dict[str, np.ndarray] = field(default_factory=dict)
    best_weights: dict[str, np.ndarray] = field(default_factory=dict)
    best_scorer: Scorer = field(default_factory=CosineScorer)
    best_objective: StoredObjective | None = None

    def save(self, directory: Path) -> None:
        """Replace the checkpoint file in `directory`."""
        array_groups = {
            "state": self.state,
            "best_weights": self.best_weights,
            "best_objective": self.best_objective.to_arrays() if self.best_objective else {},
            f"best_{self.best_scorer.name}": self.best_scorer.arrays(),
        }
        arrays = {
            f"{group_name}/{name}": array
            for group_name, group in array_groups.items()
            for name, array in group.items()
        }
        progress = self.progress.model_copy(update={"best_scorer_name": self.best_scorer.name})
        header = {_PROGRESS_KEY: progress.model_dump_json()}
        remove_partial_files(directory)
        write_tensor_file(directory / CHECKPOINT_FILE, arrays, header)


def open_checkpoint(directory: Path, run_signature: dict[str, Any], resume: bool) -> Checkpoint:
    """Return the checkpoint in `directory` if `resume` is set and it exists, or else a new one.

    Raises:
        CheckpointError: The stored checkpoint is damaged, or has another `run_signature`.
        NewerFormatError: A newer release wrote it.
    """
    path = directory / CHECKPOINT_FILE
    if not (resume and path.exists()):
        return Checkpoint(TrainingProgress(run_signature=run_signature, freezes_output_scale=True))
    progress = _read_progress(path)
    changed_inputs = [
        name for name, value in progress.run_signature.items() if run_signature.get(name) != value
    ]
    if is_former_module_run(progress.run_signature, run_signature):
        # `migrate_module_checkpoint` checks the model instead.
        changed_inputs = [name for name in changed_inputs if name != "model"]
    if changed_inputs:
        raise CheckpointError(
            f"The {' and the '.join(changed_inputs)} changed since {path} was written: resume "
            f"with the same inputs, or restart with {format_option('force', True)}."
        )
    array_groups = _read_array_groups(path)
    scorer_name = infer_checkpoint_scorer_name(progress.best_scorer_name, array_groups)
    best_scorer = find_scorer_class(scorer_name).load(array_groups[f"best_{scorer_name}"])
    checkpoint = Checkpoint(
        progress, array_groups["state"], array_groups["best_weights"], best_scorer
    )
    if objective_arrays := array_groups["best_objective"]:
        checkpoint.best_objective = StoredObjective.from_arrays(objective_arrays)
    return checkpoint


def resolve_resumed_recipe(directory: Path, requested_recipe: Recipe) -> Recipe:
    """Return `requested_recipe`, unless the run in `directory` began with its earlier version."""
    path = directory / CHECKPOINT_FILE
    if not path.exists():
        return requested_recipe
    progress = _read_progress(path)
    stored_keys = progress.run_signature["recipe"]
    requested_keys = requested_recipe.model_dump(exclude_defaults=True)
    unscaled_keys = requested_recipe.disable_schedule_scaling().model_dump(exclude_defaults=True)
    is_earlier_version = stored_keys == unscaled_keys or is_former_best_recipe(
        stored_keys, requested_keys, progress.best_scorer_name
    )
    if stored_keys == requested_keys or not is_earlier_version:
        return requested_recipe
    logger.warning("%s resumes with the recipe of the release that started it.", directory)
    return Recipe.model_validate(stored_keys)


@contextmanager
def _open_checkpoint_file(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, ValidationError, KeyError, TypeError):
        raise CheckpointError(
            f"{path} is damaged: restart with {format_option('force', True)}."
        ) from None


def _read_progress(path: Path) -> TrainingProgress:
    with _open_checkpoint_file(path) as file:
        progress = TrainingProgress.model_validate_json(file.metadata()[_PROGRESS_KEY])
        if progress.format_version > CHECKPOINT_FORMAT:
            raise NewerFormatError(f"{path} was written by a newer kinbase: upgrade kinbase.")
        progress.run_signature["recipe"] = migrate_recipe(progress.run_signature["recipe"])
    return progress


def _read_array_groups(path: Path) -> defaultdict[str, dict[str, np.ndarray]]:
    array_groups: defaultdict[str, dict[str, np.ndarray]] = defaultdict(dict)
    with _open_checkpoint_file(path) as file:
        for key in file.keys():  # noqa: SIM118 (not a mapping)
            group_name, _, name = key.partition("/")
            array_groups[group_name][name] = file.get_tensor(key)
    return array_groups
