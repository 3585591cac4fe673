"""Copying around each cell, and the commands and cards for saving, restoring and exporting."""
