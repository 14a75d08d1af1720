//! busway's own saved machines.

use busway_data::machine::{KIND, Machine, SCHEMA};
use serde::Deserialize;

use crate::error::Error;

const KIND_KEYS: [&str; 2] = [r#""kind": "machine""#, r#""kind":"machine""#];
/// What a piece of a saved machine would still hold, if it has lost its `kind`.
const OTHER_KEYS: [&str; 4] =
    [r#""schema": 1,"#, r#""watched_ns":"#, r#""median_ns":"#, r#""failures": ["#];

pub enum Part<'a> {
    Machine(Box<Machine>),
    Text(&'a str),
}

#[derive(Deserialize)]
struct Header {
    schema: Option<u32>,
    kind: Option<String>,
}

pub fn is_machine(text: &str) -> bool {
    KIND_KEYS.iter().any(|key| text.contains(key))
}

/// The saved machines in a text, and the text between them.
pub fn split(text: &str) -> Result<Vec<Part<'_>>, Error> {
    let (mut parts, mut text_start, mut at) = (Vec::new(), 0, 0);
    let mut first_error = None;
    while at < text.len() {
        let rest = text[at..].trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        at = text.len() - rest.len();
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Header>();
        let lines = match rest.starts_with('{').then(|| values.next()).flatten() {
            Some(Ok(header)) => {
                let json = &rest[..values.byte_offset()];
                // Other JSON with a schema is a result, which `--save -` prints after the machine.
                if header.schema.is_some() || is_machine(json) {
                    parts.push(Part::Text(&text[text_start..at]));
                    text_start = at + json.len();
                }
                if header.kind.as_deref() == Some(KIND) {
                    parts.push(Part::Machine(read(json)?.into()));
                } else if is_machine(json) {
                    return Err(Error::NotSaved("it is other JSON around one".to_owned()));
                }
                at += json.len();
                continue;
            }
            // Resuming at the error's line keeps the parsing time linear.
            Some(Err(error)) => {
                let lines = error.line().saturating_sub(1).max(1);
                first_error.get_or_insert(error);
                lines
            }
            None => 1,
        };
        at += rest.split_inclusive('\n').take(lines).map(str::len).sum::<usize>();
    }
    parts.push(Part::Text(&text[text_start..]));
    let is_piece = |part: &Part<'_>| matches!(part, Part::Text(text) if is_machine(text) || OTHER_KEYS.iter().any(|key| text.contains(key)));
    if parts.iter().any(is_piece) {
        let reason =
            first_error.map_or("a part of it is missing".to_owned(), |error| error.to_string());
        return Err(Error::NotSaved(reason));
    }
    Ok(parts)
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
