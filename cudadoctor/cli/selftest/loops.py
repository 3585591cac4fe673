"""The loops that the selftest times: a small transformer, training and sampling."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .race import serve

_WORDS, _LENGTH, _WIDTH, _LAYERS, _BATCH = 4096, 64, 128, 4, 16


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(_WORDS, _WIDTH), nn.Embedding(_LENGTH, _WIDTH)
        layers = (nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0.0, batch_first=True) for _ in range(_LAYERS))
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(_WIDTH, _WORDS)

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device)
        return self.head(self.layers(self.words(ids) + self.places(places)))


def _loops() -> dict[str, Callable[[], object]]:
    model, ids = _Transformer().cuda(), torch.randint(_WORDS, (_BATCH, _LENGTH), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())

    def train() -> None:
        F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def sample() -> None:
        text = ids[:2, :8]
        for _ in range(8):
            text = torch.cat([text, model(text)[:, -1].softmax(-1).multinomial(1)], 1)

    return {"A training step": train, "Sampling 8 tokens": sample}


if __name__ == "__main__":
    serve(sys.argv[1], _loops())
