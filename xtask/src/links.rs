//! Checks `busway check` against a folder of real dumps, whose `truth.json` lists each GPU's ceiling.

use std::{
    fs::{self, File},
    io::BufReader,
    path::Path,
};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

pub fn check(folder: &Path) -> anyhow::Result<()> {
    let truth: Value = serde_json::from_slice(&fs::read(folder.join("truth.json"))?)?;
    let mut wrong = 0;
    for (name, file) in truth["files"].as_object().context("truth.json has no `files`")? {
        let machine = busway_import::read_machine(BufReader::new(File::open(folder.join(name))?))
            .context(name.clone())?;
        let gpus = busway_analysis::check::check(&machine, None).gpus;
        let found = gpus.iter().map(|gpu| {
            let ceiling = gpu.path.ceiling;
            json!([
                gpu.address,
                ceiling.map(|link| link.generation()),
                ceiling.map(|link| link.width())
            ])
        });
        let expected = file["gpus"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|gpu| json!([gpu["address"], gpu["ceiling_gen"], gpu["ceiling_width"]]));
        let (found, expected): (Value, Value) = (found.collect(), expected.collect());
        let verdicts: Vec<_> = gpus.iter().map(|gpu| gpu.verdict.id()).collect();
        if found == expected {
            println!("right  {name}: {}", verdicts.join(" "));
        } else {
            println!("WRONG  {name}: found {found}, expected {expected}");
            wrong += 1;
        }
    }
    ensure!(wrong == 0, "{wrong} files gave the wrong ceiling");
    Ok(())
}
