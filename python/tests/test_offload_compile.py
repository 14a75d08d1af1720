"""`torch.compile` on an offloaded model."""

import copy
import os

import busway
import pytest
from conftest import DEVICE, ON_GPU
from offload_models import (
    SQUARE,
    WIDTH,
    Layers,
    flux,
    flux_step,
    inputs,
    llama,
    lora,
    nn,
    reasons,
    torch,
)

pytestmark = pytest.mark.usefixtures("gpu")
# Inductor needs seconds for each graph on a CPU, so only some tests use it there.
BACKEND = "inductor" if ON_GPU or "BUSWAY_TEST_INDUCTOR" in os.environ else "aot_eager"


@pytest.fixture(autouse=True)
def graphs():
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


def pair(model, vram):
    return copy.deepcopy(model).to(DEVICE), busway.offload(model, vram)


def assert_same_compiled(found, expected):
    """Inductor tunes its GPU kernels by timing them, so two compilations may round differently."""
    tolerance = 1e-5 if ON_GPU else 0
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def frozen(model):
    return model.eval().requires_grad_(False)


@pytest.mark.filterwarnings("error::UserWarning", "ignore:TensorFloat32")
@pytest.mark.parametrize(
    ("mode", "backend"), [(torch.no_grad, "inductor"), (torch.inference_mode, BACKEND)]
)
def test_one_graph_gives_the_same_results_within_the_budget(gpu, graphs, mode, backend, caplog):
    model = frozen(nn.Sequential(nn.Embedding(640, WIDTH), Layers(12)))
    resident, offloaded = pair(model, 6 * SQUARE)
    compiled = [torch.compile(one, fullgraph=True, backend=backend) for one in (resident, model)]
    with mode():
        for _ in range(12):
            ids, gpu.late = torch.randint(640, (1, 64), device=DEVICE), 0
            assert torch.equal(*(one(ids) for one in compiled))
            assert torch.equal(resident(ids), offloaded(ids))
    assert (graphs(), gpu.late, gpu.peak) == (2, 0, 6 * SQUARE)
    assert [one.message for one in caplog.records if one.levelname == "WARNING"] == []


@pytest.mark.parametrize("eager_passes", [0, 12])
def test_repeated_blocks_are_compiled_once(graphs, eager_passes):
    model = frozen(nn.Sequential(*(Layers(3) for _ in range(10))))
    resident, offloaded = pair(model, 20 * SQUARE)
    x = inputs()
    for _ in range(eager_passes):
        offloaded(x)
    torch.compiler.reset()
    for block in [*resident, *offloaded]:
        block.compile(fullgraph=True, backend=BACKEND)
    for _ in range(10):
        assert torch.equal(resident(x), offloaded(x))
    assert graphs() == 2


def test_inductor_does_not_put_an_activation_in_a_resident_weights_memory():
    resident, offloaded = pair(frozen(Layers(8)), 7 * SQUARE)
    x = torch.randn(WIDTH, WIDTH, device=DEVICE)

    def run(model):
        first, last = model.layers[1].weight, model.layers[-1].weight
        return model(x) @ (first.half().float() + last.half().float()).exp()

    assert torch.equal(*(torch.compile(run)(one) for one in (resident, offloaded)))
    assert all(map(torch.equal, resident.parameters(), offloaded.parameters()))


def test_a_changed_weight_is_seen_without_compiling_again(graphs):
    resident, offloaded = pair(frozen(Layers(8)), 4 * SQUARE)
    compiled = [torch.compile(one, backend=BACKEND) for one in (resident, offloaded)]
    for turn in range(3):
        x, state = inputs(), Layers(8).state_dict()
        assert torch.equal(*(one(x) for one in compiled))
        for one in resident, offloaded:
            one.load_state_dict(state)
            one.to(DEVICE)
        if turn == 1:
            busway.offload(offloaded, 5 * SQUARE)
    assert graphs() == 2
    assert torch.equal(offloaded.cpu()(x.cpu()), resident.cpu()(x.cpu()))


def test_a_result_never_shares_a_weight_and_a_write_falls_back():
    def run(model, x):
        first, last = model.layers[0].weight, model.layers[-1].weight
        copies = [one.clone() for one in (first, last)] + [last.index_fill(0, x.argmax(1), 0)]
        first.mul_(2)
        return [*copies, first.t()[3:], last.double(), model(x)]

    resident, offloaded = pair(frozen(Layers(8)), 6 * SQUARE)
    compiled, x = torch.compile(run, backend=BACKEND), inputs()
    for _ in range(2):
        results = [compiled(one, x) for one in (resident, offloaded)]
        assert all(map(torch.equal, *results))
        results[1][1].zero_()


