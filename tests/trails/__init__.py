"""Tests of the two trails, and of the comparisons."""
