"""`--by`: several columns, bins, attributes and the detector's score."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv, write_csv
from PIL import Image, ImageFilter
from skimage.data import astronaut
from sklearn.metrics import roc_auc_score

import kinbase
from kinbase.errors import ArgumentError, LimitExceededError, TableError

SCORES = [0.9, 0.1, 0.6, 0.7, 0.2, 0.3]


@pytest.fixture
def count_rows(write_lines):
    """A function that returns the row count of each group, for six pairs of four people."""
    write_lines(
        "pairs.csv",
        "p1,p2,label,Town,a+b",
        *("a/1.jpg,b/1.jpg,1,Rome,x", "a/1.jpg,c/1.jpg,0,rome,x", "a/2.jpg,d/1.jpg,1,Oslo,x"),
        *("b/1.jpg,c/1.jpg,0,Oslo,y", "b/1.jpg,d/1.jpg,1,,y", "c/1.jpg,d/1.jpg,0,Oslo,y"),
    )
    write_lines(
        "people.csv",
        *("Path;Age;Glasses", "a;9;no", "a/2.jpg;17,5;", "b;18;yes", "c;40;no", "d;;no"),
    )

    def count(*by, attributes="people.csv"):
        options = {"by": by, "attributes": attributes, "resamples": 0}
        result = kinbase.score(SCORES, track=1, pairs="pairs.csv", **options)
        return [(name, group["rows"]) for name, group in result["by_column"].items()]

    return count


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        (["town"], [("(empty)", 1), ("Oslo", 3), ("Rome", 2)]),
        (["a+b"], [("x", 3), ("y", 3)]),
        (["glasses"], [("no", 3), ("no / yes", 3)]),
        (["age:18,40"], [("<18", 2), ("18 to <40", 1), ("(empty)", 3)]),
        (["age.max:18,40"], [("18 to <40", 1), ("≥40", 2), ("(empty)", 3)]),
        (["age.gap"], [("9", 1), ("22", 1), ("31", 1), ("(empty)", 3)]),
        (
            ["a+b", "glasses"],
            [("a+b: x", 3), ("a+b: y", 3), ("glasses: no", 3), ("glasses: no / yes", 3)],
        ),
        (
            ["glasses+age.mean:20"],
            [
                *(("no, ≥20", 1), ("no, (empty)", 2)),
                *(("no / yes, <20", 1), ("no / yes, ≥20", 1), ("no / yes, (empty)", 1)),
            ],
        ),
    ],
)
def test_groups_have_the_rows_worked_by_hand(count_rows, by, expected):
    assert count_rows(*by) == expected


def test_comma_separates_columns(count_rows):
    assert count_rows("town,glasses") == count_rows("town", "glasses")


@pytest.mark.parametrize("by", ["town:1", "town.gap", "age:40,18", "age:x", "age:1,"])
def test_invalid_bins_are_refused(count_rows, by):
    with pytest.raises(ArgumentError, match=by[:3]):
        count_rows(by)


@pytest.mark.parametrize("cells", [("9.5", "1,200"), ("9", "1,200"), ("9,5", "1.200")])
def test_possible_thousands_separator_is_refused(count_rows, write_lines, cells):
    attributes = write_lines("km.csv", "path;km", f"a;{cells[0]}", f"b;{cells[1]}")
    with pytest.raises(TableError, match=cells[1]):
        count_rows("km:100", attributes=attributes)


def test_na_is_a_missing_number(count_rows, write_lines):
    attributes = write_lines("km.csv", "path;km", "a;9,5", "b;1,250", "c;NA", "d;nan")
    assert count_rows("km:2", attributes=attributes) == [("<2", 1), ("(empty)", 5)]


def test_column_in_both_tables_is_refused(count_rows, write_lines):
    with pytest.raises(TableError, match="Both"):
        count_rows("town", attributes=write_lines("towns.csv", "path,town", "a,Rome"))


@pytest.fixture
def distances(pair_rows):
    """A further column of `pairs.csv`, with 1 to 280 in random order."""
    values = 1 + np.random.default_rng(0).permutation(len(pair_rows))
    write_csv("pairs.csv", [{**row, "km": km} for row, km in zip(pair_rows, values, strict=True)])
    return values


def test_quartiles_match_scikit_learn(cli, distances, pair_rows, pair_options, scores_by_file):
    groups = cli.get_json("score", "run5/scores.csv", *pair_options, "--by", "km")["by_column"]
    assert [*groups] == ["<71", "71 to <141", "141 to <211", "≥211"]
    labels = np.array([int(row["label"]) for row in pair_rows])
    for index, group in enumerate(groups.values()):
        mask = (distances - 1) // 70 == index
        expected = roc_auc_score(labels[mask], scores_by_file["run5/scores.csv"][mask])
        assert (group["rows"], group["auc"]) == (70, pytest.approx(expected))


def test_too_many_groups_are_refused(cli, distances, pair_options, scores_by_file):
    command = ("score", "run5/scores.csv", *pair_options, "--by", "km:values")
    assert "280 values" in cli.expect_error(LimitExceededError, *command)


def test_table_follows_the_breakdown(cli, distances, pair_options, scores_by_file):
    options = ("--by", "km:100", "--table", "table.csv", "--table-metric", "auc")
    result = cli.get_json("score", "run5/scores.csv", *pair_options, *options)
    [row] = read_csv("table.csv")
    assert [*row][:4] == ["Method", "<100", "≥100", "Average"]
    assert float(row["<100"]) == pytest.approx(100 * result["by_column"]["<100"]["auc"], abs=0.051)


@pytest.mark.parametrize("faces", ["raw", "aligned"])
def test_quality_is_the_lower_score_that_align_records(write_lines, detector, faces):
    Path("raw").mkdir()
    portrait = Image.fromarray(astronaut()[20:240, 120:330])
    for index, radius in enumerate((0, 3, 5)):
        portrait.filter(ImageFilter.GaussianBlur(radius)).save(f"raw/{index}.png")
    kinbase.align("raw", "aligned", detector=detector)
    records = [*map(json.loads, Path("aligned/manifest.jsonl").read_text().splitlines())][1:]
    scores = [record["score"] for record in records]
    write_lines("pairs.csv", "p1,p2,label", "0.png,1.png,1", "0.png,2.png,0")
    options = {"faces": faces, "by": "quality.min", "detector": detector}
    groups = kinbase.score([0.9, 0.1], track=1, pairs="pairs.csv", **options)["by_column"]
    expected = sorted(min(scores[0], score) for score in scores[1:])
    assert [*map(float, groups)] == pytest.approx(expected, abs=1e-3)
