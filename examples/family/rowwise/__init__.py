"""A kernel family for CPUs that takes one row and one key at a time. It is short, and slow."""
