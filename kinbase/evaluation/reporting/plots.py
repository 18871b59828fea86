"""Plots of ROC curves, CMC curves, score distributions and training curves."""

import io
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from kinbase.errors import OutputConflictError
from kinbase.evaluation.assessment import Assessment
from kinbase.evaluation.comparison import group_by_label
from kinbase.evaluation.reporting.marks import add_marks, explain_marks
from kinbase.evaluation.results import SystemResult
from kinbase.io.atomic import write_atomic
from kinbase.metrics.roc import RocCurve

_CMC_RANKS = np.arange(1, 51)
_MAX_ROC_POINTS = 2000
_MIN_POINTS_WITHOUT_MARKERS = 30
_MAX_LABEL_LENGTH = 39
_MAX_PANEL_ROWS = 4
_HISTOGRAM_BIN_COUNT = 40
_COLOR_COUNT = 10  # in Matplotlib's default cycle
# With the colors, these give 30 distinct lines, of which six also differ in greyscale print.
_LINE_STYLES = ("-", "--", "-.", ":", (0, (7, 1.5)), (0, (4, 1.2, 1, 1.2, 1, 1.2)))
_MIN_LOGARITHMIC_FPR = 1e-4
_CREATOR = "kinbase plot"  # in the metadata of each file

type _RunsByMethod = dict[str, list[Assessment]]
type _Curve = tuple[np.ndarray, np.ndarray]  # x and y


@dataclass(frozen=True)
class Plot:
    """A figure, with its title in the report and the stem of its file name."""

    file_stem: str
    title: str
    figure: Figure

    def render(self, file_format: str) -> bytes:
        """Return the content of a file in `file_format`, such as "png" or "pdf"."""
        buffer = io.BytesIO()
        with rc_context({"pdf.fonttype": 42}):  # TrueType, since publishers reject Type 3 fonts
            self.figure.savefig(buffer, format=file_format, dpi=200, metadata={"Creator": _CREATOR})
        return buffer.getvalue()


def create_plots(assessments: Sequence[Assessment]) -> list[Plot]:
    """Return each plot for which `assessments` have data. Files of decisions have none."""
    methods = group_by_label(assessments)
    scored_methods = group_by_label([run for run in assessments if run.scores is not None])
    plots = []
    if scored_methods:
        plots.append(Plot("roc", "ROC curve", _plot_roc(methods, is_logarithmic=False)))
        logarithmic_roc = _plot_roc(methods, is_logarithmic=True)
        plots.append(Plot("roc-log", "ROC curve, logarithmic", logarithmic_roc))
        if assessments[0].first_hit_ranks is not None:
            plots.append(Plot("cmc", "Cumulative match curve (CMC)", _plot_cmc(methods)))
        plots.append(Plot("scores", "Score distributions", _plot_distributions(scored_methods)))
    if any(run.system.training_history for run in assessments):
        auc_figure = _plot_validation_auc(methods)
        loss_figure, _ = _plot_training_curves(methods, "loss", "Loss")
        plots.append(Plot("training-auc", "Training: validation AUC", auc_figure))
        plots.append(Plot("training-loss", "Training: loss", loss_figure))
    return plots


def write_plots(plots: Sequence[Plot], output_directory: Path, file_formats: Sequence[str]) -> None:
    """Write each plot in each of `file_formats`."""
    for plot in plots:
        for file_format in file_formats:
            path = output_directory / f"{plot.file_stem}.{file_format}"
            write_atomic(path, plot.render(file_format))


def check_replaces_only_plot(path: Path, input_paths: Sequence[Path]) -> None:
    """Raise `OutputConflictError` if `path` is one of `input_paths`, or any file but a plot."""
    if path.exists() and (
        not path.is_file()
        or any(map(path.samefile, input_paths))
        or _CREATOR.encode() not in path.read_bytes()
    ):
        raise OutputConflictError(f"{path} exists and is no earlier output: choose another name.")


