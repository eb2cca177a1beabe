"""Adapters from a function signature to the accessors that kernel bodies use."""
