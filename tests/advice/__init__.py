"""Tests of the causes, each with a story."""
