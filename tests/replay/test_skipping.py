"""A scan that skips traced modules and the work for each weight still finds every fault."""

import pytest

from ..programs import facts, remarks

pytestmark = pytest.mark.gpu

SETUP = """
import cudadoctor.replay.session as session; session._QUICK_SECONDS = 0
calls, scale = [], 1
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.table = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Embedding(3, 4)
        self.count, self.seen, self.is_late = 0, [], False
    def forward(self, x):
        {line}
        return self.norm(self.inner(x))
block = Block(); model = nn.Sequential(nn.Linear(4, 4), block, nn.Linear(4, 3)).cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
X, Y, rows = torch.randn(240, 4), torch.arange(240) % 3, torch.zeros(20).cuda()
"""
LOOP = """
for at, (x, y) in enumerate(DataLoader(TensorDataset(X, Y), 8)):
    {before}
    loss = F.cross_entropy(model(x.cuda()), y.cuda())
    {update}
    {after}
"""
STEP = "loss.backward(); optimizer.step(); optimizer.zero_grad()"


@pytest.fixture
def check(kernel):
    def check(line="pass", before="pass", update=STEP, after="pass", options=""):
        kernel.must(SETUP.format(line=line))
        return kernel.check(LOOP.format(before=before, update=update, after=after), options)

    yield check
    kernel.must("session._QUICK_SECONDS = 60")


UPDATES = [
    STEP,
    "scaler.scale(loss).backward(); scaler.unscale_(optimizer); norm = nn.utils.clip_grad_norm_(model.parameters(), 1)"
    "; scaler.step(optimizer); scaler.update(); model.zero_grad(); norm.item()",
    "loss.backward()\n    for weight in block.inner.parameters(): weight.data -= weight.grad; weight.grad = None",
]


@pytest.mark.parametrize("update", UPDATES)
def test_a_clean_verdict_says_that_modules_were_skipped(check, update):
    report = check(update=update)
    assert facts(report, "verdict method") == ["clean", "scan"] and "modules_skipped" in remarks(report)
    assert report["checked"]["nll_loss"] == 30


def test_the_estimate_for_a_full_replay_counts_the_skipped_calls(kernel, check):
    check()
    kernel.must("wide = nn.Sequential(nn.Linear(4, 4000), nn.Linear(4000, 4000)).cuda()")
    cell = "for x in DataLoader(torch.ones({} * 64, 4), 64): wide(x.cuda())"
    short, long = (remarks(kernel.clean(cell.format(count)))["only_scanned"]["seconds"] for count in (4, 400))
    assert long > 10 * short


LATE = {
    "a counter": {"line": "self.count += 1", "after": "rows[torch.tensor([block.count])]"},
    "a list of its own": {"line": "self.seen.append(1)", "after": "rows[torch.tensor([len(block.seen)])]"},
    "a global list": {"line": "calls.append(1)", "after": "rows[torch.tensor([len(calls)])]"},
    "a global that it reads": {"line": "if scale > 19: rows[torch.tensor([scale])]", "before": "scale = at"},
    "an attribute": {
        "line": "if self.is_late: rows[torch.tensor([20])]",
        "before": "if at == 25: block.is_late = True",
    },
    "a hook": {"before": "if at == 25: block.inner.register_forward_hook(lambda *_: rows[torch.tensor([20])])"},
}


@pytest.mark.parametrize("parts", LATE.values(), ids=LATE)
def test_a_module_with_state_is_not_skipped(check, parts):
    report = check(**parts)
    assert (report["method"], report["findings"][0]["value"]) == ("scan", 20)


@pytest.mark.parametrize("draw", ["random.random()", "np.random.rand()", "torch.rand(1)"])
def test_a_module_that_draws_on_the_cpu_is_not_skipped(check, draw):
    parts = {"line": draw, "after": f"rows[torch.tensor([(at == 25) * int(100 + 1e6 * {draw})])]"}
    seeds = "if not at: random.seed(0); np.random.seed(0); torch.manual_seed(0)"
    scanned, full = (check(before=seeds, options=options, **parts)["findings"][0] for options in ("", "--full"))
    assert scanned["value"] == full["value"]


def test_a_nan_that_goes_into_a_skipped_module_is_seen(check):
    assert "nan_in_data" in remarks(check(before="if at == 25: x = x / 0"))


def test_code_that_needs_the_whole_graph_gets_a_scan_that_skips_nothing(check):
    report = check(before="pass", update="if at == 25: torch.autograd.grad(loss, list(block.inner.parameters()))")
    assert facts(report, "verdict method") == ["clean", "scan"] and "modules_skipped" not in remarks(report)
