"""The command line. It parses arguments and prints; the heavy imports wait for a command."""
