"""Weights that are stored quantized, and still train."""
