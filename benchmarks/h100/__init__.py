"""The GPU suite. Run it with `python -m benchmarks.h100`."""
