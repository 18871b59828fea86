"""Metrics with confidence intervals, from scores and labelled lists."""
