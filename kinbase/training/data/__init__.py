"""Training data: labels, crops, augmentation, and the input of the trained layers."""
