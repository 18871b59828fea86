"""When two lists overlap, and how a table marks a threshold that was fitted on its rows."""

from pathlib import Path

import pytest

from kinbase.evaluation.optimism import ListIdentity


@pytest.mark.parametrize(
    ("list_hash", "families", "expected"),
    [
        ("same", [], "rows"),
        ("other", ["F2", "F3"], "families"),
        ("other", ["F3", "F4"], None),
        ("other", ["IMAGES"], None),
        (None, [], None),
    ],
)
def test_overlap_of_lists(list_hash, families, expected):
    scored_list = ListIdentity({"F1", "F2", "IMAGES"}, lambda: "same")
    assert scored_list.find_overlap(list_hash, families) == expected


@pytest.mark.parametrize(("options", "is_marked"), [((), True), (("--threshold", 0.5), False)])
def test_table_marks_only_fitted_threshold(cli, pair_options, scores_by_file, options, is_marked):
    cli.get_json("score", "run5/scores.csv", *pair_options, *options, "--table", "table.md")
    assert ("scores.csv§" in Path("table.md").read_text("utf-8")) == is_marked
