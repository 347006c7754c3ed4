"""Rendering on tensors that have exactly as many rows as there are samples. `cupynn.nerfacc` is built on it.

Here the host waits to size a result, which `cupynn.render` never does. Nothing in this folder is public. The callers
check shapes and devices, and the twins of its kernels are PyTorch's operations on the CPU.
"""
