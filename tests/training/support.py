import numpy as np


def put(device, memory, values):
    """Overwrites contiguous memory on any device."""
    values = np.ascontiguousarray(values, memory.dtype).reshape(memory.shape)
    if isinstance(memory, np.ndarray):
        memory[...] = values
    else:
        memory.set(values)
