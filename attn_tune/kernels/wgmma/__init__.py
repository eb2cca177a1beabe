"""Attention on Hopper: TMA loads, warpgroup products, and warps that each have one job."""
