"""Test the paper's claims by confidence intervals of paired differences."""

from typing import Literal, TypedDict

from kinbase.metrics.bootstrap import BootstrapEstimates

Verdict = Literal["held", "not shown", "failed"]


class Claim(TypedDict):
    """One claim of the paper, with the evidence from this run."""

    claim: str
    figure: str
    difference: float
    interval: list[float]  # empty if the sample is too small for one
    verdict: Verdict
    sentence: str


def evaluate_claim(
    statement: str,
    candidate: BootstrapEstimates,
    baseline: BootstrapEstimates,
    metric: str,
    metric_label: str,
) -> Claim:
    """Test the claim that `candidate` has a higher `metric` than `baseline`.

    It held if the whole 95% interval of the difference is above 0, and failed if it is below.

    Args:
        statement: The claim as text.
        candidate: The estimates of the system that is claimed to be better.
        baseline: The other system's estimates, from the same resamples.
        metric: A result key, such as "auc".
        metric_label: Where the paper reports that metric, such as "Table II's mAP".
    """
    paired_difference = candidate.subtract(baseline)
    difference = paired_difference.values[(metric,)]
    interval = paired_difference.compute_interval((metric,)) or []
    verdict: Verdict = "not shown"
    evidence = f"{metric_label} {difference:+.4f}"
    if interval:
        low, high = interval
        evidence += f" [{low:+.4f}, {high:+.4f}]"
        if low > 0:
            verdict = "held"
        elif high < 0:
            verdict = "failed"
    return Claim(
        claim=statement,
        figure=metric_label,
        difference=float(difference),
        interval=interval,
        verdict=verdict,
        sentence=f"{verdict.capitalize()}: {statement} ({evidence}).",
    )
