//! Parses a stretch of a JSON array of events on several cores.

use std::thread;

use serde::Deserialize;

/// A smaller part does not pay for its thread.
const MIN_PART: usize = 128 << 10;

/// The events that `bytes` starts with, up to a broken or cut one, and the length that they take.
///
/// Each part begins at a guess, and counts only if the part before it ends exactly there.
pub fn leading_events<'a, T: Deserialize<'a> + Send>(
    bytes: &'a [u8],
    cores: usize,
) -> (Vec<Vec<T>>, usize) {
    let parts = cores.min(bytes.len() / MIN_PART).max(1);
    let guess = |part: usize| {
        let from = bytes.len() / parts * part;
        let key = from + bytes[from..].windows(4).position(|word| word == b"\"ph\"")?;
        Some(from + bytes[from..key].iter().rposition(|&byte| byte == b'{')?)
    };
    let bounds: Vec<_> = (1..parts).filter_map(guess).chain([bytes.len()]).collect();
    thread::scope(|scope| {
        let others =
            bounds.windows(2).map(|part| (part[0], scope.spawn(|| parse(bytes, part[0], part[1]))));
        let others: Vec<_> = others.collect();
        let (first, mut end) = parse(bytes, 0, bounds[0]);
        let mut all = vec![first];
        for (start, other) in others {
            if let Some((events, reached)) = other.join().ok().filter(|_| start == end) {
                all.push(events);
                end = reached;
            }
        }
        (all, end)
    })
}

fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8], mut at: usize, until: usize) -> (Vec<T>, usize) {
    let mut events = Vec::new();
    while at < until && bytes[at] == b'{' {
        let mut values = serde_json::Deserializer::from_slice(&bytes[at..]).into_iter();
        let Some(Ok(event)) = values.next() else { break };
        events.push(event);
        at += values.byte_offset();
        at += bytes[at..]
            .iter()
            .take_while(|&&byte| byte == b',' || byte.is_ascii_whitespace())
            .count();
    }
    (events, at)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_wrong_guess_loses_and_adds_nothing() {
        for nested in [false, true] {
            let event =
                |id| if nested { json!({"args": {"ph": 0}, "id": id}) } else { json!({"ph": id}) };
            let all: Vec<_> = (0..60_000).map(event).collect();
            let text = Value::from(all.clone()).to_string();
            let (parts, end) = leading_events::<Value>(&text.as_bytes()[1..], 4);
            let events = parts.concat();
            assert_eq!(
                (parts.len(), &events[..]),
                (if nested { 1 } else { 4 }, &all[..events.len()])
            );
            assert_eq!(end == text.len() - 2, !nested);
        }
    }
}
