"""Interpret the model directories and checkpoints of earlier releases.

The functions take plain dictionaries and arrays, with the stored keys.
"""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

# The key of a run signature that says how the initial PyTorch module was traced. 0.3.0 has none.
TRACER_KEY = "tracer"
_TIE_BREAK_WEIGHT = 1e-9

# The recipe keys whose values in the shipped `best` recipe have changed since 0.2.0.
_KEYS_CHANGED_IN_BEST = {"epochs", "optimizer", "schedule", "traits", "shrink", "correction"}
# The plugin names of the built-in objectives and samplers, by their former `module:Class` names.
_PLUGIN_NAMES = {
    "family_head:FamilyHead": "family-head",
    "contrastive:Contrastive": "contrastive",
    "sphere:Sphere": "sphere",
    "unified:Unified": "unified",
    "shuffle:Shuffle": "shuffle",
    "relatives:Relatives": "relatives",
    "adaptive:Adaptive": "adaptive",
    "all_pairs:AllPairs": "all-pairs",
}


def migrate_metadata(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `model.json` in the newest format.

    Formats 1 and 2 may lack the key `scorer`: format 1 implies cosine, and format 2 fusion.
    """
    implied_scorer_name = "fusion" if content["format"] == 2 else "cosine"
    return {"scorer": implied_scorer_name, **content}


def migrate_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a stored recipe that names built-in classes by their plugin names."""
    migrated_recipe = dict(recipe)
    for section_key in ("objective", "sampler"):
        section = recipe.get(section_key, {})
        name = section.get("name", "")
        if name.startswith("kinbase.training."):
            plugin_name = _PLUGIN_NAMES.get(name.rpartition(".")[2], name)
            migrated_recipe[section_key] = {**section, "name": plugin_name}
    return migrated_recipe


def infer_checkpoint_scorer_name(stored_name: str | None, group_names: Container[str]) -> str:
    """Return the name of a checkpoint's best scorer, which earlier releases did not store.

    Args:
        stored_name: The checkpoint's `best_scorer`, or None if it has none.
        group_names: The prefixes, up to the first slash, of the checkpoint's array names.
    """
    return stored_name or ("fusion" if "best_fusion" in group_names else "cosine")


def is_former_best_recipe(
    stored_recipe: dict[str, Any], requested_recipe: dict[str, Any], stored_scorer_name: str | None
) -> bool:
    """Return whether a checkpoint was started with an earlier version of the `best` recipe.

    Such a run must resume with `stored_recipe`, although the user requests today's `best`.

    Args:
        stored_recipe: The checkpoint's recipe, without default values.
        requested_recipe: The recipe of the resuming command, without default values.
        stored_scorer_name: The checkpoint's `best_scorer`, which those releases did not store.
    """
    if stored_scorer_name or requested_recipe.get("optimizer", {}).get("name") != "relative":
        return False
    changed_keys = {
        key
        for key in stored_recipe | requested_recipe
        if stored_recipe.get(key) != requested_recipe.get(key)
    }
    return changed_keys <= _KEYS_CHANGED_IN_BEST


def has_pooling_only_tail(state: Mapping[str, np.ndarray]) -> bool:
    """Return whether a checkpoint's trained layers have no weight matrix.

    Earlier releases let the trained tail of a network without an output layer be a pooling alone.

    Args:
        state: The arrays of the training step; empty for a run that has not started.
    """
    network_arrays = (array for name, array in state.items() if name.startswith("network/"))
    return bool(state) and all(array.ndim < 2 for array in network_arrays)


def is_former_module_run(stored_signature: Container[str], run_signature: Container[str]) -> bool:
    """Return whether a PyTorch module resumes a checkpoint whose model hash cannot identify it."""
    return TRACER_KEY in run_signature and TRACER_KEY not in stored_signature


def match_traced_weight_names(
    stored_weights: Mapping[str, np.ndarray],
    initial_weights: Mapping[str, np.ndarray],
    trainable_names: Sequence[str],
) -> dict[str, str] | None:
    """Map the weight names in a 0.3.0 checkpoint to those in today's trace of the same module.

    Parameters keep their names. A trainable weight that the tracer named gets the nearest stored
    array of its shape, and equal weights get theirs in the order of the layers' names.

    Args:
        stored_weights: The checkpoint's partly trained weights.
        initial_weights: The weights of today's trace.
        trainable_names: The names in `initial_weights` that need a match, in execution order.

    Returns:
        The new name for each stored name that has one, or None if a trainable weight has no match.
    """
    from scipy.optimize import linear_sum_assignment

    new_names = {
        name: name
        for name, array in stored_weights.items()
        if name in initial_weights and array.shape == initial_weights[name].shape
    }
    stored_names = sorted(stored_weights.keys() - new_names.keys(), key=_pad_numbers)
    unmatched_names = [name for name in trainable_names if name not in new_names]
    for shape in {initial_weights[name].shape for name in unmatched_names}:
        targets = [name for name in unmatched_names if initial_weights[name].shape == shape]
        sources = [name for name in stored_names if stored_weights[name].shape == shape]
        if len(sources) < len(targets):
            return None
        distances = [
            [np.linalg.norm(stored_weights[source] - initial_weights[target]) for source in sources]
            for target in targets
        ]
        order_costs = np.subtract.outer(range(len(targets)), range(len(sources))) ** 2
        assignment = linear_sum_assignment(distances + _TIE_BREAK_WEIGHT * order_costs)
        new_names |= {sources[j]: targets[i] for i, j in zip(*assignment, strict=True)}
    return new_names


def _pad_numbers(name: str) -> str:
    """Return a sort key under which layer 2 precedes layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
