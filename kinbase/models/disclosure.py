"""What every report of a model must disclose: its shortfalls, and the lists it was selected on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import BaseModel

from kinbase.data.trials.lists import TrialList

type Choice = Literal["epoch", "weights", "correction", "scorer"]

_SCORER_CHOICES = ("correction", "scorer")


class Shortfall(BaseModel):
    """A part of a recipe that the selected model lacks, wholly or partly.

    Attributes:
        part: "training" for a fallback to the initial model, or else the part that was reduced.
        fraction: The fraction of that part that the model keeps.
        member: In an ensemble, the name of the member that is affected.
    """

    part: Literal["training", "network", "traits", "correction"]
    fraction: float = 0
    member: str | None = None

    def __str__(self) -> str:
        if self.part == "training":
            text = "training fell back to the starting model"
        elif self.part == "network":
            text = f"only {self.fraction:.0%} of the change to the network was kept"
        elif self.part == "correction":
            text = "the score correction was dropped"
        elif self.fraction:
            text = f"the traits were reduced to {self.fraction:.0%} of their weight"
        else:
            text = "the traits were dropped"
        return f"{text} (in {self.member})" if self.member else text


class Selection(BaseModel):
    """Choices that were made on one labelled list, on which the model's metrics are optimistic.

    Attributes:
        choices: What was selected or fitted.
        list_hash: The fingerprint of the list; None if an earlier release did not record it.
        families: The families in the list.
    """

    choices: list[Choice]
    list_hash: str | None = None
    families: list[str] = []

    @classmethod
    def from_trial_list(cls, choices: Sequence[Choice], trial_list: TrialList) -> Self:
        """Record that `choices` were made on `trial_list`."""
        return cls(
            choices=list(choices),
            list_hash=trial_list.compute_fingerprint(),
            families=sorted(trial_list.faces.get_families()),
        )


class Disclosure(BaseModel):
    """The shortfalls and selections of a model. Both are empty for a published network.

    Attributes:
        shortfalls: What its training did not deliver.
        selections: The choices behind it, including those behind the models that it derives from.
        selected_auc: The validation AUC of the model that its training history ended with.
    """

    shortfalls: list[Shortfall] = []
    selections: list[Selection] = []
    selected_auc: float | None = None

    @classmethod
    def merge(cls, members: Sequence[tuple[str, Disclosure]]) -> Self:
        """Return the disclosure of an ensemble, given the name and disclosure of each member."""
        return cls(
            shortfalls=[
                shortfall.model_copy(update={"member": name})
                for name, disclosure in members
                for shortfall in disclosure.shortfalls
            ],
            selections=[
                selection for _, disclosure in members for selection in disclosure.selections
            ],
        )

    def describe_shortfalls(self) -> list[str]:
        """Return a phrase for each distinct shortfall."""
        return list(dict.fromkeys(map(str, self.shortfalls)))

    def replace_scorer(self, fitting_list: TrialList | None) -> Self:
        """Return the disclosure of the same network with another scorer.

        Args:
            fitting_list: The list that the scorer was fitted on; None if it has no weights.
        """
        selections = []
        for selection in self.selections:
            choices = [choice for choice in selection.choices if choice not in _SCORER_CHOICES]
            if choices:
                selections.append(selection.model_copy(update={"choices": choices}))
        if fitting_list is not None:
            selections.append(Selection.from_trial_list(["scorer"], fitting_list))
        return self.model_copy(update={"selections": selections})


def list_shortfalls(
    recipe: Mapping[str, object], network_fraction: float, traits_fraction: float, scorer_name: str
) -> list[Shortfall]:
    """Compare a selected model with its recipe.

    Args:
        recipe: The recipe, with its stored keys.
        network_fraction: The interpolation weight between the initial and the trained network.
        traits_fraction: The fraction of the recipe's weight for the pooled features.
        scorer_name: The plugin name of the model's scorer.
    """
    if not network_fraction:
        return [Shortfall(part="training")]
    shortfalls = []
    if network_fraction < 1:
        shortfalls.append(Shortfall(part="network", fraction=network_fraction))
    if recipe.get("traits") and traits_fraction < 1:
        shortfalls.append(Shortfall(part="traits", fraction=traits_fraction))
    if recipe.get("correction") and scorer_name != "corrected":
        shortfalls.append(Shortfall(part="correction"))
    return shortfalls


def list_choices(
    recipe: Mapping[str, object], epoch_count: int, network_fraction: float, scorer_name: str
) -> list[Choice]:
    """Return what validation selected in a model that was trained for `epoch_count` epochs.

    The other arguments are those of `list_shortfalls`.
    """
    if not network_fraction:
        return ["weights"]
    choices: list[Choice] = []
    if epoch_count > 1:
        choices.append("epoch")
    if recipe.get("shrink") or network_fraction < 1:
        choices.append("weights")
    if recipe.get("correction") and scorer_name == "corrected":
        choices.append("correction")
    return choices
