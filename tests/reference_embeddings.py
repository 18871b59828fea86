"""Embeddings and scores that are computed with Pillow and ONNX Runtime, without kinbase."""

import numpy as np
import onnxruntime
from helpers import l2_normalize, to_nchw
from PIL import Image


def compute_reference_embeddings(network_path, root):
    """Return the embedding of each aligned JPEG below `root`, by its relative path."""
    paths = sorted(root.rglob("*.jpg"))
    pixels = to_nchw(np.stack([np.array(Image.open(path)) for path in paths]))
    [embeddings] = onnxruntime.InferenceSession(network_path).run(None, {"data": pixels})
    relative_paths = [path.relative_to(root).as_posix() for path in paths]
    return dict(zip(relative_paths, embeddings, strict=True))


def compute_reference_cosines(embeddings, rows, first_column="p1", second_column="p2"):
    """Return the cosine similarity between the images in two columns of each of `rows`."""
    cosines = []
    for row in rows:
        first = l2_normalize(embeddings[row[first_column]])
        second = l2_normalize(embeddings[row[second_column]])
        cosines.append(first @ second)
    return np.array(cosines)
