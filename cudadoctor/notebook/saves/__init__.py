"""The commands and cards for saving, restoring, resuming and exporting."""
