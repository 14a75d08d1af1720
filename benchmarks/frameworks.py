"""Copies as Python programs make them: `frameworks.py torch|cupy|jax|loading FOLDER`.

Each framework first checks that its bytes survive the trip. See run.py for the protocol.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

# A case prepares whatever is not to be timed, and returns the work.
Cases = dict[str, Callable[[], Callable[[], object]]]

FLOATS = 64 << 20
BATCH = 8 << 20
LAUNCHES = 10_000


def synchronized(work: Callable[[], object]) -> Callable[[], Callable[[], object]]:
    import torch

    return lambda: lambda: (work(), torch.cuda.synchronize())


def torch_cases() -> Cases:
    import torch

    host = torch.randn(FLOATS)
    device = host.cuda()
    assert torch.equal(device.cpu(), host)
    a, b = torch.randn(4096, 4096), torch.randn(4096, 4096)
    small = torch.ones(1024, device="cuda")

    def launches() -> None:
        # Both processes use one core, since a virtual machine's cores differ too much in speed.
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [max(allowed)])
        for _ in range(LAUNCHES):
            small.add_(1)
        os.sched_setaffinity(0, allowed)

    def after_parallel_work(destination: Any, source: Any) -> Callable[[], object]:
        # The other side's threads must have stopped spinning, and ours must not.
        time.sleep(0.05)
        host[:BATCH].mul_(1)
        return synchronized(lambda: destination[:BATCH].copy_(source[:BATCH]))()

    return {
        "busy-up": lambda: after_parallel_work(device, host),
        "busy-down": lambda: after_parallel_work(host, device),
        "cuda": synchronized(host.cuda),
        "cpu": synchronized(device.cpu),
        "matmul": synchronized(lambda: (a.cuda() @ b.cuda()).cpu()),
        "launches": synchronized(launches),
    }


def random_floats() -> Any:
    import numpy

    return numpy.random.default_rng(0).random(FLOATS, dtype="float32")


def cupy_cases() -> Cases:
    import cupy

    host = random_floats()
    device = cupy.asarray(host)
    assert (device.get() == host).all()
    return {
        "asarray": lambda: lambda: (cupy.asarray(host), cupy.cuda.Device().synchronize()),
        "get": lambda: device.get,
    }


def jax_cases() -> Cases:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    host = random_floats()
    device = jax.device_put(host)
    assert (jax.device_get(device + 1) == host + 1).all()

    def device_get() -> Callable[[], object]:
        # JAX keeps an array's host copy, so each sample needs a new array.
        array = (device + 1).block_until_ready()
        return lambda: jax.device_get(array)

    return {
        "device_put": lambda: lambda: jax.device_put(host).block_until_ready(),
        "device_get": device_get,
    }


def save_model(folder: str) -> None:
    """A 4 GB Llama with random weights."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(intermediate_size=14336, num_hidden_layers=8, num_key_value_heads=8)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def loading_cases(folder: str) -> Cases:
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    def from_pretrained() -> Any:
        return AutoModelForCausalLM.from_pretrained(folder, device_map="cuda")

    file = f"{folder}/model.safetensors"
    on_host, model = load_file(file), from_pretrained().state_dict()
    for name, tensor in load_file(file, device="cuda").items():
        assert torch.equal(tensor, model[name])
    assert torch.equal(model["lm_head.weight"].cpu(), on_host["lm_head.weight"])
    return {
        "from_pretrained": synchronized(from_pretrained),
        "load_file": synchronized(lambda: load_file(file, device="cuda")),
    }


def serve(cases: Cases) -> None:
    for line in sys.stdin:
        work = cases[line.split()[0]]()
        started = time.perf_counter()
        # The result is dropped inside the timed span: freeing it is part of the cost.
        work()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")
    name, *arguments = sys.argv[1:]
    if name == "save_model":
        save_model(*arguments)
    else:
        serve(globals()[f"{name}_cases"](*arguments))
