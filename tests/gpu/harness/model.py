"""A small transformer to train. Only checks that need PyTorch import this."""

from __future__ import annotations

import time

import torch

DEVICE = "cuda"
VOCABULARY = 512


class Trainer:
    """Learns one fixed batch by heart, with the same numbers in every process."""

    def __init__(self, width: int = 128, layers: int = 2, batch: int = 8, length: int = 64) -> None:
        torch.manual_seed(1)
        layer = torch.nn.TransformerEncoderLayer(
            width, width // 64, 4 * width, dropout=0.0, batch_first=True
        )
        self.model = torch.nn.Sequential(
            torch.nn.Embedding(VOCABULARY, width),
            torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False),
            torch.nn.Linear(width, VOCABULARY),
        ).to(DEVICE)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.tokens = torch.randint(VOCABULARY, (batch, length)).to(DEVICE)
        self.targets = (self.tokens.flatten() + 1) % VOCABULARY

    def train(self, steps: int) -> float:
        """Take some steps, wait for them, and return the last one's loss."""
        for _ in range(steps):
            self.optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(
                self.model(self.tokens).flatten(0, 1), self.targets
            )
            loss.backward()
            self.optimiser.step()
        return float(loss.item())

    def step_seconds(self, steps: int) -> float:
        self.train(1)  # brings the card back to this process
        started = time.perf_counter()
        self.train(steps)
        return (time.perf_counter() - started) / steps

    def total_memory(self) -> int:
        return int(torch.cuda.mem_get_info()[1])
