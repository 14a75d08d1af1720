//! A model's speeds.

use busway_analysis::experiments::llm::{Concurrent, Llm, Placement};
use busway_data::Count;

use crate::{
    document::{Axis, Block, Document, Plot},
    format::{or_blank, percent, timed, with_spread},
};

pub fn answer(llm: &Llm) -> String {
    let usual = &llm.usual;
    format!(
        "{} on {} prefills {} tokens per second and decodes {:.1}{}.",
        llm.model,
        llm.server,
        Count(usual.prefill_tok_per_s.round() as u64),
        usual.decode_tok_per_s,
        or_blank(usual.vram_share.map(|share| format!(", with {} of it in VRAM", percent(share))))
    )
}

pub fn sections(llm: &Llm, document: &mut Document) {
    document.heading("One model, with more and fewer of its layers on the GPU");
    let point = |row: &Placement| Some([f64::from(row.times.gpu_layers?), row.decode_tok_per_s]);
    if llm.sweep.len() > 1 {
        document.0.push(Block::Plot(Plot {
            title: "Decode, tokens per second".to_owned(),
            x: Axis::FromZero("layers on the GPU"),
            y: Axis::FromZero("tokens per second"),
            lines: vec![(llm.model.clone(), llm.sweep.iter().filter_map(point).collect())],
            lone_points: 0,
            limits: Vec::new(),
        }));
    }
    let row =
        |row: &Placement| {
            let (times, all) = (&row.times, or_blank(llm.layers.map(|all| format!(" of {all}"))));
            vec![
                times
                    .gpu_layers
                    .map_or("the server's choice".to_owned(), |layers| format!("{layers}{all}")),
                or_blank(row.vram_share.map(percent)),
                or_blank(times.load.map(|load| {
                    if load.samples > 1 { timed(load) } else { load.median.to_string() }
                })),
                with_spread(Count(row.prefill_tok_per_s.round() as u64), times.prefill),
                with_spread(format!("{:.1}", row.decode_tok_per_s), times.decode),
            ]
        };
    let rows = [&llm.usual].into_iter().chain(llm.sweep.iter().rev()).map(row);
    document.table(
        &["layers on the GPU", "in VRAM", "load", "prefill, tokens/s", "decode, tokens/s"],
        rows,
    );
    if llm.usual.vram_share.is_none() {
        document.sentence("This server does not report its load time or its share in VRAM. To compare layers, restart it with each -ngl.");
    }
    let alone = llm.concurrency.first().map_or(1.0, |row| row.tok_per_s);
    let row = |row: &Concurrent| {
        let rate = with_spread(format!("{:.1}", row.tok_per_s), row.times.token);
        vec![row.times.requests.to_string(), rate, format!("{:.2}×", row.tok_per_s / alone)]
    };
    document.table(
        &["requests at once", "tokens/s, all together", "gain"],
        llm.concurrency.iter().map(row),
    );
}
