"""What the operating system and the environment let the worker do."""

import os
import sys

IS_LINUX = sys.platform == "linux"
"""Only there is forking both possible and safe, and only there is there Landlock."""

# On Windows an empty value would count as unset, and hide nothing.
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}


def may_fetch_samples() -> bool:
    return os.environ.get("CUDADOCTOR_SAMPLES") != "0"
