"""The shipped recipes, installed as the package `kinbase.configs`."""