@pytest.mark.parametrize(("is_autocast", "backend"), [(False, "inductor"), (True, BACKEND)])
def test_the_backward_pass_fetches_again(gpu, is_autocast, backend):
    resident, offloaded = pair(frozen(Layers(12)), 4 * SQUARE)
    x, gradients, kept = inputs().requires_grad_(), [], []

    def keep(saved):
        kept.append(saved.nbytes)
        return saved

    for one in resident, offloaded:
        kept.clear()
        with torch.autocast(DEVICE, enabled=is_autocast):
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved):
                loss = torch.compile(one, backend=backend, fullgraph=True)(x).sum()
        gradients += torch.autograd.grad(loss, x)
    assert torch.equal(*gradients) and sum(kept) < SQUARE and gpu.peak == 4 * SQUARE


def test_an_automatic_budget_causes_no_recompiling(graphs, monkeypatch):
    from busway._offload import gpu_memory

    monkeypatch.setattr(gpu_memory, "read", lambda _: gpu_memory.Memory(*[8 * SQUARE] * 3))
    model = frozen(nn.Sequential(*(Layers(3) for _ in range(4))))
    resident, offloaded = pair(model, "auto")
    for block in [*resident, *offloaded]:
        block.compile(fullgraph=True, backend=BACKEND)
    for _ in range(3):
        assert torch.equal(resident(x := inputs()), offloaded(x))
    assert graphs() == 2


