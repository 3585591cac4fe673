"""Tests that valid programs are neither changed nor blamed."""
