"""What `cupynn check` runs: every kernel beside its NumPy twin. Private."""
