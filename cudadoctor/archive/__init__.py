"""A moment as one file: writing it, and loading it. docs/saved-state.md describes the format."""

from .contents import Best, Contents, contents_of
from .file import Archive, Damaged, Unreadable, write_for_replay
from .loader import Loader

__all__ = ["Archive", "Best", "Contents", "Damaged", "Loader", "Unreadable", "contents_of", "write_for_replay"]
