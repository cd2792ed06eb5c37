"""What the transforms do to quality, on real data. Run with `python -m benchmarks.studies`."""
