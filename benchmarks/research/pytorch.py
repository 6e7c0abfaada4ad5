"""The convolutional nets in PyTorch, with one run on each thread, which is its fastest way here."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import peers
from benchmarks.workloads import Workload


class Residual(nn.Sequential):
    def __init__(self) -> None:
        halves = [(nn.GroupNorm(4, 16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)) for _ in "ab"]
        super().__init__(*halves[0], *halves[1])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.avg_pool2d(x + super().forward(x), 2)


def pooled_head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]


def cnn1d() -> list[nn.Module]:
    sizes = (1, 5), (25, 3), (25, 3)
    layers = [x for a, taps in sizes for x in (nn.Conv1d(a, 25, taps, 2, taps // 2), nn.ReLU())]
    return [*layers, nn.Flatten(), nn.Linear(125, 10)]


def lenet() -> list[nn.Module]:
    layers = [
        x for a, b in ((1, 6), (6, 16)) for x in (nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2))
    ]
    dense = [x for a, b in ((256, 120), (120, 84)) for x in (nn.Linear(a, b), nn.ReLU())]
    return [*layers, nn.Flatten(), *dense, nn.Linear(84, 10)]


def resnet() -> list[nn.Module]:
    return [nn.Conv2d(3, 16, 3, padding=1), Residual(), Residual(), *pooled_head(16)]


def separable() -> list[nn.Module]:
    layers = [nn.Conv2d(3, 12, 3, padding=1), nn.SiLU()]
    for a, b, stride in ((12, 24, 2), (24, 24, 1), (24, 40, 2)):
        layers += [nn.Conv2d(a, a, 3, stride, 1, groups=a), nn.Conv2d(a, b, 1), nn.SiLU()]
    return [*layers, *pooled_head(40)]


def autoencoder() -> list[nn.Module]:
    layers = [
        nn.Conv2d(3, 12, 4, 2, 1),
        nn.Conv2d(12, 20, 4, 2, 1),
        nn.ConvTranspose2d(20, 12, 4, 2, 1),
    ]
    hidden = [x for layer in layers for x in (layer, nn.GELU("tanh"))]
    return [*hidden, nn.ConvTranspose2d(12, 3, 4, 2, 1)]


def vgg() -> list[nn.Module]:
    layers = [nn.Conv2d(3, 14, 3, padding=1), nn.ReLU()]
    for channels in (14, 28):
        layers += [nn.Conv2d(14, channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2)]
    return [*layers, nn.Flatten(), nn.Linear(28 * 4 * 4, 10)]


MODELS: dict[str, Callable[[], list[nn.Module]]] = {
    make.__name__: make for make in (cnn1d, lenet, resnet, separable, autoencoder, vgg)
} | {"one-cnn1d": cnn1d}


def contestant(name: str, work: Workload) -> peers.Contestant:
    def tensor(array: np.ndarray) -> torch.Tensor:
        if array.ndim == 1:
            return torch.tensor(array, dtype=torch.long)
        images = torch.tensor(array if name == "vgg" else np.moveaxis(array, -1, 1))
        return images.contiguous(memory_format=layout)

    layout = torch.channels_last if work.data[0].ndim == 4 else torch.contiguous_format
    x, y = map(tensor, work.data)
    error = nn.functional.cross_entropy if y.ndim == 1 else nn.functional.mse_loss

    def run(seed: int, rate: Any) -> np.ndarray:
        if work.seeds > 1:
            torch.set_num_threads(1)
        model = nn.Sequential(*MODELS[name]()).to(memory_format=layout)
        optimizer, losses = torch.optim.Adam(model.parameters(), float(rate), fused=True), []
        for _ in range(work.epochs):
            for rows in torch.randperm(len(x)).reshape(-1, work.batch_size):
                optimizer.zero_grad()
                loss = error(model(x[rows]), y[rows])
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        return np.reshape(losses, (work.epochs, -1)).mean(axis=1)

    return lambda: peers.on_threads(work, run)
