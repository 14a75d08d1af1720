//! Jitter with and without pinning threads to cores.

use busway_analysis::experiments::jitter::{Effect, Jitter, Times};

use crate::document::Document;

pub fn answer(jitter: &Jitter) -> String {
    let count = |effect| jitter.rows.iter().filter(|row| row.pinning == effect).count();
    format!(
        "Of {} cases, pinning to cores makes {} significantly steadier and {} less steady.",
        jitter.rows.len(),
        count(Effect::Steadier),
        count(Effect::LessSteady)
    )
}

pub fn section(jitter: &Jitter, document: &mut Document) {
    document.heading("How much times vary");
    let cells = |name: String, times: Times| {
        vec![
            name,
            times.p50.to_string(),
            times.p99.to_string(),
            format!("{:.2}%", 100.0 * times.variation),
        ]
    };
    let rows = jitter.rows.iter().flat_map(|row| {
        let name =
            format!("{}, {}", row.work, if row.has_neighbour { "busy neighbour" } else { "quiet" });
        let effect = ["steadier", "less steady", "no significant difference"][row.pinning as usize];
        let mut pinned = cells(format!("{name}, pinned"), row.pinned);
        let chance = if row.p_value < 0.001 {
            "< 0.001".to_owned()
        } else {
            format!("= {:.3}", row.p_value)
        };
        pinned.push(format!("{effect} (p {chance})"));
        [cells(name, row.free), pinned]
    });
    document.table(&["", "p50", "p99", "variation", "pinned is"], rows);
    document.sentence(format!(
        "This process may use cores {}. Pinned, it had --cpuset-cpus {}, and the neighbour had the others.",
        jitter.allowed_cpus, jitter.pinned_cpus
    ));
}
