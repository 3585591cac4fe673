"""Fixes: changes to one line of the user's code, offered only where that one line does the whole job."""
