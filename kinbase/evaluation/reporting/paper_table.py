"""The results table of an RFIW paper, in percent, as LaTeX, Markdown or CSV."""

import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kinbase.errors import ArgumentError, format_truncated_list
from kinbase.evaluation.reporting.formatting import (
    METRIC_LABELS,
    MISSING_VALUE,
    ResultSection,
    get_methods,
    get_section,
    list_group_names,
)
from kinbase.evaluation.reporting.marks import (
    OPTIMISTIC_MARK,
    SHORTFALL_MARK,
    TRANSDUCTIVE_MARK,
    format_marks,
    list_footnotes,
)
from kinbase.evaluation.reporting.table_options import TableOptions
from kinbase.io.atomic import write_atomic
from kinbase.io.tables import format_rows
from kinbase.metrics.bootstrap import MetricPath

TABLE_SUFFIXES = (".tex", ".md", ".csv")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be read as arguments of the preceding `\\`.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "±": r"$\pm$",
        "−": "$-$",
        "≥": r"$\geq$",
        MISSING_VALUE: "--",
        TRANSDUCTIVE_MARK: r"$^\dagger$",
        SHORTFALL_MARK: r"$^\ddagger$",
        OPTIMISTIC_MARK: r"$^{\S}$",
    }
)
_SHORT_METRIC_LABELS = {**METRIC_LABELS, "best_accuracy": "Best accuracy", "map": "mAP"}
_DIFFERENCE_COLUMN = "difference"
_MIN_FOOTNOTE_WIDTH = 45  # in characters
_MARKDOWN_SYNTAX = re.compile(r"[\\|*_`<>&$~]|\](?=\()")


def write_paper_table(
    path: Path, result: ResultSection, options: TableOptions | None = None
) -> None:
    """Write the table of a `TrackResult`. The suffix of `path` is one of `TABLE_SUFFIXES`."""
    table = _PaperTable(get_methods(result), options or TableOptions())
    formatters = {".tex": table.to_latex, ".md": table.to_markdown, ".csv": table.to_csv}
    write_atomic(path, formatters[path.suffix.lower()]())


class _Cell(NamedTuple):
    text: str
    is_bold: bool = False


class _Column(NamedTuple):
    """The `label` of a column, and the `path` of its metric in each method's result."""

    label: str
    path: MetricPath


def _list_possible_columns(method: ResultSection, metric: str) -> dict[str, _Column]:
    """Return each column that can be chosen, by its name in lower case."""
    columns = {"average": _Column("Average", (metric,))}
    for name, value in method.items():
        if name.startswith("rank"):
            columns[name] = _Column(f"Rank@{name.removeprefix('rank')}", (name,))
        elif name in METRIC_LABELS and value is not None:
            columns[name] = _Column(_SHORT_METRIC_LABELS[name], (name,))
    templates = {"by_fold": "Fold {}", "by_mask": "No {}", "by_type": "{}", "by_column": "{}"}
    for key, template in templates.items():
        for name in list_group_names(method, key):
            label = template.format(name.upper() if key == "by_type" else name)
            column = _Column(label, (key, name, "auc" if key == "by_mask" else metric))
            columns[f"{key} {name}".casefold()] = column  # unique, unlike the label
            columns.setdefault(label.casefold(), column)
    return columns


def _choose_columns(method: ResultSection, metric: str, names: Sequence[str]) -> list[_Column]:
    """Return the columns with these `names`; by default the groups and their average."""
    columns = _list_possible_columns(method, metric)
    if metric not in columns or columns[metric].path != (metric,):
        metrics = [name for name, column in columns.items() if column.path == (name,)]
        raise ArgumentError(
            f"The table's metric must be one of {', '.join(metrics)}; got {metric}."
        )
    if not names and "map" in method:
        names = [*dict.fromkeys([metric, "map", "rank1", "rank5"])]
    if not names:
        key = "by_column" if "by_column" in method else "by_type"
        groups = [name for name in list_group_names(method, key) if metric in method[key][name]]
        names = [*(f"{key} {name}" for name in groups), "average"]
        names += [f"by_mask {name}" for name in list_group_names(method, "by_mask")]
    for name in names:
        if name.casefold() not in columns:
            choices = [choice for choice in columns if not choice.startswith("by_")]
            raise ArgumentError(
                f"The table has no column {name!r}: choose from {_DIFFERENCE_COLUMN}, "
                f"{format_truncated_list(choices, 30)}."
            )
    return [columns[name.casefold()] for name in names]


