"""The `models` and `export` commands."""

from typing import Any

import click

import kinbase
from kinbase.cli import options
from kinbase.cli.output import Result, print_table, report_result


def _format_location(model: Result) -> str:
    return model["path"] or ("no" if model["downloadable"] else "no (by hand only)")


def _print_models_result(result: Result) -> None:
    if "path" in result:
        click.echo(result["path"])
        return
    rows = [
        (model["name"], model["role"], model["megabytes"], model["terms"], _format_location(model))
        for model in result["models"]
    ]
    print_table(("Name", "Role", "MB", "Terms", "On disk"), rows)


@click.command(epilog=options.format_example("kinbase models download sface"))
@click.argument("action", type=click.Choice(["list", "download"]), default="list")
@click.argument("name", required=False)
@report_result(_print_models_result)
def models(action: str, name: str | None = None) -> Result:
    """List the published models, or download one by NAME."""
    if action == "download" and name:
        return {"path": str(kinbase.download(name))}
    if action == "list" and not name:
        return {"models": kinbase.list_models()}
    raise click.UsageError("Write `kinbase models` or `kinbase models download NAME`.")


def _print_export_result(result: Result) -> None:
    click.echo(f"Wrote {' and '.join(result['files'])}; input scaling {result['input_scaling']}.")


@click.command(epilog=options.format_example("kinbase export models/best -o best.onnx"))
@click.argument("model")
@click.option("--format", type=click.Choice(["onnx", "mxnet"]), help="[default: onnx]")
@options.output_option("PATH", help="An .onnx file or an MXNet prefix.")
@options.input_scaling_option()
@report_result(_print_export_result)
def export(**arguments: Any) -> Result:
    """Write MODEL as ONNX or as an MXNet checkpoint."""
    return kinbase.export(**arguments)
