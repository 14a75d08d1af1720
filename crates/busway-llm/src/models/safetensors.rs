//! A model in safetensors, whose shape is in the `config.json` beside it.

use serde_json::Value;

use super::describe::{Architecture, Tensor, windows_of};

pub const CONFIG: &str = "config.json";

pub fn tensor(name: &str, shape: &[usize], bytes: usize) -> Tensor {
    let elements = shape.iter().fold(1u64, |all, &len| all.saturating_mul(len as u64));
    // GPTQ, AWQ and MXFP4 pack four bits a weight into wider elements.
    let is_packed = ["qweight", "weight_packed", "_blocks"].iter().any(|end| name.ends_with(end));
    let parameters = if is_packed { 2 * bytes as u64 } else { elements };
    Tensor {
        name: name.to_owned(),
        bytes: bytes as u64,
        parameters,
        rows: shape.first().map_or(1, |&rows| rows as u64),
    }
}

pub fn architecture(config: &[u8]) -> Result<Architecture, String> {
    let text = std::io::read_to_string(encoding_rs_io::DecodeReaderBytes::new(config))
        .map_err(|error| error.to_string())?;
    // Python writes these, as in every Mamba's limits, and JSON has no such numbers.
    let text = text.trim_start_matches('\u{feff}').replace("Infinity", "0").replace("NaN", "0");
    let whole: Value = serde_json::from_str(&text)
        .map_err(|error| format!("its {CONFIG} is damaged ({error})"))?;
    let config = whole.get("text_config").unwrap_or(&whole);
    let count = |value: &Value| value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    let number = |keys: &[&str]| keys.iter().find_map(|key| Some(count(&config[key])? as u64));
    let heads = number(&["num_attention_heads", "n_head"]);
    // The keys are in order of preference.
    let values = |width: &[&str], shared: &[&str]| match number(&["kv_lora_rank"]) {
        Some(rank) => rank.checked_add(number(&["qk_rope_head_dim"])?),
        None => {
            let width = number(width)
                .or_else(|| number(&["hidden_size", "n_embd"])?.checked_div(heads?))?;
            let only = (config["multi_query"] == true).then_some(1);
            number(shared).or(only).or(heads)?.checked_mul(width)?.checked_mul(2)
        }
    };
    let (widths, shared) =
        (["global_head_dim", "head_dim"], ["num_global_key_value_heads", "num_key_value_heads"]);
    Ok(Architecture {
        cached_values: values(&widths, &shared).into_iter().collect(),
        windowed_values: values(&widths[1..], &shared[1..]).into_iter().collect(),
        window: number(&["sliding_window", "attention_chunk_size"]).filter(|&tokens| tokens > 0),
        has_window: match config["layer_types"].as_array() {
            Some(kinds) => kinds
                .iter()
                .map(|kind| kind == "sliding_attention" || kind == "chunked_attention")
                .collect(),
            None => windows_of(
                config["model_type"].as_str().unwrap_or_default(),
                number(&["sliding_window_pattern"]),
            ),
        },
        sharing_blocks: number(&["num_kv_shared_layers"]).unwrap_or(0),
        experts: number(&["num_experts_per_tok", "experts_per_token"])
            .zip(number(&["num_experts", "num_local_experts", "n_routed_experts"]))
            .map(Into::into),
        longest_context: number(&["max_position_embeddings", "n_positions"]),
    })
}
