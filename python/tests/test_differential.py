"""Random sequences of operations give the same on busway's objects as on PyTorch's own.

BUSWAY_TEST_SEEDS sets how many sequences each test tries.
"""

import copy
import os
import random
from contextlib import nullcontext

import busway
import pytest
from conftest import DEVICE

torch = pytest.importorskip("torch")
cases = pytest.importorskip("torch_cases")
SEEDS = range(int(os.environ.get("BUSWAY_TEST_SEEDS", 12)))
STEPS = 20


def outcome(seed, function, *arguments):
    """The result, or the exception in its place."""
    torch.manual_seed(seed)
    try:
        return function(*arguments)
    except Exception as error:
        return error


def assert_same_outcome(ours, theirs):
    if isinstance(ours, Exception) and not isinstance(theirs, Exception):
        raise ours
    if isinstance(theirs, Exception):
        assert type(ours) is type(theirs), (ours, theirs)
    else:
        cases.assert_same(ours, theirs)


def kept_aliases(model, place):
    weight = model.layers[place].weight
    return [weight, weight.data, weight[2:].T, model.state_dict()["table.weight"][3]]


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("seed", SEEDS)
def test_an_offloaded_model(small_weights_spill, seed):
    choose, ours = random.Random(seed), cases.Model()
    theirs = copy.deepcopy(ours).to(DEVICE).requires_grad_(False)
    busway.offload(ours, choose.randint(2, 9) * 4 * cases.WIDTH**2 + 4096)
    aliases = []
    for step in range(STEPS):
        name, place = choose.choice([*cases.MODEL_OPERATIONS]), choose.randrange(cases.LAYERS)
        # What inference mode makes cannot be changed outside it, so it gets only some operations.
        modes = [nullcontext, torch.no_grad]
        mode = choose.choice(modes + [torch.inference_mode] * (name in cases.IN_ANY_MODE))
        print(step, name, place, mode.__name__)
        with mode():
            operation = cases.MODEL_OPERATIONS[name]
            assert_same_outcome(
                *(outcome(step, operation, one, one.layers[place]) for one in (ours, theirs))
            )
        if type(ours.layers[place].weight) not in (torch.nn.Parameter, torch.Tensor):
            refused = cases.REFUSED_OPERATIONS[choose.choice([*cases.REFUSED_OPERATIONS])]
            assert "is offloaded" in str(outcome(step, refused, ours, ours.layers[place]))
        if choose.random() < 0.3:
            pairs = zip(kept_aliases(ours, place), kept_aliases(theirs, place), strict=True)
            aliases.append(choose.choice(list(pairs)))
        for alias in choose.choice(aliases) if aliases else ():
            alias.mul_(0.9)
        for pair in aliases:
            cases.assert_same(*pair)
        cases.assert_same(ours(cases.ids()), theirs(cases.ids()))
    cases.assert_same(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("seed", SEEDS)
def test_copies(torch_gpu, seed):
    choose = random.Random(seed)
    for step in range(STEPS):
        tables = cases.UPLOADS, cases.SOURCES, cases.TRANSFORMS, cases.CONTEXTS
        names = [choose.choice([*table]) for table in tables]
        # Most programs use no transform, and only there does busway make the copy itself.
        names[2] = choose.choice([names[2], "call"])
        # A packed array is defined as values alone, and `test_torch_modes` has its transforms.
        if names[0] == "pack":
            names[1] = choose.choice(["plain", "transposed", "strided", "conjugate", "negated"])
        returns = choose.random() < 0.5
        print(step, *names, returns)
        upload, source, transform, context = map(dict.get, tables, names)

        def run(up, down, source=source, transform=transform, context=context):
            x = torch.randn(4, 6)
            with context():
                found = transform(lambda x: down(up(source(x))), x)
            return found, isinstance(found, torch.Tensor) and found.is_inference()

        def own_copy(x):
            return x.to(DEVICE, copy=True)

        def own_download(x):
            return x.cpu() if x.is_cuda else x

        downloads = (busway.to_host, own_download) if returns else (lambda x: x,) * 2
        assert_same_outcome(
            outcome(step, run, upload, downloads[0]), outcome(step, run, own_copy, downloads[1])
        )
