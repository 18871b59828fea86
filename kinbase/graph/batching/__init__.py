"""Make a graph that was exported for one batch size accept any."""
