"""What the fits to photographs share, whether they give a radiance field or a surface."""
