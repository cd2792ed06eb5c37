"""The quality of 4-bit models, beside the peers. Run with `python -m benchmarks.four_bit`."""
