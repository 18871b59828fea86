"""The public functions, which `kinbase` exports. Each validates its arguments and delegates."""
