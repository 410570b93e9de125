"""Each case beside its peers. Run them with `python -m benchmarks`."""
