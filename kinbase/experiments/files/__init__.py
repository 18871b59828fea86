"""Experiment files: their schema, the runs that they plan, their record and their outputs."""
