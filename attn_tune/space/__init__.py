"""Where a search may look: knobs, their values, and the limits of a device."""
