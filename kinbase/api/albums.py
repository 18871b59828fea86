"""`group`: cluster the faces of an album into people, and suggest their relatives."""

from typing import Unpack

from kinbase.albums.results import GroupResult
from kinbase.alignment.settings import Options
from kinbase.api.recognition import Model
from kinbase.api.validation import validate_arguments
from kinbase.io.paths import PathLike
from kinbase.models.sources import ModelLike


@validate_arguments
def group(
    album: PathLike,
    *,
    model: ModelLike,
    output: PathLike,
    force: bool = False,
    prune: bool = False,
    xmp: bool = False,
    **options: Unpack[Options],
) -> GroupResult:
    """Detect every face in a directory of photos, and cluster the faces into people.

    Args:
        album: The directory of photos. Named face regions in their XMP are known people.
        model: A registry name, a model directory, a weights file or a PyTorch module.
        output: The directory for `people.csv`, each person's crops and `people.html`. A rerun
            applies the edits in `people.csv`, keeps all other names, and adds new photos.
        force: Write into a directory that is not empty or holds another album, or accept a
            `person` column that seems to be sorted apart from its rows. With `xmp`, replace a name
            in XMP that conflicts with one that you gave.
        prune: Delete the rows and crops of faces that are no longer detected.
        xmp: Write the names as face regions to XMP sidecars. The photos are not changed.
        **options: The detection and compute settings that `kinbase.Options` lists.

    Returns:
        The paths of the `output`, the `table` and the `page`. The number of `photos`, `faces`,
        `new_faces` and `unassigned` faces. The `people`, each with a `name`, a number of `faces`,
        a `folder`, and the most likely `relatives`: each a `person` with a `score` and, from a
        calibrated model, a `likelihood_ratio` and its `meaning`. The photos with `no_face`, the
        `damaged` ones, and the `stale` ones, whose rows match no face. The `sidecars` that were
        written. The `changes` since the last run, each with a `kind`, `path`, `face`, `before` and
        `after`; their `change_summary`; and the path of the `previous_table`. `warnings` on what
        in `people.csv` or XMP was not applied. A `note` on missing ratios, and a `notice`.
    """
    return Model(model, **options).group(album, output=output, force=force, prune=prune, xmp=xmp)
