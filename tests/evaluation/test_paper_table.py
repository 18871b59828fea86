"""The results table for a paper, as CSV, Markdown and LaTeX."""

from pathlib import Path

import pytest
from helpers import assert_latex_table_compiles, read_csv

from kinbase.errors import ArgumentError

NAME_WITH_MARKUP = r"[my_net] & 5% <b>|{x}~^#$\\"


def read_markdown_rows(path):
    """Return the lines of the table, without its footnotes."""
    return Path(path).read_text("utf-8").split("\n\n")[0].splitlines()


@pytest.fixture
def write_table(cli, pair_options, scores_by_file):
    """A function that writes a table of three methods, from worst to best, and returns them.

    The second method has two seeds.
    """
    file_names = list(scores_by_file)[::3]
    names = [f"--name={name}" for name in (NAME_WITH_MARKUP, "mine", "mine", "top")]

    def write(path, *options):
        command = ("score", *file_names, *pair_options, *names, "--table", path, *options)
        return cli.get_json(*command)["methods"]

    return write


def test_table_has_rfiw_columns(write_table):
    write_table("table.csv")
    columns = list(read_csv("table.csv")[0])
    assert columns[:7] == ["Method", "SIBS", "FD", "FS", "MD", "MS", "Average"]


def test_csv_has_each_method_in_percent(write_table):
    methods = write_table("table.csv")
    for row, method in zip(read_csv("table.csv"), methods, strict=True):
        assert (row["Method"], int(row["Seeds"])) == (method["name"], method["seeds"])
        expected = 100 * method["by_type"]["fd"]["accuracy"]
        assert float(row["FD"]) == pytest.approx(expected, abs=0.051)


def test_markdown_shows_best_value_in_bold(write_table):
    methods = write_table("table.md")
    _, _, worst_row, _, best_row = read_markdown_rows("table.md")
    assert f"**{100 * methods[2]['accuracy']:.1f}**" in best_row
    assert "**" not in worst_row


def test_markdown_shows_deviation_over_seeds(write_table):
    write_table("table.md")
    assert " ± " in Path("table.md").read_text("utf-8").splitlines()[3]


def test_markdown_escapes_pipes_in_names(write_table):
    write_table("table.md")
    lines = read_markdown_rows("table.md")
    delimiter_counts = {line.replace(r"\|", "").count("|") for line in lines}
    assert len(delimiter_counts) == 1


def test_latex_escapes_special_characters(write_table):
    write_table("table.tex")
    assert r"{[}my\_net{]} \& 5\%" in Path("table.tex").read_text("utf-8")


def test_metric_and_columns_are_chosen(write_table):
    options = ("--table-metric", "auc", "--table-columns", "MS,average,tpr")
    methods = write_table("table.md", *options)
    header, _, first_row, *_ = (line.split("|") for line in read_markdown_rows("table.md"))
    assert [cell.strip() for cell in header[1:-1]] == ["Method", "MS", "Average", "TPR"]
    expected = [methods[0]["by_type"]["ms"]["auc"], methods[0]["auc"], methods[0]["tpr"]]
    assert [100 * value for value in expected] == pytest.approx(
        [*map(float, first_row[-4:-1])], abs=0.051
    )


def test_differences_are_from_the_chosen_baseline(write_table):
    methods = write_table("table.csv", "--baseline", "mine", "--table-metric", "auc")
    differences = [row["Difference"] for row in read_csv("table.csv")]
    assert differences[1] == ""
    for index in (0, 2):
        expected = 100 * (methods[index]["auc"] - methods[1]["auc"])
        assert float(differences[index]) == pytest.approx(expected, abs=0.051)


def test_only_the_explicit_options_write_latex(write_table):
    options = ("--cite", "mine=lu_2014", "--latex", r"top=Top$^2$", "--table-label", "tab:a_b")
    write_table("table.tex", *options, "--table-caption", r"5% of \input{x}")
    text = Path("table.tex").read_text("utf-8")
    assert r"~\cite{lu_2014} &" in text
    assert "\nTop$^2$" in text
    assert r"\caption{5\% of \textbackslash{}input\{x\}}\label{tab:a_b}" in text


@pytest.mark.parametrize(
    "options",
    [
        ("--baseline", "nobody"),
        ("--cite", "nobody=key"),
        ("--cite", r"run1/scores.csv=x}\input{y"),
        ("--table-metric", "fd"),
        ("--table-columns", "fd,nothing"),
    ],
)
def test_unknown_name_is_refused(cli, pair_options, scores_by_file, options):
    files = ("run1/scores.csv", "run2/scores.csv")
    cli.expect_error(ArgumentError, "score", *files, *pair_options, "--table", "t.tex", *options)
    assert not Path("t.tex").exists()


@pytest.fixture
def transductive_table(cli, synthetic_dataset, pair_options, scores_by_file):
    """A LaTeX table of a model with `--pool`, and a file whose name needs escaping."""
    model = ("--model", synthetic_dataset.model_directory, "--faces", synthetic_dataset.val)
    options = ("--pool", "--predictions", "run1/scores.csv", "--table", "table.tex")
    options += ("--table-label", "tab:results", "--cite", "pooled=key")
    names = ("--name", "pooled", "--name", NAME_WITH_MARKUP)
    cli.get_json("evaluate", *pair_options, *model, *options, *names)
    return Path("table.tex")


def test_latex_marks_transductive_method(transductive_table):
    assert r"pooled$^\dagger$" in transductive_table.read_text("utf-8")


def test_latex_compiles_with_booktabs(transductive_table):
    assert_latex_table_compiles()