def _plot_roc(methods: _RunsByMethod, is_logarithmic: bool) -> Figure:
    negative_count = int(np.count_nonzero(next(iter(methods.values()))[0].labels == 0))
    min_fpr = min(max(1 / max(negative_count, 1), _MIN_LOGARITHMIC_FPR), 0.1)
    fpr_grid = np.linspace(0, 1, _MAX_ROC_POINTS)
    if is_logarithmic:
        fpr_grid = np.geomspace(min_fpr, 1, _MAX_ROC_POINTS)

    def compute_curve(run: Assessment) -> _Curve | None:
        if run.scores is None:
            return None
        fpr, tpr = RocCurve(run.scores, run.labels).compute_rates()
        # Both ends of the curve's vertical segment at each grid point.
        bounds = np.r_[fpr.searchsorted(fpr_grid), fpr.searchsorted(fpr_grid, "right") - 1]
        indices = np.unique(bounds.clip(0, len(fpr) - 1))
        return fpr[indices], tpr[indices]

    def format_label(name: str) -> str:
        aucs = [
            RocCurve(run.scores, run.labels).compute_auc()
            for run in methods[name]
            if run.scores is not None
        ]
        return f"{name} (AUC {np.mean(aucs):.3f})"

    figure, axes = _plot_curves(
        methods, compute_curve, "False positive rate", "True positive rate", format_label
    )
    axes.plot(fpr_grid, fpr_grid, color="lightgrey", linewidth=0.8)
    axes.set(xscale="log" if is_logarithmic else "linear", xlim=(fpr_grid[0], 1), ylim=(0, 1))
    return figure


def _plot_cmc(methods: _RunsByMethod) -> Figure:
    def compute_curve(run: Assessment) -> _Curve | None:
        if run.first_hit_ranks is None:
            return None
        return _CMC_RANKS, (run.first_hit_ranks[:, None] <= _CMC_RANKS).mean(0)

    figure, axes = _plot_curves(
        methods, compute_curve, "Rank k", "Probes with a relative in the first k"
    )
    axes.set(xlim=(1, _CMC_RANKS[-1]), ylim=(0, 1.01))
    return figure


def _plot_validation_auc(methods: _RunsByMethod) -> Figure:
    """Plot each epoch's AUC, and continue each curve to the AUC of the model that was saved.

    The two differ by what model selection applied after training, such as the score correction.
    """

    def format_label(name: str) -> str:
        aucs = [auc for run in methods[name] if (auc := _get_selected_auc(run)) is not None]
        return f"{name} (AUC {np.mean(aucs):.3f})" if aucs else name

    figure, axes = _plot_training_curves(methods, "auc", "AUC", format_label)
    last_epoch = (
        max(len(run.system.training_history) for runs in methods.values() for run in runs) - 1
    )
    final_position = last_epoch + max(1, last_epoch / 5)
    for index, runs in enumerate(methods.values()):
        for run in runs:
            if (selected_auc := _get_selected_auc(run)) is not None:
                last_record = run.system.training_history[-1]
                axes.plot(
                    (last_record.epoch, final_position),
                    (last_record.auc, selected_auc),
                    f"C{index % _COLOR_COUNT}:*",
                    markevery=[1],
                    markersize=9,
                    linewidth=1.2,
                )
    ticks = MaxNLocator(integer=True).tick_values(0, last_epoch)
    epochs = [int(tick) for tick in ticks if 0 <= tick <= last_epoch]
    axes.set_xticks([*epochs, final_position], [*map(str, epochs), "Saved\nmodel"])
    return figure


def _get_selected_auc(run: Assessment) -> float | None:
    """Return the validation AUC of a saved model that has a training curve, if it is known."""
    system = run.system
    return system.disclosure.selected_auc if system.training_history and system.disclosure else None


