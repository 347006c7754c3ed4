"""`fit nerf` and `render`: from photographs to a radiance field, and from that to new views."""
