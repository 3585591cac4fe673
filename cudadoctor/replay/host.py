"""What the operating system lets the worker do."""

import sys

IS_LINUX = sys.platform == "linux"
"""Only there is forking both possible and safe, and only there is there Landlock."""
