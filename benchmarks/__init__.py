"""Races Roundel against its peers: `python -m benchmarks --help`."""
