"""The marks that follow a method's name in every table and plot, and their explanations."""

from collections.abc import Iterable, Sequence

from kinbase.evaluation.optimism import format_selection
from kinbase.evaluation.reporting.formatting import ResultSection

TRANSDUCTIVE_MARK = "†"
SHORTFALL_MARK = "‡"
OPTIMISTIC_MARK = "§"

# The mark that each result key sets, and what it marks.
_MARKS = {
    "transductive": (TRANSDUCTIVE_MARK, "a transductive method"),
    "shortfalls": (SHORTFALL_MARK, "a model that lacks part of what its recipe trains"),
    "optimistic": (OPTIMISTIC_MARK, "a method that was tuned on these rows or their families"),
}


def format_marks(*results: ResultSection) -> str:
    """Return each mark that applies to any of `results`, which are of systems or of methods."""
    return "".join(
        mark for key, (mark, _) in _MARKS.items() if any(result.get(key) for result in results)
    )


def add_marks(name: str, *results: ResultSection) -> str:
    """Return `name`, followed by a space and the marks of `results` if there are any."""
    marks = format_marks(*results)
    return f"{name} {marks}" if marks else name


def explain_marks(results: Iterable[ResultSection]) -> list[str]:
    """Return a short sentence for each mark that occurs in `results`."""
    marks = format_marks(*results)
    return [f"{mark} marks {meaning}." for mark, meaning in _MARKS.values() if mark in marks]


def list_footnotes(methods: Sequence[ResultSection]) -> list[str]:
    """Return footnotes that explain the marks of `methods` without the notes of a result."""
    footnotes = []
    if any(method.get("transductive") for method in methods):
        footnotes.append(f"{TRANSDUCTIVE_MARK} Transductive: uses the other test faces.")
    footnotes += [
        f"{SHORTFALL_MARK} {method['name']}: {'; '.join(method['shortfalls'])}."
        for method in methods
        if method.get("shortfalls")
    ]
    names_by_choices: dict[tuple[str, ...], list[str]] = {}
    for method in methods:
        if method.get("optimistic"):
            names_by_choices.setdefault(tuple(method["optimistic"]), []).append(method["name"])
    for choices, names in names_by_choices.items():
        scope = f" ({', '.join(names)})" if len(names_by_choices) > 1 else ""
        footnotes.append(
            f"{OPTIMISTIC_MARK} Optimistic{scope}. {format_selection(choices)} on these rows or "
            "their families."
        )
    return footnotes
