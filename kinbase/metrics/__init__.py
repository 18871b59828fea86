"""ROC curves, average precision and the bootstrap, on arrays of scores and labels."""
