"""Benchmarks, run from a checkout as `python -m benchmarks`. docs/performance.md describes them."""
