"""The commands, grouped by topic as in `kinbase.api`, each with its text output."""
