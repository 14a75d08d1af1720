//! A Llama of two layers with random weights, as a GGUF file.

const WIDTH: u64 = 64;
const BLOCKS: u32 = 2;
const ALIGNMENT: usize = 32;
// GGUF's numbers for the types of values.
const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const TEXT: u32 = 8;
const ARRAY: u32 = 9;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn array(kind: u32, items: Vec<Vec<u8>>) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &(items.len() as u64).to_le_bytes(), &items.concat()].concat()
}

pub fn gguf() -> Vec<u8> {
    // With each token's type: unknown, control, byte or normal.
    let mut tokens =
        vec![("<unk>".to_owned(), 2i32), ("<s>".to_owned(), 3), ("</s>".to_owned(), 3)];
    tokens.extend((0..256).map(|byte| (format!("<0x{byte:02X}>"), 6)));
    tokens.push(("▁".to_owned(), 1));
    let special = tokens.len();
    tokens.extend(('a'..='z').flat_map(|a| ('a'..='z').map(move |b| (format!("{a}{b}"), 1))));

    let number = |key, value: u32| (key, U32, value.to_le_bytes().to_vec());
    let each = |kind, item: &dyn Fn(&(String, i32)) -> Vec<u8>| {
        array(kind, tokens.iter().map(item).collect())
    };
    let metadata = [
        ("general.architecture", TEXT, text("llama")),
        number("general.file_type", 0),
        number("llama.context_length", 2048),
        number("llama.embedding_length", WIDTH as u32),
        number("llama.feed_forward_length", WIDTH as u32),
        number("llama.block_count", BLOCKS),
        number("llama.attention.head_count", 1),
        number("llama.attention.head_count_kv", 1),
        ("llama.attention.layer_norm_rms_epsilon", F32, 1e-5f32.to_le_bytes().to_vec()),
        ("tokenizer.ggml.model", TEXT, text("llama")),
        ("tokenizer.ggml.tokens", ARRAY, each(TEXT, &|token| text(&token.0))),
        ("tokenizer.ggml.scores", ARRAY, each(F32, &|_| vec![0; 4])),
        ("tokenizer.ggml.token_type", ARRAY, each(I32, &|token| token.1.to_le_bytes().to_vec())),
    ];
    let mut shapes = vec![("output_norm".to_owned(), vec![WIDTH])];
    shapes.extend(
        ["token_embd", "output"].map(|name| (name.to_owned(), vec![WIDTH, tokens.len() as u64])),
    );
    for block in 0..BLOCKS {
        let squares =
            ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
        shapes.extend(squares.map(|name| (format!("blk.{block}.{name}"), vec![WIDTH; 2])));
        shapes.extend(
            ["attn_norm", "ffn_norm"].map(|name| (format!("blk.{block}.{name}"), vec![WIDTH])),
        );
    }

    let counts = [shapes.len(), metadata.len()].map(|count| (count as u64).to_le_bytes());
    let mut file = [b"GGUF", &3u32.to_le_bytes()[..], counts.as_flattened()].concat();
    for (key, kind, value) in metadata {
        file.extend([text(key), kind.to_le_bytes().to_vec(), value].concat());
    }
    let (mut data, mut random) = (Vec::new(), fastrand::Rng::with_seed(7));
    for (name, shape) in shapes {
        file.extend(text(&format!("{name}.weight")));
        file.extend((shape.len() as u32).to_le_bytes());
        file.extend(shape.iter().flat_map(|len| len.to_le_bytes()));
        file.extend([&[0; 4][..], &(data.len() as u64).to_le_bytes()].concat());
        // These weights make the model write only letters, and never stop.
        let silent = if name == "output" { special as u64 * WIDTH } else { 0 };
        let weight = |at| match shape.len() {
            1 => 1.0,
            _ if at < silent => 0.0,
            _ => (random.f32() - 0.5) / 4.0,
        };
        data.extend((0..shape.iter().product()).map(weight).flat_map(f32::to_le_bytes));
    }
    file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
    [file, data].concat()
}
