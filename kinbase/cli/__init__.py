"""The `kinbase` program. Each command parses its arguments, calls the public API and prints."""

import click

from kinbase.cli.commands.alignment import align
from kinbase.cli.commands.datasets import check, pairs
from kinbase.cli.commands.evaluation import evaluate, score, submit
from kinbase.cli.commands.experiments import crossval, demo, experiment, reproduce
from kinbase.cli.commands.explanation import explain
from kinbase.cli.commands.models import export, models
from kinbase.cli.commands.recognition import embed, group, search, verify
from kinbase.cli.commands.reviewing import review
from kinbase.cli.commands.training import calibrate, finetune
from kinbase.cli.options import format_example
from kinbase.cli.runtime import KinbaseGroup


@click.group(
    cls=KinbaseGroup,
    commands=[
        align,
        calibrate,
        check,
        crossval,
        demo,
        embed,
        evaluate,
        experiment,
        explain,
        export,
        finetune,
        group,
        models,
        pairs,
        reproduce,
        review,
        score,
        search,
        submit,
        verify,
    ],
    epilog=format_example("kinbase demo"),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="kinbase")
def main() -> None:
    """Kinship recognition from faces: from Families In the Wild to RFIW submissions."""
