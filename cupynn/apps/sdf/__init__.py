"""Fits a signed distance field to a mesh or a point cloud."""
