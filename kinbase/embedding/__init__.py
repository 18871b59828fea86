"""Face embedding: images in, vectors out, from a network or from a precomputed file."""
