"""Attention on CUDA cores: decode as matrix-vector products, and a prefill that serves every spec."""
