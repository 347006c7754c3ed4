"""Decides which side of a mesh or of a cloud is the inside."""
