"""A self-contained HTML page of tables, plots and error cases."""

from collections.abc import Sequence
from pathlib import Path

from kinbase.constants import CROP_SIZE
from kinbase.evaluation.error_cases import ErrorCase
from kinbase.evaluation.reporting.plots import Plot
from kinbase.evaluation.reporting.tables import Table
from kinbase.io.images import encode_image, read_image
from kinbase.io.pages import encode_data_uri, write_page


def write_html_report(
    path: Path,
    title: str,
    notes: Sequence[str],
    tables: Sequence[Table],
    plots: Sequence[Plot],
    error_cases: Sequence[ErrorCase] = (),
) -> None:
    """Write the report. It opens with a table and `plots`. Only `error_cases` show faces."""
    write_page(
        path,
        "evaluation/reporting/report.html",
        title=title,
        notes=notes,
        tables=tables,
        plots=[(plot.title, encode_data_uri(plot.render("png"), "png")) for plot in plots],
        error_cases=error_cases,
        encode_thumbnail=_encode_thumbnail,
    )


def _encode_thumbnail(path: Path) -> str:
    """Return a data URI of the image, scaled to the height of an aligned crop."""
    from kinbase.io.opencv import cv2

    image = read_image(path)
    height, width = image.shape[:2]
    thumbnail_size = (max(1, CROP_SIZE * width // height), CROP_SIZE)
    thumbnail = cv2.resize(image, thumbnail_size, interpolation=cv2.INTER_AREA)
    return encode_data_uri(encode_image(thumbnail, ".jpg"), "jpeg")
