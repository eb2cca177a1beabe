"""Attention on the vector units and threads of a CPU."""
