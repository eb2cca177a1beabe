"""The search for each workload's fastest config. `search.py` reads as its outline."""
