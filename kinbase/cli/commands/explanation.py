"""The `explain` command."""

from typing import Any

import click

import kinbase
from kinbase.cli import options
from kinbase.cli.output import Result, print_table, report_result


def _print_explain_result(result: Result) -> None:
    rows = [(region, f"{drop:.3f}") for region, drop in result["regions"].items()]
    print_table(("Masked region", "Fall of the score"), rows)
    click.echo(f"The score is {result['score']:.3f}. Wrote {result['output']}.")


@click.command(
    epilog=options.format_example(
        "kinbase explain mother.jpg son.jpg --model models/best -o explanation.png"
    )
)
@click.argument("a", type=click.Path())
@click.argument("b", type=click.Path())
@options.model_option()
@options.output_option("PNG|PDF", help="The picture to write.")
@options.pair_options
@options.inference_options
@report_result(_print_explain_result)
def explain(**arguments: Any) -> Result:
    """Draw which regions of the faces in the photos A and B carry their score."""
    return kinbase.explain(**arguments)
