"""Tests of checkpoints, saves and restores."""
