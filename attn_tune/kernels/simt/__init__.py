"""Attention on the ordinary cores of any GPU: decode as matrix-vector products, and a prefill for every spec."""
