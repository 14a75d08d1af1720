//! The matrix product's round trip, its strategies and the roofline.

use busway_analysis::experiments::matmul::{Matmul, Row};
use busway_data::{Rate, experiments::Strategy};

use crate::{
    document::{Axis, Block, Document, Plot},
    format::{or_blank, percent, timed},
};

pub fn answer(matmul: &Matmul, gpu: &str) -> String {
    let Row { times, idle_share, .. } = matmul.typical();
    format!(
        "The {gpu} is idle for {} of a {}² matrix product's round trip: {} host-to-device (H2D), {} of compute and {} device-to-host (D2H).",
        percent(*idle_share),
        times.size,
        times.up.median,
        times.compute.median,
        times.down.median
    )
}

fn teraflops(rate: f64) -> String {
    if rate < 1.0 { format!("{rate:.3}") } else { format!("{rate:.1}") }
}

pub fn sections(matmul: &Matmul, document: &mut Document) {
    document.heading("A float32 matrix product, from pageable memory and back");
    let cells = |name: String, row: &Row| {
        let times = &row.times;
        let steps = [times.up, times.compute, times.down].map(timed);
        let figures =
            [percent(row.idle_share), teraflops(row.tflop_per_s), or_blank(times.cpu.map(timed))];
        [name].into_iter().chain(steps).chain(figures).collect()
    };
    let products = matmul.products.iter().map(|row| cells(format!("{}²", row.times.size), row));
    let sum = matmul.sum.iter().map(|row| cells(format!("sum, {}²", row.times.size), row));
    document.table(
        &["", "H2D", "compute", "D2H", "idle", "TFLOP/s", "on the CPU"],
        products.chain(sum),
    );
    let mut compared =
        matmul.products.iter().filter(|row| row.times.cpu.is_some()).map(|row| row.times.size);
    document.sentence(match (matmul.gpu_wins_from, compared.next()) {
        (Some(size), Some(least)) if size == least => {
            format!("With its copies, the GPU beats the CPU at every size tried, from {size}².")
        }
        (Some(size), _) => format!("With its copies, the GPU beats the CPU from {size}²."),
        (None, Some(_)) => {
            "With its copies, the GPU does not beat the CPU at the largest size that both ran."
                .to_owned()
        }
        (None, None) => "The CPU was not timed.".to_owned(),
    });
    if let Some(wins) = matmul.sum.as_ref().and_then(Row::beats_cpu) {
        document.sentence(match wins {
            [_, true] => "The sum beats the CPU even with its copies.",
            [true, false] => "The sum's kernel beats the CPU, and loses with its copies.",
            [false, false] => "The sum loses to the CPU even without its copies.",
        });
    }
    roofline(matmul, document);
    strategies(matmul, document);
}

fn roofline(matmul: &Matmul, document: &mut Document) {
    let (rows, roofs) = (|| matmul.sum.iter().chain(&matmul.products), matmul.roofs);
    let line = |name: &str, strategy| {
        let point = |row: &Row| Some([row.flop_per_byte, row.gains.get(&strategy)?.tflop_per_s]);
        (name.to_owned(), rows().filter_map(point).collect())
    };
    let (least, most) = rows().fold((f64::MAX, 0f64), |(least, most), row| {
        (least.min(row.flop_per_byte), most.max(row.flop_per_byte))
    });
    let ridge = |rate: Rate| 1e3 * roofs.tflop_per_s / rate.0;
    let named = [("device memory", roofs.device), ("PCIe", roofs.link)];
    let named = || {
        named.into_iter().filter_map(|(name, rate)| Some((name, rate.filter(|rate| rate.0 > 0.0)?)))
    };
    let roof = |(name, rate): (&str, Rate)| {
        let corners = [least, ridge(rate).max(least), most.max(2.0 * ridge(rate))];
        (
            format!("{name}, {rate}"),
            corners.map(|x| [x, (x * rate.0 / 1e3).min(roofs.tflop_per_s)]).into(),
        )
    };
    document.0.push(Block::Plot(Plot {
        title: "Roofline of the sum and the products, TFLOP/s".to_owned(),
        x: Axis::Powers("FLOP per byte", 10.0),
        y: Axis::Powers("TFLOP/s", 10.0),
        lines: vec![
            line("resident", Strategy::Resident),
            line("pinned", Strategy::Pinned),
            line("pageable", Strategy::Pageable),
        ],
        lone_points: matmul.sum.iter().count(),
        limits: named().map(roof).collect(),
    }));
    let peak = format!("FLOP per byte to reach {} TFLOP/s", teraflops(roofs.tflop_per_s));
    let row = |(name, rate): (&str, Rate)| {
        vec![name.to_owned(), rate.to_string(), format!("{:.1}", ridge(rate))]
    };
    document.table(&["roof", "measured", &peak], named().map(row));
}

fn strategies(matmul: &Matmul, document: &mut Document) {
    let typical = matmul.typical();
    document.heading("The same product under each memory strategy");
    let row = |(strategy, &timing): (&Strategy, _)| {
        let gain = typical.gains[strategy];
        let figures = [
            format!("{:.2}×", gain.speed_up),
            percent(gain.recovered),
            format!("{:.2}×", gain.over_resident),
        ];
        [strategy.id().to_owned(), timed(timing)].into_iter().chain(figures).collect()
    };
    let size = format!("{}²", typical.times.size);
    document.table(
        &[&size, "time", "speed-up", "transfer time recovered", "of resident's time"],
        typical.times.strategies.iter().map(row),
    );
    let sizes: Vec<_> = matmul.products.iter().map(|row| format!("{}²", row.times.size)).collect();
    let row = |strategy: &Strategy| {
        let gain = |row: &Row| {
            or_blank(row.gains.get(strategy).map(|gain| format!("{:.2}×", gain.speed_up)))
        };
        [strategy.id().to_owned()].into_iter().chain(matmul.products.iter().map(gain)).collect()
    };
    if sizes.len() > 1 {
        let header: Vec<_> =
            ["speed-up"].into_iter().chain(sizes.iter().map(String::as_str)).collect();
        document.table(&header, Strategy::ALL[1..].iter().map(row));
    }
    document.sentence("Resident data is never copied, as on a machine with unified memory.");
}
