"""The metrics of the verification tracks, against scikit-learn and worked examples."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import read_csv
from scipy.stats import norm
from sklearn.metrics import accuracy_score, roc_auc_score, roc_curve

import kinbase
from kinbase.calibration.thresholds import ThresholdOptions
from kinbase.data.trials.lists import TrialList
from kinbase.errors import TableError
from kinbase.evaluation.assessment import EvaluatedSystem
from kinbase.evaluation.decisions import classify_trials
from kinbase.evaluation.verification import VerificationEvaluator
from kinbase.metrics.bootstrap import Resampling


def read_column(path, name, dtype=float):
    return np.array([dtype(row[name]) for row in read_csv(path)])


@pytest.fixture(scope="module")
def evaluation(synthetic_dataset, tmp_path_factory):
    """The small network's result on the validation pairs, with its scores and decisions."""
    scores_path = tmp_path_factory.mktemp("evaluation") / "scores.csv"
    result = kinbase.evaluate(
        track=1,
        model=synthetic_dataset.network,
        faces=synthetic_dataset.val,
        pairs=synthetic_dataset.pairs,
        scores=scores_path,
        resamples=50,
        cache=False,
    )
    scores = read_column(scores_path, "score")
    return SimpleNamespace(
        result=result,
        scores_path=scores_path,
        scores=scores,
        is_kin=scores >= result["threshold"],
        labels=read_column(synthetic_dataset.pairs, "label"),
        types=read_column(synthetic_dataset.pairs, "ptype", str),
    )


def test_auc_matches_scikit_learn(evaluation):
    expected = roc_auc_score(evaluation.labels, evaluation.scores)
    assert evaluation.result["auc"] == pytest.approx(expected)


def test_accuracy_matches_scikit_learn(evaluation):
    expected = accuracy_score(evaluation.labels, evaluation.is_kin)
    assert evaluation.result["accuracy"] == pytest.approx(expected)


def test_operating_points_match_scikit_learn_roc_curve(evaluation):
    fpr, tpr, _ = roc_curve(evaluation.labels, evaluation.scores, drop_intermediate=False)
    assert evaluation.result["best_accuracy"] == pytest.approx((tpr + 1 - fpr).max() / 2)
    for max_fpr in (0.001, 0.01, 0.1, 0.2):
        expected_tpr = tpr[fpr <= max_fpr].max()
        assert evaluation.result["tpr_at_fpr"][str(max_fpr)] == pytest.approx(expected_tpr)


def test_accuracy_is_reported_for_each_relation_type(evaluation):
    is_correct = evaluation.is_kin == evaluation.labels
    for relation_type in set(evaluation.types):
        expected = is_correct[evaluation.types == relation_type].mean()
        assert evaluation.result["by_type"][relation_type]["accuracy"] == pytest.approx(expected)


def test_auc_lies_within_its_interval(evaluation):
    low, high = evaluation.result["intervals"]["auc"]
    assert low < evaluation.result["auc"] < high


def test_saved_scores_reproduce_model_result(cli, evaluation, pair_options):
    result = cli.get_json("score", evaluation.scores_path, *pair_options)
    assert result["intervals"] == evaluation.result["intervals"]
    assert result["by_type"] == evaluation.result["by_type"]


@pytest.mark.parametrize(("key", "column"), [("by_type", "ptype"), ("by_column", "Age Gap")])
def test_breakdown_metrics_match_scikit_learn(
    cli, pair_rows, pair_options, scores_by_file, key, column
):
    file_name = "run5/scores.csv"
    result = cli.get_json("score", file_name, *pair_options, "--by", "age gap", "--threshold", 0.55)
    values = np.array([row[column] for row in pair_rows])
    is_kin = np.array([row["label"] == "1" for row in pair_rows])
    assert result[key].keys() == set(values)
    for value, metrics in result[key].items():
        scores = scores_by_file[file_name][values == value]
        labels = is_kin[values == value]
        assert metrics["auc"] == pytest.approx(roc_auc_score(labels, scores))
        assert metrics["tpr"] == pytest.approx((scores[labels] > 0.55).mean())
        assert metrics["fpr"] == pytest.approx((scores[~labels] > 0.55).mean())


