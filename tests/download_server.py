"""A local HTTP server with range requests and scripted faults, for download tests."""

import functools
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RETRY_AFTER_SECONDS = 6


@dataclass(frozen=True)
class ShiftedRange:
    """A fault: the response starts `byte_count` bytes after the requested offset."""

    byte_count: int


class RangeRequestHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        self.server.request_headers.append(self.headers)
        path = Path(self.translate_path(self.path))
        if fault == "disconnect":
            return
        if fault == "rate-limit":
            self.send_response(429)
            self.send_header("Retry-After", RETRY_AFTER_SECONDS)
            self.end_headers()
        elif isinstance(fault, int):
            self.send_error(fault)
        elif not path.is_file():
            self.send_error(404)
        else:
            self.send_range(path.read_bytes(), fault)

    def send_range(self, content, fault):
        start = parse_range_start(self.headers)
        if isinstance(fault, ShiftedRange):
            start += fault.byte_count
        body = content[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(body))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "truncate" else body)

    def log_message(self, *_):
        pass


class DownloadServer(ThreadingHTTPServer):
    """Serves `directory` on a free loopback port.

    Attributes:
        faults: One fault for each coming request: an HTTP status, "truncate" (half of the body),
            "disconnect" (no response), "rate-limit" or a `ShiftedRange`.
        request_headers: The headers of each request so far.
    """

    def __init__(self, directory):
        handler = functools.partial(RangeRequestHandler, directory=directory)
        super().__init__(("127.0.0.1", 0), handler)
        self.directory = directory
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults = []
        self.request_headers = []

    def stop(self):
        self.shutdown()
        self.server_close()


@contextmanager
def serve_directory(directory):
    server = DownloadServer(directory)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.stop()


def parse_range_start(headers):
    return int(headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
