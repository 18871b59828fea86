"""`demo`: the whole pipeline, offline, on synthetic faces and a small network."""

import tempfile
from pathlib import Path

from kinbase.api.results import DemoResult
from kinbase.api.validation import validate_arguments
from kinbase.experiments.demo import FAMILY_IDS_BY_SPLIT, SYNTHETIC_DATA_NOTICE, run_demo
from kinbase.io.paths import PathLike


@validate_arguments
def demo(output: PathLike | None = None, *, seed: int = 0, force: bool = False) -> DemoResult:
    """Generate synthetic families, then align, fine-tune and submit, all offline.

    Args:
        output: A directory for the faces, lists, models and submissions. By default they are
            written to a temporary directory and deleted.
        seed: The random seed.
        force: Write into a directory that is not empty.

    Returns:
        `output`; a `notice` that the faces are synthetic; the number of test `families`; and their
        `accuracy`, `map` and `rank5`, `before` and `after` fine-tuning.
    """
    with tempfile.TemporaryDirectory(prefix="kinbase-demo-") as temporary_directory:
        metrics = run_demo(Path(temporary_directory if output is None else output), seed, force)
    return DemoResult(
        output=None if output is None else str(Path(output)),
        notice=SYNTHETIC_DATA_NOTICE,
        families=len(FAMILY_IDS_BY_SPLIT["test"]),
        before=metrics["before"],
        after=metrics["after"],
    )
