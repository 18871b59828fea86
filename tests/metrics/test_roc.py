"""ROC curves, against scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from kinbase.metrics.roc import RocCurve

RNG = np.random.default_rng(0)
LABELS = RNG.integers(2, size=2000)
SCORES = (RNG.normal(size=2000) + LABELS).round(2)  # with ties


def test_auc_equals_scikit_learn():
    assert RocCurve(SCORES, LABELS).compute_auc() == pytest.approx(roc_auc_score(LABELS, SCORES))
