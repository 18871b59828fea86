"""`kinbase check` summarises a data set and reports all its faults in one run."""

import json
import shutil

import pytest

import kinbase


@pytest.fixture(scope="module")
def valid_result(synthetic_dataset):
    lists = (synthetic_dataset.pairs, synthetic_dataset.triplets, synthetic_dataset.gallery)
    return kinbase.check(synthetic_dataset.val, *lists)


@pytest.fixture(scope="module")
def faulty_paths(synthetic_dataset, tmp_path_factory):
    """A faces directory and three lists, with one fault of each kind."""
    directory = tmp_path_factory.mktemp("faulty")
    root = shutil.copytree(synthetic_dataset.val, directory / "faces")
    first_image, second_image = sorted(root.glob("F0021/MID1/*"))
    truncated_image = first_image.rename(first_image.with_name("truncated.jpg"))
    truncated_image.write_bytes(truncated_image.read_bytes()[:900])
    shutil.copy(second_image, root / "F0022/MID1/duplicate.jpg")
    shutil.copytree(synthetic_dataset.train / "F0001/MID1", root / "F0023/MID9")
    shutil.rmtree(root / "F0024/MID2")
    (root / "F0025/mid.csv").write_text("MID,1,2\n1,0,parent\n")
    (root / "F0026/mid.csv").write_text("MID,1,2\n1,0,4\n2,2,0\n")
    (root / "F0027/MID1/camera.cr2").touch()
    (root / "F0030/F0030.csv").write_text("MID,1,2\n1,0,4\n2,1,0\n")
    lists = {
        "missing_image.csv": "p1,p2,label\nF0028/MID1,F0029/MID1/missing.jpg,1\n",
        "shopping.csv": "item,price\nmilk,1\n",
        "unknown_type.csv": "p1,p2,ptype\nF0028/MID1,F0028/MID3,cousins\n",
    }
    for name, text in lists.items():
        (directory / name).write_text(text)
    return [root, *(directory / name for name in lists)]


@pytest.fixture(scope="module")
def faulty_result(faulty_paths):
    return kinbase.check(*faulty_paths)


def test_images_members_and_families_are_counted(valid_result):
    expected = {"images": 96, "aligned": 96, "members": 48, "families": 12}
    assert {key: valid_result[key] for key in expected} == expected


def test_lists_are_summarized(valid_result):
    summaries = [
        (summary["kind"], summary["rows"], summary.get("kin")) for summary in valid_result["lists"]
    ]
    assert summaries == [("pairs", 280, 140), ("triplets", 80, 40), ("probes or gallery", 72, None)]


def test_relations_are_counted(valid_result):
    # Two parents and two children make five pairs of blood relatives.
    assert sum(valid_result["relations"].values()) == 12 * 5


def test_command_succeeds_on_a_valid_dataset(cli, synthetic_dataset):
    assert "No problems" in cli.get_stdout("check", synthetic_dataset.val, synthetic_dataset.pairs)


def test_command_prints_problems_as_json_and_fails(cli, faulty_paths, faulty_result):
    result = cli.run("check", *faulty_paths, "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout) == faulty_result


def test_command_prints_problems_and_notes_as_text(cli, faulty_paths):
    stdout = cli.run("check", *faulty_paths).stdout
    assert "F0030.csv" in stdout
    assert "cousins" in stdout


def test_all_problems_are_reported_in_one_run(faulty_result):
    expected_subjects = [
        "truncated.jpg",
        "F0025/mid.csv, line 2",
        "F0030.csv and mid.csv",
        "missing.jpg",
        "shopping.csv",
    ]
    for problem, subject in zip(faulty_result["problems"], expected_subjects, strict=True):
        assert subject in problem


@pytest.mark.parametrize(
    "subject",
    [
        "duplicate.jpg",
        "F0023/MID9",
        "F0024/MID2",
        "F0026/MID1 and MID2",
        "camera.cr2",
        "no gender",
        "cousins",
        "one class",
        "kin from two families",
    ],
)
def test_non_fatal_fault_is_noted(faulty_result, subject):
    assert any(subject in note for note in faulty_result["notes"])


def test_ambiguous_family_depth_is_reported(cli, create_tree):
    root = create_tree("Li/ann/rome/x.jpg", "Smith/bob/home/x.jpg")
    assert "Li or ann" in cli.run("check", root).stdout
