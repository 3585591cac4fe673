"""For each cause: the fix runs as written and gives a clean replay, and a look-alike gets other advice."""

import textwrap
from typing import NamedTuple

import pytest

from cudadoctor.advice.causes import CAUSES

from .programs import CLASSIFIER, TRAIN, facts

pytestmark = pytest.mark.gpu


class Story(NamedTuple):
    setup: str
    cell: str
    look_alike: str
    """Run after the setup, it leaves a failure with the same symptom and another cause."""
    remedy: str | None = None
    """What the advice asks for in words, where no code can be offered."""


def labelled(values, outputs=3):
    return (
        f"labels = torch.tensor({values}).cuda(); x = torch.rand(len(labels), 4).cuda()\n"
        f"model = nn.Sequential(nn.Linear(4, {outputs})).cuda()"
    )


def looked_up(values, rows=5):
    return f"ids = torch.tensor({values}).cuda(); table = nn.Embedding({rows}, 2).cuda()"


def bce(scores, targets):
    return f"scores, targets = torch.tensor({scores}).cuda(), torch.tensor({targets}).cuda()"


LOSS, LOOKUP = "loss = F.cross_entropy(model(x), labels)", "rows = table(ids)"
BCE, SEGMENT = "loss = nn.BCELoss()(scores, targets)", "loss = F.cross_entropy(logits, mask)"
MASK = (
    "logits = torch.rand(1, 2, 32, 32).cuda(); mask = torch.zeros(1, 32, 32).long().cuda(); mask[:, 9:20, 9:20] = 255"
)
BERT = """
from transformers import AutoTokenizer, BertConfig, BertModel
small = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
model = BertModel(BertConfig(**small)).cuda()
"""
ENCODE = "batch = tokenizer('a <new> thing', return_tensors='pt').to('cuda')"
FOREIGN = "tokenizer = AutoTokenizer.from_pretrained('FacebookAI/roberta-base'); "
FOREIGN += "batch = tokenizer('she gazed at the Collider', return_tensors='pt').to('cuda')"
ADD = f"tokenizer.add_tokens(['<new>']); {ENCODE}"
FORWARD = "output = model(**batch)"

