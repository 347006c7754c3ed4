"""CUDA source, compiled at run time. It is a package so that it installs with the Python code."""
