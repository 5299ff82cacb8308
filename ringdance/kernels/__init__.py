"""Faster float32 layers for CPUs, in C++ that is compiled on first use."""
