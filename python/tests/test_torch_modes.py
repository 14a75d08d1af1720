"""Under PyTorch's tracers, transforms and modes, busway's copies give what PyTorch's own give."""

import threading

import busway
import pytest
from conftest import DEVICE, needs_gpu

torch = pytest.importorskip("torch")
cases = pytest.importorskip("torch_cases")
pytestmark = pytest.mark.usefixtures("torch_gpu")


def own_copy(tensor):
    return tensor.to(DEVICE, copy=True)


@pytest.mark.parametrize("way", cases.TRANSFORMS)
@pytest.mark.parametrize("upload", cases.UPLOADS)
def test_an_upload_takes_part_in_a_transform(upload, way):
    x, transform = torch.randn(4, 6), cases.TRANSFORMS[way]
    cases.assert_same(transform(cases.UPLOADS[upload], x), transform(own_copy, x))


@pytest.mark.parametrize("mode", ["dispatch mode", "function mode"])
def test_a_mode_sees_the_copy(mode):
    x = torch.randn(4, 6)
    with cases.CONTEXTS[mode]():
        ours, theirs = busway.to_device(x), own_copy(x)
    cases.assert_same([ours, theirs], [own_copy(x * 2)] * 2)


@pytest.mark.parametrize("context", cases.CONTEXTS)
def test_prefetch_makes_batches_in_the_callers_state(context):
    x = torch.randn(4, 4, requires_grad=True)

    def batches():
        for _ in range(2):
            gradient = None
            if torch.is_grad_enabled():
                (gradient,) = torch.autograd.grad((x * x).sum(), x)
                gradient = gradient.tolist()
            product = x.detach() @ x.detach()
            yield product, str(torch.empty(1).device), gradient, product.is_inference()

    with cases.CONTEXTS[context]():
        ours = list(busway.prefetch(batches()))
        theirs = [(own_copy(product), *rest) for product, *rest in batches()]
    cases.assert_same(ours, theirs)


def test_a_default_device_costs_neither_the_fast_copy_nor_the_thread(monkeypatch):

    monkeypatch.setattr("busway._frameworks.for_torch.copy_to_gpu", None)
    batches = ((torch.ones(3), threading.current_thread().name) for _ in range(1))
    with torch.device("cpu"):
        ((_, thread),) = busway.prefetch(batches)
    assert thread == "busway-prefetch"


def test_narrowing_is_traced_too():
    def narrow(x):
        return busway.to_device(x, dtype="int16")

    for way in ("jit.trace", "make_fx", "vmap"):
        expected = cases.TRANSFORMS[way](lambda x: own_copy(x).short(), torch.arange(6))
        cases.assert_same(cases.TRANSFORMS[way](narrow, torch.arange(6)), expected)


@pytest.mark.parametrize("way", ["compile", "export", "strict export"])
def test_a_copy_goes_into_a_whole_graph(way):
    class Copies(torch.nn.Module):
        def forward(self, x):
            sent = busway.to_device({"x": x, "name": "a"}, dtype="float16")["x"]
            return sent + 1, busway.to_host(busway.to_device(x) * 2)

    x = torch.randn(4, 6)
    if way == "compile":
        graph = torch.compile(Copies(), backend="aot_eager", fullgraph=True)
    else:
        graph = torch.export.export(Copies(), (x + 1,), strict=way != "export").module()
    cases.assert_same(graph(x), (own_copy(x).half() + 1, x * 2))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_dynamo_never_traces_a_read_of_sys_modules():
    """Dynamo puts a guard on whatever global it reads."""

    def copies(x):
        sent = busway.to_host(busway.to_device(x)) + 1
        return sum(busway.prefetch([sent, busway.pack(sent)]))

    x, guards = torch.randn(4, 6), []
    compiled = torch._dynamo.optimize("eager", guard_export_fn=guards.extend)(copies)
    cases.assert_same(compiled(x), own_copy(x + 1) * 2)
    assert guards and [guard.name for guard in guards if "sys.modules" in guard.name] == []


def test_what_cannot_go_into_a_graph_runs_beside_it():
    def copies(x):
        return busway.to_device(busway.pack(x + 1)) * 2

    compiled = torch.compile(copies, backend="eager")
    for x in torch.randn(2, 4, 6):
        cases.assert_same(compiled(x), own_copy(x + 1) * 2)


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this PyTorch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
@pytest.mark.parametrize("upload", cases.UPLOADS)
def test_names_are_kept(upload):
    sent = cases.UPLOADS[upload](torch.ones(2, 3, names=("row", "column")))
    assert sent.names == busway.to_host(sent).names == ("row", "column")


@needs_gpu
@pytest.mark.parametrize("way", cases.TRANSFORMS)
def test_a_download_takes_part_in_a_transform(way):
    x, transform = torch.randn(4, 6, device="cuda"), cases.TRANSFORMS[way]
    expected = transform(lambda x: x.cpu(), x)
    cases.assert_same(transform(lambda x: busway.to_host(x), x), expected)
    cases.assert_same(transform(lambda x: busway.to_host([x])[0], x), expected)


@needs_gpu
def test_a_download_into_out_is_traced_and_resolves_a_conjugate():
    x = torch.randn(4, 6, device="cuda")
    traced = cases.TRANSFORMS["make_fx"](lambda x: busway.to_host(x, out=torch.empty(4, 6)), x)
    assert torch.equal(traced, x.cpu() + 1)
    waves = torch.complex(x, x).conj()
    assert torch.equal(busway.to_host(waves, out=torch.empty(4, 6, dtype=waves.dtype)), waves.cpu())
