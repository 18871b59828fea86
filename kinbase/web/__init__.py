"""The page of `review`, and the loopback server behind it."""
