"""Tests of the replay: its passes, its census and its sandbox."""
