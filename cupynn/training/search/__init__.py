"""How the quasi-Newton optimizers work: their estimates of the curvature, and their line search."""
