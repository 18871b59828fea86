"""Give a training set the columns of `--attributes` that its recipe's objective declares."""

from dataclasses import replace
from itertools import compress

import numpy as np

from kinbase.data.attributes import AttributeTable
from kinbase.data.table_sources import ListLike
from kinbase.errors import ArgumentError, format_option, format_truncated_list
from kinbase.progress import logger
from kinbase.training.components import load_component
from kinbase.training.data.training_set import TrainingSet
from kinbase.training.recipe import AnyRecipe, Recipe


def add_attributes(
    training_set: TrainingSet, recipe: AnyRecipe, source: ListLike | None
) -> TrainingSet:
    """Return `training_set` with the `attributes` that `recipe` needs, read from `source`.

    Raises:
        ArgumentError: The objective needs attributes, and `source` is None.
        TableError: `source` lacks a column, or has no value of it for any training image.
    """
    option = format_option("attributes")
    column_types = {}
    if isinstance(recipe, Recipe):
        column_types = load_component(recipe, "objective").component_class.needs_attributes
    if not column_types:
        if source is not None:
            logger.warning("The recipe does not use %s.", option)
        return training_set
    if source is None:
        raise ArgumentError(
            f"The recipe needs labels of the training images: pass {option} with the columns "
            f"path,{','.join(column_types)}."
        )

    table = AttributeTable(source)
    paths = training_set.paths
    attributes: dict[str, np.ndarray] = {}
    for column, column_type in column_types.items():
        if column_type == "number":
            attributes[column] = table.get_numbers(column, paths).astype(np.float32)
            is_missing = np.isnan(attributes[column])
        else:
            categories = table.get_categories(column, paths)
            # The empty string sorts first, and so becomes -1.
            attributes[column] = np.unique(["", *categories], return_inverse=True)[1][1:] - 1
            is_missing = attributes[column] < 0
        if is_missing.any():
            names = format_truncated_list([*compress(paths, is_missing)])
            logger.warning("%s has no `%s` for %s.", table.source, column, names)
    return replace(training_set, attributes=attributes)
