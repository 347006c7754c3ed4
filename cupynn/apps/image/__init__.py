"""Fits a field to a picture."""
