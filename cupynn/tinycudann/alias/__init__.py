"""`cupynn run` puts this folder on PYTHONPATH, so that a script and every process it starts find the drop-in."""
