"""Image collections, and the files that describe them: manifests, landmarks and embeddings."""
