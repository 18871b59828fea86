"""Thresholds, likelihood ratios and the same-person test, on arrays of scores and embeddings."""
