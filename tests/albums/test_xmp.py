"""`group` reads and writes MWG face regions. exiftool is the independent reader and writer."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv, write_csv
from PIL import Image, ImageOps
from skimage.data import astronaut, camera

import kinbase

TABLE = Path("out/people.csv")
ORIENTATIONS = range(1, 9)
needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="exiftool is missing")

PACKET = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4"
 xmlns:mwg-rs="http://www.metadataworkinggroup.com/schemas/regions/"
 xmlns:stDim="http://ns.adobe.com/xap/1.0/sType/Dimensions#"
 xmlns:stArea="http://ns.adobe.com/xmp/sType/Area#">
<mwg-rs:Regions rdf:parseType="Resource">
<mwg-rs:AppliedToDimensions stDim:w="{width}" stDim:h="{height}" stDim:unit="pixel"/>
<mwg-rs:RegionList><rdf:Bag>{items}</rdf:Bag></mwg-rs:RegionList>
</mwg-rs:Regions></rdf:Description></rdf:RDF></x:xmpmeta>"""
ITEM = """<rdf:li><rdf:Description mwg-rs:Name="{name}" mwg-rs:Type="{kind}">
<mwg-rs:Area stArea:x="{0}" stArea:y="{1}" stArea:w="{2}" stArea:h="{3}"/>
</rdf:Description></rdf:li>"""
CENTER_AREA = (0.5, 0.5, 0.7, 0.8)


def format_packet(name, area=CENTER_AREA, kind="Face", size=(112, 112), other_items=""):
    """Return a packet with one region, in the syntax that Lightroom and digiKam use."""
    items = other_items + ITEM.format(*area, name=name, kind=kind)
    return PACKET.format(items=items, width=size[0], height=size[1])


def write_sidecar(path, *arguments, **options):
    Path("album", path).write_text(format_packet(*arguments, **options), encoding="utf-8")


def embed_packet(path, name):
    image = Image.open(Path("album", path))
    image.save(image.filename, quality=95, xmp=format_packet(name).encode())


def run_exiftool(*arguments):
    command = ["exiftool", "-q", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout


def read_tags(*paths):
    return json.loads(run_exiftool("-json", "-struct", "-n", "-XMP:all", *paths))


def read_people():
    return {row["path"]: row["person"] for row in read_csv(TABLE)}


def edit_people(people_by_path):
    rows = read_csv(TABLE)
    write_csv(
        TABLE, [row | {"person": people_by_path.get(row["path"], row["person"])} for row in rows]
    )


def read_album_files():
    return {path.name: path.read_bytes() for path in Path("album").iterdir()}


@pytest.fixture
def run_group(synthetic_dataset):
    """Runs `group` on two aligned photos of each of two people: a0, a1, b0 and b1.jpg."""
    Path("album").mkdir()
    for person, family in (("a", "F0021"), ("b", "F0022")):
        face = np.array(Image.open(min((synthetic_dataset.val / family).rglob("*.jpg"))))
        for shot in range(2):
            Image.fromarray(np.roll(face, shot, 0)).save(f"album/{person}{shot}.jpg", quality=95)
    model = kinbase.load(synthetic_dataset.model_directory)
    return lambda **options: model.group("album", output="out", **options)


@pytest.mark.parametrize("sidecar", ["a0.jpg.xmp", "a0.xmp", "a0.XMP"])
def test_sidecar_names_the_whole_person(run_group, sidecar):
    write_sidecar(sidecar, " Zoe\u0308  Li")
    run_group()
    assert [*read_people().values()] == ["Zoë Li", "Zoë Li", "person-0001", "person-0001"]


def test_sidecar_has_precedence_over_embedded_name(run_group):
    embed_packet("a0.jpg", "Old")
    embed_packet("b0.jpg", "Bo")
    write_sidecar("a0.jpg.xmp", "Ann")
    run_group()
    assert [*read_people().values()] == ["Ann", "Ann", "Bo", "Bo"]


@pytest.mark.parametrize("photo", ["a0.jpg", "new.jpg"])
def test_later_name_extends_to_unnamed_person(run_group, photo):
    run_group()
    Image.open("album/a0.jpg").save(f"album/{photo}", quality=90)
    write_sidecar(f"{photo}.xmp", "Ann")
    run_group()
    assert read_people()[photo] == read_people()["a1.jpg"] == "Ann"


@pytest.mark.parametrize(
    "options",
    [{"name": "Person 3"}, {"name": "Unknown"}, {"name": ""}, {"name": "Rex", "kind": "Pet"}],
)
def test_placeholder_or_pet_is_not_a_known_person(run_group, options):
    write_sidecar("a0.jpg.xmp", **options)
    assert run_group()["warnings"] == []
    assert read_people()["a0.jpg"].startswith("person-000")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"area": (0.1, 0.1, 0.1, 0.1)}, "no face was detected"),
        ({"area": ("nan", "1e308", "x", "1e308")}, "no face was detected"),
        ({"size": (300, 200)}, "another shape"),
    ],
)
def test_region_that_fits_no_face_is_reported(run_group, options, expected):
    write_sidecar("a0.jpg.xmp", "Ann", **options)
    [warning] = run_group()["warnings"]
    assert expected in warning
    assert "Ann" not in read_people().values()


