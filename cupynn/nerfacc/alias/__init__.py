"""`cupynn run` puts this folder on PYTHONPATH, so that `import nerfacc` finds the drop-in in every process."""
