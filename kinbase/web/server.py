"""Serve the review page on the loopback interface, in background threads."""

import secrets
import socket
import threading
from pathlib import Path
from typing import Self, override

from werkzeug.serving import WSGIRequestHandler, make_server

from kinbase.albums.review_session import ReviewSession
from kinbase.errors import ArgumentError, format_option
from kinbase.progress import logger
from kinbase.web.application import create_application

_HOST = "127.0.0.1"
_TABLE_SYNC_INTERVAL_SECONDS = 2
_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.05


class _QuietRequestHandler(WSGIRequestHandler):
    @override
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Log nothing, since every path contains the token."""


class ReviewServer:
    """A running server. Use it in a `with` block, or call `close`.

    Args:
        directory: The output directory of `group`.
        port: The TCP port, or 0 for any free one.

    Attributes:
        url: The page's address. Whoever has it, on this machine, can see and edit the album.
    """

    def __init__(self, directory: Path, port: int) -> None:
        self._session = ReviewSession(directory)
        token = secrets.token_hex(16)
        application = create_application(self._session, token)
        try:
            listener = socket.create_server((_HOST, port))
        except OSError as error:
            raise ArgumentError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another, or leave out "
                f"{format_option('port')}."
            ) from None
        with listener:
            self._server = make_server(
                _HOST,
                port,
                application,
                threaded=True,
                request_handler=_QuietRequestHandler,
                fd=listener.fileno(),
            )
        self.url = f"http://{_HOST}:{self._server.port}/{token}/"
        self._closed = threading.Event()
        self._sync_thread = threading.Thread(target=self._sync_table_until_closed, daemon=True)
        self._sync_thread.start()
        threading.Thread(
            target=self._server.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_SECONDS,), daemon=True
        ).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self) -> None:
        """Block until another thread calls `close`, or until Ctrl+C raises KeyboardInterrupt."""
        while not self._closed.wait(1):  # on Windows, Ctrl+C does not interrupt an endless wait
            pass

    def close(self) -> None:
        """Stop serving, and bring `people.csv` up to date."""
        self._closed.set()
        self._server.shutdown()
        self._sync_thread.join()
        self._session.sync_table()
        for warning in self._session.warnings:
            logger.warning("%s", warning)

    def _sync_table_until_closed(self) -> None:
        while not self._closed.wait(_TABLE_SYNC_INTERVAL_SECONDS):
            self._session.sync_table()
