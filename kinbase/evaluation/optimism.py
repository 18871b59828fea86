"""Find what was selected on the list being scored, or on its families, and so is optimistic."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from kinbase.models.disclosure import Disclosure

# What two lists share: all their rows, or at least one family.
type Overlap = Literal["rows", "families"]

_OVERLAP_PHRASES: dict[Overlap, str] = {
    "rows": "the rows being scored",
    "families": "rows of these same families",
}
_UNKNOWN_LIST_NOTE = (
    "An earlier release did not record the list on which this model was selected. On that list's "
    "families, all figures are optimistic."
)


@dataclass(frozen=True)
class ListIdentity:
    """What identifies the list being scored.

    Attributes:
        families: The names of its families.
        compute_fingerprint: Returns the hash of its rows; None for probes and a gallery.
    """

    families: Set[str]
    compute_fingerprint: Callable[[], str] | None = None

    def find_overlap(self, list_hash: str | None, families: Collection[str]) -> Overlap | None:
        """Compare with a list that has the fingerprint `list_hash`, and rows of `families`."""
        if self.compute_fingerprint and list_hash == self.compute_fingerprint():
            return "rows"
        # A labelled list has several families, so a single name is that of a parent directory.
        if len(families) > 1 and not self.families.isdisjoint(families):
            return "families"
        return None


def find_reused_choices(
    disclosure: Disclosure | None, scored_list: ListIdentity
) -> dict[str, Overlap]:
    """Return each of a model's choices that was made on a list that overlaps `scored_list`."""
    reused_choices: dict[str, Overlap] = {}
    for selection in disclosure.selections if disclosure else ():
        if overlap := scored_list.find_overlap(selection.list_hash, selection.families):
            for choice in selection.choices:
                if reused_choices.get(choice) != "rows":
                    reused_choices[choice] = overlap
    return reused_choices


def describe_optimism(
    reused_choices: Mapping[str, Overlap], disclosure: Disclosure | None
) -> list[str]:
    """Return notes on which figures `reused_choices` make optimistic."""
    notes = []
    for overlap, phrase in _OVERLAP_PHRASES.items():
        choices = [choice for choice, shared in reused_choices.items() if shared == overlap]
        if choices == ["threshold"]:
            notes.append(f"The threshold was fitted on {phrase}: accuracy is optimistic.")
        elif choices:
            notes.append(f"{format_selection(choices)} on {phrase}: all figures are optimistic.")
    if disclosure and any(selection.list_hash is None for selection in disclosure.selections):
        notes.append(_UNKNOWN_LIST_NOTE)
    return notes


def format_selection(choices: Sequence[str]) -> str:
    """Return a clause such as "The epoch and threshold were selected"."""
    *leading_choices, last_choice = choices
    if leading_choices:
        return f"The {', '.join(leading_choices)} and {last_choice} were selected"
    return f"The {last_choice} {'were' if last_choice == 'weights' else 'was'} selected"
