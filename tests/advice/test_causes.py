"""For each cause: whoever does as the card says, from a fresh start, ends with a model that learns the right thing."""

import re
import textwrap

import pytest

from cudadoctor.advice.causes import CAUSES

from ..conftest import start_afresh
from .stories import LIBRARY_STORIES, LOOP, STORIES, classes

pytestmark = pytest.mark.gpu


def test_every_cause_has_a_story():
    assert {name.partition(":")[0] for name in STORIES | LIBRARY_STORIES} == {cause.name for cause in CAUSES}


def edited(cells, old, new):
    assert any(old in cell for cell in cells), old
    return [cell.replace(old, new) for cell in cells]


def fixed(cells, fix):
    line = re.compile(rf"(?m)^( *){re.escape(fix['line'])}$")
    [at] = {at for at, cell in enumerate(cells) if line.search(cell)}
    assert fix["replaces"] and (fix["where"] == "the cell that failed") == (at == len(cells) - 1)
    return [*cells[:at], line.sub(lambda found: textwrap.indent(fix["code"], found[1]), cells[at]), *cells[at + 1 :]]


def marks_of(name):
    if name in LIBRARY_STORIES:
        return pytest.mark.libraries
    return () if name == next(iter(STORIES)) else pytest.mark.long


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in STORIES | LIBRARY_STORIES])
def test_cause(kernel, name):
    story, cause = (STORIES | LIBRARY_STORIES)[name], name.partition(":")[0]
    cells = [textwrap.dedent(cell).strip() for cell in story.cells]
    start_afresh(kernel, cells[:-1])
    finding = kernel.finding(cells[-1])
    assert finding["cause"] == cause and len(finding["hint"]) <= 400, finding["hint"]
    assert ("A guess at why" in kernel.shown.text) == finding["guess"] and not finding["hint"].endswith("…")
    assert (finding["fix"] is None) == bool(story.remedy), finding["hint"]
    assert story.words in finding["hint"]

    repaired = cells
    for old, new in story.remedy.items():
        repaired = edited(repaired, old, new)
    start_afresh(kernel, repaired if story.remedy else fixed(cells, finding["fix"]))
    kernel.must(f"assert {story.learned}")

    if story.look_alike:
        alike = edited(cells, *story.look_alike)
        start_afresh(kernel, alike[:-1])
        assert kernel.finding(alike[-1])["cause"] != cause


@pytest.mark.long
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("F.cross_entropy(model(x), y)", "F.cross_entropy(model(x), y, weight=torch.ones(3).cuda())"),
        ("nn.Linear(16, 3)).cuda()", "nn.Linear(16, 3), nn.Linear(3, 3)).cuda()"),
        ("nn.Linear(16, 3)).cuda()", "nn.Linear(16, 3), nn.BatchNorm1d(3)).cuda()"),
        ("model(x), y)", "model(x).view(-1, 3), y)"),
        ("optimizer = ", "model.load_state_dict(model.state_dict())\noptimizer = "),
    ],
    ids=["class weights", "two such layers", "a layer after it", "the size written twice", "saved weights"],
)
def test_no_code_is_offered_that_would_do_half_the_job(kernel, old, new):
    *setup, last = edited(classes(outputs=3), old, new)
    kernel.must(*setup)
    finding = kernel.finding(last)
    assert (finding["cause"], finding["fix"]) == ("too_few_outputs", None)


def test_labels_of_one_split_are_not_converted_alone(kernel):
    *setup, last = edited(
        classes("torch.arange(100) % 5 + 1"), "loader = ", "others = TensorDataset(X, 1 + X)\nloader = "
    )
    kernel.must(*setup)
    finding = kernel.finding(last)
    assert (finding["cause"], finding["fix"]) == ("labels_counted_from_one", None)


@pytest.mark.long
def test_the_card_for_one_batch_offers_no_code_and_points_to_the_replay(new_kernel):
    kernel = new_kernel(*classes(outputs=3)[:-1])
    card = kernel.run(LOOP).text
    finding = kernel.report()["findings"][0]
    assert (finding["cause"], finding["fix"]) == ("one_batch_cannot_tell", None) and "`%cudacheck`" in finding["hint"]
    assert "The bad values are 3, 4" in card
    replayed = kernel.must("%cudacheck").text
    assert "in cell 5, replace" in replayed and "nn.Linear(16, 5)" in replayed


def test_a_one_hot_of_features_is_no_label(kernel):
    kernel.must("hours = torch.arange(1, 25).cuda()")
    assert "label" not in (kernel.finding("features = F.one_hot(hours, 24)")["hint"] or "")


@pytest.mark.libraries
def test_a_librarys_variable_is_not_shown_as_the_users(kernel):
    *setup, last = map(textwrap.dedent, LIBRARY_STORIES["static_cache_full"].cells)
    kernel.must(*setup)
    finding = kernel.finding(last)
    assert finding["variable"] is None and "That is not a variable of yours" in kernel.shown.text
    assert "in `model.model.layers[0].self_attn`" in kernel.shown.text
