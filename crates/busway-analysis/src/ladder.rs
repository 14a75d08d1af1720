//! Each way to a byte, from device memory down to pageable copies, measured beside its limit.

use busway_data::{
    Link, Rate, cases,
    machine::{Gpu, Machine},
};
use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Rung {
    pub case: &'static str,
    pub name: &'static str,
    #[serde(rename = "gb_per_s")]
    pub measured: Rate,
    #[serde(rename = "limit_gb_per_s")]
    pub limit: Option<Rate>,
    pub formula: Option<String>,
}

pub fn ladder(machine: &Machine, gpu: &Gpu, link: Option<Link>) -> Vec<Rung> {
    let memory = gpu.memory_bus.map(|bus| (bus.rate(), bus.formula()));
    let link = link.filter(|_| !gpu.shares_host_memory).map(|link| (link.rate(), link.formula()));
    let rung = |(case, name, limit): (&'static str, &'static str, &Option<(Rate, String)>)| {
        let measured = machine.rate(case, Some(gpu.index)).or_else(|| machine.rate(case, None))?;
        let (limit, formula) = limit.clone().unzip();
        Some(Rung { case, name, measured, limit, formula })
    };
    [
        (cases::DEVICE_READ, "device memory, read", &memory),
        // Only root can read the memory modules' speed.
        (cases::HOST_COPY, "host memory, copy", &None),
        (cases::UP_PINNED, "pinned, up", &link),
        (cases::DOWN_PINNED, "pinned, down", &link),
        (cases::UP_PAGEABLE, "pageable, up", &link),
        (cases::DOWN_PAGEABLE, "pageable, down", &link),
        (cases::UP_ENGINE, "pageable under busway run, up", &link),
        (cases::DOWN_ENGINE, "pageable under busway run, down", &link),
    ]
    .into_iter()
    .filter_map(rung)
    .collect()
}