def test_sidecar_of_two_images_names_neither(run_group):
    Image.open("album/b0.jpg").save("album/a0.png")
    write_sidecar("a0.xmp", "Ann")
    assert "a0.xmp" in run_group()["warnings"][0]
    assert "Ann" not in read_people().values()


def test_nothing_is_written_without_the_option(run_group):
    write_sidecar("a0.jpg.xmp", "Ann")
    original_files = read_album_files()
    assert run_group()["sidecars"] == []
    assert read_album_files() == original_files


def test_only_named_people_get_sidecars(cli, run_group, synthetic_dataset):
    original_files = read_album_files()
    run_group()
    edit_people({"a0.jpg": "Ann", "a1.jpg": "Ann", "b0.jpg": "Person 3"})
    flags = ("--model", synthetic_dataset.model_directory, "-o", "out", "--xmp")
    assert "Wrote 2 XMP sidecars" in cli.get_stdout("group", "album", *flags)
    assert read_album_files().keys() - original_files.keys() == {"a0.jpg.xmp", "a1.jpg.xmp"}
    assert original_files.items() <= read_album_files().items()
    assert run_group(xmp=True)["sidecars"] == []


@pytest.mark.parametrize("xmp", [False, True])
def test_old_xmp_name_does_not_revert_an_edit(run_group, xmp):
    embed_packet("a0.jpg", "Old")
    run_group()
    edit_people({"a0.jpg": "Ann", "a1.jpg": "Ann"})
    assert run_group(xmp=xmp)["warnings"] == []
    Path("album/a0.jpg.xmp").unlink(missing_ok=True)
    run_group()
    write_sidecar("a0.xmp", "Old")  # a photo manager copies the embedded packet
    run_group()
    assert read_people()["a0.jpg"] == "Ann"


@pytest.fixture
def exported_album(run_group):
    """The user named a0.jpg and a1.jpg Ann, and both have sidecars."""
    run_group()
    edit_people({"a0.jpg": "Ann", "a1.jpg": "Ann"})
    run_group(xmp=True)


def test_old_kinbase_name_does_not_revert_an_edit_in_xmp(run_group, exported_album):
    write_sidecar("a0.jpg.xmp", "Beth")
    assert run_group(xmp=True)["sidecars"] == []
    assert [*read_people().values()][:2] == ["Beth", "Ann"]


def test_sidecar_does_not_hide_a_later_embedded_name(run_group, exported_album):
    embed_packet("a0.jpg", "Beth")
    run_group(xmp=True)
    assert read_people()["a0.jpg"] == "Beth"
    assert b"Beth" in read_album_files()["a0.jpg.xmp"]


def test_region_removed_in_xmp_is_not_written_again(run_group, exported_album):
    Path("album/a0.jpg.xmp").write_text(PACKET.format(items="", width=112, height=112))
    assert run_group(xmp=True)["sidecars"] == []
    assert [*read_people().values()][:2] == ["", "Ann"]


def test_face_that_loses_its_name_loses_its_region(run_group, exported_album):
    edit_people({"a0.jpg": "person-0009"})
    run_group(xmp=True)
    assert b"rdf:li" not in read_album_files()["a0.jpg.xmp"]
    run_group(xmp=True)
    assert read_people()["a0.jpg"] == "person-0009"


def test_rename_in_xmp_includes_the_faces_that_joined_by_clustering(run_group):
    for name in ("Anna", "Ann"):
        write_sidecar("a0.jpg.xmp", name)
        run_group()
    assert read_people()["a1.jpg"] == "Ann"


@pytest.fixture
def conflicting_album(run_group, exported_album):
    """a0.jpg is Beth in its sidecar, and Cat in the table."""
    write_sidecar("a0.jpg.xmp", "Beth")
    edit_people({"a0.jpg": "Cat"})


