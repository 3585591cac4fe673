"""What happens around each cell: IPython's events, the look at the GPU, and the streams that are read."""
