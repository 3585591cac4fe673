"""Makes CPU tensors answer as GPU ones did, so that the cell runs unedited."""
