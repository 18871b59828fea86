"""File input and output: atomic writes, locks, hashes, downloads, images and tables."""
