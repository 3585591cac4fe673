"""Watches each op of a replay: the rules, placeholders, and where values came from."""