def test_flux_with_its_blocks_compiled(graphs):
    model = frozen(flux())
    resident, offloaded = pair(model, sum(one.nbytes for one in model.parameters()) * 2 // 3)
    for one in resident, offloaded:
        one.compile_repeated_blocks(fullgraph=True, dynamic=False, backend=BACKEND)
    expected, count = flux_step(resident), graphs()
    assert_same_compiled(flux_step(offloaded), expected)
    # Compiling one block can tune a kernel again that an earlier block has already run.
    found = flux_step(offloaded)
    busway.offload(offloaded, sum(one.nbytes for one in model.parameters()) // 2)
    assert torch.equal(flux_step(offloaded), found) and graphs() == 2 * count


def test_a_lora_step_with_checkpointing():
    model = pytest.importorskip("peft").get_peft_model(llama(num_hidden_layers=2), lora(["q_proj"]))
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    ids, gradients = torch.randint(200, (1, 9), device=DEVICE), []
    for one in pair(model, 14 * SQUARE):
        torch.compile(one, backend=BACKEND)(ids, use_cache=False).logits.sum().backward()
        gradients.append([it.grad for it in one.parameters() if it.requires_grad])
    assert len(gradients[0]) == 4
    assert_same_compiled(*gradients)


@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_quantised_weights(library, monkeypatch):
    monkeypatch.setattr("busway._offload.inventory.MIN_SPILL_BYTES", SQUARE // 8)
    model = frozen(Layers(8))
    if library == "torchao":
        ao = pytest.importorskip("torchao.quantization")
        ao.quantize_(model, ao.Int8WeightOnlyConfig())
    else:
        linear = pytest.importorskip("bitsandbytes").nn.Linear4bit
        model.layers = nn.ModuleList(linear(WIDTH, WIDTH, bias=False) for _ in range(8))
    resident, offloaded = pair(model, SQUARE * (5 if library == "torchao" else 7) // 4)
    assert "streamed" in str(busway.placement(offloaded).json())
    x = inputs()
    with torch.no_grad():
        compiled = [
            torch.compile(one, backend=BACKEND, fullgraph=True) for one in (resident, model)
        ]
        assert torch.equal(*(one(x) for one in compiled))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_an_automatic_budget_yields_under_a_whole_compiled_model(gpu, monkeypatch, is_in_place):
    from busway._offload import gpu_memory

    def read(_):
        room = 40 * SQUARE - gpu.now - others
        return gpu_memory.Memory(40 * SQUARE, room, room)

    others = 0
    monkeypatch.setattr(gpu_memory, "read", read)
    resident, offloaded = pair(frozen(Layers(40)), "auto")
    # The compilation below is then found in the cache.
    torch.compile(offloaded, backend="aot_eager")(inputs())
    compiled = offloaded if is_in_place else torch.compile(offloaded, backend="aot_eager")
    if is_in_place:
        offloaded.compile(backend="aot_eager")
    compiled(inputs())
    before, others = gpu.now, 40 * SQUARE - gpu.now
    for _ in range(3):
        assert torch.equal(compiled(x := inputs()), resident(x))
    assert gpu.now < before
    assert torch.equal(copy.deepcopy(compiled)(x), resident(x))


@pytest.mark.parametrize("method", ["compile", "compile_repeated_blocks"])
def test_layerwise_casting(monkeypatch, method):
    monkeypatch.setattr("busway._offload.inventory.MIN_SPILL_BYTES", SQUARE // 8)
    results = []
    for is_offloaded in False, True:
        torch.manual_seed(0)
        model = frozen(flux())
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        size = sum(one.nbytes for one in model.parameters())
        flux_step(busway.offload(model, size * 3 // 4) if is_offloaded else model.to(DEVICE))
        getattr(model, method)(backend="aot_eager")
        with torch.no_grad():
            results.append([flux_step(model) for _ in range(2)])
    assert all(map(torch.equal, *results))


def test_a_compiled_model_can_leave_the_gpu(gpu):
    model = busway.offload(frozen(Layers(8)), 4 * SQUARE)
    torch.compile(model, backend=BACKEND)(inputs())
    if ON_GPU:
        assert all(type(one) is nn.Parameter for one in model.cpu().parameters())
    else:
        streamer = model.layers[0].weight._reference.streamer
        streamer.device = torch.device("meta")
        model._apply(lambda one: one.to("cpu", copy=True))
        assert all(type(one) is nn.Parameter for one in model.parameters())


def test_blocks_without_data_do_not_break_other_code():
    model = busway.offload(frozen(nn.Sequential(*(Layers(3) for _ in range(4)))), 8 * SQUARE)
    for block in model:
        block.compile(backend="aot_eager")
    model.to("meta")
    assert torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1)) == 2


def test_assigned_weights_spill_again():
    model = busway.offload(frozen(Layers()), 4 * SQUARE)
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(12):
        compiled(inputs())
    for one in model.parameters():
        one.data = torch.randn(WIDTH, WIDTH, device=DEVICE)
    compiled(inputs())
    assert reasons(model)["fits"] == SQUARE


def test_a_refused_budget_keeps_the_ring_and_the_handles():
    resident, offloaded = pair(frozen(Layers(8)), 5 * SQUARE)
    compiled = torch.compile(offloaded, backend="aot_eager")
    for _ in range(12):
        compiled(x := inputs())
    weight = offloaded.layers[0].weight
    window = weight._reference.streamer.window
    handle, ring = weight.handle, window.ring
    with pytest.raises(ValueError, match="too little"):
        busway.offload(offloaded, 10)
    assert window.ring is ring and weight.handle is handle
    assert torch.equal(compiled(x), resident(x))


def test_a_weight_that_is_expanded_to_a_dynamic_batch_can_be_written():
    def run(model, x):
        for layer in model.layers:
            layer.weight.expand(x.shape[0], -1, -1)[0].add_(1)
        return model(x)

    models, x = pair(frozen(Layers(4)), 3 * SQUARE), inputs()
    for one in models:
        torch.compile(run, backend="aot_eager", dynamic=True)(one, x)
    assert all(map(torch.equal, *(one.parameters() for one in models)))


@pytest.mark.parametrize("eager_passes", [0, 12])
def test_one_expert_is_read_without_its_stack(gpu, eager_passes):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.stacks = nn.ParameterList(torch.randn(8, WIDTH, WIDTH) for _ in range(8))

        def forward(self, x):
            for stack in self.stacks:
                x = (x @ stack[3].t()).tanh()
            return x

    resident, offloaded = pair(frozen(Experts()), 26 * SQUARE)
    for _ in range(eager_passes):
        offloaded(inputs())
    compiled, gpu.peak = [torch.compile(one, backend=BACKEND) for one in (resident, offloaded)], 0
    for _ in range(12):
        x = inputs()
        assert torch.equal(*(one(x) for one in compiled))
    assert gpu.peak <= 26 * SQUARE


def test_saved_tensors_may_be_copied_and_a_saved_weight_may_not_change():
    x, gradients = inputs().requires_grad_(), []
    for one in pair(frozen(Layers(8)), 4 * SQUARE):
        compiled = torch.compile(one, backend="aot_eager")
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            gradients += torch.autograd.grad(compiled(x).sum(), x)
        loss = compiled(x).sum()
        one.layers[4].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert torch.equal(*gradients)