def _plot_training_curves(
    methods: _RunsByMethod,
    metric: Literal["auc", "loss"],
    y_label: str,
    format_label: Callable[[str], str] = str,
) -> tuple[Figure, Axes]:
    def compute_curve(run: Assessment) -> _Curve | None:
        points = [
            (record.epoch, value)
            for record in run.system.training_history
            if (value := getattr(record, metric)) is not None
        ]
        if not points:
            return None
        epochs, values = np.array(points).T
        return epochs, values

    figure, axes = _plot_curves(methods, compute_curve, "Epoch", y_label, format_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, axes


def _plot_distributions(methods: _RunsByMethod) -> Figure:
    """Plot each method's first run in a separate panel, since their score scales differ."""
    column_count = math.ceil(len(methods) / _MAX_PANEL_ROWS)
    row_count = math.ceil(len(methods) / column_count)
    figure = _create_figure(len(methods))
    for panel_number, (name, runs) in enumerate(methods.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, panel_number, yticks=[])
        _style_axes(axes)
        _set_literal_text(axes.set_title("", fontsize="small"), name)
        axes.tick_params(labelsize="small")
        scores = runs[0].scores
        if scores is not None:
            edges = np.histogram_bin_edges(scores, _HISTOGRAM_BIN_COUNT)
            for label, color in ((1, "C0"), (0, "grey")):
                density, _ = np.histogram(scores[runs[0].labels == label], edges, density=True)
                axes.stairs(density, edges, color=color, fill=True, alpha=0.5)
    figure.supxlabel("Score: kin in blue, non-kin in grey", fontsize="medium")
    return figure


def _plot_curves(
    methods: _RunsByMethod,
    compute_curve: Callable[[Assessment], _Curve | None],
    x_label: str,
    y_label: str,
    format_label: Callable[[str], str] = str,
) -> tuple[Figure, Axes]:
    """Plot a curve for each run, in one color and style for each method, with a legend."""
    figure = _create_figure(len(methods))
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    _style_axes(axes)
    line_by_method = {}
    for index, (name, runs) in enumerate(methods.items()):
        color = f"C{index % _COLOR_COUNT}"
        line_style = _LINE_STYLES[index % len(_LINE_STYLES)]
        for run in runs:
            if curve := compute_curve(run):
                marker = "." if len(curve[0]) < _MIN_POINTS_WITHOUT_MARKERS else ""
                [line_by_method[name]] = axes.plot(
                    *curve, color=color, linestyle=line_style, marker=marker, linewidth=1.2
                )
    if line_by_method:
        results_by_method = {name: _get_plotted_results(methods[name]) for name in line_by_method}
        all_results = itertools.chain.from_iterable(results_by_method.values())
        # The labels are set afterwards, because Matplotlib hides one that starts with "_".
        legend = figure.legend(
            line_by_method.values(),
            ["placeholder"] * len(line_by_method),
            loc="outside lower center",
            ncols=2,
            handlelength=2.6,
            fontsize="small",
            frameon=False,
            title="\n".join(explain_marks(all_results)),
            title_fontsize="x-small",
        )
        for text, name in zip(legend.get_texts(), line_by_method, strict=True):
            _set_literal_text(text, add_marks(format_label(name), *results_by_method[name]))
    return figure, axes


def _get_plotted_results(runs: Sequence[Assessment]) -> list[SystemResult]:
    """Return the runs' results without the threshold's optimism, on which no curve depends."""
    return [
        {
            **run.result,
            "optimistic": [
                choice for choice in run.result.get("optimistic", ()) if choice != "threshold"
            ],
        }
        for run in runs
    ]


def _create_figure(method_count: int) -> Figure:
    return Figure(figsize=(5, 3.8 + 0.1 * method_count), layout="constrained")


def _style_axes(axes: Axes) -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _set_literal_text(text: Text, label: str) -> None:
    """Show `label` without parsing it as mathtext. A long one is truncated at its start."""
    if len(label) > _MAX_LABEL_LENGTH:
        label = "…" + label[-(_MAX_LABEL_LENGTH - 1) :]
    text.set(text=label, parse_math=False)
