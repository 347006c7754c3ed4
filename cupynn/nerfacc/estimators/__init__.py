"""The two ways to choose samples."""
