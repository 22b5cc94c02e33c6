"""The benchmark of one device's share of a ring."""
