"""Runs the command, as `python -m latentgym`."""

from latentgym.cli.app import main

main()
