"""Workflows that train and evaluate: cross-validation, the reproduction and the demo."""
