"""Self-contained HTML pages, rendered with all variables escaped."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from kinbase.io.atomic import write_atomic


def encode_data_uri(content: bytes, image_format: str) -> str:
    """Return a `data:` URI for an encoded image. `image_format` is a MIME subtype, such as png."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def write_page(path: Path, template: str, **variables: object) -> None:
    """Render a Jinja template to `path`.

    Args:
        path: The HTML file to write.
        template: The template's path relative to the `kinbase` package. It extends `io/page.html`.
        **variables: The template's variables, including `title`.
    """
    loader = PackageLoader("kinbase", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    write_atomic(path, environment.get_template(template).render(**variables))
