"""Resume a run that 0.3.0 started from a PyTorch module.

That release traced modules with TorchScript, which gave a module another hash, and gave other names
to its transposed and reshaped weights. So the module is identified by its validation results.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kinbase.errors import CheckpointError, format_option
from kinbase.graph import Graph
from kinbase.matching.scorers import Scorer
from kinbase.models.migrations import match_traced_weight_names
from kinbase.training.checkpoint import Checkpoint

_AUC_TOLERANCE = 5e-4  # allows for another device or precision
_STATE_PREFIX = "network/"


def migrate_module_checkpoint(
    checkpoint: Checkpoint,
    run_signature: dict[str, Any],
    graph: Graph,
    initial_auc: float,
    compute_auc: Callable[[Graph, Scorer], float],
) -> None:
    """Give `checkpoint` the weight names of `graph`, and `run_signature`.

    Args:
        checkpoint: The stored checkpoint. It is updated in place.
        run_signature: The signature of the resuming command.
        graph: The layers to train, with their initial weights.
        initial_auc: The validation AUC of the resuming command's model, before training.
        compute_auc: Maps those layers and a scorer to the validation AUC.

    Raises:
        CheckpointError: The model has other weights, or does not reproduce the stored AUCs.
    """
    error = CheckpointError(
        "The model changed since the run was started: resume with the same model, or restart with "
        f"{format_option('force', True)}."
    )
    initial_record, *epoch_records = checkpoint.progress.history
    stored_weights = {
        name.removeprefix(_STATE_PREFIX): array
        for name, array in checkpoint.state.items()
        if name.startswith(_STATE_PREFIX)
    }
    new_names = match_traced_weight_names(
        stored_weights, graph.weights, graph.get_trainable_weight_names()
    )
    if new_names is None or abs(initial_auc - initial_record.auc) > _AUC_TOLERANCE:
        raise error

    best_weights = {
        new_names[name]: array
        for name, array in checkpoint.best_weights.items()
        if name in new_names
    }
    if epoch_records:
        best_weights = {**graph.weights, **best_weights}
        auc = compute_auc(replace(graph, weights=best_weights), checkpoint.best_scorer)
        if abs(auc - max(record.auc for record in epoch_records)) > _AUC_TOLERANCE:
            raise error

    checkpoint.best_weights = best_weights
    checkpoint.state = {
        name: array
        for name, array in checkpoint.state.items()
        if not name.startswith(_STATE_PREFIX)
    } | {_STATE_PREFIX + new_name: stored_weights[name] for name, new_name in new_names.items()}
    checkpoint.progress.run_signature = run_signature
