"""Plans and launches the kernels of kernels_cu/arrays."""
