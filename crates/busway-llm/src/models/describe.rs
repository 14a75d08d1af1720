//! Groups a list of tensors into layers, whichever format named them.

use busway_data::{
    Bytes,
    llm::{Layer, Llm},
};

/// These mark the tensors for images and sound, which a text token does not read.
const NOT_FOR_TEXT: [&str; 5] = ["vision", "visual", "audio", "projector", "mtp."];
const BEFORE_A_BLOCK: [&str; 6] = ["blk", "layers", "layer", "h", "blocks", "block"];
const EMBEDDINGS: [&str; 5] =
    ["token_embd", "embed_tokens", "wte", "word_embeddings", "tok_embeddings"];
/// Tables of which a token reads one row.
const OTHER_TABLES: [&str; 4] =
    ["per_layer_token_embd", "embed_tokens_per_layer", "position_embd", "wpe"];
const OUTPUTS: [&str; 3] = ["output.weight", "lm_head", "embed_out"];

pub struct Tensor {
    pub name: String,
    pub bytes: u64,
    pub parameters: u64,
    /// The length of its slowest axis.
    pub rows: u64,
}

/// What the metadata says. Each list is by block, and repeats if it is short.
#[derive(Default)]
pub struct Architecture {
    pub cached_values: Vec<u64>,
    /// The cached values of sliding-window blocks, if they differ from the others'.
    pub windowed_values: Vec<u64>,
    pub window: Option<u64>,
    pub has_window: Vec<bool>,
    /// The last blocks, which use an earlier one's cache.
    pub sharing_blocks: u64,
    pub experts: Option<[u64; 2]>,
    pub longest_context: Option<u64>,
}

pub struct Header {
    pub tensors: Vec<Tensor>,
    pub architecture: Architecture,
}

/// A block, and what its tensors show of its attention.
#[derive(Clone, Default)]
struct Block {
    layer: Layer,
    key_and_value_rows: u64,
    has_attention: bool,
    is_recurrent: bool,
    has_own_keys: bool,
}

fn block_of(name: &str) -> Option<usize> {
    let parts = name.split('.');
    parts
        .clone()
        .zip(parts.skip(1))
        .find_map(|(word, number)| number.parse().ok().filter(|_| BEFORE_A_BLOCK.contains(&word)))
}

/// Returns which blocks use sliding-window attention, where all but one in each `period` do. Some
/// families' metadata omits the period.
pub fn windows_of(family: &str, period: Option<u64>) -> Vec<bool> {
    let usual = match family.trim_end_matches("_text") {
        "gemma2" | "gpt-oss" | "gptoss" | "gpt_oss" => 2,
        "cohere2" | "exaone4" | "llama4" | "olmo2" => 4,
        "gemma3n" => 5,
        "gemma3" => 6,
        _ => 0,
    };
    let period = period.unwrap_or(usual);
    (1..=period.min(Llm::MAX_LAYERS as u64)).map(|block| block < period).collect()
}

fn for_block<T: Copy>(list: &[T], block: usize) -> Option<T> {
    list.get(block.checked_rem(list.len())?).copied()
}

impl Header {
    pub fn describe(&self, name: &str) -> Result<Llm, String> {
        let total =
            |of: fn(&Tensor) -> u64| self.tensors.iter().map(of).fold(0, u64::saturating_add);
        let (bytes, parameters) = (total(|tensor| tensor.bytes), total(|tensor| tensor.parameters));
        if bytes > Llm::MAX_BYTES {
            return Err(
                "its tensors add up to over a petabyte, so its header is damaged".to_owned()
            );
        }
        let (mut blocks, mut output, mut embedding) = (Vec::<Block>::new(), Layer::default(), None);
        let mut has_output = false;
        for tensor in &self.tensors {
            let has = |marks: &[&str]| marks.iter().any(|mark| tensor.name.contains(mark));
            if has(&NOT_FOR_TEXT)
                || has(&OTHER_TABLES)
                || ["v.", "a.", "mm."].iter().any(|start| tensor.name.starts_with(start))
            {
                continue;
            }
            match block_of(&tensor.name) {
                Some(Llm::MAX_LAYERS..) => {
                    return Err(format!("it has over {} layers", Llm::MAX_LAYERS));
                }
                Some(number) => {
                    blocks.resize(blocks.len().max(number + 1), Block::default());
                    let block = &mut blocks[number];
                    let is_routed =
                        has(&["_exps", ".experts.", "moe.input_linear", "moe.output_linear"]);
                    *(if is_routed { &mut block.layer.experts } else { &mut block.layer.dense }) +=
                        tensor.bytes;
                    block.has_attention |= has(&["attn", "attention"]);
                    block.is_recurrent |=
                        has(&["ssm_", "shortconv", "linear_attn", "mamba", "time_mix"]);
                    if has(&["attn_k.weight", "attn_v.weight", "k_proj.weight", "v_proj.weight"]) {
                        block.key_and_value_rows =
                            block.key_and_value_rows.saturating_add(tensor.rows);
                        block.has_own_keys = true;
                    }
                }
                None if has(&EMBEDDINGS) && tensor.name.ends_with("weight") => {
                    embedding = embedding
                        .filter(|known: &&Tensor| known.bytes > tensor.bytes)
                        .or(Some(tensor))
                }
                None => {
                    has_output |= has(&OUTPUTS);
                    output.dense += tensor.bytes;
                }
            }
        }
        if blocks.is_empty() {
            return Err(
                "it has no layers of a language model. Give --size and --model-layers".to_owned()
            );
        }
        // A tied output layer is the embedding, read whole.
        output.dense += embedding.filter(|_| !has_output).map_or(0, |tensor| tensor.bytes);

        let (architecture, mut assumed) = (&self.architecture, Vec::new());
        let mut layer = |(number, block): (usize, &Block)| {
            let by_rows = Some(block.key_and_value_rows).filter(|&rows| rows > 0);
            let has_window = for_block(&architecture.has_window, number) == Some(true);
            let windowed = for_block(&architecture.windowed_values, number).filter(|_| has_window);
            let attends = block.has_own_keys || (block.has_attention && !block.is_recurrent);
            let cached_values = match windowed
                .or(for_block(&architecture.cached_values, number))
                .or(by_rows)
            {
                _ if !attends || (blocks.len() - number) as u64 <= architecture.sharing_blocks => 0,
                Some(values) => values.min(u32::MAX.into()),
                None => {
                    assumed = vec!["8 KV heads of 128".to_owned()];
                    Llm::DEFAULT_CACHED_VALUES
                }
            };
            Layer {
                cached_values,
                window: architecture.window.filter(|_| has_window),
                ..block.layer
            }
        };
        let layers: Vec<_> =
            [output].into_iter().chain(blocks.iter().enumerate().rev().map(&mut layer)).collect();
        let has_experts = layers.iter().any(|layer| layer.experts > 0);
        let experts = architecture
            .experts
            .and_then(|[used, all]| Some([used.try_into().ok()?, all.try_into().ok()?]));
        let experts =
            experts.filter(|&[used, all]: &[u32; 2]| has_experts && (1..=all).contains(&used));
        assumed.extend(
            ((has_experts || architecture.experts.is_some_and(|[used, all]| used < all))
                && experts.is_none())
            .then(|| "that a token reads every expert".to_owned()),
        );
        Ok(Llm {
            name: name.to_owned(),
            bytes: Bytes(bytes),
            parameters,
            layers,
            experts,
            vocabulary: embedding.map(|tensor| tensor.rows.min(u32::MAX.into())),
            longest_context: architecture.longest_context.filter(|&tokens| tokens > 0),
            assumed,
        })
    }
}
