"""Devices, memory, kernel compilation and launch. Private: programs use the names in `cupynn`."""
