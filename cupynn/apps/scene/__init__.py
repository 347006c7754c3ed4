"""Reads photographs and their cameras, and finds the part of the world that they show."""
