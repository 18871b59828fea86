"""Workflows that run a model: calibrate, build an ensemble, embed, verify and search."""
