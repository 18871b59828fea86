"""A user's table of five facial landmarks for each image: `path,x1,y1,…,x5,y5`."""

import numpy as np

from kinbase.data.columns import parse_finite_float, parse_table, require_columns
from kinbase.data.table_sources import TableSource, read_source_rows
from kinbase.errors import TableError

COORDINATE_COLUMNS = [f"{axis}{point}" for point in range(1, 6) for axis in "xy"]
_MIN_EXTENT_PIXELS = 2  # rejects coordinates that are normalised to [0, 1]


def read_landmarks(source: TableSource) -> dict[str, np.ndarray]:
    """Return each image's eyes, nose tip and mouth corners as (x, y) pixels, of shape (5, 2)."""
    header = ["path", *COORDINATE_COLUMNS]
    rows = read_source_rows(source)
    table = parse_table(source, rows, require_columns(*header), ",".join(header))
    columns = [
        table.parse_column(name, parse_finite_float, "a number") for name in COORDINATE_COLUMNS
    ]
    all_landmarks = np.array(columns).T.reshape(-1, 5, 2)
    paths = table.parse_paths("path")
    landmarks_by_path: dict[str, np.ndarray] = {}
    for row, path, landmarks in zip(table.rows, paths, all_landmarks, strict=True):
        if path in landmarks_by_path:
            raise TableError(f"{source}, line {row.line}: {path} is listed twice.")
        if np.ptp(landmarks, axis=0).max() < _MIN_EXTENT_PIXELS:
            raise TableError(
                f"{source}, line {row.line}: the points coincide; give them in pixels."
            )
        landmarks_by_path[path] = landmarks
    return landmarks_by_path
