//! busway's own saved machines.

use busway_data::machine::{KIND, Machine, SCHEMA};
use serde::Deserialize;

use crate::Error;

#[derive(Deserialize)]
struct Header {
    schema: Option<u32>,
    kind: Option<String>,
}

/// The JSON in a text that holds nothing else but a prompt or a code fence.
pub fn json_in(text: &str) -> Option<&str> {
    let start = text.split_inclusive('\n').take(4).scan(0, |offset, line| {
        *offset += line.len();
        Some((*offset - line.len(), line))
    });
    start
        .into_iter()
        .find(|(_, line)| line.trim_start().starts_with('{'))
        .map(|(offset, _)| &text[offset..])
}

pub fn read(json: &str) -> Result<Machine, Error> {
    // A deserializer stops at the value's end, and so ignores a closing fence.
    let reader = || serde_json::Deserializer::from_str(json);
    let invalid = |error: serde_json::Error| Error::NotSaved(error.to_string());
    match Header::deserialize(&mut reader()).map_err(invalid)? {
        Header { kind, .. } if kind.as_deref() != Some(KIND) => {
            Err(Error::NotSaved("it is other JSON".to_owned()))
        }
        Header { schema: Some(SCHEMA), .. } => Machine::deserialize(&mut reader()).map_err(invalid),
        Header { schema: Some(newer), .. } if newer > SCHEMA => Err(Error::TooNew(newer)),
        _ => Err(Error::NotSaved("it has no valid `schema`".to_owned())),
    }
}
