import dataclasses
import re
import runpy

from cudadoctor import Finding, Report
from cudadoctor.notebook.config import CudaDoctor

from ..kernels import ROOT


def test_the_page_of_checks_is_current():
    assert (ROOT / "docs/checks.md").read_text() == runpy.run_path(str(ROOT / "docs/generate.py"))["page"]()


def test_every_setting_and_report_key_is_documented():
    keys = [field.name for kind in (Finding, Report) for field in dataclasses.fields(kind)]
    usage = (ROOT / "docs/usage.md").read_text()
    assert [name for name in [*keys, *CudaDoctor.class_trait_names(config=True)] if f"`{name}`" not in usage] == []


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
