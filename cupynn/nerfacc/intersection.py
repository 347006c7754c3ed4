"""A module of 0.3. With it, a program for 0.3 gets as far as the error that says which version to choose."""

from cupynn.nerfacc.v03.intersection import ray_aabb_intersect as ray_aabb_intersect
