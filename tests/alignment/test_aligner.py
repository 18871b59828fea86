"""`align` with known landmarks: the output tree, reruns, and protection of the user's files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv
from PIL import Image
from skimage.data import astronaut

from kinbase.alignment import crop_writer
from kinbase.errors import DatasetError, ImageError, OutputConflictError

ALIGN = ("align", "raw", "out", "--landmarks", "raw/landmarks.csv")
LANDMARKS_FILE = Path("raw/landmarks.csv")
MANIFEST_FILE = Path("out/manifest.jsonl")
IMAGE_NAME = "F0021/MID1/P00168_face0.jpg"


@pytest.fixture(autouse=True)
def raw_directory(isolated_environment, synthetic_dataset):
    shutil.copytree(synthetic_dataset.raw / "val", "raw")


@pytest.fixture
def first_run(cli):
    return cli.get_json(*ALIGN)


def read_records():
    lines = MANIFEST_FILE.read_text().splitlines()[1:]
    return {record["path"]: record for record in map(json.loads, lines)}


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def remove_landmarks(path_prefix):
    lines = LANDMARKS_FILE.read_text().splitlines(keepends=True)
    LANDMARKS_FILE.write_text("".join(line for line in lines if not line.startswith(path_prefix)))


def list_family_files(root):
    return {path.relative_to(root) for path in Path(root).glob("F*/**/*.*")}


def test_output_mirrors_source_tree(first_run):
    assert first_run["given"] == 96
    assert list_family_files("out") == list_family_files("raw")
    assert Path("out/F0021/mid.csv").read_bytes() == Path("raw/F0021/mid.csv").read_bytes()
    assert Image.open(f"out/{IMAGE_NAME}").size == (112, 112)


def test_manifest_records_known_landmarks(first_run):
    row = read_csv(LANDMARKS_FILE)[0]
    assert read_records()[row["path"]]["landmarks"][0] == [float(row["x1"]), float(row["y1"])]


def test_rerun_reports_unchanged_images(cli, first_run):
    assert "96 were up to date" in cli.get_stdout(*ALIGN)


def test_rerun_redoes_only_changed_images(cli, first_run):
    changed_name, corrupt_name, deleted_name = sorted(read_records())[:3]
    original_crop = Path("out", changed_name).read_bytes()
    save_image(f"raw/{changed_name}", np.zeros((144, 144, 3), np.uint8))
    Path("out", corrupt_name).write_bytes(b"half")
    Path("raw", deleted_name).unlink()
    remove_landmarks(deleted_name)

    result = cli.get_json(*ALIGN, "--prune")
    assert (result["images"], result["unchanged"]) == (95, 93)
    assert Path("out", changed_name).read_bytes() != original_crop
    assert Image.open(f"out/{corrupt_name}").size == (112, 112)
    assert not Path("out", deleted_name).exists()


@pytest.fixture
def interrupted_run(cli, monkeypatch):
    """A run that was interrupted in the middle of its 41st manifest record."""
    append_records = crop_writer.append_records

    def append_and_interrupt(directory, records):
        append_records(directory, records[:40])
        with MANIFEST_FILE.open("a") as manifest:
            manifest.write('{"path": "F00')
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(crop_writer, "append_records", append_and_interrupt)
        assert cli.run(*ALIGN).exit_code != 0


def test_interrupted_directory_is_rejected(cli, interrupted_run):
    assert "partly aligned" in cli.expect_error(DatasetError, "pairs", "out", "-o", "pairs.csv")


def test_rerun_completes_interrupted_directory(cli, interrupted_run):
    assert cli.get_json(*ALIGN)["unchanged"] == 40
    cli.get_json("pairs", "out", "-o", "pairs.csv")


@pytest.mark.parametrize("line_count", [0, 1, 50])
def test_truncated_manifest_is_rejected(cli, first_run, line_count):
    lines = MANIFEST_FILE.read_text().splitlines(keepends=True)
    MANIFEST_FILE.write_text("".join(lines[:line_count]))
    assert "manifest.jsonl" in cli.expect_error(DatasetError, "pairs", "out", "-o", "pairs.csv")


@pytest.mark.parametrize(
    ("source", "output", "flags"), [("raw", "raw/aligned", ()), ("raw/F0021", "raw", ("--force",))]
)
def test_nested_source_and_output_are_rejected(cli, source, output, flags):
    message = cli.expect_error(OutputConflictError, "align", source, output, *flags)
    assert f"{output} and {source}" in message


def test_foreign_output_directory_requires_force(cli):
    save_image("out/mine.png", astronaut())
    assert "--force" in cli.expect_error(OutputConflictError, *ALIGN)
    cli.get_json(*ALIGN, "--force")
    assert Path("out/mine.png").exists()


def test_output_of_another_source_is_rejected(cli, first_run, synthetic_dataset):
    source = synthetic_dataset.raw / "train"
    arguments = ("align", source, "out", "--landmarks", source / "landmarks.csv")
    assert "--prune" in cli.expect_error(OutputConflictError, *arguments)


def test_another_source_with_shared_file_name_is_rejected(cli, first_run):
    original_crop = Path("out", IMAGE_NAME).read_bytes()
    save_image(f"other/{IMAGE_NAME}", astronaut())
    assert "--prune" in cli.expect_error(OutputConflictError, "align", "other", "out")
    assert Path("out", IMAGE_NAME).read_bytes() == original_crop
    assert len(read_records()) == 96


def test_manifest_path_outside_output_is_not_deleted(cli, first_run):
    shutil.copy(f"out/{IMAGE_NAME}", "mine.jpg")
    record = {**read_records()[IMAGE_NAME], "path": "../mine.jpg"}
    with MANIFEST_FILE.open("a") as manifest:
        print(json.dumps(record), file=manifest)
    cli.get_json(*ALIGN)
    assert Path("mine.jpg").exists()


def test_landmarks_path_outside_source_is_rejected(cli):
    shutil.copy(f"raw/{IMAGE_NAME}", "mine.jpg")
    LANDMARKS_FILE.write_text(LANDMARKS_FILE.read_text().replace(IMAGE_NAME, "../mine.jpg"))
    assert "../mine.jpg" in cli.expect_error(DatasetError, *ALIGN)


def test_unreadable_image_fails_before_any_output(cli):
    image_path = Path("raw", IMAGE_NAME)
    image_path.write_bytes(image_path.read_bytes()[:1500])
    assert IMAGE_NAME in cli.expect_error(ImageError, *ALIGN)
    assert not Path("out").exists()


@pytest.fixture
def deleted_family(first_run):
    shutil.rmtree("raw/F0021")
    remove_landmarks("F0021")


def test_crops_of_missing_sources_are_kept_as_stale(cli, deleted_family):
    Path("raw/F0021").symlink_to("unmounted")
    assert len(cli.get_json(*ALIGN)["stale"]) == 9
    assert len([*Path("out/F0021").rglob("*.*")]) == 9


def test_prune_rejects_source_with_broken_link(cli, deleted_family):
    Path("raw/F0021").symlink_to("unmounted")
    assert "(F0021)" in cli.expect_error(DatasetError, *ALIGN, "--prune")


def test_prune_deletes_stale_files_unless_edited(cli, deleted_family):
    cli.get_json(*ALIGN)
    Path("out/F0021/mid.csv").write_text("corrected")
    assert cli.get_json(*ALIGN, "--prune")["pruned"] == 8
    assert [path.name for path in Path("out/F0021").rglob("*.*")] == ["mid.csv"]


@pytest.fixture
def user_crop_names(cli):
    """Two of the user's files in the output: one where a new crop belongs, and one edited crop."""
    withheld_image = Path("raw", IMAGE_NAME).rename("withheld.jpg")
    all_landmarks = LANDMARKS_FILE.read_text()
    remove_landmarks(IMAGE_NAME)
    cli.get_json(*ALIGN)
    withheld_image.rename(Path("raw", IMAGE_NAME))
    LANDMARKS_FILE.write_text(all_landmarks)
    names = [IMAGE_NAME, max(read_records())]
    for name in names:
        save_image(f"out/{name}", astronaut()[:112, :112])
    return names


