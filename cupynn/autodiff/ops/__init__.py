"""The operations on arrays, each beside its derivative."""
