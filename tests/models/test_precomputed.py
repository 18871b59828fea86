"""A file of precomputed embeddings replaces a network, and no image is read."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import l2_normalize, read_csv
from sklearn.metrics import roc_auc_score

import kinbase
from kinbase.errors import (
    ArgumentError,
    DatasetError,
    FileAccessError,
    LeakageError,
    UnsupportedModelError,
)
from kinbase.experiments.synthetic_faces import generate_families
from kinbase.graph.architectures.small_network import build_small_network
from kinbase.graph.formats.onnx_export import graph_to_onnx

COMPUTE_OPTIONS = {"precision": "fp32", "cache": False}
SPLITS = ("train", "val")


@pytest.fixture(scope="module")
def precomputed(synthetic_dataset, tmp_path_factory):
    """`all.npz` and its arrays, whose paths start with the split, and trees of empty images."""
    root = tmp_path_factory.mktemp("precomputed")
    paths = []
    embeddings_by_split = []
    for split in SPLITS:
        faces = getattr(synthetic_dataset, split)
        result = kinbase.embed(faces, model=synthetic_dataset.network, **COMPUTE_OPTIONS)
        paths += [f"{split}/{path}" for path in result.paths]
        embeddings_by_split.append(result.embeddings)
        for image_path in shutil.copytree(faces, root / split).rglob("*.jpg"):
            image_path.write_bytes(b"")
    embeddings = np.vstack(embeddings_by_split)
    np.savez(root / "all.npz", paths=paths, embeddings=embeddings)
    return SimpleNamespace(
        paths=paths,
        embeddings=embeddings,
        file=root / "all.npz",
        empty_train=root / "train",
        empty_val=root / "val",
    )


@pytest.fixture(scope="module")
def finetuned(synthetic_dataset, precomputed, tmp_path_factory):
    """The recipe `fast`, run on the network and on its embeddings file."""
    root = tmp_path_factory.mktemp("finetuned")
    options = {"recipe": "fast", "val_pairs": synthetic_dataset.pairs, **COMPUTE_OPTIONS}
    network_result = kinbase.finetune(
        model=synthetic_dataset.network,
        train=synthetic_dataset.train,
        val=synthetic_dataset.val,
        overrides={"traits": None},
        output=root / "from-network",
        **options,
    )
    embeddings_result = kinbase.finetune(
        model=precomputed.file,
        train=precomputed.empty_train,
        val=precomputed.empty_val,
        output=root / "from-embeddings",
        **options,
    )
    return SimpleNamespace(network=network_result, embeddings=embeddings_result)


@pytest.fixture(scope="module")
def calibrated(synthetic_dataset, precomputed, tmp_path_factory):
    """The results of calibrating the network and its embeddings file."""
    root = tmp_path_factory.mktemp("calibrated")
    options = {"pairs": synthetic_dataset.pairs, **COMPUTE_OPTIONS}
    network_result = kinbase.calibrate(
        model=synthetic_dataset.network,
        faces=synthetic_dataset.val,
        output=root / "from-network",
        **options,
    )
    embeddings_result = kinbase.calibrate(
        model=precomputed.file, output=root / "from-embeddings", **options
    )
    return SimpleNamespace(network=network_result, embeddings=embeddings_result)


@pytest.fixture
def evaluate_pairs(synthetic_dataset):
    def evaluate(model, **options):
        return kinbase.evaluate(
            track=1, model=model, pairs=synthetic_dataset.pairs, resamples=0, **options
        )

    return evaluate


@pytest.fixture
def evaluate_command(synthetic_dataset):
    return ("evaluate", "--track", 1, "--pairs", synthetic_dataset.pairs)


@pytest.mark.parametrize(
    ("track", "list_names", "metric"),
    [(1, ["pairs"], "auc"), (2, ["triplets"], "auc"), (3, ["probes", "gallery"], "map")],
)
def test_embeddings_file_scores_like_network(
    cli, synthetic_dataset, precomputed, track, list_names, metric
):
    command = ["evaluate", "--track", track, "--resamples", 0, "--precision", "fp32"]
    for list_name in list_names:
        command += [f"--{list_name}", getattr(synthetic_dataset, list_name)]
    expected = cli.get_json(
        *command, "--model", synthetic_dataset.network, "--faces", synthetic_dataset.val
    )
    for faces_arguments in ((), ("--faces", precomputed.empty_val), ("--faces", "absent")):
        actual = cli.get_json(*command, "--model", precomputed.file, *faces_arguments)
        assert actual[metric] == pytest.approx(expected[metric], abs=1e-4)


@pytest.mark.parametrize(
    "convert_path",
    [lambda path: f"/data/FIW/{path}", lambda path: "./" + path.replace("/", "\\"), str.encode],
    ids=["absolute", "windows", "bytes"],
)
def test_foreign_path_styles_and_float16_are_read(
    synthetic_dataset, precomputed, evaluate_pairs, convert_path
):
    paths = precomputed.paths[::-1]
    embeddings = precomputed.embeddings[::-1].astype(np.float16)
    np.savez_compressed("foreign.npz", paths=list(map(convert_path, paths)), embeddings=embeddings)
    unit_vectors = dict(zip(paths, l2_normalize(embeddings.astype(float)), strict=True))
    rows = read_csv(synthetic_dataset.pairs)
    scores = [unit_vectors[f"val/{row['p1']}"] @ unit_vectors[f"val/{row['p2']}"] for row in rows]
    expected = roc_auc_score([int(row["label"]) for row in rows], scores)
    for faces in (None, synthetic_dataset.val):
        actual = evaluate_pairs("foreign.npz", faces=faces)["auc"]
        assert actual == pytest.approx(expected, abs=1e-4)


def test_fast_recipe_fits_embeddings_like_network(finetuned):
    assert finetuned.embeddings["auc"] == pytest.approx(finetuned.network["auc"], abs=1e-4)
    assert finetuned.embeddings["auc"] > finetuned.embeddings["auc_before"]


@pytest.mark.parametrize("faces", [None, "test.npz"])
def test_finetuned_embeddings_submit_like_network(synthetic_dataset, finetuned, faces):
    network_inputs = {"model": finetuned.network["output"], "faces": synthetic_dataset.val}
    options = {"track": 1, "pairs": synthetic_dataset.pairs, **COMPUTE_OPTIONS}
    kinbase.submit(output="expected.csv", **network_inputs, **options)
    if faces:
        kinbase.embed(
            synthetic_dataset.val, model=synthetic_dataset.network, output=faces, **COMPUTE_OPTIONS
        )
    kinbase.submit(
        output="actual.csv", model=finetuned.embeddings["output"], faces=faces, **options
    )
    assert read_csv("actual.csv") == read_csv("expected.csv")


def test_finetuned_embeddings_reject_training_families(cli, synthetic_dataset, finetuned):
    kinbase.pairs(synthetic_dataset.train, output="train-pairs.csv", count=100)
    arguments = ("--model", finetuned.embeddings["output"], "--pairs", "train-pairs.csv")
    assert "train-pairs.csv" in cli.expect_error(LeakageError, "evaluate", "--track", 1, *arguments)


def test_faces_file_of_other_dimension_is_rejected(cli, synthetic_dataset, finetuned):
    np.savez("narrow.npz", paths=["a.jpg"], embeddings=np.ones((1, 3)))
    command = ("submit", "--track", 1, "--pairs", synthetic_dataset.pairs, "-o", "output.csv")
    arguments = ("--model", finetuned.embeddings["output"], "--faces", "narrow.npz")
    message = cli.expect_error(DatasetError, *command, *arguments)
    assert "narrow.npz" in message
    assert " 3 " in message


@pytest.fixture(scope="module")
def unseen_faces(tmp_path_factory):
    """Other people under the paths of the validation images (`val`) and under new ones (`test`)."""
    root = tmp_path_factory.mktemp("unseen_faces")
    for split, family_ids in (("val", range(21, 33)), ("test", range(41, 53))):
        landmarks = generate_families(root / "raw" / split, family_ids, seed=5, photo_count=2)
        kinbase.align(landmarks.parent, root / split, landmarks=landmarks)
        kinbase.pairs(root / split, output=root / f"{split}.csv", count=100)
    return root


def submit_embeddings(network, model, unseen_faces, split):
    kinbase.embed(unseen_faces / split, model=network, output="unseen.npz", **COMPUTE_OPTIONS)
    pairs = unseen_faces / f"{split}.csv"
    return kinbase.submit(track=1, model=model, faces="unseen.npz", pairs=pairs, output="a.csv")


@pytest.mark.parametrize("split", ["val", "test"])
def test_faces_file_of_same_network_is_accepted(synthetic_dataset, finetuned, unseen_faces, split):
    model = finetuned.embeddings["output"]
    assert submit_embeddings(synthetic_dataset.network, model, unseen_faces, split)["rows"] == 100


@pytest.mark.parametrize("split", ["val", "test"])
def test_faces_file_of_other_network_is_rejected(finetuned, unseen_faces, split):
    other_network = graph_to_onnx(build_small_network(seed=1), 112, 112)
    Path("other.onnx").write_bytes(other_network.SerializeToString())
    with pytest.raises(DatasetError, match=r"unseen\.npz are from another network"):
        submit_embeddings("other.onnx", finetuned.embeddings["output"], unseen_faces, split)


@pytest.fixture
def local_model(synthetic_dataset, precomputed):
    """`project/model`, calibrated from `project/all.npz` with the validation images at hand."""
    Path("project").mkdir()
    return kinbase.calibrate(
        model=shutil.copy(precomputed.file, "project"),
        faces=synthetic_dataset.val,
        pairs=synthetic_dataset.pairs,
        output="project/model",
    )


def test_model_directory_holds_no_embedding(precomputed, finetuned):
    paths = list(Path(finetuned.embeddings["output"]).iterdir())
    assert not [path for path in paths if path.suffix == ".npz"]
    content = b"".join(path.read_bytes() for path in paths)
    assert not any(row.tobytes() in content for row in precomputed.embeddings)


def test_model_finds_embeddings_after_both_have_moved(local_model, evaluate_pairs):
    Path("project").rename("moved")
    assert evaluate_pairs("moved/model")["auc"] == pytest.approx(local_model["pairs"]["auc"])


def test_missing_embeddings_file_is_named(local_model, evaluate_pairs):
    Path("project/all.npz").unlink()
    with pytest.raises(FileAccessError, match=r"all\.npz.*faces"):
        evaluate_pairs("project/model")


def test_faces_file_replaces_missing_embeddings_file(local_model, evaluate_pairs):
    Path("project/all.npz").rename("renamed.npz")
    actual = evaluate_pairs("project/model", faces="renamed.npz")["auc"]
    assert actual == pytest.approx(local_model["pairs"]["auc"])


def test_embeddings_file_overwritten_by_other_network_is_rejected(
    local_model, noise_file, evaluate_pairs
):
    shutil.copy(noise_file, "project/all.npz")
    with pytest.raises(DatasetError, match="another network"):
        evaluate_pairs("project/model")


def test_copy_of_embedded_images_is_accepted(synthetic_dataset, local_model, evaluate_pairs):
    shutil.copytree(synthetic_dataset.val, "copy")
    actual = evaluate_pairs("project/model", faces="copy")["auc"]
    assert actual == pytest.approx(local_model["pairs"]["auc"])


def test_changed_image_is_named(synthetic_dataset, local_model, unseen_faces, evaluate_pairs):
    path = read_csv(synthetic_dataset.pairs)[0]["p1"]
    shutil.copytree(synthetic_dataset.val, "val")
    shutil.copy(unseen_faces / "val" / path, Path("val", path))
    with pytest.raises(DatasetError, match=f"other images.*{path}"):
        evaluate_pairs("project/model", faces="val")


def test_model_without_image_hashes_rejects_images(calibrated, unseen_faces, evaluate_pairs):
    with pytest.raises(DatasetError, match="Nothing shows"):
        evaluate_pairs(calibrated.embeddings["output"], faces=unseen_faces / "val")


def test_embeddings_calibrate_like_network(calibrated):
    expected = calibrated.network["pairs"]["threshold"]
    assert calibrated.embeddings["pairs"]["threshold"] == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def noise_file(precomputed):
    noise = np.random.default_rng(0).normal(size=precomputed.embeddings.shape)
    np.savez("noise.npz", paths=precomputed.paths, embeddings=noise)
    return "noise.npz"


def test_embeddings_models_are_compared_without_faces(calibrated, noise_file, evaluate_pairs):
    result = evaluate_pairs([calibrated.embeddings["output"], noise_file])
    calibrated_result, noise_result = result["models"]
    assert calibrated_result["auc"] == pytest.approx(calibrated.network["pairs"]["auc"], abs=1e-4)
    assert abs(noise_result["auc"] - 0.5) < 0.1


def test_embeddings_models_are_compared_with_network(
    synthetic_dataset, calibrated, noise_file, evaluate_pairs
):
    models = [calibrated.embeddings["output"], noise_file]
    expected = [result["auc"] for result in evaluate_pairs(models)["models"]]
    mixed_result = evaluate_pairs(
        [*models, calibrated.network["output"]], faces=synthetic_dataset.val, precision="fp32"
    )
    actual = [result["auc"] for result in mixed_result["models"]]
    assert actual == pytest.approx([*expected, expected[0]], abs=1e-4)


def test_verify_requires_network(cli, synthetic_dataset, precomputed):
    command = ("verify", synthetic_dataset.val, synthetic_dataset.val, "--model", precomputed.file)
    assert "all.npz" in cli.expect_error(UnsupportedModelError, *command)


def test_export_requires_network(cli, precomputed):
    command = ("export", precomputed.file, "-o", "exported.onnx")
    assert "all.npz" in cli.expect_error(UnsupportedModelError, *command)


def test_gradient_training_requires_network(cli, precomputed):
    command = ("finetune", "--recipe", "best", "--model", precomputed.file, "-o", "model")
    splits = ("--train", precomputed.empty_train, "--val", precomputed.empty_val)
    assert "all.npz" in cli.expect_error(UnsupportedModelError, *command, *splits)


def test_network_requires_faces(cli, synthetic_dataset, evaluate_command):
    arguments = ("--model", synthetic_dataset.network)
    assert "--faces" in cli.expect_error(ArgumentError, *evaluate_command, *arguments)


def test_network_rejects_embeddings_file_as_faces(
    cli, synthetic_dataset, precomputed, evaluate_command
):
    arguments = ("--model", synthetic_dataset.network, "--faces", precomputed.file)
    assert "all.npz" in cli.expect_error(ArgumentError, *evaluate_command, *arguments)


def test_worst_errors_require_images(cli, precomputed, evaluate_command):
    arguments = ("--model", precomputed.file, "--worst", 1, "--report", "report.html")
    assert "--worst" in cli.expect_error(ArgumentError, *evaluate_command, *arguments)


@pytest.fixture
def listed_index(synthetic_dataset, precomputed):
    """The row of an image that the pairs refer to."""
    return precomputed.paths.index("val/" + read_csv(synthetic_dataset.pairs)[0]["p1"])


def replace_row(embeddings, index, value):
    modified_embeddings = embeddings.copy()
    modified_embeddings[index] = value
    return modified_embeddings


def test_row_of_zeros_has_no_face(precomputed, listed_index, evaluate_pairs):
    embeddings = replace_row(precomputed.embeddings, listed_index, 0)
    np.savez("zeros.npz", paths=precomputed.paths, embeddings=embeddings)
    assert evaluate_pairs("zeros.npz")["missed_faces"] == 1


def test_row_of_nan_is_named(precomputed, listed_index, evaluate_pairs):
    embeddings = replace_row(precomputed.embeddings, listed_index, np.nan)
    np.savez("invalid.npz", paths=precomputed.paths, embeddings=embeddings)
    with pytest.raises(DatasetError, match=precomputed.paths[listed_index]):
        evaluate_pairs("invalid.npz")


DEGENERATE_EMBEDDINGS = {
    "zeros": np.zeros_like,
    "nan": lambda rows: rows * np.nan,
    "ones": np.ones_like,
    "one_row": lambda rows: np.tile(rows[0], (len(rows), 1)),
    "constant_rows": lambda rows: rows[:, :1].repeat(8, axis=1),
    "one_column": lambda rows: rows[:, :1],
    "no_column": lambda rows: rows[:, :0],
    "huge": lambda rows: rows * 1e30,
    "beyond_float32": lambda rows: rows.astype(float) * 1e300,
    "tiny": lambda rows: rows * 1e-30,
    "listed_zeros": lambda rows: replace_row(rows, slice(len(rows) // 2, None), 0),
    "listed_ones": lambda rows: replace_row(rows, slice(len(rows) // 2, None), 1),
}


@pytest.mark.parametrize("kind", DEGENERATE_EMBEDDINGS)
def test_degenerate_embeddings_are_rejected(precomputed, evaluate_pairs, kind):
    embeddings = DEGENERATE_EMBEDDINGS[kind](precomputed.embeddings)
    np.savez("invalid.npz", paths=precomputed.paths, embeddings=embeddings)
    with pytest.raises(DatasetError, match=r"invalid\.npz"):
        evaluate_pairs("invalid.npz")


def test_transposed_embeddings_are_rejected(precomputed, evaluate_pairs):
    np.savez("invalid.npz", paths=precomputed.paths, embeddings=precomputed.embeddings.T)
    with pytest.raises(DatasetError, match=r"`embeddings`.*invalid\.npz"):
        evaluate_pairs("invalid.npz")


def test_pickled_paths_are_rejected(precomputed, evaluate_pairs):
    paths = np.array(precomputed.paths, object)
    np.savez("invalid.npz", paths=paths, embeddings=precomputed.embeddings)
    with pytest.raises(DatasetError, match=r"invalid\.npz.*dtype=str"):
        evaluate_pairs("invalid.npz")


def test_numeric_paths_are_rejected(precomputed, evaluate_pairs):
    paths = np.arange(len(precomputed.paths))
    np.savez("invalid.npz", paths=paths, embeddings=precomputed.embeddings)
    with pytest.raises(DatasetError, match=r"`paths`.*invalid\.npz"):
        evaluate_pairs("invalid.npz")


def test_duplicate_path_is_named(precomputed, evaluate_pairs):
    duplicate_path = precomputed.paths[1]
    paths = [duplicate_path, *precomputed.paths[1:]]
    np.savez("invalid.npz", paths=paths, embeddings=precomputed.embeddings)
    with pytest.raises(DatasetError, match=duplicate_path):
        evaluate_pairs("invalid.npz")


def test_file_without_listed_path_is_rejected(precomputed, listed_index, evaluate_pairs):
    paths = precomputed.paths.copy()
    paths[listed_index] = "val/other.jpg"
    np.savez("invalid.npz", paths=paths, embeddings=precomputed.embeddings)
    with pytest.raises(DatasetError, match=r"pairs\.csv.*invalid\.npz"):
        evaluate_pairs("invalid.npz")


def test_truncated_file_is_rejected(precomputed, evaluate_pairs):
    Path("invalid.npz").write_bytes(precomputed.file.read_bytes()[:-99])
    with pytest.raises(DatasetError, match=r"invalid\.npz"):
        evaluate_pairs("invalid.npz")
