"""The census, from the first finding to its end, beside iterating the same loader alone."""

import time

from .common import notebook, row, table

LABELS = "labels = torch.arange({}) % 3; labels[[5, len(labels) // 2, -1]] = 9; model = nn.Linear(4, 3).cuda()"
MILLION = {
    "`TensorDataset`": "data = TensorDataset(torch.zeros(len(labels), 4), labels)",
    "Hugging Face dataset": (
        "import datasets; data = datasets.Dataset.from_dict({'y': labels.numpy(), 'text': ['a'] * len(labels)})\n"
        "data = data.shuffle(0).with_format('torch')"
    ),
}
IMAGES = """
import os, torchvision as tv
for at in range(len(labels)):
    os.makedirs(f"images/{at % 3}", exist_ok=True)
    tv.utils.save_image(torch.rand(3, 64, 64), f"images/{at % 3}/{at}.png")
data = tv.datasets.ImageFolder("images", tv.transforms.ToTensor())
data.samples = [(path, label) for (path, _), label in zip(data.samples, labels.tolist())]
"""
OWN = """
class Rows(torch.utils.data.Dataset):
    def __len__(self): return len(labels)
    def __getitem__(self, at): return torch.zeros(4 + at % 2 * {}), labels[at]
data = Rows()
def pad(rows): return nn.utils.rnn.pad_sequence([x for x, _ in rows], True), torch.stack([y for _, y in rows])
"""
OTHERS = {
    "A small `__getitem__`": (200_000, OWN.format(0), ""),
    "The same, with a `collate_fn` that pads": (200_000, OWN.format(1), "collate_fn=pad"),
    "`ImageFolder`": (5000, IMAGES, ""),
    "`ImageFolder`, with 2 workers": (5000, IMAGES, "num_workers=2"),
}
LOOP = """%%cudacheck
for batch in loader:
    y = batch["y"] if isinstance(batch, dict) else batch[1]
    F.cross_entropy(model(torch.zeros(len(y), 4).cuda()), y.cuda())
"""


def census_seconds(kernel):
    times = {}

    def watch(result):
        for stage, words in (("began", "went into"), ("ended", "samples have")):
            if any(words in bundle.get("text/plain", "") for bundle in result.history[-3:]):
                times.setdefault(stage, time.perf_counter())

    kernel.finish(kernel.start(LOOP), watch)
    assert kernel.report()["findings"][0]["census"]["bad"] == 3
    return times["ended"] - times["began"]


def main():
    table("Dataset", "Samples", "Census", "Its loader alone", "Ratio", "Goal")
    for name, making in MILLION.items():
        with notebook(LABELS.format(1_000_000), making, "loader = DataLoader(data, 4096)") as kernel:
            row(name, "1,000,000", f"{census_seconds(kernel):.1f} s", "", "", "5 s")
    for name, (size, making, options) in OTHERS.items():
        with notebook(LABELS.format(size), making, f"loader = DataLoader(data, 32, {options})") as kernel:
            alone = kernel.value("__import__('timeit').timeit(lambda: sum(1 for _ in loader), number=1)")
            census = census_seconds(kernel)
            row(name, f"{size:,}", f"{census:.1f} s", f"{alone:.1f} s", f"{census / alone:.2f}×", "at most 1.3×")