STORIES = {
    "labels_counted_from_one": Story(labelled([1, 2, 3, 1]), LOSS, labelled([0, 1, 2, 3])),
    "too_few_outputs": Story(labelled([0, 1, 2, 3, 4]), LOSS, labelled([0, 1, 2, 999])),
    "label_meant_to_be_ignored": Story(labelled([0, 1, -1, 2]), LOSS, labelled([1, -1, 1, -1], 2)),
    "label_meant_to_be_ignored: 255": Story(MASK + "; mask[:, 0] = 1", SEGMENT, "mask[:, 0] = 0"),
    "labels_of_plus_and_minus_one": Story(labelled([1, -1, 1], 2), LOSS, labelled([1, -1, 0], 2)),
    "labels_shifted_below_zero": Story(
        labelled([0, 1, 2]) + "\nlabels -= 1", LOSS, labelled([0, -1, 1]), labelled([0, 1, 2])
    ),
    "mask_of_0_and_255": Story(MASK, SEGMENT, "mask[:, 0] = 1"),
    "interpolated_mask": Story(
        MASK + "; mask = F.interpolate(mask[None, :, :25, :25].float(), 32, mode='bilinear')[0].long()",
        SEGMENT,
        "mask = (torch.arange(32) // 8 * 60).expand(1, 32, 32).cuda()",
    ),
    "sequence_too_long": Story(
        "table = nn.Embedding(8, 2).cuda(); tokens = torch.ones(2, 12).cuda()\n"
        "def embed(x): return table(torch.arange(x.shape[1]).cuda())",
        "rows = embed(tokens)",
        "def embed(x): return table(torch.tensor([3, 8, 1, 9]).cuda())",
    ),
    "raw_ids_as_rows": Story(looked_up([7, 120, 9001, 7], 3), LOOKUP, looked_up([1, 2, 9001, 4, 0], 50)),
    "unseen_category": Story(looked_up([0, 5, 6]) + "; table.eval()", LOOKUP, "ids[2] = 9001"),
    "unseen_category: grown": Story(
        looked_up([0, 5, 6]) + "; codes = {word: at for at, word in enumerate('abcdefg')}", LOOKUP, "del codes"
    ),
    "table_one_row_short": Story(looked_up([1, 5]), LOOKUP, "ids[0] = 8"),
    "padding_as_index": Story(looked_up([[1, -1]]), "picked = table.weight.gather(0, ids)", "ids[0, 0] = -7"),
    "padding_as_index: -100": Story(looked_up([1, -100]), LOOKUP, "ids[1] = -99"),
    "float_rounded_up": Story(
        looked_up([0]) + "\nids = (torch.tensor([0.2, 0.95]).cuda() * 5).round().long()", LOOKUP, looked_up([1, 5])
    ),
    "nan_as_index": Story(looked_up([1, -(2**63)]), LOOKUP, "ids[1] = -3", "ids[1] = 0"),
    "index_became_float": Story(looked_up([2, 4]) + "; ids = ids / 2", LOOKUP, "ids = ids / 3"),
    "logits_given_to_bce": Story(bce([-1.3, 2.2], [0.0, 1.0]), BCE, "scores[0] = torch.nan"),
    "probability_rounded_past_its_limit": Story(bce([0.2, 1.000001], [0.0, 1.0]), BCE, "scores[1] = 1.4"),
    "unscaled_bce_target": Story(bce([0.2, 0.4, 0.1], [0.0, 255.0, 0.0]), BCE, "targets[1] = 2"),
    "logits_given_to_multinomial": Story(
        bce([-1.3, 2.2], [0]), "pick = scores.multinomial(1)", "scores[1] = torch.inf"
    ),
    "nonfinite_origin": Story(bce("[0.5, torch.nan]", [0.0, 1.0]), BCE, "scores[1] = 3.5", "scores.nan_to_num_()"),
}
LIBRARY_STORIES = {
    "tokens_added_without_resize": Story(BERT + ADD, FORWARD, FOREIGN),
    "resized_to_vocab_size": Story(
        BERT + ADD + "\nmodel.resize_token_embeddings(tokenizer.vocab_size)", FORWARD, FOREIGN
    ),
    "another_models_tokenizer": Story(
        BERT + "model.name_or_path = tokenizer.name_or_path\n" + FOREIGN.replace("; ", "\n"),
        FORWARD,
        BERT + ADD,
    ),
    "token_types_not_in_model": Story(
        BERT + ENCODE + "; batch['token_type_ids'][0, 2:] = 2", FORWARD, "batch['input_ids'][0, 1] = 99999"
    ),
    "past_the_last_position": Story(
        BERT + "from transformers import RobertaConfig, RobertaModel\n"
        "model = RobertaModel(RobertaConfig(max_position_embeddings=34, **small)).cuda()\n"
        "ids = torch.full((1, 34), 7).cuda()",
        "output = model(ids)",
        "ids = ids[:, :9] * 99999",
    ),
    "past_the_last_position: generation": Story(
        "from transformers import GPT2Config, GPT2LMHeadModel; ids = torch.ones(1, 9).long().cuda()\n"
        "config = GPT2Config(n_positions=12, n_embd=4, n_layer=1, n_head=1, eos_token_id=None)\n"
        "model = GPT2LMHeadModel(config).cuda().eval()",
        "text = model.generate(ids, max_new_tokens=9, pad_token_id=0)",
        "ids *= 99999",
    ),
    "layout_boxes": Story(
        BERT + "from transformers import LayoutLMConfig, LayoutLMModel\n"
        "model = LayoutLMModel(LayoutLMConfig(**small)).cuda()\n"
        "batch = {'input_ids': torch.tensor([[5]]).cuda(), 'bbox': torch.tensor([[[10, 20, 1700, 40]]]).cuda()}",
        FORWARD,
        "batch['bbox'] //= 2; batch['input_ids'] += 99999",
    ),
    "too_few_num_labels": Story(
        BERT + "from transformers import BertForSequenceClassification as Classifier\n"
        "model = Classifier(BertConfig(**small)).cuda()\n"
        "batch = {'input_ids': torch.ones(3, 2).long().cuda(), 'labels': torch.tensor([0, 1, 2]).cuda()}",
        FORWARD,
        "batch['labels'][0] = 2",
    ),
    "detector_without_background": Story(
        "from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn as detector\n"
        "def build(classes): return detector(weights_backbone=None, num_classes=classes, min_size=64).cuda()\n"
        "model, images = build(2), [torch.rand(3, 64, 64).cuda()] * 2\n"
        "targets = [{'boxes': torch.tensor([[5.0, 5, 40, 40]]).cuda(), 'labels': torch.tensor([2]).cuda()}] * 2",
        "losses = model(images, targets)",
        "model = lambda *_: F.cross_entropy(torch.rand(1, 2).cuda(), targets[0]['labels'])",
        "model = build(3)",
    ),
}


def test_every_cause_has_a_story():
    assert {name.partition(":")[0] for name in STORIES | LIBRARY_STORIES} == {cause.__name__ for cause in CAUSES}


