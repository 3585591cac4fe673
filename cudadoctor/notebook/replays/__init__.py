"""What a notebook's replay runs, and the worker that runs it."""
