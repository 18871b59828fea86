"""`kinbase score` grades the right column, and matches each prediction to its own trial."""

import shutil
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
from helpers import read_csv, write_csv
from sklearn.metrics import roc_auc_score

from kinbase.errors import TableError


def build_score_command(pairs, predictions="scores.csv"):
    return ("score", predictions, "--track", 1, "--pairs", pairs, "--resamples", 0)


def shuffle_rows(rows):
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]


def select_columns(rows, columns):
    return [{column: row[column] for column in columns} for row in rows]


def add_row_numbers(rows):
    """Add each row's position under all the column names that pandas may give it."""
    return [{"": index, "Unnamed: 0": index, "id": index, **row} for index, row in enumerate(rows)]


@pytest.fixture
def pair_rows(synthetic_dataset):
    return read_csv(synthetic_dataset.pairs)


@pytest.fixture
def score_command(synthetic_dataset):
    return build_score_command(synthetic_dataset.pairs)


@pytest.fixture
def unsorted_rows(pair_rows):
    """The rows of `unsorted.csv`, a list that is not in the order of its index."""
    rows = shuffle_rows(pair_rows)
    write_csv("unsorted.csv", rows)
    return rows


@pytest.fixture
def member_evaluation(cli, synthetic_dataset, pair_rows):
    """Evaluate `members.csv`, whose last row has no images, and write `scores.csv`."""
    member_rows = [
        {**row, "p1": PurePosixPath(row["p1"]).parent, "p2": PurePosixPath(row["p2"]).parent}
        for row in pair_rows[:60]
    ]
    write_csv("members.csv", [*member_rows, {**member_rows[0], "index": 999, "p2": "F0021/MID9"}])
    list_options = ("--track", 1, "--pairs", "members.csv", "--faces", synthetic_dataset.val)
    model_options = ("--model", synthetic_dataset.network, "--resamples", 0)
    return cli.get_json("evaluate", *list_options, *model_options, "--scores", "scores.csv")


@pytest.mark.parametrize("column", ["prediction", "pred", "Similarity", "score", "y_pred"])
def test_prediction_column_is_graded_instead_of_the_labels(cli, pair_rows, score_command, column):
    scores = np.random.default_rng(1).random(len(pair_rows))
    scored_rows = [{**row, column: score} for row, score in zip(pair_rows, scores, strict=True)]
    write_csv("scores.csv", shuffle_rows(scored_rows))
    expected_auc = roc_auc_score([row["label"] == "1" for row in pair_rows], scores)
    assert cli.get_json(*score_command)["auc"] == pytest.approx(expected_auc)


@pytest.mark.parametrize("columns", [["mine"], ["distance"], ["similarity", "score"]])
def test_ambiguous_prediction_columns_are_rejected(cli, pair_rows, score_command, columns):
    write_csv("scores.csv", [{**row, **dict.fromkeys(columns, 0.5)} for row in pair_rows])
    assert ", ".join(columns) in cli.expect_error(TableError, *score_command)


def test_list_is_not_graded_against_itself(cli, synthetic_dataset):
    command = build_score_command(synthetic_dataset.pairs, predictions=synthetic_dataset.pairs)
    message = cli.expect_error(TableError, *command)
    assert str(synthetic_dataset.pairs) in message
    assert "`label`" in message


@pytest.mark.parametrize(
    "key_columns", [[""], ["Unnamed: 0"], ["id"], ["p1", "p2"], ["", "index"]], ids=str
)
def test_shuffled_predictions_are_matched_by_key(cli, pair_rows, score_command, key_columns):
    rows = shuffle_rows(add_row_numbers(pair_rows))
    write_csv("scores.csv", select_columns(rows, [*key_columns, "label"]))
    assert cli.get_json(*score_command)["accuracy"] == 1


@pytest.mark.parametrize("columns", [["label"], ["", "label"]], ids=str)
def test_unsorted_list_rejects_predictions_without_index(cli, unsorted_rows, columns):
    write_csv("scores.csv", select_columns(add_row_numbers(unsorted_rows), columns))
    message = cli.expect_error(TableError, *build_score_command("unsorted.csv"))
    assert "unsorted.csv" in message
    assert "`index`" in message


def test_unsorted_list_accepts_predictions_with_paths(cli, unsorted_rows):
    write_csv("scores.csv", select_columns(unsorted_rows, ["p1", "p2", "label"]))
    assert cli.get_json(*build_score_command("unsorted.csv"))["accuracy"] == 1