def test_breakdown_by_unknown_column_is_rejected(cli, pair_options, scores_by_file):
    command = ("score", "run5/scores.csv", *pair_options, "--by", "town")
    assert "town" in cli.expect_error(TableError, *command)


@pytest.mark.parametrize(
    ("subset", "expected_auc"), [("without_same_photo", 1 / 4), ("without_spouses", 3 / 4)]
)
def test_subset_excludes_its_rows(cli, synthetic_dataset, write_lines, subset, expected_auc):
    faces = shutil.copytree(synthetic_dataset.val, Path("faces"))
    write_lines(
        "pairs.csv",
        "p1,p2,label",
        "F0021/MID1/P1_face0.jpg,F0021/MID3/P1_face1.jpg,1",  # from one photo
        "F0021/MID1/P1_face0.jpg,F0021/MID2/P2_face0.jpg,1",  # spouses
        "F0021/MID3/P1_face1.jpg,F0021/MID4/P3_face0.jpg,1",
        "F0021/MID1/P1_face0.jpg,F0022/MID1/P4_face0.jpg,0",
        "F0021/MID2/P2_face0.jpg,F0022/MID1/P4_face0.jpg,0",
    )
    write_lines("scores.csv", "score", 0.9, 0.1, 0.6, 0.7, 0.2)
    options = ("--track", 1, "--pairs", "pairs.csv", "--faces", faces)
    result = cli.get_json("score", "scores.csv", *options)
    assert result["auc"] == pytest.approx(3 / 6)
    assert result[subset]["auc"] == pytest.approx(expected_auc)
    assert result[subset]["rows"] == 4


def simulate_trials(rng, family_count=100):
    """Return trials and scores with family effects, for families of unequal size.

    The scores of both classes are normal with variance 1, and their means are 1 apart.
    """
    families = np.repeat(np.arange(family_count), rng.integers(3, 25, family_count))
    kin_count = len(families)
    other_families = (families + rng.integers(1, family_count, kin_count)) % family_count
    kin_effects = rng.normal(0, 0.6, family_count)
    non_kin_effects = rng.normal(0, 0.3, family_count)
    kin_scores = 1 + kin_effects[families] + rng.normal(0, 0.8, kin_count)
    non_kin_scores = non_kin_effects[families] + non_kin_effects[other_families]
    non_kin_scores += rng.normal(0, np.sqrt(0.82), kin_count)
    family_pairs = zip(np.r_[families, families], np.r_[families, other_families], strict=True)
    entries = [(f"F{first}/MID1", f"F{second}/MID2") for first, second in family_pairs]
    labels = np.repeat([1, 0], kin_count)
    trial_list = TrialList("simulated", entries, np.arange(len(entries)), labels)
    return trial_list, np.r_[kin_scores, non_kin_scores]


def test_auc_and_accuracy_intervals_have_95_percent_coverage():
    true_values = {"auc": norm.cdf(0.5**0.5), "accuracy": norm.cdf(0.5)}
    rng = np.random.default_rng(0)
    is_covered = {metric: [] for metric in true_values}
    for seed in range(200):
        trial_list, scores = simulate_trials(rng)
        decisions = classify_trials(scores, trial_list, ThresholdOptions(threshold=0.5))
        evaluator = VerificationEvaluator(trial_list, None, Resampling(200, seed))
        result = evaluator.assess(EvaluatedSystem("simulated"), scores, decisions).result
        for metric, true_value in true_values.items():
            low, high = result["intervals"][metric]
            is_covered[metric].append(low < true_value < high)
    for metric in true_values:
        assert np.mean(is_covered[metric]) == pytest.approx(0.95, abs=0.035), metric
