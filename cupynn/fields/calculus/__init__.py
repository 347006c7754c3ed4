"""Number types, NumPy's arithmetic on them, and the random stream that the twins share with the kernels."""
