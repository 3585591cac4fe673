"""Keeps a replay away from the user's files and accounts."""