def test_image_scores_of_a_member_list_reproduce_the_evaluation(cli, member_evaluation):
    result = cli.get_json(*build_score_command("members.csv"))
    assert result["rows"] == 240
    assert result["auc"] == member_evaluation["auc"]
    assert any("no images for 1 of" in note for note in result["notes"])


@pytest.mark.usefixtures("member_evaluation")
def test_image_scores_with_the_index_of_other_members_are_rejected(cli):
    write_csv("scores.csv", [{**row, "index": 0} for row in read_csv("scores.csv")])
    message = cli.expect_error(TableError, *build_score_command("members.csv"))
    assert "row 0 of members.csv" in message


def test_kaggle_submission_escapes_names_that_look_like_formulas(cli, synthetic_dataset):
    Path("faces").mkdir()
    for name, member in (("=a", "F0021/MID1"), ("b", "F0021/MID3"), ("+c", "F0022/MID1")):
        shutil.copy(min((synthetic_dataset.val / member).iterdir()), f"faces/{name}.jpg")
    Path("list.csv").write_text("img_pair,is_related\n=a.jpg-b.jpg,1\n+c.jpg-=a.jpg,0\n")
    list_options = ("--track", "kaggle", "--pairs", "list.csv")
    model_options = ("--model", synthetic_dataset.network, "--faces", "faces")
    cli.get_json("submit", *list_options, *model_options, "-o", "submission.csv")
    assert "\n=" not in Path("submission.csv").read_text()
    assert cli.get_json("score", "submission.csv", *list_options)["rows"] == 2


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize(
    "column", ["distance", "L2", "cosine_distance", "score (lower is better)", "mine", "truth"]
)
def test_column_of_unknown_direction_is_rejected(cli, pair_rows, score_command, column, has_index):
    rows = [{"index": row["index"], column: row["label"]} for row in pair_rows]
    write_csv("scores.csv", rows if has_index else select_columns(rows, [column]))
    assert f"`{column}`" in cli.expect_error(TableError, *score_command)


@pytest.mark.parametrize("column", ["Score", "cosine_similarity", "kin score", "logit"])
def test_result_names_the_graded_columns(cli, pair_rows, score_command, column):
    write_csv("scores.csv", [{"index": row["index"], column: row["label"]} for row in pair_rows])
    result = cli.get_json(*score_command)
    assert result["auc"] == 1
    assert result["label_column"] == "label"
    assert result["prediction_column"] == column


def test_prediction_for_another_pair_is_rejected(cli, pair_rows, score_command):
    write_csv("scores.csv", [{**pair_rows[0], "p2": "other.jpg"}, *pair_rows[1:]])
    missing_pair = "{p1}-{p2} as {ptype}".format(**pair_rows[0])
    assert f"no row for {missing_pair}," in cli.expect_error(TableError, *score_command)


def test_remarks_beside_decisions_are_ignored(cli, pair_rows, score_command):
    rows = [{"label": row["label"], "remarks": ""} for row in pair_rows]
    rows[3]["remarks"] = "blurred"
    write_csv("scores.csv", rows)
    assert cli.get_json(*score_command)["accuracy"] == 1


def test_decisions_as_words_beside_labels_are_rejected(cli, pair_rows, score_command):
    words = ("kin", "stranger")
    rows = [{**row, "mine": words[index % 2]} for index, row in enumerate(pair_rows)]
    write_csv("scores.csv", rows)
    assert "label, mine" in cli.expect_error(TableError, *score_command)


def test_scores_may_have_a_typographic_minus(cli, pair_rows, score_command):
    scores = {"0": "\N{MINUS SIGN}0,5", "1": "0,25"}
    lines = [f"{row['index']};{scores[row['label']]}" for row in pair_rows]
    Path("scores.csv").write_text("\n".join(["index;score", *lines]), encoding="utf-8")
    assert cli.get_json(*score_command)["auc"] == 1


def test_distances_under_a_title_are_rejected(cli, pair_rows, score_command):
    lines = [f"{row['index']},0.5" for row in pair_rows]
    Path("scores.csv").write_text("\n".join(["distance", *lines]))
    assert "line 1: kin must score high" in cli.expect_error(TableError, *score_command)


def test_search_distances_under_a_title_are_rejected(cli, synthetic_dataset):
    Path("scores.csv").write_text("Cosine distances\n0.5,0.25\n")
    lists = ("--probes", synthetic_dataset.probes, "--gallery", synthetic_dataset.gallery)
    message = cli.expect_error(TableError, "score", "scores.csv", "--track", 3, *lists)
    assert "line 1: kin must score high" in message
