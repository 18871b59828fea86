"""The verdicts on the paper's claims."""

import numpy as np
import pytest

from kinbase.experiments.reproduction.claims import evaluate_claim
from kinbase.metrics.bootstrap import BootstrapEstimates


def make_auc_estimates(auc, half_range):
    replicates = auc + np.linspace(-half_range, half_range, 201)
    return BootstrapEstimates({("auc",): auc}, {("auc",): replicates}, {("auc",): 100})


@pytest.mark.parametrize(
    ("gain", "expected_verdict"), [(0.2, "held"), (0.05, "not shown"), (-0.2, "failed")]
)
def test_verdict_depends_on_whole_interval(gain, expected_verdict):
    candidate = make_auc_estimates(0.5 + gain, 0.3)
    baseline = make_auc_estimates(0.5, 0.2)
    claim = evaluate_claim("A beats B", candidate, baseline, "auc", "AUC")
    assert claim["verdict"] == expected_verdict
    assert claim["interval"] == pytest.approx([gain - 0.095, gain + 0.095])
