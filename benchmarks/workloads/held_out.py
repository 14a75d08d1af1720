"""The programs that no constant of the predictions is taken from."""

import gc
from pathlib import Path
from typing import Any

from .common import DEVICE, Advice, Work, Workload, llama, photos, sized


def lightning_fit(advice: Advice, folder: Path) -> Work:
    """Trains timm's ResNet-18 with Lightning, and leaves the DataLoader at its defaults."""
    import lightning
    import timm
    import torch

    class Classifier(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = timm.create_model("resnet18", num_classes=8)

        def training_step(self, batch: Any) -> Any:
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    model, dataset = Classifier(), photos(folder, sized(6400, 64), (128, 96), 96)
    loader = torch.utils.data.DataLoader(dataset, 32, shuffle=True, **advice.loader_options(0))
    options = {"enable_checkpointing": False, "enable_model_summary": False, "logger": False}
    return lambda: lightning.Trainer(accelerator=DEVICE, max_epochs=1, **options).fit(model, loader)


def stable_diffusion(_: Advice, __: Path) -> Work:
    """Runs a diffusers pipeline of Stable Diffusion 1.5's size, with its models offloaded."""
    import torch
    from diffusers import (
        AutoencoderKL,
        DDIMScheduler,
        StableDiffusionPipeline,
        UNet2DConditionModel,
    )

    with torch.device(DEVICE):
        widths = tuple(sized(width, 32) for width in (320, 640, 1280, 1280))
        unet = UNet2DConditionModel(64, block_out_channels=widths, cross_attention_dim=768)
        vae = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=tuple(sized(width, 32) for width in (128, 256, 512, 512)),
        )
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False)
    pipe.to(dtype=torch.bfloat16)
    if DEVICE == "cuda":
        pipe.enable_model_cpu_offload()
    text = torch.randn(1, 77, 768, dtype=torch.bfloat16)
    options = {"height": sized(512, 64), "width": sized(512, 64), "num_inference_steps": 20}
    return lambda: pipe(prompt_embeds=text, negative_prompt_embeds=text, **options)


def graph_network(advice: Advice, _: Path) -> Work:
    """Classifies small graphs with PyTorch Geometric's GIN."""
    import torch
    from torch_geometric.datasets import FakeDataset
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GIN, global_add_pool

    graphs = FakeDataset(2048, avg_num_nodes=30, avg_degree=4, num_channels=32, task="graph")
    graphs = graphs[torch.arange(sized(32768, 512)) % len(graphs)]
    loader = DataLoader(graphs, 512, shuffle=True, **advice.loader_options(0))
    model = advice.compiled(GIN(32, 256, 4, 10).to(DEVICE))
    optimizer = torch.optim.Adam(model.parameters())

    def epoch() -> None:
        for batch in loader:
            batch = batch.to(DEVICE)
            scores = global_add_pool(model(batch.x, batch.edge_index), batch.batch, len(batch))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, batch.y).backward()
            optimizer.step()

    return epoch


def lora(advice: Advice, _: Path) -> Work:
    """Fine-tunes a Llama with peft, and collects garbage after each step to save memory."""
    import torch
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(llama(16), LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW(param for param in model.parameters() if param.requires_grad)
    ids = torch.randint(32000, (sized(8, 1), sized(1024, 8)), device=DEVICE)
    collects = not advice.says("no gc.collect() in the loop")
    if not collects:
        gc.freeze()

    def step() -> None:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item())
        if collects:
            gc.collect()

    return step


def vision_transformer(advice: Advice, _: Path) -> Work:
    """Serves timm's ViT-B/16, one image at a time."""
    import timm
    import torch

    model = timm.create_model("vit_base_patch16_224", depth=sized(12, 1))
    model = advice.compiled(model.to(DEVICE, torch.bfloat16).eval())
    image = torch.randn(1, 3, 224, 224, dtype=torch.bfloat16)

    def request() -> object:
        with torch.no_grad():
            return model(image.to(DEVICE)).argmax().item()

    return request


WORKLOADS: dict[str, Workload] = {
    "lightning": lightning_fit,
    "diffusers": stable_diffusion,
    "graph": graph_network,
    "lora": lora,
    "vit": vision_transformer,
}
