"""The rows that `cupynn bench` checks and times."""
