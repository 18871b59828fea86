"""Scorers, ranking, clustering and projections, on arrays of embeddings."""
