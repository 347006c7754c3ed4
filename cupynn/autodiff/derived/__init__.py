"""Functions that are made of the operations in `ops`, and so need no kernel and no derivative of their own."""
