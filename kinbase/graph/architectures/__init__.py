"""Build the graphs of known architectures from weights that come without one."""
