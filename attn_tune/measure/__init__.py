"""Checking and timing a call on a device, for the tuner, the benchmark and `verify`."""
