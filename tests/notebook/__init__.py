"""Tests of the extension in a kernel and in a browser."""
