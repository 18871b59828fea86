"""`group`: people, the user's corrections, and reruns."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import read_csv, write_csv
from PIL import Image, ImageOps
from skimage.data import astronaut, camera

import kinbase
from kinbase.errors import OutputConflictError, TableError

TABLE = Path("out/people.csv")
PERSON_COUNT = 8


@pytest.fixture
def group_command(synthetic_dataset):
    """`group` without its output, for an album of two near-duplicate photos `PERSON-SHOT.png`."""
    Path("album").mkdir()
    member_directories = sorted(synthetic_dataset.val.glob("F002[12]/MID*"))
    for person_index, directory in enumerate(member_directories):
        face = np.array(Image.open(min(directory.iterdir())))
        for shot in range(2):
            Image.fromarray(np.roll(face, shot, 0)).save(f"album/{person_index}-{shot}.png")
    return ("group", "album", "--model", synthetic_dataset.model_directory)


@pytest.fixture
def run_group(cli, group_command):
    return lambda *flags: cli.get_json(*group_command, "-o", "out", *flags)


def read_assignments():
    return {row["path"].removeprefix("./"): row["person"] for row in read_csv(TABLE)}


def edit_assignments(people_by_path):
    rows = read_csv(TABLE)
    for row in rows:
        row["person"] = people_by_path.get(row["path"], row["person"])
    write_csv(TABLE, rows)


def read_output_files():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def test_table_has_documented_columns(run_group):
    run_group()
    expected = ["path", "face", "person", "left", "top", "right", "bottom", "score"]
    assert [*read_csv(TABLE)[0]] == [*expected, "kinbase_id"]


def test_photos_of_one_person_are_grouped(run_group):
    people = run_group()["people"]
    assignments = read_assignments()
    for index in range(PERSON_COUNT):
        assert assignments[f"{index}-0.png"] == assignments[f"{index}-1.png"]
    assert len(set(assignments.values())) == len(people)
    assert len(people) >= 6  # synthetic siblings are very alike


def test_relative_suggestion_agrees_with_verify(run_group, synthetic_dataset):
    people = run_group()["people"]
    directories = {person["name"]: person["folder"] for person in people}
    relative = people[0]["relatives"][0]
    expected = kinbase.verify(
        people[0]["folder"],
        directories[relative["person"]],
        model=synthetic_dataset.model_directory,
    )
    assert relative["score"] == pytest.approx(expected["adjusted_score"], abs=0.03)
    assert relative["likelihood_ratio"] == pytest.approx(expected["likelihood_ratio"], rel=0.25)


def test_person_who_was_split_by_naming_one_row_is_not_her_own_relative(run_group):
    run_group()
    edit_assignments({"0-0.png": "Ann"})
    [ann] = [person for person in run_group()["people"] if person["name"] == "Ann"]
    assert read_assignments()["0-1.png"] not in [item["person"] for item in ann["relatives"]]


def test_non_ascii_names_survive_an_ascii_locale(run_group, group_command):
    run_group()
    edit_assignments({"0-0.png": "Zoë"})
    run_group()
    edit_assignments({"1-0.png": "李明"})
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "kinbase", *group_command, "--aligned", "-o", "out"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert {"Zoë", "李明"} <= {person["name"] for person in run_group()["people"]}
    assert len([*Path("out/people").rglob("*.jpg")]) == 2 * PERSON_COUNT


def test_rerun_changes_no_file(run_group):
    run_group()
    original_files = read_output_files()
    assert run_group()["new_faces"] == 0
    assert read_output_files() == original_files


@pytest.fixture
def edited_album(run_group):
    """After a run, edit the table; and add three photos, move one and delete one."""
    new_names = ("0-1.png", "7-0.png", "7-1.png")
    for name in new_names:
        Path("album", name).rename(name)
    run_group()
    edit_assignments(
        {
            "0-0.png": "Zoë",
            "1-0.png": "Twin A",
            "1-1.png": "Twin B",
            "2-0.png": "",
            "3-0.png": "Bo",
            "3-1.png": "bo",
            "4-0.png": "Bo",
        }
    )
    rows = [{**row, "Notes": row["path"]} for row in read_csv(TABLE)]
    write_csv(TABLE, [row for row in reversed(rows) if row["path"] != "5-0.png"])
    expected = {**read_assignments(), "5-0.png": "", "0-1.png": "Zoë"}

    for name in new_names:
        Path(name).rename(Path("album", name))
    moved_path = "2020/=moved.png"
    Path("album/2020").mkdir()
    Path("album/1-0.png").rename(Path("album", moved_path))
    expected[moved_path] = expected.pop("1-0.png")
    Path("album/4-0.png").unlink()
    return SimpleNamespace(expected_assignments=expected, moved_path=moved_path)


def test_edits_survive_new_moved_and_deleted_photos(run_group, edited_album):
    expected = edited_album.expected_assignments
    for expected_new_faces in (3, 0):
        result = run_group()
        assignments = read_assignments()
        assert (result["new_faces"], result["stale"]) == (expected_new_faces, ["4-0.png"])
        assert expected.items() <= assignments.items()
        assert assignments["7-0.png"] == assignments["7-1.png"]
        assert assignments["7-0.png"] not in expected.values()


def test_extra_column_follows_moved_photo(run_group, edited_album):
    for _ in range(2):
        run_group()
    notes = {row["path"]: row["Notes"] for row in read_csv(TABLE)}
    assert notes[edited_album.moved_path] == "1-0.png"


def test_crop_directories_follow_edits(run_group, edited_album):
    for _ in range(2):
        run_group()
    crop_counts = {path.name: len([*path.iterdir()]) for path in Path("out/people").iterdir()}
    # Bo's third crop is of the deleted photo.
    assert (crop_counts["Zoë"], crop_counts["Twin A"], crop_counts["Bo"]) == (2, 1, 3)
    assert sum(crop_counts.values()) == 14


def test_prune_deletes_row_and_crop_of_deleted_photo(run_group, edited_album):
    run_group()
    assert run_group("--prune")["stale"] == []
    assert "4-0.png" not in read_assignments()
    assert len([*Path("out/people").rglob("*.jpg")]) == 13


@pytest.fixture
def people_with_special_names(run_group):
    """The people after two reruns, with names that are paths, markup or formulas."""
    run_group()
    names = ["../../up", "<script>x</script>", "=1+1", "NUL", "a/b", "a_b"]
    edit_assignments({f"{index}-0.png": name for index, name in enumerate(names)})
    run_group()
    return run_group()["people"]


def test_special_names_get_distinct_directories_inside_output(people_with_special_names):
    directories = {person["name"]: Path(person["folder"]) for person in people_with_special_names}
    assert {"../../up", "=1+1", "a/b", "a_b"} <= directories.keys()
    assert {directory.parent for directory in directories.values()} == {Path("out/people")}
    assert all(any(directory.glob("*.jpg")) for directory in directories.values())
    assert len(set(directories.values())) == len(directories)


def test_special_names_are_escaped_in_table_and_page(people_with_special_names):
    assert read_assignments()["2-0.png"] == "'=1+1"
    page = Path("out/people.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_table_saved_by_spreadsheet_is_accepted(run_group):
    run_group()
    edit_assignments({"0-0.png": "Renée"})
    expected = read_assignments()
    text = TABLE.read_text(encoding="utf-8-sig").replace(",", ";").replace("person;", "Person;")
    TABLE.write_text(f"Our family\n\n{text}", encoding="cp1252", newline="\r\n")
    assert run_group()["new_faces"] == 0
    assert read_assignments() == expected


def test_malformed_table_is_reported_by_line(cli, group_command, run_group):
    run_group()
    TABLE.write_text("path,face,person\n0-0.png,first,Ann\n")
    assert "line 2" in cli.expect_error(TableError, *group_command, "-o", "out")


def test_output_inside_album_is_rejected(cli, group_command):
    message = cli.expect_error(OutputConflictError, *group_command, "-o", "album/people")
    assert "album/people and album" in message


def test_output_written_by_align_is_rejected(cli, group_command, synthetic_dataset):
    shutil.copytree(synthetic_dataset.val, "aligned")
    assert "kinbase align" in cli.expect_error(OutputConflictError, *group_command, "-o", "aligned")


def test_output_of_another_album_is_rejected_unchanged(cli, run_group, synthetic_dataset):
    run_group()
    original_files = read_output_files()
    flags = ("--model", synthetic_dataset.model_directory, "-o", "out")
    message = cli.expect_error(OutputConflictError, "group", synthetic_dataset.train, *flags)
    assert "--prune" in message
    assert read_output_files() == original_files


def test_user_file_survives_removal_of_its_person(run_group):
    user_file = Path(run_group()["people"][0]["folder"], "mine.txt")
    user_file.write_text("mine")
    edit_assignments(dict.fromkeys(read_assignments(), "All"))
    assert len(run_group()["people"]) == 1
    assert user_file.exists()


@pytest.fixture
def named_album(run_group):
    """One photo `INDEX-0.png` of each person, named `Name INDEX` by a finished rerun."""
    for path in Path("album").glob("*-1.png"):
        path.unlink()
    run_group()
    names = {f"{index}-0.png": f"Name {index}" for index in range(PERSON_COUNT)}
    edit_assignments(names)
    run_group()
    return names


def swap_files(first, second):
    Path(first).rename("swapped")
    Path(second).rename(first)
    Path("swapped").rename(second)


def write_stranger(synthetic_dataset, path, index=0):
    Image.open(sorted(synthetic_dataset.train.rglob("*.jpg"))[2 * index]).save(path)


def test_names_follow_swapped_file_names(run_group, named_album):
    swap_files("album/0-0.png", "album/5-0.png")
    result = run_group()
    assert read_assignments() == named_album | {"0-0.png": "Name 5", "5-0.png": "Name 0"}
    assert [change["kind"] for change in result["changes"]] == ["moved", "moved"]


def test_edit_made_before_a_swap_names_the_original_face(run_group, named_album):
    edit_assignments({"0-0.png": "Ann"})
    swap_files("album/0-0.png", "album/5-0.png")
    run_group()
    assert read_assignments() == named_album | {"0-0.png": "Name 5", "5-0.png": "Ann"}


def test_name_follows_photo_that_is_mirrored_reencoded_and_renamed(run_group, named_album):
    ImageOps.mirror(Image.open("album/3-0.png")).save("album/new.jpg", quality=70)
    Path("album/3-0.png").unlink()
    result = run_group()
    assert read_assignments()["new.jpg"] == "Name 3"
    assert (result["new_faces"], result["stale"]) == (0, [])


def test_replaced_photo_keeps_its_name_apart(run_group, named_album, synthetic_dataset):
    write_stranger(synthetic_dataset, "album/3-0.png")
    for _ in range(2):
        assert run_group()["stale"] == ["3-0.png"]
        assignments = read_assignments()
        assert assignments["3-0.png"] != "Name 3"
        assert assignments["3-0.png (replaced)"] == "Name 3"
        assert len([*Path("out/people/Name 3").iterdir()]) == 1


def test_name_returns_with_its_photo(run_group, named_album):
    Path("album/3-0.png").rename("elsewhere.png")
    assert [change["kind"] for change in run_group()["changes"]] == ["missing"]
    Path("elsewhere.png").rename("album/back.png")
    assert run_group()["stale"] == []
    assert read_assignments()["back.png"] == "Name 3"


def test_crop_of_missing_photo_follows_rename(run_group, named_album):
    Path("album/3-0.png").unlink()
    edit_assignments({"3-0.png": "Ann"})
    run_group()
    assert len([*Path("out/people/Ann").iterdir()]) == 1
    assert not Path("out/people/Name 3").exists()


def test_copy_of_photo_gets_the_same_name(run_group, named_album):
    shutil.copyfile("album/3-0.png", "album/0-copy.png")
    run_group()
    assert read_assignments() == named_album | {"0-copy.png": "Name 3"}


def test_another_album_with_the_same_file_names_is_rejected_unchanged(
    cli, group_command, named_album, synthetic_dataset
):
    for index, name in enumerate(named_album):
        write_stranger(synthetic_dataset, f"album/{name}", index)
    original_files = read_output_files()
    assert "another album" in cli.expect_error(OutputConflictError, *group_command, "-o", "out")
    assert read_output_files() == original_files


def test_names_survive_another_model(cli, named_album, synthetic_dataset):
    cli.get_json("group", "album", "--model", synthetic_dataset.network, "-o", "out")
    assert read_assignments() == named_album


def test_added_row_names_a_new_photo(run_group, named_album, synthetic_dataset):
    write_stranger(synthetic_dataset, "album/new.png")
    write_csv(TABLE, [*read_csv(TABLE), {"path": "new.png", "face": 1, "person": "Ann"}])
    assert run_group()["stale"] == []
    assert read_assignments() == named_album | {"new.png": "Ann"}


def test_copy_saved_after_a_rerun_keeps_new_faces(run_group):
    Path("album/7-0.png").rename("7-0.png")
    run_group()
    open_copy = TABLE.read_bytes()
    Path("7-0.png").rename("album/7-0.png")
    run_group()
    expected = read_assignments() | {"0-0.png": "Ann"}
    TABLE.write_bytes(open_copy)
    edit_assignments({"0-0.png": "Ann"})
    run_group()
    assert read_assignments() == expected


def test_previous_table_undoes_a_prune(run_group, named_album):
    Path("album/3-0.png").rename("3-0.png")
    shutil.copyfile(run_group("--prune")["previous_table"], TABLE)
    Path("3-0.png").rename("album/3-0.png")
    run_group()
    assert read_assignments() == named_album


def test_rerun_prints_its_changes(cli, group_command, named_album):
    edit_assignments({"0-0.png": "Ann"})
    assert "Name 0 to Ann (1)" in cli.get_stdout(*group_command, "-o", "out")


@pytest.mark.parametrize("method", ["FLIP_LEFT_RIGHT", "ROTATE_180"])
def test_names_stay_on_their_faces_in_transposed_couple(sface, detector, method):
    couple = Image.new("RGB", (400, 200))
    couple.paste(Image.fromarray(astronaut()[20:220, 125:325]))
    couple.paste(Image.fromarray(camera()[50:250, 120:320]), (200, 0))
    Path("album").mkdir()
    couple.save("album/couple.jpg")
    options = {"model": sface, "detector": detector, "output": "out"}
    kinbase.group("album", **options)
    left, right = read_csv(TABLE)
    write_csv(TABLE, [left | {"person": "Eileen"}, right | {"person": "Cameraman"}])
    couple.transpose(Image.Transpose[method]).save("album/couple.jpg")
    kinbase.group("album", **options)
    rows = sorted(read_csv(TABLE), key=lambda row: int(row["left"]))
    assert [row["person"] for row in rows] == ["Cameraman", "Eileen"]


@pytest.fixture(scope="module")
def real_album(tmp_path_factory, sface, detector):
    """The result and each row's person, for real photos and an uncalibrated model."""
    root = tmp_path_factory.mktemp("real_album")
    album = root / "album"
    album.mkdir()
    face = astronaut()[20:220, 130:320]
    Image.fromarray(np.hstack([face, face])).save(album / "twins.png")
    Image.fromarray(np.pad(face, ((99, 99), (0, 0), (0, 0)))).save(album / "alone.png")
    Image.fromarray(astronaut()).resize((110, 110)).resize((120, 120)).save(album / "tiny.png")
    (album / "broken.heic").write_bytes(b"half")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINBASE_HOME", str(root / "kinbase-home"))
        result = kinbase.group(album, model=sface, detector=detector, output=root / "out")
    alone, tiny, left_twin, right_twin = (row["person"] for row in read_csv(result["table"]))
    return SimpleNamespace(result=result, alone=alone, tiny=tiny, twins=(left_twin, right_twin))


def test_identical_faces_of_one_photo_are_one_person(real_album):
    assert set(real_album.twins) == {real_album.alone}


def test_low_quality_face_is_unassigned(real_album):
    assert real_album.tiny == ""


def test_damaged_photo_is_reported(real_album):
    assert real_album.result["damaged"] == ["broken.heic"]


def test_uncalibrated_model_suggests_calibration(cli, named_album, synthetic_dataset):
    result = cli.get_json("group", "album", "--model", synthetic_dataset.network, "-o", "out")
    assert "calibrate" in result["note"]
