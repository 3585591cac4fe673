"""Checkpoints inside a cell, which are taken after an optimizer step now and then."""
