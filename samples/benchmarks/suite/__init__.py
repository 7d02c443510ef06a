"""Measures everkernel beside its peers, and draws the results: `python -m samples.benchmarks.suite --help`."""
