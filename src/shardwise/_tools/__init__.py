"""Tools to see, plan and check a split program. None costs anything while it is off."""
