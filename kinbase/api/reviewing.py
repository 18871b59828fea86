"""`review`: correct the result of `group` in a browser."""

from pathlib import Path

from kinbase.api.validation import validate_arguments
from kinbase.errors import ArgumentError, format_option
from kinbase.io.paths import PathLike
from kinbase.web.server import ReviewServer

MAX_PORT = 65535


@validate_arguments
def review(directory: PathLike, *, port: int = 0) -> ReviewServer:
    """Start serving a page on which the people of an album are named and corrected.

    Args:
        directory: The output directory of `group`.
        port: The TCP port on 127.0.0.1. By default, any free one.

    Returns:
        The running server, which is a context manager. Open its `url` in a browser. `wait()`
        blocks until Ctrl+C, and `close()` stops it.
    """
    if not 0 <= port <= MAX_PORT:
        raise ArgumentError(f"{format_option('port')} must be from 0 to {MAX_PORT}; got {port}.")
    return ReviewServer(Path(directory), port)
