"""The programs that the predictions were tuned on. The fifth is llama.cpp."""

from pathlib import Path
from typing import Any

from .common import DEVICE, Advice, Work, Workload, llama, photos, sized


def trainer(advice: Advice, folder: Path) -> Work:
    """Fine-tunes a small BERT with transformers' Trainer, and saves often."""
    import torch
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    config = BertConfig(hidden_size=sized(384, 24), intermediate_size=1536, num_hidden_layers=4)
    model, batch = BertForSequenceClassification(config), sized(128, 1)
    ids = torch.randint(30000, (100 * batch, sized(512, 8)))
    rows = [{"input_ids": row, "labels": index % 2} for index, row in enumerate(ids)]
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=batch,
        num_train_epochs=1,
        bf16=DEVICE == "cuda",
        save_steps=100 if advice.says("save_steps") else 10,
        save_total_limit=2,
        dataloader_num_workers=8 if advice.says("dataloader_num_workers=8") else 0,
    )
    return lambda: Trainer(model, arguments, train_dataset=rows).train()


def resnet(advice: Advice, folder: Path) -> Work:
    """Trains torchvision's ResNet-50 on JPEG files, in a loop like that of PyTorch's tutorials."""
    import torch
    from torchvision.models import resnet50

    model = resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    dataset = photos(folder, 1_000_000, (500, 375), sized(224, 32))
    options = advice.loader_options(sized(6, 1))
    batches = iter(torch.utils.data.DataLoader(dataset, sized(128, 2), **options))
    total: Any = 0.0
    defers = advice.says("loss.detach()")

    def step() -> None:
        nonlocal total
        images, labels = (tensor.to(DEVICE) for tensor in next(batches))
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach() if defers else loss.item()

    return step


def generate(advice: Advice, _: Path) -> Work:
    """Generates text with a Llama, one sequence at a time."""
    import torch

    model, ids = llama(8), torch.arange(3, 35, device=DEVICE)[None]
    cache = "static" if advice.says('cache_implementation="static"') else None
    tokens = sized(128, 4)
    return lambda: model.generate(
        ids, max_new_tokens=tokens, min_new_tokens=tokens, cache_implementation=cache
    )


def jax_step(advice: Advice, _: Path) -> Work:
    """Trains a Flax network. Its gradient is jitted, and its Optax update is not."""
    import jax
    import optax
    from flax import linen

    width = sized(2048, 8)
    model = linen.Sequential(
        [layer for _ in range(6) for layer in (linen.Dense(width), linen.gelu)]
    )
    inputs = jax.random.normal(jax.random.key(0), (sized(8192, 2), width))
    params, optimizer = model.init(jax.random.key(1), inputs), optax.adamw(1e-4)
    gradient = jax.jit(jax.grad(lambda params, x: ((model.apply(params, x) - x) ** 2).mean()))

    def update(params: Any, moments: Any, inputs: Any) -> Any:
        updates, moments = optimizer.update(gradient(params, inputs), moments, params)
        return optax.apply_updates(params, updates), moments

    step = jax.jit(update) if advice.says("jax.jit the whole step") else update
    state = (params, optimizer.init(params))

    def steps() -> None:
        nonlocal state
        for _ in range(20):
            state = step(*state, inputs)
        jax.block_until_ready(state)

    return steps


WORKLOADS: dict[str, Workload] = {
    "trainer": trainer,
    "resnet": resnet,
    "generate": generate,
    "jax": jax_step,
}
