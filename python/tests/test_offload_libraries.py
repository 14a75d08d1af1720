"""Other libraries change and save an offloaded model as they do a resident one."""

import copy

import busway
import pytest
from conftest import DEVICE
from offload_models import flux, flux_step, llama, lora

torch = pytest.importorskip("torch")
cases = pytest.importorskip("torch_cases")
pytestmark = pytest.mark.usefixtures("small_weights_spill")


def compare(model, run):
    resident = copy.deepcopy(model).to(DEVICE).requires_grad_(False)
    busway.offload(model, sum(one.nbytes for one in model.parameters()) * 2 // 3)
    results = []
    for one in (model, resident):
        torch.manual_seed(2)
        with torch.no_grad():
            results.append(run(one))
    cases.assert_same(*results)


@pytest.mark.parametrize("is_tied", [False, True])
def test_transformers_resizes_ties_and_saves(is_tied, tmp_path):
    def run(model):
        model.resize_token_embeddings(220, mean_resizing=False)
        model.tie_weights()
        logits = [model(cases.ids()).logits for _ in range(10)]
        model.save_pretrained(folder := tmp_path / str(id(model)))
        return logits, type(model).from_pretrained(folder).state_dict()

    compare(llama(tie_word_embeddings=is_tied), run)


@pytest.mark.parametrize(("is_safe", "is_dora"), [(False, False), (True, False), (False, True)])
def test_peft_merges_and_unmerges(is_safe, is_dora):
    peft = pytest.importorskip("peft")

    def run(model):
        adapted = peft.get_peft_model(model, lora(["q_proj", "up_proj"], use_dora=is_dora)).eval()
        logits = [adapted(cases.ids()).logits for _ in range(10)]
        for change in (adapted.merge_adapter, adapted.unmerge_adapter):
            change()
            logits.append(adapted(cases.ids()).logits)
        merged = adapted.merge_and_unload(safe_merge=is_safe)
        return logits, merged(cases.ids()).logits, merged.state_dict()

    compare(llama(tie_word_embeddings=True), run)


@pytest.mark.parametrize("is_safe", [False, True])
def test_diffusers_fuses_and_unfuses(is_safe):
    def run(model):
        model.add_adapter(lora(["x_embedder", "to_q", "to_v", "proj_mlp"]))
        model.fuse_lora(safe_fusing=is_safe)
        fused = flux_step(model)
        model.unfuse_lora()
        return fused, flux_step(model), model.state_dict()

    compare(flux(), run)


def test_peft_loads_and_switches_adapters(tmp_path):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(llama(), lora(["k_proj", "down_proj"])).save_pretrained(tmp_path)

    def run(model):
        adapted, logits = peft.get_peft_model(model, lora(["q_proj"])).eval(), []
        adapted.load_adapter(tmp_path, "saved")
        for name in ["saved", "default"] * 5:
            adapted.set_adapter(name)
            logits.append(adapted(cases.ids()).logits)
        assert not torch.equal(*logits[:2])
        return logits

    compare(llama(), run)


def test_safetensors_sees_ties_and_saves_the_latest_values(tmp_path):
    files = pytest.importorskip("safetensors.torch")

    def run(model):
        state, file = model.state_dict(), tmp_path / f"{id(model)}.safetensors"
        files.save_model(model, file)
        state["layers.3.weight"].mul_(2)
        del state["head.weight"]
        first = dict(sorted(copy.deepcopy(files.load_file(file)).items()))
        files.save_file(state, file)
        return first, dict(sorted(files.load_file(file).items()))

    compare(cases.Model(), run)
