"""Seeded sampling of trial lists from a data set."""
