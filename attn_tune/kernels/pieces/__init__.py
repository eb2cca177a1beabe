"""The parts of attention that every family shares, written once and specialized when a kernel is generated."""
