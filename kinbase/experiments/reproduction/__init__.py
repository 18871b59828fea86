"""The reproduction of Shadrikov (2020): its ROC figure and its two tables."""