def test_name_changed_on_both_sides_stays_on_both(run_group, conflicting_album):
    for _ in range(2):
        result = run_group(xmp=True)
        assert "'Beth', not 'Cat'" in result["warnings"][0]
        assert (result["sidecars"], read_people()["a0.jpg"]) == ([], "Cat")


def test_force_resolves_a_conflict_for_the_table(run_group, conflicting_album):
    run_group(xmp=True, force=True)
    assert b"Cat" in read_album_files()["a0.jpg.xmp"]
    assert run_group()["warnings"] == []


@pytest.mark.parametrize(
    "content",
    [
        format_packet("Ann")[:300],
        "<html/>",
        '<!DOCTYPE x [<!ENTITY name "Eve">]>' + format_packet("&name;"),
        '<!DOCTYPE x [<!ENTITY e0 "x">'
        + "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
        + "]>"
        + format_packet("&e10;"),
        "<a>" * 5000 + "</a>" * 5000,
    ],
    ids=["truncated", "not XMP", "entity", "entity expansion", "deep nesting"],
)
def test_unreadable_sidecar_is_reported_and_kept(run_group, content):
    Path("album/a0.jpg.xmp").write_text(content)
    write_sidecar("a1.jpg.xmp", "Ann")
    [warning] = run_group(xmp=True)["warnings"]
    assert "a0.jpg.xmp" in warning
    assert read_album_files()["a0.jpg.xmp"] == content.encode()


def test_sidecar_shared_with_a_raw_file_is_not_changed(run_group):
    Path("album/a0.cr2").write_bytes(b"raw")
    write_sidecar("a0.xmp", "Old")
    run_group()
    edit_people({"a0.jpg": "Ann"})
    run_group(xmp=True)
    assert b"Old" in read_album_files()["a0.xmp"]
    assert b"Ann" in read_album_files()["a0.jpg.xmp"]


@needs_exiftool
@pytest.mark.parametrize("source", ["a0.xmp", "a0.jpg"])
def test_sidecar_keeps_every_other_tag_and_region(run_group, source):
    pet = ITEM.format(0.1, 0.1, 0.1, 0.1, name="Rex", kind="Pet")
    write_sidecar("a0.xmp", "Old", other_items=pet)
    microsoft_regions = "-RegionInfoMP={Regions=[{PersonDisplayName=Old}]}"
    run_exiftool("-overwrite_original", "-Subject=Köln", microsoft_regions, "album/a0.xmp")
    if source == "a0.jpg":
        Image.open("album/a0.jpg").save("album/a0.jpg", xmp=Path("album/a0.xmp").read_bytes())
        Path("album/a0.xmp").unlink()
    [original_tags] = read_tags(f"album/{source}")
    run_group()
    edit_people({"a0.jpg": "<Ann & 李>"})
    [tags] = read_tags(min(run_group(xmp=True)["sidecars"]))
    expected = json.loads(json.dumps(original_tags).replace("Old", "<Ann & 李>"))
    assert tags == expected | {"SourceFile": tags["SourceFile"]}


def test_named_region_precedes_unnamed_ones(run_group):
    """digiKam stops at the first region without a name."""
    write_sidecar("a0.jpg.xmp", "", area=(0.1, 0.1, 0.1, 0.1), kind="Focus")
    write_sidecar("a1.jpg.xmp", "Ann")
    run_group(xmp=True)
    content = read_album_files()["a0.jpg.xmp"]
    assert content.index(b"Ann") < content.index(b"Focus")


# Real faces, in every orientation.
HEAD_BOXES = {"Eileen": (45, 40, 155, 165), "Cameraman": (280, 40, 360, 150)}


def create_couple():
    couple = Image.new("RGB", (400, 280))
    couple.paste(Image.fromarray(astronaut()[20:220, 125:325]))
    couple.paste(Image.fromarray(camera()[50:250, 120:320]), (200, 0))
    return couple


def undo_orientation(image, orientation):
    """Return the pixels that a file with `orientation` stores for the upright `image`."""
    image = image.copy()
    image.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    return ImageOps.exif_transpose(image)


def compute_stored_area(box, orientation):
    """Return the MWG area of an upright `box`, by transposing a mask of it."""
    mask = Image.new("L", create_couple().size)
    mask.paste(255, box)
    mask = undo_orientation(mask, orientation)
    top_left, bottom_right = np.reshape(mask.getbbox(), (2, 2)) / mask.size
    return [*(top_left + bottom_right) / 2, *(bottom_right - top_left)]


