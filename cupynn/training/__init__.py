"""Losses, optimizers, `Trainer` and its checkpoints."""
