"""Write the tables, plots and report of methods that were compared on one or more lists."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kinbase.evaluation.assessment import Assessment
from kinbase.evaluation.comparison import combine_assessments
from kinbase.evaluation.reporting.formatting import ResultSection, format_metric, get_methods
from kinbase.evaluation.reporting.marks import add_marks
from kinbase.evaluation.reporting.notes import collect_notes
from kinbase.evaluation.reporting.paper_table import write_paper_table
from kinbase.evaluation.reporting.table_options import TableOptions
from kinbase.evaluation.reporting.tables import Table, build_tables
from kinbase.evaluation.results import TrackResult
from kinbase.experiments.scoring import SEARCH_LIST

if TYPE_CHECKING:
    from kinbase.evaluation.reporting.plots import Plot

_TRACK_NAME_BY_LIST = {"pairs": "1", "triplets": "2", SEARCH_LIST: "3"}


@dataclass(frozen=True)
class ListComparison:
    """The methods' results on one list.

    Attributes:
        title: The list's name in the report.
        list_name: "pairs", "triplets" or `SEARCH_LIST`.
        assessments: At least one. Those that share a label are seeds of one method.
        notes: The notes of the protocol.
        failures: For each method that has failed runs, a phrase that names them.
        baseline: The method that differences are taken from. Without results, the first does.
    """

    title: str
    list_name: str
    assessments: Sequence[Assessment]
    notes: Sequence[str] = ()
    failures: dict[str, str] = field(default_factory=dict)
    baseline: str | None = None

    @cached_property
    def result(self) -> TrackResult:
        """What `evaluate` returns for these systems."""
        has_baseline = any(assessment.label == self.baseline for assessment in self.assessments)
        track_name = _TRACK_NAME_BY_LIST[self.list_name]
        return combine_assessments(
            track_name, self.assessments, self.baseline if has_baseline else None
        )

    @cached_property
    def methods(self) -> dict[str, ResultSection]:
        """Each method's result by name. A failure is a shortfall, even if no run succeeded."""
        methods = {method["name"]: method for method in get_methods(self.result)}
        for name, failure in self.failures.items():
            method = methods.get(name, {"name": name})
            methods[name] = {**method, "shortfalls": [*method.get("shortfalls", ()), failure]}
        return methods

    @cached_property
    def plots(self) -> list["Plot"]:
        from kinbase.evaluation.reporting.plots import create_plots  # imports Matplotlib

        return create_plots(self.assessments)

    def write_table(self, path: Path, options: TableOptions | None = None) -> None:
        """Write the table for a paper, in the format of the suffix of `path`."""
        write_paper_table(path, {"methods": list(self.methods.values())}, options)


def build_summary_table(comparisons: Sequence[ListComparison]) -> Table:
    """Return a row for each list and method, with its two headline metrics."""
    rows = []
    for comparison in comparisons:
        is_search = comparison.list_name == SEARCH_LIST
        metrics = ("map", "rank5") if is_search else ("auc", "accuracy")
        for name, method in comparison.methods.items():
            cells = [format_metric(method, (metric,)) for metric in metrics]
            rows.append([comparison.title, add_marks(name, method), *cells])
    if any(comparison.list_name == SEARCH_LIST for comparison in comparisons):
        return Table("Summary", ["List", "Method", "AUC or mAP", "Accuracy or rank@5"], rows)
    return Table("Summary", ["List", "Method", "AUC", "Accuracy"], rows)


def write_report(
    path: Path, title: str, comparisons: Sequence[ListComparison], notes: Sequence[str] = ()
) -> None:
    """Write one page with the summary, `notes`, and all tables and plots of `comparisons`."""
    from kinbase.evaluation.reporting.html_report import write_html_report

    tables = [build_summary_table(comparisons)]
    plots = []
    titles_by_note: dict[str, list[str]] = {}
    for comparison in comparisons:
        prefix = f"{comparison.title}: "
        tables += [
            replace(table, title=prefix + table.title) for table in build_tables(comparison.result)
        ]
        plots += [replace(plot, title=prefix + plot.title) for plot in comparison.plots]
        for note in (*comparison.notes, *collect_notes(comparison.result)):
            titles_by_note.setdefault(note, []).append(comparison.title)
    list_notes = [
        note if len(titles) == len(comparisons) else f"{', '.join(titles)}: {note}"
        for note, titles in titles_by_note.items()
    ]
    write_html_report(path, title, [*notes, *list_notes], tables, plots)
