//! Jitter with and without pinning threads to cores.

use busway_analysis::experiments::jitter::{Effect, Jitter, Times};

use crate::{document::Document, format::counted};

pub fn answer(jitter: &Jitter) -> String {
    let count = |effect| jitter.rows.iter().filter(|row| row.pinning == effect).count();
    let all = counted(jitter.rows.len(), "case");
    let effect = match (count(Effect::Steadier), count(Effect::LessSteady)) {
        (0, 0) => "did not change jitter significantly".to_owned(),
        (better, 0) => format!("reduced jitter in {better} of {all}"),
        (0, worse) => format!("increased jitter in {worse} of {all}"),
        (better, worse) => {
            format!("reduced jitter in {better} of {all}, and increased it in {worse}")
        }
    };
    format!("Pinning threads to cores {effect}.")
}

pub fn section(jitter: &Jitter, document: &mut Document) {
    document.heading("Jitter, with and without pinning threads to cores");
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
        let effect = match row.pinning {
            Effect::Steadier => "steadier",
            Effect::LessSteady => "less steady",
            Effect::NotSignificant => "no significant difference",
        };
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
