"""The private APIs that docs/how-it-works.md names. The other tests show that each still behaves as it must."""

import pkgutil
import re

import pytest
import torch

from .kernels import ROOT

NAMED = re.findall(r"`((?:\w+\.)+\w+)`", (ROOT / "docs/how-it-works.md").read_text().partition("## Private APIs")[2])


@pytest.mark.parametrize("name", [name for name in NAMED if name != "torch._C"])
def test_it_still_exists(name):
    if "AllocatorSettings" in name and torch.__version__ < "2.12":
        pytest.skip("it is used only from torch 2.12 on")
    owner, _, attribute = name.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner), attribute) or ("_cuda_" in name and not torch.backends.cuda.is_built())


def test_the_list_is_complete():
    source = "".join(path.read_text() for path in (ROOT / "cudadoctor").rglob("*.py"))
    assert set(re.findall(r"torch\._C\.(\w+)", source)) <= {part for name in NAMED for part in name.split(".")}
