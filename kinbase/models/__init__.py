"""Resolve, download, load and store models, and migrate what earlier releases stored."""
