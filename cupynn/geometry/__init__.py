"""From a function of points to a triangle mesh of one of its level sets."""
