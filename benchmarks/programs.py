"""Runs other libraries' own entry points plain, under `busway run` and under `busway record`.

The three take turns, and the outputs must be identical.
Models have random weights, so nothing is downloaded.
Run it from the GPU bundle: `python3 benchmarks/programs.py [SUITE...]`.
It prints Markdown, and exits with 1 if an output differs or `busway run` is over 3% slower.
"""

import hashlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from harness import BUSWAY, Processes, Rows, run_suites

# Each program prepares in a folder, and gives the work, whose result is an array on the host.
Work = Callable[[], Any]
DEVICE = "cuda"


def saved_llama(folder: str) -> Callable[..., Any]:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=6)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return partial(AutoModelForCausalLM.from_pretrained, folder)


def generated(model: Any) -> Any:
    import torch

    ids = torch.arange(3, 35, device=DEVICE)[None]
    return model.generate(ids, max_new_tokens=8, min_new_tokens=8, pad_token_id=0).cpu().numpy()


def with_transformers(folder: str) -> Work:
    load = saved_llama(folder)
    return lambda: generated(load(device_map=DEVICE))


def with_accelerate(folder: str) -> Work:
    from accelerate import cpu_offload

    return partial(generated, cpu_offload(saved_llama(folder)(), DEVICE))


def with_timm(folder: str) -> Work:
    import timm
    import torch

    model = timm.create_model("resnet50").to(DEVICE).eval().requires_grad_(False)
    batches = torch.randn(256, 3, 224, 224).split(64)
    return lambda: torch.cat([model(batch.to(DEVICE)).cpu() for batch in batches]).numpy()


def with_sentence_transformers(folder: str) -> Work:
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(1000))]
    BertTokenizer({word: place for place, word in enumerate(words)}).save_pretrained(folder)
    BertModel(BertConfig(vocab_size=len(words), num_hidden_layers=6)).save_pretrained(folder)
    texts = [" ".join(map(str, range(start, start + start % 60 + 1))) for start in range(900)]
    return partial(SentenceTransformer(folder, device=DEVICE).encode, texts)


def with_lightning(folder: str) -> Work:
    import lightning
    import torch
    from lightning.pytorch.demos.boring_classes import BoringModel

    loader = torch.utils.data.DataLoader(torch.randn(64, 65536, 32), batch_size=2)

    def train() -> Any:
        model = BoringModel()
        trainer = lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=2, barebones=True)
        trainer.fit(model, loader)
        return model.layer.weight.detach().cpu().numpy()

    return train


def image() -> Any:
    import numpy

    return numpy.random.default_rng(0).random((5001, 7003), "float32")


def with_cupy(folder: str) -> Work:
    import cupy
    from cupyx.scipy.ndimage import gaussian_filter

    pixels = image()
    return lambda: gaussian_filter(cupy.asarray(pixels), 2).get()


def with_numba(folder: str) -> Work:
    import numba
    import numpy

    # numba-cuda still asks for this alias, which NumPy 2.5 has dropped.
    vars(numpy).setdefault("row_stack", numpy.vstack)

    def scale(pixel: float) -> float:
        return 2 * pixel + 1

    return partial(numba.vectorize(["float32(float32)"], target="cuda")(scale), image())


def with_jax(folder: str) -> Work:
    import jax

    pixels = image()
    return lambda: jax.device_get(jax.image.resize(pixels, (2000, 3000), "nearest"))


PROGRAMS = {name[5:]: made for name, made in globals().items() if name.startswith("with_")}


def serve(name: str) -> None:
    """The protocol of harness.py. The case `digest` gives a hash of the results so far."""
    import torch

    torch.manual_seed(0)
    # Libraries print too.
    answers, sys.stdout = sys.stdout, sys.stderr
    with tempfile.TemporaryDirectory() as folder:
        work, digest = PROGRAMS[name](folder), hashlib.sha256()
        for line in sys.stdin:
            if line.startswith("digest"):
                print(int(digest.hexdigest()[:13], 16), file=answers, flush=True)
                continue
            started = time.perf_counter()
            result = work()
            seconds = time.perf_counter() - started
            digest.update(result.tobytes())
            print(seconds, file=answers, flush=True)


def compare(name: str) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        recording = [BUSWAY[0], "record", "--quiet", "--save", f"{folder}/run.busway", "--"]
        sides = [
            Processes([*before, sys.executable, __file__, "serve", name], 1)
            for before in ([], BUSWAY, recording)
        ]
        turns = [[side.time("work") for side in sides] for _ in range(10)][1:]
        is_same = len({side.time("digest") for side in sides}) == 1
        for side in sides:
            side.finish()
    plain = statistics.median(turn[0] for turn in turns)
    gain = statistics.median(turn[0] / turn[1] for turn in turns)
    cost = statistics.median(turn[2] / turn[0] - 1 for turn in turns)
    cells = f"{plain * 1e3:.0f} ms; `run` {gain:.2f}×; `record` {cost:+.0%}"
    cells += f"; outputs {'identical' if is_same else 'differ'}"
    yield f"{name} | {cells} | 0.97×", is_same and gain >= 0.97


if __name__ == "__main__":
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", HF_HUB_OFFLINE="1", TQDM_DISABLE="1")
    if sys.argv[1:2] == ["serve"]:
        serve(sys.argv[2])
    else:
        sys.exit(run_suites(__doc__, {name: partial(compare, name) for name in PROGRAMS}))
