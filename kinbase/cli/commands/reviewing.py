"""`review`."""

from contextlib import suppress

import click

import kinbase
from kinbase.cli import options


@click.command(epilog=options.format_example("kinbase review people"))
@click.argument("directory", type=click.Path())
@click.option("--port", default=0, metavar="N", help="The port.  [default: any free one]")
def review(directory: str, port: int) -> None:
    """Name and correct, in a browser, the people that `group` wrote to DIRECTORY."""
    with kinbase.review(directory, port=port) as server, suppress(KeyboardInterrupt):
        click.echo(server.url)
        click.echo("Open that address. Edits are saved at once; Ctrl+C stops the server.", err=True)
        server.wait()
