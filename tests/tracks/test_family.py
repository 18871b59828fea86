"""Family classification: its lists, its two classifiers, its scores and its leakage checks."""

import shutil
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import kinbase
from kinbase.errors import ArgumentError, LeakageError, TableError
from tests.helpers import l2_normalize, read_csv, write_csv


def get_member(row):
    return tuple(row["path"].split("/")[:2])


def read_labels(path):
    return [int(line) for line in Path(path).read_text().splitlines()]


def copy_with_fifth_member(source, destination):
    """Copy families of four, and make one photo of each a further member."""
    shutil.copytree(source, destination)
    for family in destination.glob("F*"):
        (family / "MID9").mkdir()
        shutil.move(max(family.glob("MID1/*.jpg")), family / "MID9")
    return destination


@pytest.fixture(scope="module")
def faces(synthetic_dataset, tmp_path_factory):
    """The training families, with five members each. Read only."""
    return copy_with_fifth_member(
        synthetic_dataset.train, tmp_path_factory.mktemp("five") / "faces"
    )


@pytest.fixture(scope="module")
def split(faces, tmp_path_factory):
    """The arguments of one fold of the training families. Read only."""
    directory = tmp_path_factory.mktemp("family")
    kinbase.pairs(faces, output=directory / "one.csv", track="family")
    lists = {name: directory / f"one-{name}.csv" for name in ("probes", "gallery")}
    return {"track": "family", "faces": faces, **lists}


@pytest.fixture(scope="module")
def head_model(synthetic_dataset, faces, split, tmp_path_factory):
    """A model of the recipe `paper`, trained on the gallery of `split`. Read only."""
    directory = tmp_path_factory.mktemp("head") / "model"
    kinbase.finetune(
        model=synthetic_dataset.network,
        recipe="paper",
        train=faces,
        train_pairs=split["gallery"],
        val=synthetic_dataset.val,
        val_pairs=synthetic_dataset.pairs,
        output=directory,
        overrides={"epochs": 3, "tail.blocks": 1, "tail.views": 1, "optimizer.rate": 0.01},
        cache=False,
    )
    return directory


@pytest.fixture
def folds(faces):
    kinbase.pairs(faces, output="five.csv", track="family", folds=5)
    return SimpleNamespace(probes=read_csv("five-probes.csv"), gallery=read_csv("five-gallery.csv"))


@pytest.fixture
def small_lists():
    """Four probes and three families. The first probe's photo is in the gallery."""
    probes = ["F0002/MID9/P00001", "F0002/MID9/P00007", "F0010/MID9/P00008", "F0031/MID9/P00009"]
    gallery = ["F0002/MID1/P00001", "F0010/MID1/P00002", "F0031/MID1/P00003"]
    for name, paths in (("probes", probes), ("gallery", gallery)):
        write_csv(f"{name}.csv", [{"path": f"{path}_face0.jpg"} for path in paths])
    return {"track": "family", "probes": "probes.csv", "gallery": "gallery.csv"}


def test_each_fold_withholds_another_member_of_each_family(folds):
    members = defaultdict(set)
    for row in folds.probes:
        members[row["fid"], row["fold"]].add(get_member(row))
    assert {len(withheld) for withheld in members.values()} == {1}
    assert len(set.union(*members.values())) == 5 * len({row["fid"] for row in folds.gallery})


def test_each_fold_lists_each_image_once(folds):
    rows = folds.probes + folds.gallery
    for fold in "12345":
        paths = [row["path"] for row in rows if row["fold"] == fold]
        assert sorted(paths) == sorted({row["path"] for row in rows})


def test_family_with_four_members_is_left_out(faces):
    shutil.copytree(faces, "faces")
    shutil.rmtree("faces/F0001/MID9")
    kinbase.pairs("faces", output="one.csv", track="family")
    assert "F0001" not in {row["fid"] for row in read_csv("one-gallery.csv")}


def test_more_than_five_folds_are_refused(faces):
    with pytest.raises(ArgumentError, match="from 2 to 5; got 6"):
        kinbase.pairs(faces, output="six.csv", track="family", folds=6)


def test_each_fold_is_classified_by_its_own_family_means(cli, synthetic_dataset, faces, folds):
    embedded = kinbase.embed(faces, model=synthetic_dataset.network)
    vectors = dict(zip(embedded.paths, l2_normalize(embedded.embeddings), strict=True))
    sums = defaultdict(lambda: defaultdict(float))
    for row in folds.gallery:
        sums[row["fold"]][int(row["fid"][1:])] += vectors[row["path"]]

    def predict_label(row):
        means = sums[row["fold"]]
        return max(
            means, key=lambda key: means[key] @ vectors[row["path"]] / np.linalg.norm(means[key])
        )

    expected = [*map(predict_label, folds.probes)]
    lists = ["--track", "family", "--probes", "five-probes.csv", "--gallery", "five-gallery.csv"]
    model = ["--model", synthetic_dataset.network, "--faces", faces]
    cli.get_stdout("submit", *lists, *model, "-o", "labels.csv")
    assert read_labels("labels.csv") == expected
    hits = np.array(expected) == [int(row["fid"][1:]) for row in folds.probes]
    is_last_fold = [row["fold"] == "5" for row in folds.probes]
    for command in (["evaluate", *model], ["score", "labels.csv"]):
        result = cli.get_json(*command, *lists, "--resamples", 0)
        assert result["accuracy"] == pytest.approx(hits.mean())
        assert result["by_fold"]["5"]["accuracy"] == pytest.approx(hits[is_last_fold].mean())


