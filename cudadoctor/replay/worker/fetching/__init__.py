"""What runs in a fork of the process that failed: it fetches the recent batches, and finds the one with the value."""

from .main import main

__all__ = ["main"]
