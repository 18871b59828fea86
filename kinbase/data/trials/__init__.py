"""Trial lists, and the predictions and submissions that answer them."""