def test_paper_model_predicts_with_its_saved_head(split, head_model):
    result = kinbase.submit(model=head_model, output="labels.csv", scores="logits.csv", **split)
    paths = [split["faces"] / row["path"] for row in read_csv(split["probes"])]
    head = load_file(head_model / "objective.safetensors")
    inputs = 32 * l2_normalize(kinbase.embed(paths, model=head_model).embeddings)
    expected = inputs @ head["weights/weight"].T + head["weights/bias"]
    logits = np.loadtxt("logits.csv", delimiter=",")
    assert result["classifier"] == "head"
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_paper_model_predicts_other_families_by_their_means(synthetic_dataset, head_model):
    faces = copy_with_fifth_member(synthetic_dataset.val, Path("val"))
    kinbase.pairs(faces, output="val.csv", track="family")
    lists = {"probes": "val-probes.csv", "gallery": "val-gallery.csv"}
    result = kinbase.submit(track="family", model=head_model, faces=faces, **lists)
    assert result["classifier"] == "means"


@pytest.mark.parametrize("command", [kinbase.evaluate, kinbase.submit])
def test_model_that_was_trained_on_the_probes_is_refused(split, fine_tuned_model, command):
    with pytest.raises(LeakageError, match="people whom the model was trained on"):
        command(model=fine_tuned_model, **split)


def test_training_images_under_other_names_are_refused(split, head_model):
    shutil.copytree(split["faces"], "faces")
    seen_by_family = {row["fid"]: row["path"] for row in read_csv(split["gallery"])}
    for row in read_csv(split["probes"]):
        image = Image.open(split["faces"] / seen_by_family[row["fid"]])
        image.save(Path("faces", row["path"]), quality=90)
    with pytest.raises(LeakageError, match="repeat an image of the model's training set"):
        kinbase.evaluate(model=head_model, aligned=True, **split | {"faces": "faces"})


def test_copies_of_gallery_images_are_refused(split):
    shutil.copytree(split["faces"], "faces")
    probes = read_csv(split["probes"])
    for row in probes:
        shutil.copy(
            Path("faces", read_csv(split["gallery"])[0]["path"]), Path("faces", row["path"])
        )
    with pytest.raises(LeakageError, match="repeat an image of the gallery"):
        kinbase.score([1] * len(probes), **split | {"faces": "faces"})


def test_other_photo_of_a_probe_in_the_gallery_is_refused(small_lists):
    write_csv("gallery.csv", [*read_csv("gallery.csv"), {"path": "F0010/MID9/P00004_face0.jpg"}])
    with pytest.raises(LeakageError, match="F0010/MID9"):
        kinbase.score([2, 2, 2, 2], **small_lists)


@pytest.mark.parametrize(
    "content",
    [
        "2\n10\n10\n2\n",
        "2.0\r\n1e1\r\n10\r\n2",
        "F0002\nf0010\nF0010\nF0002\n",
        "label\n2\n10\n10\n2\n",
        "index,label\n3,2\n2,10\n0,2\n1,10\n",
        "My results\n\nlabel,,\n2,,\n10,,\n10,,\n2,,\n",
        "3,2\n2,10\n0,2\n1,10\n",
        "label,prediction\n2,2\n2,10\n10,10\n31,2\n",
        "F0031,F0010,F0002\n0,0.1,0.9\n0.2,0.5,0\n0.2,0.5,0\n0.1,0.2,0.3\n",
        "0.9,0.1,0\n0,0.5,0.2\n0,0.5,0.2\n0.3,0.2,0.1\n",
    ],
)
def test_score_counts_each_image(small_lists, content):
    Path("theirs.csv").write_text(content)
    result = kinbase.score("theirs.csv", **small_lists)
    assert result["accuracy"] == 2 / 4
    assert result["without_same_photo"]["accuracy"] == pytest.approx(1 / 3)


def test_label_column_gives_the_families(small_lists):
    for name, labels in (("probes", [0, 0, 1, 2]), ("gallery", [0, 1, 2])):
        rows = [{"path": f"{name}/{row}.jpg", "label": label} for row, label in enumerate(labels)]
        write_csv(f"{name}.csv", rows)
    assert kinbase.score(np.array([0, 1, 1, 2]), **small_lists)["accuracy"] == 3 / 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("2\n10\n3\n2\n", "line 3: `label` is '3'; it must be a family of the gallery"),
        ("2\n10\n10\n", "has 3 rows, but probes.csv has 4"),
        ("index,label\n0,2\n1,2\n7,2\n3,2\n", "no row for the index 2"),
        ("1,0\n1,0\n1,0\n1,0\n", "no known layout"),
    ],
)
def test_malformed_submission_is_refused(small_lists, content, message):
    Path("theirs.csv").write_text(content)
    with pytest.raises(TableError, match=message):
        kinbase.score("theirs.csv", **small_lists)


def test_probe_of_an_unknown_family_is_refused(small_lists):
    write_csv("gallery.csv", read_csv("gallery.csv")[:2])
    with pytest.raises(TableError, match=r"gallery\.csv lacks \(F0031\)"):
        kinbase.score([2, 2, 2, 2], **small_lists)
