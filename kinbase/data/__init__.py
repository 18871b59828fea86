"""Data sets, their images and the lists of trials that are run on them."""
