"""A contact sheet: aligned faces with captions, as one self-contained HTML page."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from kinbase.embedding.results import EmbeddedFace, FaceCropReader
from kinbase.io.images import encode_image
from kinbase.io.pages import encode_data_uri, write_page


def write_contact_sheet(
    path: Path, note: str, sections: Mapping[str, Iterable[tuple[EmbeddedFace, str]]]
) -> None:
    """Write the page.

    Args:
        path: The HTML file to write.
        note: The text above the faces.
        sections: Pairs of a face and its caption, by section heading.
    """
    crop_reader = FaceCropReader()

    def encode_crop_uri(face: EmbeddedFace) -> str:
        return encode_data_uri(encode_image(crop_reader.read_crop(face), ".jpg"), "jpeg")

    write_page(
        path,
        "embedding/contact_sheet.html",
        title="Search",
        note=note,
        sections=sections,
        encode_crop_uri=encode_crop_uri,
    )