@pytest.fixture
def group_couples(sface, detector):
    Path("album").mkdir()
    return lambda **options: kinbase.group(
        "album", model=sface, detector=detector, output="out", **options
    )


def write_couple(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    undo_orientation(create_couple(), orientation).save(path, exif=exif.tobytes())


def read_names_from_left(path):
    rows = [row for row in read_csv(TABLE) if row["path"] == Path(path).name]
    return [row["person"] for row in sorted(rows, key=lambda row: int(row["left"]))]


@needs_exiftool
def test_regions_from_exiftool_are_read_in_every_orientation(group_couples):
    cases = [(orientation, ".jpg", "") for orientation in ORIENTATIONS]
    cases += [(orientation, ".jpeg", ".xmp") for orientation in ORIENTATIONS]
    cases += [(6, suffix, "") for suffix in (".png", ".webp", ".tif", ".avif")]
    commands = []
    for index, (orientation, suffix, sidecar_suffix) in enumerate(cases):
        path = f"album/{index}{suffix}"
        write_couple(path, orientation)
        regions = [
            "{{Type=Face,Name={} {},Area={{X={},Y={},W={},H={},Unit=normalized}}}}".format(
                name, index, *compute_stored_area(box, orientation)
            )
            for name, box in HEAD_BOXES.items()
        ]
        width, height = undo_orientation(create_couple(), orientation).size
        dimensions = f"AppliedToDimensions={{W={width},H={height},Unit=pixel}}"
        region_info = f"-RegionInfo={{{dimensions},RegionList=[{','.join(regions)}]}}"
        commands += [region_info, "-overwrite_original", path + sidecar_suffix, "-execute"]
    run_exiftool(*commands[:-1])
    assert group_couples()["warnings"] == []
    for index, (_, suffix, _) in enumerate(cases):
        assert read_names_from_left(f"{index}{suffix}") == [
            f"{name} {index}" for name in HEAD_BOXES
        ]


@needs_exiftool
def test_exiftool_reads_written_regions_in_every_orientation(group_couples):
    import pillow_heif

    pillow_heif.register_heif_opener()
    orientations = {f"{orientation}.jpg": orientation for orientation in ORIENTATIONS}
    orientations |= {f"other.{suffix}": 6 for suffix in ("png", "webp", "tif", "avif", "heic")}
    for path, orientation in orientations.items():
        write_couple(f"album/{path}", orientation)
    group_couples()
    rows = [
        row | {"person": "Eileen" if int(row["left"]) < 200 else "Cameraman"}
        for row in read_csv(TABLE)
    ]
    write_csv(TABLE, rows)
    sidecars = group_couples(xmp=True)["sidecars"]
    region_infos = {
        Path(tags["SourceFile"]).stem: tags["RegionInfo"] for tags in read_tags(*sidecars)
    }
    assert len(rows) == 2 * len(orientations)
    for row in rows:
        orientation = orientations[row["path"]]
        info = region_infos[row["path"]]
        width, height = undo_orientation(create_couple(), orientation).size
        assert info["AppliedToDimensions"] == {"W": width, "H": height, "Unit": "pixel"}
        [area] = [
            region["Area"] for region in info["RegionList"] if region["Name"] == row["person"]
        ]
        box = tuple(int(row[edge]) for edge in ("left", "top", "right", "bottom"))
        expected = compute_stored_area(box, orientation)
        assert [area[field] for field in "XYWH"] == pytest.approx(expected, abs=1e-5)


def test_regions_in_upright_coordinates_are_read(group_couples):
    write_couple("album/couple.jpg", 6)
    area = compute_stored_area(HEAD_BOXES["Eileen"], 1)
    write_sidecar("couple.xmp", "Eileen", area, size=create_couple().size)
    group_couples()
    assert read_names_from_left("couple.jpg") == ["Eileen", "person-0001"]


def test_outdated_sidecar_does_not_swap_names_in_mirrored_photo(group_couples):
    write_couple("album/couple.jpg", 1)
    left_item = ITEM.format(0.25, 0.35, 0.35, 0.45, name="Eileen", kind="Face")
    area = (0.75, 0.35, 0.35, 0.45)
    write_sidecar("couple.xmp", "Cameraman", area, size=(400, 280), other_items=left_item)
    group_couples()
    ImageOps.mirror(create_couple()).save("album/couple.jpg")
    group_couples()
    assert read_names_from_left("couple.jpg") == ["Cameraman", "Eileen"]
