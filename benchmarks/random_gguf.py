"""Writes a Q4_K GGUF model with random weights, so that llama.cpp can be timed with no download.

`moe` has the layers of Qwen3-30B-A3B, and `dense` those of Qwen3-32B. The vocabulary is small, and
each byte of a prompt is one token. It needs NumPy.
"""

import argparse
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY = 4096
HEAD_SIZE = 128
EXPERTS, EXPERTS_USED = 128, 8
BLOCK_WEIGHTS, BLOCK_BYTES = 256, 144
ALIGNMENT = 32
# Weights are slices of this many random blocks, since generating them all would take too long.
POOL_BLOCKS = 1 << 16

# These are GGUF's numbers for tensor types, token types and value types.
F32, Q4_K = 0, 12
NORMAL, UNKNOWN, CONTROL, BYTE = 1, 2, 3, 6
VALUE_TYPES = {int: 4, float: 6, bool: 7, str: 8, list: 9}
INT32 = 5


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    # The width of the feed-forward network or, in a MoE model, of each expert.
    ffn_width: int
    is_moe: bool

    @property
    def expert_mib(self) -> float:
        """The size of one of an expert's three matrices, which is llama.cpp's smallest upload."""
        return self.width * self.ffn_width / BLOCK_WEIGHTS * BLOCK_BYTES / (1 << 20)


def dense(layers: int = 64) -> Shape:
    return Shape(layers, width=5120, heads=64, kv_heads=8, ffn_width=25600, is_moe=False)


def moe(layers: int = 48, expert_mib: float = 0.84) -> Shape:
    """Widths are whole blocks, so the experts have the nearest size that this allows."""
    real = Shape(layers, width=2048, heads=32, kv_heads=4, ffn_width=768, is_moe=True)

    def scaled(width: int) -> int:
        return max(1, round(width * expert_mib / real.expert_mib / BLOCK_WEIGHTS)) * BLOCK_WEIGHTS

    # An expert is only three blocks wide, so narrowing the model gives finer steps.
    if expert_mib < real.expert_mib:
        return replace(real, width=scaled(real.width))
    return replace(real, ffn_width=scaled(real.ffn_width))


@dataclass(frozen=True)
class Tensor:
    name: str
    # The row's length comes first, as in the file.
    dimensions: tuple[int, ...]
    # A tensor has either F32 values, or random Q4_K weights with this standard deviation.
    values: Any = None
    deviation: float = 0

    @property
    def size(self) -> int:
        count = math.prod(self.dimensions)
        return count // BLOCK_WEIGHTS * BLOCK_BYTES if self.values is None else 4 * count


def matrix(name: str, *dimensions: int) -> Tensor:
    # Small outputs keep tokens distinct from layer to layer, so they choose different experts.
    return Tensor(name, dimensions, deviation=0.5 / math.sqrt(dimensions[0]))


def norm(name: str, width: int) -> Tensor:
    return Tensor(name, (width,), np.ones(width, "<f4"))


def router(name: str, width: int, random: Any) -> Tensor:
    """Some experts are rarely chosen, as in a trained model, which splits uploads into runs."""
    popularity = random.uniform(0, 1, (EXPERTS, 1))
    values = random.standard_normal((EXPERTS, width)) * popularity / math.sqrt(width)
    return Tensor(name, (width, EXPERTS), values.astype("<f4"))


def layer_tensors(shape: Shape, random: Any) -> Iterator[Tensor]:
    width, ffn_width = shape.width, shape.ffn_width
    yield norm("attn_norm", width)
    yield norm("attn_q_norm", HEAD_SIZE)
    yield norm("attn_k_norm", HEAD_SIZE)
    for name, heads in ("q", shape.heads), ("k", shape.kv_heads), ("v", shape.kv_heads):
        yield matrix(f"attn_{name}", width, heads * HEAD_SIZE)
    yield matrix("attn_output", shape.heads * HEAD_SIZE, width)
    yield norm("ffn_norm", width)
    if shape.is_moe:
        yield router("ffn_gate_inp", width, random)
    for name, dimensions in (
        ("down", (ffn_width, width)),
        ("gate", (width, ffn_width)),
        ("up", (width, ffn_width)),
    ):
        if shape.is_moe:
            yield matrix(f"ffn_{name}_exps", *dimensions, EXPERTS)
        else:
            yield matrix(f"ffn_{name}", *dimensions)