def fixed(cell, fix):
    [line] = [line for line in cell.splitlines() if line.strip() == fix["line"]]
    code = textwrap.indent(fix["code"], line[: len(line) - len(line.lstrip())])
    return cell.replace(line, code if fix["replaces"] else f"{code}\n{line}")


@pytest.mark.parametrize("name", [*STORIES, *(pytest.param(n, marks=pytest.mark.libraries) for n in LIBRARY_STORIES)])
def test_cause(kernel, name):
    story, cause = (STORIES | LIBRARY_STORIES)[name], name.partition(":")[0]
    kernel.must(story.setup)
    finding = kernel.finding(story.cell)
    assert finding["cause"] == cause and len(finding["hint"]) <= 400
    assert ("A guess at why" in kernel.shown.text) == finding["guess"]
    scanned = facts(finding, "kind value position line cause")
    assert facts(kernel.finding(story.cell, "--full"), "kind value position line cause") == scanned
    kernel.clean(f"{story.remedy}\n{story.cell}" if story.remedy else fixed(story.cell, finding["fix"]))
    kernel.must(story.look_alike)
    assert kernel.finding(story.cell)["cause"] != cause


@pytest.mark.parametrize("workers", [0, 2])
def test_the_sample_and_its_class_are_named(kernel, workers):
    kernel.must(CLASSIFIER, f"loader = DataLoader(train_set, 8, shuffle=True, num_workers={workers})")
    kernel.must("labels[43] = 3; class_names = ['cat', 'dog', 'fox', 'owl']")
    finding = kernel.finding(TRAIN + "    print(y.tolist())", "--full")
    assert facts(finding, "sample meaning variable") == ["train_set[43]", "owl", f"y{finding['position']}"]
    assert finding["batch"] == len(kernel.shown.stdout.splitlines()) + 1
    columns = kernel.value("list(__import__('cudadoctor').last_report().to_frame())")
    assert columns == ["position", "value", "valid", "variable", "meaning", "batch", "sample"]
    assert "1 bad: 3" in kernel.shown.html and "7 valid: 0 to 2" in kernel.shown.html


NET = "net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).cuda(); x = torch.ones(4, 2).cuda()\n"
NET += "def loss_of(scores): return F.binary_cross_entropy(scores.float().sigmoid(), torch.ones_like(scores).float())"
DIVERGE = """
optimizer = torch.optim.SGD(net.parameters(), lr=50)
for step in range(50):
    scores = net(x)
    loss = scores.square().mean() + loss_of(scores)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""
MASKED = "weights = (x + torch.tensor([0, -torch.inf]).cuda()).softmax(-1)\n"
SKIPPED = """
optimizer, scaler = torch.optim.SGD(net.parameters(), lr=0.1), torch.amp.GradScaler(init_scale=2.0**30)
with torch.autocast("cuda"):
    scores = net(x)
scaler.scale(loss_of(scores)).backward(); scaler.step(optimizer); scaler.update()
"""
DIVIDE = "share = (x - 1) / (x - 1)\nloss_of(net(share))"


@pytest.mark.parametrize(
    ("setup", "cell", "expected"),
    [
        ("x[2, 1] = torch.nan", "loss_of(net(x))", {"kind": "data", "variable": "x[2, 1]"}),
        ("net[1].weight.data[0, 0] = torch.nan", "loss_of(net(x))", {"kind": "weights", "variable": "net[1].weight"}),
        (
            "x *= 3e4; net[0].weight.data.fill_(4); net[1].weight.data.copy_(torch.tensor([[1, -1]]))",
            "with torch.autocast('cuda'):\n    scores = net(x)\nloss_of(scores)",
            {"kind": "float16", "module": "0", "line": "scores = net(x)"},
        ),
        ("pass", DIVIDE, {"kind": "division", "line": "share = (x - 1) / (x - 1)"}),
        ("pass", "loss_of(net((-x).log()))", {"kind": "domain", "op": "log"}),
        ("pass", DIVERGE, {"kind": "diverged"}),
        ("pass", MASKED + DIVIDE.replace("net(share)", "net(share + weights)"), {"kind": "division"}),
        ("pass", SKIPPED + DIVIDE, {"kind": "division"}),
    ],
    ids=["data", "weights", "float16", "division", "domain", "diverged", "past a mask", "past a skipped step"],
)
def test_a_nan_is_traced_to_where_it_began(kernel, setup, cell, expected):
    kernel.must(NET, setup)
    finding = kernel.finding(cell)
    assert finding["kind"] == "nonfinite" and "sigmoid" not in finding["hint"].lower()
    assert {key: finding["origin"][key] for key in expected} == expected
    if expected["kind"] == "diverged":
        assert f"at step {finding['origin']['step']}" in finding["hint"] and finding["origin"]["step"] > 1
