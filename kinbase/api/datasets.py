"""`check` and `pairs`: inspect a data set, and sample labelled lists from it."""

from pathlib import Path

from kinbase.api.results import CheckResult, PairsResult
from kinbase.api.validation import validate_arguments
from kinbase.constants import MAX_ROWS
from kinbase.data.inspection import DatasetInspector
from kinbase.data.outputs import check_output_paths
from kinbase.data.table_sources import ListLike, to_table_source
from kinbase.data.tree import read_dataset_tree
from kinbase.errors import ArgumentError, format_option
from kinbase.io.atomic import write_atomic
from kinbase.io.paths import PathLike
from kinbase.tracks import Sampling, get_track_class


@validate_arguments
def check(faces: PathLike, *lists: ListLike) -> CheckResult:
    """Summarise a directory of faces and its lists, reading every file.

    Args:
        faces: The directory of images.
        *lists: Lists of any kind, with paths relative to `faces`.

    Returns:
        The number of `images`, `aligned` images, `missed_faces`, `families` and `members`; the
        most common `sizes`; and `relations`, the number of member pairs of each type. For each of
        `lists`, its `path`, `kind`, `rows`, `kin`, `types` and `families`. Also `problems`, which
        would make a command fail, and `notes`, which would not.
    """
    inspector = DatasetInspector(Path(faces))
    directory_summary = inspector.inspect_directory()
    list_summaries = [inspector.inspect_list(to_table_source(table)) for table in lists]
    return {
        **directory_summary,
        "lists": list_summaries,
        "problems": inspector.problems,
        "notes": inspector.notes,
    }


@validate_arguments
def pairs(
    faces: PathLike,
    *,
    output: PathLike,
    count: int = 10_000,
    kin: bool = False,
    track: int | str = 1,
    folds: int | None = None,
    seed: int = 0,
) -> PairsResult:
    """Sample and write a track's labelled lists.

    Args:
        faces: The directory of families.
        output: The CSV to write. Track 3 and "family" write `NAME-probes.csv` and
            `NAME-gallery.csv`.
        count: The number of rows to sample, half of them kin.
        kin: Sample typed blood relatives from `mid.csv`, never two faces of one photo. By default,
            pairs are sampled as in the paper.
        track: 1 for pairs, 2 for triplets, 3 for a search, "family" for family classification.
        folds: Split the families into this many folds. With "family", each fold withholds another
            member of every family instead; the published protocol has 5.
        seed: The random seed.

    Returns:
        `files`, the number of rows in each file written.
    """
    track_class = get_track_class(track)
    if not 2 <= count <= MAX_ROWS:
        raise ArgumentError(
            f"{format_option('count')} must be from 2 to {MAX_ROWS:,}; got {count}."
        )
    tree = read_dataset_tree(Path(faces))
    output_path = Path(output)
    paths = [output_path]
    if len(track_class.lists) > 1:
        paths = [
            output_path.with_name(f"{output_path.stem}-{list_name}.csv")
            for list_name in track_class.lists
        ]
    check_output_paths([*paths], [])

    sampled_lists = track_class.sample(tree, Sampling(count, kin, folds, seed))
    lists_by_path = dict(zip(paths, sampled_lists, strict=True))
    for path, sampled_list in lists_by_path.items():
        write_atomic(path, sampled_list.to_csv())
    return {"files": {str(path): len(rows) for path, rows in lists_by_path.items()}}