def model_tensors(shape: Shape, random: Any) -> Iterator[Tensor]:
    yield matrix("output", shape.width, VOCABULARY)
    yield norm("output_norm", shape.width)
    yield Tensor("token_embd", (shape.width, VOCABULARY), deviation=1)
    for layer in range(shape.layers):
        for tensor in layer_tensors(shape, random):
            yield replace(tensor, name=f"blk.{layer}.{tensor.name}")


def metadata(shape: Shape) -> dict[str, Any]:
    architecture = "qwen3moe" if shape.is_moe else "qwen3"
    model = {
        "block_count": shape.layers,
        "context_length": 32768,
        "embedding_length": shape.width,
        "feed_forward_length": shape.ffn_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    if shape.is_moe:
        model["expert_count"], model["expert_used_count"] = EXPERTS, EXPERTS_USED
        model["expert_feed_forward_length"] = shape.ffn_width
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
    tokens |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    tokens |= {f"word{number}": NORMAL for number in range(len(tokens), VOCABULARY)}
    tokenizer = {
        "model": "llama",
        "tokens": list(tokens),
        "token_type": list(tokens.values()),
        "add_bos_token": False,
        "add_space_prefix": False,
    }
    return {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in model.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()},
    }


def encode(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        # llama.cpp wants single integers unsigned, but token types signed.
        element = INT32 if isinstance(value[0], int) else VALUE_TYPES[type(value[0])]
        return struct.pack("<IQ", element, len(value)) + b"".join(map(encode, value))
    return struct.pack({int: "<I", float: "<f", bool: "?"}[type(value)], value)


def header(values: dict[str, Any], tensors: list[Tensor]) -> bytes:
    out = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(values))
    for key, value in values.items():
        out += encode(key) + encode(VALUE_TYPES[type(value)]) + encode(value)
    offset = 0
    for tensor in tensors:
        assert tensor.size % ALIGNMENT == 0, "tensors are written without padding"
        rank, kind = len(tensor.dimensions), Q4_K if tensor.values is None else F32
        out += encode(f"{tensor.name}.weight")
        out += struct.pack(f"<I{rank}QIQ", rank, *tensor.dimensions, kind, offset)
        offset += tensor.size
    return out + bytes(-len(out) % ALIGNMENT)


def random_blocks(random: Any, deviation: float) -> Any:
    """Q4_K blocks whose weights have a mean of zero."""
    blocks = random.integers(0, 256, (POOL_BLOCKS, BLOCK_BYTES), dtype="u1")
    # A weight is `d * scale * nibble - dmin * min`. These bytes make each scale and min 1.
    blocks[:, 4:16] = [0x01] * 8 + [0x11] * 4
    nibbles = np.arange(16)
    d = deviation / nibbles.std()
    blocks[:, :4] = np.array([d, d * nibbles.mean()], "<f2").view("u1")
    return blocks


def write(path: Path, shape: Shape) -> None:
    random = np.random.default_rng(0)
    tensors = list(model_tensors(shape, random))
    pool = cache(partial(random_blocks, random))
    with path.open("wb") as file:
        file.write(header(metadata(shape), tensors))
        for tensor in tensors:
            if tensor.values is not None:
                file.write(tensor.values)
                continue
            remaining = tensor.size // BLOCK_BYTES
            while remaining:
                # Each slice starts somewhere new, so uploading the wrong bytes changes the logits.
                blocks = pool(tensor.deviation)[random.integers(POOL_BLOCKS // 2) :][:remaining]
                file.write(blocks)
                remaining -= len(blocks)
        # Otherwise the kernel would write the file to disk during a later measurement.
        file.flush()
        os.fsync(file.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["moe", "dense"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, default=8, help="default: 8")
    parser.add_argument("--expert-mib", type=float, default=0.84, help="for moe; default: 0.84")
    options = parser.parse_args()
    if options.layers < 1 or not 0 < options.expert_mib < math.inf:
        parser.error("--layers and --expert-mib must be positive")
    is_moe = options.kind == "moe"
    shape = moe(options.layers, options.expert_mib) if is_moe else dense(options.layers)
    write(options.file, shape)


if __name__ == "__main__":
    main()
