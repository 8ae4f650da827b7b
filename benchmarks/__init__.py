"""Measures modelkiln beside its baselines, in one run. `make bench ARGS=convert` runs one part."""
