"""Train once for several jobs that differ only in their validation lists.

Validation selects an epoch, but changes no step. So one job leads, and after each epoch it writes
the checkpoint that each follower would have reached. A follower then resumes at its last step.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from kinbase.graph import Graph
from kinbase.matching.scorers import Scorer
from kinbase.models.storage import is_finished_model
from kinbase.training.checkpoint import Checkpoint, open_checkpoint
from kinbase.training.data.batch_sources import BatchSource
from kinbase.training.data.preparation import PreparedData
from kinbase.training.gradient_descent import (
    compute_validation_auc,
    load_batch_source,
    validate_initial_model,
)
from kinbase.training.job import TrainingJob
from kinbase.training.recipe import Recipe
from kinbase.training.result import LoadedFaces


def attach_followers(
    leader: TrainingJob, jobs: Sequence[TrainingJob], recipe: Recipe
) -> TrainingJob:
    """Return `leader`, changed to write the checkpoints of `jobs`. All of them train `recipe`."""
    followers = [
        _Follower(job, recipe) for job in jobs if not is_finished_model(job.output_directory)
    ]

    def record_epoch(checkpoint: Checkpoint, graph: Graph, scorer: Scorer) -> None:
        for follower in followers:
            follower.record_epoch(checkpoint, graph, scorer)

    return replace(leader, on_epoch=record_epoch)


class _Follower:
    """Keeps the checkpoint of `job`, whose recipe is `recipe`, level with that of a leading job."""

    def __init__(self, job: TrainingJob, recipe: Recipe) -> None:
        self._job = job
        self._recipe = recipe
        self._data = PreparedData(job)

    def record_epoch(self, leader: Checkpoint, graph: Graph, scorer: Scorer) -> None:
        """Validate the leader's latest epoch on the follower's list, and save its checkpoint.

        A follower that has missed an epoch, because of a kill, is left to train by itself.
        """
        checkpoint = self._checkpoint
        history = checkpoint.progress.history
        leader_record = leader.progress.history[-1]
        if leader_record.epoch != max(1, len(history)):
            return
        batch_source, faces = self._inputs
        if not history:
            history = [validate_initial_model(self._data, batch_source, faces)]
        auc = compute_validation_auc(self._data, batch_source, faces, lambda: graph, scorer)
        if all(auc > record.auc for record in history[1:]):
            checkpoint = replace(leader, best_weights=graph.weights, best_scorer=scorer)
        changes = {
            "run_signature": self._data.run_signature,
            "history": [*history, leader_record.model_copy(update={"auc": auc})],
        }
        progress = leader.progress.model_copy(update=changes)
        self._checkpoint = replace(checkpoint, progress=progress, state=leader.state)
        self._checkpoint.save(self._job.output_directory)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        job = self._job
        return open_checkpoint(job.output_directory, self._data.run_signature, job.resume)

    @cached_property
    def _inputs(self) -> tuple[BatchSource, LoadedFaces]:
        self._job.output_directory.mkdir(parents=True, exist_ok=True)
        return load_batch_source(self._job, self._recipe, self._data, self._checkpoint)
