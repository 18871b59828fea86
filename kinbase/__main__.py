"""Run the command line as `python -m kinbase`."""

from kinbase.cli import main

main(prog_name="kinbase")
