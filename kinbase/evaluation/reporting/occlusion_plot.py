"""The figure of `explain`: two faces, each beside its occlusion map."""

import numpy as np
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from kinbase.evaluation.reporting.plots import Plot

_MAX_OPACITY = 0.8


def plot_occlusion_maps(crops: np.ndarray, maps: np.ndarray, title: str) -> Plot:
    """Plot `crops` (2, H, W, 3), and over a grey copy of each its map in `maps` (2, H, W)."""
    figure = Figure(figsize=(8, 3.1), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    panels = figure.subplots(1, 4, subplot_kw={"xticks": [], "yticks": []})
    limit = max(float(np.abs(maps).max()), 1e-6)
    for crop, drops, (photo_axes, map_axes) in zip(
        crops, maps, (panels[:2], panels[:1:-1]), strict=True
    ):
        photo_axes.imshow(crop)
        map_axes.imshow(crop.mean(2), cmap="gray")
        opacity = _MAX_OPACITY * np.sqrt(np.abs(drops) / limit)
        image = map_axes.imshow(drops, cmap="RdBu_r", norm=CenteredNorm(0, limit), alpha=opacity)
    figure.colorbar(
        image,
        ax=panels,
        location="bottom",
        shrink=0.6,
        aspect=40,
        label="Fall of the score when the region is covered",
    )
    return Plot("explanation", title, figure)
