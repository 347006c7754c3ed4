"""Records calls as CUDA graphs, and keeps them true to the function. `jit` and `Trainer` are built on it."""
