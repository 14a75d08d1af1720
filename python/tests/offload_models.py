"""Small models for the tests of `offload`."""

import copy

import busway
import pytest
from conftest import DEVICE

torch = pytest.importorskip("torch")
nn = torch.nn
WIDTH = 64
SQUARE = 4 * WIDTH * WIDTH


def squares(count):
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count))


class Layers(nn.Module):
    def __init__(self, count=24):
        super().__init__()
        self.layers = squares(count)

    def forward(self, x, order=None):
        for place in range(len(self.layers)) if order is None else order:
            x = x + self.layers[place](x).tanh()
        return x


def offloaded_and_resident(model, vram):
    resident = copy.deepcopy(model).to(DEVICE).eval().requires_grad_(False)
    return resident, busway.offload(model.eval(), vram=vram)


def inputs():
    return torch.randn(2, WIDTH, device=DEVICE)


def assert_same(resident, offloaded, *given):
    assert torch.equal(resident(*given), offloaded(*given))


def llama(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 200, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(num_attention_heads=4, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def lora(targets, **options):
    peft = pytest.importorskip("peft")
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)


def flux(**options):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"in_channels": 8, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=2, **sizes | options)


def flux_step(model, dtype=torch.float32):
    x = torch.linspace(-1, 1, 40, device=DEVICE, dtype=dtype).view(1, 5, 8)
    return model(x, x, x[:, 0], x[:, 0, 0], x[0, :, :3], x[0, :, :3]).sample


def reasons(model):
    """The bytes that `placement` gives for each reason."""
    found = {}
    for tensor in busway.placement(model).json()["tensors"]:
        found[tensor["reason"]] = found.get(tensor["reason"], 0) + tensor["bytes"]
    return found
