"""Thin layers over the public calls and the generators, for the places where models run. Each is an optional extra."""
