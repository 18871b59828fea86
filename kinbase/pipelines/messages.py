"""The sentences that accompany the results of `verify`, `search` and `group`."""

import shlex
from collections.abc import Sequence

from kinbase.calibration.likelihood_ratios import MIN_FAMILIES
from kinbase.errors import format_truncated_list
from kinbase.models.loading import LoadedModel

RESEMBLANCE_NOTICE = "Resemblance is no proof of kinship, and its absence is no disproof."
_POSITIVES = "relatives"
_NEGATIVES = "similar-looking strangers"


def describe_likelihood_ratio(ratio: float, max_ratio: int) -> str:
    """Explain a likelihood ratio that is capped at `max_ratio` and at its inverse."""
    factor = ratio if ratio >= 1 else 1 / ratio
    if factor < 1.05:  # it would be printed as 1.0
        return f"Scores like this are as common among {_POSITIVES} as among {_NEGATIVES}."
    if factor > max_ratio - 1e-6:
        factor_text = f"at least {max_ratio}"
    else:
        factor_text = f"{factor:.1f}" if factor < 9.95 else f"{factor:.0f}"
    likelier, less_likely = (_POSITIVES, _NEGATIVES) if ratio >= 1 else (_NEGATIVES, _POSITIVES)
    return (
        f"Scores like this are {factor_text} times as common among {likelier} as among "
        f"{less_likely}."
    )


def format_calibration_advice(model: LoadedModel) -> str:
    """Return the instruction that gives `model` thresholds and a cohort."""
    return (
        f"Run `kinbase calibrate --model {shlex.quote(model.name)} --faces DIR --pairs CSV "
        f"-o OUTPUT` on {MIN_FAMILIES} families or more, and use OUTPUT as the model."
    )


def explain_missing_ratios(model: LoadedModel) -> str:
    """Return the note for a result in which `model` gave no likelihood ratio."""
    if model.calibrator:
        return "The calibration had too few people with several photos to give likelihood ratios."
    advice = format_calibration_advice(model)
    return f"The model has no cohort, so it gives no likelihood ratios. {advice}"


def explain_outdated_calibration(model: LoadedModel) -> str | None:
    """Return the note for a model whose verdicts need a new calibration, or else None."""
    if not (model.calibrator and model.calibrator.is_outdated):
        return None
    return (
        "An earlier release calibrated this model. On photos unlike the calibration's, it calls up "
        f"to three times as many strangers kin as stated. {format_calibration_advice(model)}"
    )


def explain_defects(descriptions: Sequence[str], has_usable_faces: bool) -> str | None:
    """Return the note on the faces that `select_usable_faces` described, if there are any."""
    if not descriptions:
        return None
    defects = format_truncated_list(descriptions)
    if has_usable_faces:
        return f"Left out, since {defects}."
    return f"No error rate holds, since {defects}: use a clearer photo."


def join_notes(*notes: str | None) -> str | None:
    """Return the notes that are not None as one, or None if there are none."""
    return " ".join(filter(None, notes)) or None
