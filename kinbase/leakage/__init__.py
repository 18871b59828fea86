"""Checks that evaluation and calibration data do not overlap a model's training data."""
