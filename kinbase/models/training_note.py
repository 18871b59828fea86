"""The note in a network file that identifies its training faces and holds its disclosure.

The note is delimited text, so it is found in an ONNX or MXNet file without parsing the file.
"""

import base64
import json
import mmap
from dataclasses import dataclass, field, replace
from pathlib import Path

from kinbase.errors import CorruptModelError
from kinbase.graph import Graph
from kinbase.io.paths import memory_map_file
from kinbase.leakage.training_faces import TrainingFaces
from kinbase.models.disclosure import Disclosure

_TRAINING_FACES_DELIMITER = "kinbase-training-faces<"
_DISCLOSURE_DELIMITER = "kinbase-disclosure<"
_END_DELIMITER = ">"
_MXNET_ATTRIBUTE = "__kinbase__"


@dataclass(frozen=True)
class TrainingNote:
    """What a network file keeps of its model directory. Both are empty for a published network."""

    training_faces: TrainingFaces = field(default_factory=TrainingFaces)
    disclosure: Disclosure = field(default_factory=Disclosure)

    def to_text(self) -> str:
        """Return the delimited text, or "" if there are no training faces."""
        if not self.training_faces:
            return ""
        disclosure_text = base64.b64encode(self.disclosure.model_dump_json().encode()).decode()
        return (
            f"{_TRAINING_FACES_DELIMITER}{self.training_faces.to_text()}{_END_DELIMITER}"
            f"{_DISCLOSURE_DELIMITER}{disclosure_text}{_END_DELIMITER}"
        )


def add_note_to_mxnet_symbol(graph: Graph, note: TrainingNote) -> Graph:
    """Return `graph` with the note in its MXNet symbol, replacing any previous note."""
    if not (graph.mxnet_symbol and note.training_faces):
        return graph
    symbol = json.loads(graph.mxnet_symbol)
    for node in symbol["nodes"]:
        node.get("attrs", {}).pop(_MXNET_ATTRIBUTE, None)
    first_node_attributes = symbol["nodes"][0].setdefault("attrs", {})
    first_node_attributes[_MXNET_ATTRIBUTE] = note.to_text()
    return replace(graph, mxnet_symbol=json.dumps(symbol))


def read_training_note(path: Path) -> TrainingNote:
    """Return the note in the network file at `path`; empty if it has none."""
    with memory_map_file(path) as content:
        try:
            faces_text = _find_delimited_text(content, _TRAINING_FACES_DELIMITER)
            if faces_text is None:
                return TrainingNote()
            note = TrainingNote(TrainingFaces.from_text(faces_text))
            if disclosure_text := _find_delimited_text(content, _DISCLOSURE_DELIMITER):
                disclosure = Disclosure.model_validate_json(base64.b64decode(disclosure_text))
                return replace(note, disclosure=disclosure)
        except (ValueError, TypeError, KeyError):
            raise CorruptModelError(f"{path} is truncated or damaged: export it again.") from None
    return note


def _find_delimited_text(content: bytes | mmap.mmap, start_delimiter: str) -> bytes | None:
    start = content.find(start_delimiter.encode())
    if start < 0:
        return None
    return content[start + len(start_delimiter) : content.find(_END_DELIMITER.encode(), start)]
