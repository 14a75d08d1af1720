"""`offload`: training adapters on a frozen model that does not fit."""

import copy

import busway
import pytest
from conftest import DEVICE
from offload_models import SQUARE, WIDTH, Layers, llama, lora, reasons, torch

cases = pytest.importorskip("torch_cases")
pytestmark = pytest.mark.usefixtures("gpu")


def train(model, steps=6):
    optimizer = torch.optim.AdamW(one for one in model.parameters() if one.requires_grad)
    losses = []
    for _ in range(steps):
        loss = model(input_ids=cases.ids(), labels=cases.ids()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    return losses, model.state_dict()


def adapted(model):
    torch.manual_seed(3)
    return pytest.importorskip("peft").get_peft_model(model, lora("all-linear")).train()


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("is_peft_first", [False, True])
def test_lora_trains_as_it_does_resident_within_the_budget(gpu, is_peft_first, is_checkpointed):
    model, budget = llama(num_hidden_layers=4), 16 * SQUARE
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    resident = adapted(copy.deepcopy(model)).to(DEVICE)
    if is_peft_first:
        model = busway.offload(adapted(model), budget)
    else:
        model = adapted(busway.offload(model, budget))
    trained = train(model)
    # The comparison reads all of the embedding, which training does not.
    assert gpu.peak <= budget and reasons(model)["streamed"] > budget
    cases.assert_same(trained, train(resident))


def test_the_window_is_larger_while_there_is_a_backward_pass():
    model, x = Layers().requires_grad_(False), torch.ones(2, WIDTH, device=DEVICE)
    for is_training, squares in (True, 5), (False, 3):
        busway.offload(model, 12 * SQUARE)
        for _ in range(10):
            loss = model(x.requires_grad_(is_training)).sum()
            if is_training:
                loss.backward()
        assert busway.placement(model).json()["window_bytes"] == squares * SQUARE


def test_trainable_parameters_keep_their_optimizer_and_gradients_and_never_spill():
    model = Layers().requires_grad_(False)
    model.layers[5].requires_grad_()
    resident = copy.deepcopy(model).to(DEVICE)
    models = [model, resident]
    optimizers = [torch.optim.SGD(one.layers[5].parameters(), lr=0.1) for one in models]
    for one in models:
        one.layers[5].weight.grad = torch.ones_like(one.layers[5].weight)
    for room in (4, 8):
        busway.offload(model, room * SQUARE)
        for one, optimizer in zip(models, optimizers, strict=True):
            one(torch.ones(2, WIDTH, device=DEVICE)).sum().backward()
            optimizer.step()
        cases.assert_same(model.state_dict(), resident.state_dict())
        assert reasons(model)["trainable"] == SQUARE


def test_a_small_module_beside_a_frozen_one_stays_trainable():
    base, head = Layers().requires_grad_(False), Layers(1)
    busway.offload([base, head], 6 * SQUARE)
    for _ in range(40):
        base(torch.ones(WIDTH, device=DEVICE))
    assert head.layers[0].weight.requires_grad


def test_a_few_frozen_weights_do_not_make_a_loaded_model_one_to_train():
    model = Layers()
    model.layers[0].requires_grad_(False)
    busway.offload(model, 2 * SQUARE)
    assert not any(one.requires_grad for one in model.parameters())


def test_autocast_keeps_no_converted_weights_for_the_backward_pass():
    def gradient_and_saved_bytes(model):
        x, saved = torch.ones(2, WIDTH, device=DEVICE, requires_grad=True), []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda it: saved.append(it) or it, lambda it: it
        )
        with hooks, torch.autocast(DEVICE, torch.bfloat16):
            loss = model(x).sum()
        loss.backward()
        return x.grad, sum(one.nbytes for one in saved if type(one) is torch.Tensor)

    model = Layers().requires_grad_(False)
    expected, all_bytes = gradient_and_saved_bytes(copy.deepcopy(model).to(DEVICE))
    busway.offload(model, 2 * SQUARE)
    for _ in range(6):
        gradient, saved_bytes = gradient_and_saved_bytes(model)
        assert torch.equal(gradient, expected) and saved_bytes == all_bytes - 24 * SQUARE // 2


def test_a_converted_weight_is_a_copy_like_any_other():
    def run(model):
        weight = model.layers[3].weight
        with torch.autocast(DEVICE, torch.bfloat16):
            first, second = weight.half(), weight.t().bfloat16()
            third = first.float()
        weight.mul_(3)
        second.add_(1)
        return first, second, third, weight.detach(), copy.deepcopy(first), cases.saved(third)

    model = Layers().requires_grad_(False)
    resident = copy.deepcopy(model).to(DEVICE)
    cases.assert_same(run(busway.offload(model, 2 * SQUARE)), run(resident))