class _PaperTable:
    """A row for each method; by default, columns for mAP and rank@k or for each group."""

    def __init__(self, methods: list[ResultSection], options: TableOptions) -> None:
        options.check_method_names([method["name"] for method in methods])
        self._methods = methods
        self._options = options
        self._is_comparison = len(methods) > 1
        method = max(methods, key=len)  # a file of decisions lacks metrics that the others have
        self._main_metric = (options.metric or ("map" if "map" in method else "accuracy")).lower()
        names = [name for name in options.columns if name.casefold() != _DIFFERENCE_COLUMN]
        is_difference_chosen = len(names) < len(options.columns) or not options.columns
        self._has_difference = self._is_comparison and is_difference_chosen
        self._columns = dict(_choose_columns(method, self._main_metric, names))

    def to_latex(self) -> str:
        """Return a `tabular` environment for the package booktabs, in a float if it has a label."""
        header, *rows = self._render_cells(_escape_latex, bold_template=r"\textbf{%s}")
        for row, method in zip(rows, self._methods, strict=True):
            row[0] = self._format_latex_name(method)
        lines = [rf"\begin{{tabular}}{{l{'c' * (len(header) - 1)}}}"]
        header_line, *row_lines = (" & ".join(row) + r" \\" for row in (header, *rows))
        lines += [r"\toprule", header_line, r"\midrule", *row_lines, r"\bottomrule"]
        for line in map(_escape_latex, self._wrap_footnotes()):
            lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{\footnotesize {line}}} \\")
        lines.append(r"\end{tabular}")
        options = self._options
        if options.label or options.caption:
            metric_label = _SHORT_METRIC_LABELS.get(self._main_metric, self._main_metric)
            caption = " ".join((options.caption or f"{metric_label} in percent.").split())
            label = rf"\label{{{options.label}}}" if options.label else ""
            opening = [
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{_escape_latex(caption)}}}{label}",
            ]
            lines = [*opening, *lines, r"\end{table}"]
        return "\n".join([r"% Needs \usepackage{booktabs}", *lines]) + "\n"

    def to_markdown(self) -> str:
        """Return a pipe table."""
        from tabulate import tabulate

        header, *rows = self._render_cells(_escape_markdown, bold_template="**%s**")
        alignments = ["left"] + ["right"] * (len(header) - 1)
        text = tabulate(rows, header, tablefmt="pipe", colalign=alignments, disable_numparse=True)
        footnotes = map(_escape_markdown, list_footnotes(self._methods))
        return "\n\n".join([text, *footnotes]) + "\n"

    def to_csv(self) -> str:
        """Return CSV with one number in each cell, for a spreadsheet or a plot."""
        has_seeds = any(method.get("seeds", 1) > 1 for method in self._methods)
        deviation_columns = self._columns if has_seeds else {}
        header = ["Method", *self._columns, *(f"{label} sd" for label in deviation_columns)]
        header += ["Difference", "Low", "High", "Seeds", "Transductive", "Optimistic", "Shortfalls"]
        rows = []
        for method in self._methods:
            difference = self._get_difference(method)
            row = [method["name"]]
            row += [_get_percentage(method, path) for path in self._columns.values()]
            row += [_get_deviation(method, path) for path in deviation_columns.values()]
            row += difference + [None] * (3 - len(difference))
            row += [method.get("seeds", 1), "yes" if method.get("transductive") else "no"]
            row += ["; ".join(method.get(key, ())) or "no" for key in ("optimistic", "shortfalls")]
            rows.append(row)
        return format_rows([header, *rows])

    def _format_latex_name(self, method: ResultSection) -> str:
        name = method["name"]
        text = self._options.latex.get(name, _escape_latex(name))
        citation = rf"~\cite{{{self._options.cite[name]}}}" if name in self._options.cite else ""
        return text + _escape_latex(format_marks(method)) + citation

    def _render_cells(self, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
        """Return the header and the rows, in the markup of one format."""
        header = ["Method", *self._columns]
        if self._has_difference:
            header.append("Difference [95% interval]")
        rows = [[escape(label) for label in header]]
        for method in self._methods:
            rows.append(
                [
                    bold_template % escape(cell.text) if cell.is_bold else escape(cell.text)
                    for cell in self._build_row(method)
                ]
            )
        return rows

    def _build_row(self, method: ResultSection) -> list[_Cell]:
        row = [_Cell(method["name"] + format_marks(method))]
        row += [self._build_metric_cell(method, path) for path in self._columns.values()]
        if self._has_difference:
            row.append(_Cell(_format_difference(self._get_difference(method))))
        return row

    def _build_metric_cell(self, method: ResultSection, path: MetricPath) -> _Cell:
        value = _get_percentage(method, path)
        if value is None:
            return _Cell(MISSING_VALUE)
        deviation = _get_deviation(method, path)
        text = f"{value:.1f}" if deviation is None else f"{value:.1f} ± {deviation:.1f}"
        values = [_get_percentage(other, path) for other in self._methods]
        choose_best = min if path[-1] == "fpr" else max
        best_value = choose_best(other for other in values if other is not None)
        return _Cell(text, is_bold=self._is_comparison and value == best_value)

    def _get_difference(self, method: ResultSection) -> list[float]:
        """Return the difference from the baseline, then its interval, as far as they exist."""
        difference = method.get("difference", {})
        if self._main_metric not in difference:
            return []
        interval = difference.get("intervals", {}).get(self._main_metric, ())
        values = [difference[self._main_metric], *interval]
        return [round(100 * value, 1) + 0.0 for value in values]  # adding 0.0 turns -0.0 into 0.0

    def _wrap_footnotes(self) -> list[str]:
        """Break the footnotes into lines, since a longer line would widen the LaTeX table."""
        columns = zip(*self._render_cells(str, bold_template="%s"), strict=True)
        table_width = sum(2 + max(map(len, column)) for column in columns)
        return [
            line
            for footnote in list_footnotes(self._methods)
            for line in textwrap.wrap(footnote, max(table_width, _MIN_FOOTNOTE_WIDTH))
        ]


def _get_percentage(method: ResultSection, path: MetricPath) -> float | None:
    value = get_section(method, path[:-1]).get(path[-1])
    return None if value is None else round(100 * value, 1)


def _get_deviation(method: ResultSection, path: MetricPath) -> float | None:
    """Return the metric's standard deviation over seeds, in percent."""
    return _get_percentage(method, (*path[:-1], "sd", path[-1]))


def _format_difference(values: list[float]) -> str:
    if not values:
        return MISSING_VALUE
    difference, *interval = (f"{value:+.1f}".replace("-", "−") for value in values)
    return f"{difference} [{', '.join(interval)}]" if interval else difference


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)
