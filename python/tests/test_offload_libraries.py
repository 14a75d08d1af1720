"""Other libraries change and save an offloaded model as they do a resident one."""

import copy

import busway
import pytest
from conftest import DEVICE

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


def llama(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 200, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(num_attention_heads=4, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def lora(targets, **options):
    peft = pytest.importorskip("peft")
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)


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
    diffusers = pytest.importorskip("diffusers")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"in_channels": 8, "joint_attention_dim": 8, "pooled_projection_dim": 8}

    def run(model):
        def step():
            return model(x, x, x[:, 0], x[:, 0, 0], x[0, :, :3], x[0, :, :3]).sample

        x = torch.randn(1, 5, 8, device=DEVICE)
        model.add_adapter(lora(["x_embedder", "to_q", "to_v", "proj_mlp"]))
        model.fuse_lora(safe_fusing=is_safe)
        fused = step()
        model.unfuse_lora()
        return fused, step(), model.state_dict()

    compare(diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=2, **sizes), run)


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
