"""What every layer uses: trees, checked values, warnings and atomic files."""
