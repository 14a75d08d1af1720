"""What the workloads share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

TINY = bool(os.environ.get("TINY"))
DEVICE = "cpu" if TINY else "cuda"

# One unit of a program's work, such as a step or an epoch.
Work = Callable[[], object]


class Advice:
    """A line that busway printed, or an empty one for the program as it was written."""

    def __init__(self, line: str) -> None:
        self.line = line
        self.is_applied = not line

    def says(self, words: str) -> bool:
        self.is_applied |= words in self.line
        return words in self.line

    def compiled(self, model: Any) -> Any:
        import torch

        is_asked = self.says('torch.compile(model, mode="reduce-overhead")')
        return torch.compile(model, mode="reduce-overhead") if is_asked else model

    def loader_options(self, workers: int) -> dict[str, Any]:
        if self.says("num_workers=8, persistent_workers=True"):
            return {"num_workers": 8, "persistent_workers": True}
        return {
            "num_workers": 2 * workers if self.says("double num_workers") else workers,
            "pin_memory": self.says("DataLoader(..., pin_memory=True)"),
            "persistent_workers": self.says("DataLoader(..., persistent_workers=True)"),
        }


Workload = Callable[[Advice, Path], Work]


def sized(full: int, tiny: int) -> int:
    return tiny if TINY else full


def photos(folder: Path, count: int, size: tuple[int, int], crop: int) -> Any:
    """JPEG files, with the usual augmentation."""
    import numpy
    from PIL import Image
    from torchvision import datasets, transforms

    random = numpy.random.default_rng(0)
    for number in range(64):
        (folder / str(number % 8)).mkdir(parents=True, exist_ok=True)
        noise = random.integers(0, 256, (size[1] // 4, size[0] // 4, 3), dtype="uint8")
        Image.fromarray(noise).resize(size).save(folder / str(number % 8) / f"{number}.jpg")
    steps = [
        transforms.RandomResizedCrop(crop),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
    ]
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    dataset.samples = (dataset.samples * (count // 64 + 1))[:count]
    return dataset


def llama(layers: int) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        hidden_size=sized(2048, 64),
        intermediate_size=sized(8192, 64),
        num_hidden_layers=sized(layers, 1),
        num_key_value_heads=8,
    )
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
