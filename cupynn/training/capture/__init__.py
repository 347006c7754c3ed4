"""Records steps as CUDA graphs, and keeps them true to the loss."""
