"""What each optimizer does to a span of parameters: a launch of its kernels, and the NumPy twin."""
