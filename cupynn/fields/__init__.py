"""Encodings and networks: their configs, their two primitives, and the back ends. Private."""
