"""everyrank beside the plain transformers.Trainer. Run it with `python -m benchmarks`."""
