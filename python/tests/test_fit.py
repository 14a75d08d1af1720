"""`busway fit` agrees on sizes with the formats' own packages."""

import json
import math
import subprocess

import numpy
import pytest
import safetensors.numpy


def fit(path):
    words = ["busway", "fit", path, "--vram", "8GB", "--context", "1000", "--format", "json"]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


def test_every_type_of_a_split_gguf(tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=15)
    for block, (kind, (weights, size)) in enumerate(gguf.GGML_QUANT_SIZES.items()):
        rows = numpy.zeros((block + 1, 512 // weights * size), numpy.uint8)
        writer.add_tensor(f"blk.{block}.ffn_up.weight", rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    files = sorted(tmp_path.iterdir())
    tensors = [tensor for file in files for tensor in gguf.GGUFReader(file).tensors]
    model = fit(files[1])["model"]
    assert len(files) == 3 and model["bytes"] == sum(tensor.n_bytes for tensor in tensors)
    assert model["parameters"] == sum(tensor.n_elements for tensor in tensors)


def test_a_config_that_omits_its_sliding_windows(tmp_path):
    names = [f"model.layers.{block}.self_attn.q_proj.weight" for block in range(6)]
    names += ["model.layers.6.mixer.A_log", "word_embeddings_layernorm.weight"]
    tensors = dict.fromkeys(names, numpy.zeros(8, "i1"))
    tensors["word_embeddings.weight"] = numpy.zeros((100, 8), "i1")
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "gemma3_text", "head_dim": 8, "num_key_value_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"sliding_window": 88}))
    result = fit(tmp_path)
    assert result["kv_cache_bytes"] == 2 * 16 * (5 * 600 + 1000)
    assert result["weights_bytes"] == 7 * 8 + 800


def test_a_sharded_mixture_of_experts(tmp_path):
    shards = [{"model.embed_tokens.weight": numpy.zeros((100, 64), "f2")}, {}]
    for block, shard in enumerate(shards):
        shard[f"model.layers.{block}.self_attn.k_proj.weight"] = numpy.zeros((32, 64), "f4")
        for expert in range(4):
            shard[f"model.layers.{block}.mlp.experts.{expert}.w"] = numpy.zeros((7, 64), "i1")
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    places = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
    for name, shard in zip(names, shards, strict=True):
        safetensors.numpy.save_file(shard, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"num_local_experts": 4.0, "num_experts_per_tok": 1, "limit": [0, math.inf]}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")

    arrays = [a for name in names for a in safetensors.numpy.load_file(tmp_path / name).values()]
    for result in map(fit, [tmp_path, tmp_path / names[1]]):
        model = result["model"]
        assert model["bytes"] == sum(array.nbytes for array in arrays)
        assert model["parameters"] == sum(math.prod(array.shape) for array in arrays)
        assert model["experts"] == [1, 4] and result["kv_cache_bytes"] == 2 * 64 * 2 * 1000
