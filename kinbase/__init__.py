"""Kinship recognition from faces: one function for each command, imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from kinbase.errors import KinbaseError

if TYPE_CHECKING:
    from kinbase.alignment.settings import Options
    from kinbase.api.albums import group
    from kinbase.api.alignment import align, crop
    from kinbase.api.calibration import calibrate
    from kinbase.api.cross_validation import crossval
    from kinbase.api.datasets import check, pairs
    from kinbase.api.demo import demo
    from kinbase.api.evaluation import evaluate, score
    from kinbase.api.experiment import experiment
    from kinbase.api.explanation import explain
    from kinbase.api.models import download, export, list_models
    from kinbase.api.neighbors import nearest
    from kinbase.api.recognition import Model, embed, load, search, verify
    from kinbase.api.reproduction import reproduce
    from kinbase.api.reviewing import review
    from kinbase.api.submission import submit
    from kinbase.api.training import finetune

_LAZY_EXPORTS = {
    "kinbase.alignment.settings": ("Options",),
    "kinbase.api.albums": ("group",),
    "kinbase.api.alignment": ("align", "crop"),
    "kinbase.api.calibration": ("calibrate",),
    "kinbase.api.cross_validation": ("crossval",),
    "kinbase.api.datasets": ("check", "pairs"),
    "kinbase.api.demo": ("demo",),
    "kinbase.api.evaluation": ("evaluate", "score"),
    "kinbase.api.experiment": ("experiment",),
    "kinbase.api.explanation": ("explain",),
    "kinbase.api.models": ("download", "export", "list_models"),
    "kinbase.api.neighbors": ("nearest",),
    "kinbase.api.recognition": ("Model", "embed", "load", "search", "verify"),
    "kinbase.api.reproduction": ("reproduce",),
    "kinbase.api.reviewing": ("review",),
    "kinbase.api.submission": ("submit",),
    "kinbase.api.training": ("finetune",),
}
__all__ = [
    "KinbaseError",
    "Model",
    "Options",
    "align",
    "calibrate",
    "check",
    "crop",
    "crossval",
    "demo",
    "download",
    "embed",
    "evaluate",
    "experiment",
    "explain",
    "export",
    "finetune",
    "group",
    "list_models",
    "load",
    "nearest",
    "pairs",
    "reproduce",
    "review",
    "score",
    "search",
    "submit",
    "verify",
]


def __getattr__(name: str) -> Any:
    for module_name, exported_names in _LAZY_EXPORTS.items():
        if name in exported_names:
            return getattr(importlib.import_module(module_name), name)
    raise AttributeError(f"module 'kinbase' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
