"""The state before a cell: what it reaches, its objects and tensors, and saving all that to disk."""
