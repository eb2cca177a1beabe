"""Serving: from a call's tensors to a chosen, loaded and launched kernel."""
