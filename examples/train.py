"""Trains a small classifier through `fake_quantize`, then packs its weights and runs it in real FP4.

python examples/train.py --format mxfp4
"""

from __future__ import annotations

import argparse
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp4kit

ARMS = 4
WIDTH = 64


class QuantisedLinear(nn.Linear):
    """Keeps fp32 weights for the optimiser, and multiplies by what they quantise to."""

    def __init__(self, features: int, format: str) -> None:
        super().__init__(features, features)
        self.format = format

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, fp4kit.FP4Tensor):
            return fp4kit.linear(x.bfloat16(), self.weight, self.bias, out_dtype=x.dtype)
        return F.linear(x, fp4kit.fake_quantize(self.weight, self.format), self.bias)

    def pack(self) -> None:
        self.weight = nn.Parameter(fp4kit.quantize(self.weight, self.format), requires_grad=False)


def spiral(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Points in the plane, and which arm of a spiral each is on."""
    arms, radius = torch.randint(ARMS, (count,), device=device), torch.rand(count, device=device) + 0.1
    angle = 2 * math.pi * (arms / ARMS + radius) + 0.15 * torch.randn(count, device=device)
    return 3 * torch.stack((radius * angle.cos(), radius * angle.sin()), 1), arms


def network(format: str) -> nn.Sequential:
    hidden = [layer for _ in range(2) for layer in (QuantisedLinear(WIDTH, format), nn.ReLU())]
    return nn.Sequential(nn.Linear(2, WIDTH), nn.ReLU(), *hidden, nn.Linear(WIDTH, ARMS))


def train(model: nn.Module, steps: int, device: torch.device) -> list[float]:
    """Returns each step's loss."""
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.01)
    losses = []
    for _ in range(steps):
        points, arms = spiral(256, device)
        loss = F.cross_entropy(model(points), arms)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


@torch.no_grad()
def accuracy(model: nn.Module, points: Tensor, arms: Tensor) -> float:
    return float((model(points).argmax(1) == arms).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--format", choices=("mxfp4", "nvfp4"), default="nvfp4")
    format = parser.parse_args().format
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    model = network(format).to(device)
    losses = train(model, 200, device)
    for step in (*range(0, len(losses), 40), len(losses) - 1):
        print(f"step {step:3}: loss {losses[step]:.3f}")

    test_set = spiral(4096, device)
    print(f"accuracy through fake_quantize: {accuracy(model, *test_set):.1%}")
    for layer in model:
        if isinstance(layer, QuantisedLinear):
            layer.pack()
    print(f"accuracy with packed weights:   {accuracy(model, *test_set):.1%}")


if __name__ == "__main__":
    main()
