"""Benchmarks of the way from a few thousand pictures to a model. docs/performance.md has them."""