def test_reruns_preserve_user_crops(cli, user_crop_names):
    user_content = Path("out", IMAGE_NAME).read_bytes()
    for _ in range(2):
        assert cli.get_json(*ALIGN)["kept"] == user_crop_names
    assert [Path("out", name).read_bytes() for name in user_crop_names] == [user_content] * 2


def test_force_overwrites_user_files(cli, user_crop_names):
    user_content = Path("out", IMAGE_NAME).read_bytes()
    Path("out/F0022/mid.csv").write_text("corrected")
    cli.get_json(*ALIGN)
    assert cli.get_json(*ALIGN, "--force")["kept"] == []
    assert Path("out", IMAGE_NAME).read_bytes() != user_content


def test_relations_files_follow_source_unless_edited(cli, first_run):
    Path("out/F0022/mid.csv").write_text("corrected")
    Path("raw/F0023/mid.csv").write_text("updated")
    Path("raw/F0024/mid.csv").rename("raw/F0024/F0024.csv").write_text("renamed")
    for _ in range(2):
        assert cli.get_json(*ALIGN)["kept"] == ["F0022/mid.csv"]
    contents = [path.read_text() for path in sorted(Path("out").glob("F002[234]/*.csv"))]
    assert contents == ["corrected", "updated", "renamed"]
