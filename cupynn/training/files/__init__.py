"""What a trainer reads and writes: checkpoints, and tiny-cuda-nn's configs and snapshots."""
