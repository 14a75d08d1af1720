"""Each operation on an offloaded model gives the resident model's result, or is refused."""

import copy
import gc
import io

import busway
import pytest
from conftest import DEVICE, needs_gpu

torch = pytest.importorskip("torch")
cases = pytest.importorskip("torch_cases")
nn, SQUARE = torch.nn, 4 * cases.WIDTH**2
pytestmark = pytest.mark.usefixtures("small_weights_spill")


def offloaded_and_resident(model, passes=0, squares=2):
    """With room for two squares, every large weight spills."""
    resident = copy.deepcopy(model).to(DEVICE).requires_grad_(False)
    busway.offload(model, squares * SQUARE + 4096)
    for _ in range(passes):
        model(cases.ids())
    return model, resident


def is_spilled(parameter):
    return type(parameter) is not nn.Parameter and parameter._reference.weight.resident is None


@pytest.mark.parametrize(("passes", "squares"), [(0, 6), (10, 2)])
@pytest.mark.parametrize("name", cases.MODEL_OPERATIONS)
def test_an_operation_gives_the_resident_models_result(name, passes, squares):
    results = []
    for model in offloaded_and_resident(cases.Model(), passes, squares):
        torch.manual_seed(2)
        result = cases.MODEL_OPERATIONS[name](model, model.layers[3])
        results.append([result, [model(cases.ids()) for _ in range(10)], model.state_dict()])
    cases.assert_same(*results)


@pytest.mark.parametrize("passes", [0, 12])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, cases.saved])
def test_copies_of_many_like_weights_are_not_mixed_up(duplicate, passes):
    layers = (nn.Linear(cases.WIDTH, cases.WIDTH, bias=False) for _ in range(40))
    ours, theirs = offloaded_and_resident(nn.Sequential(*layers), squares=13)
    for _ in range(passes):
        ours(torch.ones(cases.WIDTH, device=DEVICE))
    cases.assert_same(duplicate(ours).state_dict(), theirs.state_dict())
    cases.assert_same(duplicate(list(ours.parameters())), list(theirs.parameters()))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("name", cases.REFUSED_OPERATIONS)
def test_a_refusal_names_offloading_and_changes_nothing(name):
    ours, theirs = offloaded_and_resident(cases.Model(), squares=6)
    for layer in ours.layers:
        with pytest.raises(RuntimeError, match=r"layers\.\d\.weight is offloaded"):
            cases.REFUSED_OPERATIONS[name](ours, layer)
    cases.assert_same(ours.state_dict(), theirs.state_dict())


def test_a_write_that_cannot_be_stored_changes_nothing(monkeypatch):
    ours, theirs = offloaded_and_resident(cases.Model())
    packs = iter([busway._native.pack, lambda *_: 1 / 0])
    monkeypatch.setattr(busway._native, "pack", lambda *arguments: next(packs)(*arguments))
    with pytest.raises(ZeroDivisionError):
        torch._foreach_zero_([ours.layers[1].weight, ours.layers[2].weight])
    cases.assert_same(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["assign data", "share data", "convert", "load", "deepcopy"])
def test_a_changed_weight_spills_again(name):
    model, _ = offloaded_and_resident(cases.Model(), passes=10)
    cases.MODEL_OPERATIONS[name](model, model.layers[3])
    gc.collect()
    model(cases.ids())
    for one in (model, copy.deepcopy(model)):
        assert all(is_spilled(layer.weight) for layer in one.layers)


def test_parameters_stay_the_objects_that_the_program_holds():
    model = cases.Model()
    held = [layer.weight for layer in model.layers[:4]]
    offloaded_and_resident(model, passes=10, squares=9)
    assert all(one is layer.weight for one, layer in zip(held, model.layers, strict=False))
    assert any(type(layer.weight) is nn.Parameter for layer in model.layers[4:])


def test_memory_that_another_library_lends_never_spills():
    model, _ = offloaded_and_resident(cases.Model())
    lent = [torch.from_dlpack(one.detach().clone()) for one in model.layers.parameters()]
    addresses, given = [one.data_ptr() for one in lent], iter(lent)
    model.layers._apply(lambda _: next(given))
    assert [one.data_ptr() for one in model.layers.parameters()] == addresses
    assert {type(one) for one in model.layers.parameters()} == {nn.Parameter}


def test_memory_from_before_offloading_is_left_behind():
    model = cases.Model()
    before = model.state_dict()
    ours, theirs = offloaded_and_resident(model)
    torch._foreach_zero_(list(before.values()))
    cases.assert_same(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_fused_layer_keeps_its_fused_path(mode):
    model = nn.TransformerEncoderLayer(cases.WIDTH, 2, cases.WIDTH, batch_first=True).eval()
    x = torch.randn(2, 5, cases.WIDTH, device=DEVICE)
    models = offloaded_and_resident(model, squares=4)
    with mode():
        cases.assert_same(*(one(x) for one in models))


def test_a_compiled_model_gives_the_same_result():
    ours, theirs = offloaded_and_resident(cases.Model())
    compiled = torch.compile(ours, backend="eager")
    for _ in range(2):
        cases.assert_same(compiled(cases.ids()), theirs(cases.ids()))
        for model in (ours, theirs):
            model.layers[3].weight.mul_(2)


@pytest.mark.skipif(not torch.version.cuda, reason="needs a build of PyTorch for CUDA")
def test_native_code_that_reads_a_weights_memory_is_refused():
    model, _ = offloaded_and_resident(cases.Model())
    for read in (torch.utils.dlpack.to_dlpack, torch.Tensor.data_ptr):
        with pytest.raises(RuntimeError, match="is offloaded"):
            read(model.layers[3].weight)


@needs_gpu
def test_saving_takes_no_room_on_the_gpu():
    model, _ = offloaded_and_resident(cases.Model())
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.save(model.state_dict(), io.BytesIO())
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@needs_gpu
def test_moving_to_the_host_ends_the_offloading():
    ours, theirs = offloaded_and_resident(cases.Model())
    cases.assert_same(ours.cpu().state_dict(), theirs.cpu().state_dict())
    assert {type(one) for one in ours.parameters()} == {nn.Parameter}
    assert ours.head.weight is ours.layers[0].weight
