"""Attention on tensor cores through mma.sync, for sm_80 and later."""
