"""Results as tables, notes, plots and an HTML report."""
