"""What a field is: from its configs to a `Model`, and its initial parameters."""
