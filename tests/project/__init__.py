"""Tests of the manual, the private APIs and strict mode."""
