//! Values as people write them. Where two readings are possible, the error names both.

use std::str::FromStr;

use crate::{Bytes, Link, Nanos, Rate, Transfers};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

type Parsed<T> = Result<T, ParseError>;

fn fail<T>(message: impl Into<String>) -> Parsed<T> {
    Err(ParseError(message.into()))
}

/// Splits the text into a positive number and its unit, ignoring spaces.
fn quantity(text: &str, example: &str) -> Parsed<(f64, String)> {
    let text: String =
        text.chars().filter(|&c| !c.is_whitespace() && !"_'’\"~≈".contains(c)).collect();
    let is_exponent = |at: usize| {
        text[at..]
            .strip_prefix(['e', 'E'])
            .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit() || "+-".contains(c)))
    };
    let is_numeric =
        |&(at, c): &(usize, char)| c.is_ascii_digit() || ".,+-".contains(c) || is_exponent(at);
    let (number, unit) = text.split_at(
        text.char_indices().find(|pair| !is_numeric(pair)).map_or(text.len(), |pair| pair.0),
    );
    match without_grouping(number)?.parse::<f64>() {
        Ok(value) if value > 0.0 && value < 1e18 => Ok((value, unit.to_owned())),
        _ => fail(format!("write a positive number and its unit, such as {example}")),
    }
}

fn without_grouping(number: &str) -> Parsed<String> {
    let Some((before, after)) = number.rsplit_once(',') else { return Ok(number.to_owned()) };
    let is_group = after.split('.').next().is_some_and(|digits| digits.len() == 3);
    match (before.contains('.'), before.contains(',') || after.contains('.')) {
        (true, _) => Ok(format!("{}.{after}", before.replace('.', ""))),
        (_, true) if is_group => Ok(number.replace(',', "")),
        _ if is_group && before != "0" => fail(format!(
            "{number} could mean {before}{after} or {before}.{after}. Write one of those"
        )),
        _ => Ok(format!("{before}.{after}")),
    }
}

/// Bytes in a unit such as `MB`, `MiB` or `Gbit`.
fn bytes_in(unit: &str, example: &str) -> Parsed<f64> {
    let lower = unit.to_lowercase();
    let power = lower.chars().next().and_then(|prefix| "kmgt".find(prefix));
    let rest = &lower[usize::from(power.is_some())..];
    let (base, rest) = rest
        .strip_prefix('i')
        .filter(|_| power.is_some())
        .map_or((1000.0, rest), |rest| (1024.0, rest));
    let scale = f64::powi(base, power.map_or(0, |power| power as i32 + 1));
    let prefix = unit.chars().next().unwrap_or_default().to_ascii_uppercase();
    match rest {
        "b" if power.is_some()
            && base == 1000.0
            && unit.starts_with(char::is_uppercase)
            && unit.ends_with('b') =>
        {
            fail(format!("{unit} could mean bits or bytes. Write {prefix}B or {prefix}bit"))
        }
        "" if power.is_some() && base == 1000.0 => fail(format!(
            "{unit} could mean {prefix}B (powers of 1000) or {prefix}iB (of 1024). Write one of those"
        )),
        "" | "b" | "byte" | "bytes" => Ok(scale),
        "bit" | "bits" => Ok(scale / 8.0),
        _ => fail(format!("{unit:?} is not a unit of data. Write it like {example}")),
    }
}

impl FromStr for Bytes {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        let (value, unit) = quantity(text, "256MiB")?;
        match (value * bytes_in(&unit, "256MiB")?).round() {
            bytes if (1.0..1e18).contains(&bytes) => Ok(Self(bytes as u64)),
            _ => fail("the size must be between one byte and an exabyte"),
        }
    }
}

impl FromStr for Rate {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        let (value, unit) = quantity(text, "12.2GB/s")?;
        let lower = unit.to_ascii_lowercase();
        let data = ["/s", "/sec", "/second", "ps"].iter().find_map(|time| lower.strip_suffix(time));
        match data.map(|data| &unit[..data.len()]) {
            Some(data) if data.len() == 2 && data.ends_with('b') && lower.ends_with("ps") => {
                let prefix = data[..1].to_uppercase();
                fail(format!("{unit} could mean bits or bytes. Write {prefix}B/s or {prefix}bit/s"))
            }
            Some(data) if !data.is_empty() => Ok(Self(value * bytes_in(data, "12.2GB/s")? / 1e9)),
            _ => fail(format!("a rate needs its unit, such as {value}GB/s or {value}MB/s")),
        }
    }
}

/// A share from 0% to 100%. Its sign is needed, since 0.2 could mean 20%.
pub fn parse_percent(text: &str) -> Parsed<f64> {
    match quantity(text, "20%") {
        Ok((value, unit)) if value <= 100.0 && ["%", "％"].contains(&unit.as_str()) => Ok(value),
        _ if text.trim() == "0%" => Ok(0.0),
        _ => fail("write a share of up to 100% with its sign, such as 20%".to_owned()),
    }
}

/// GB means GiB here, as cards are sold.
pub fn parse_vram(text: &str) -> Parsed<Bytes> {
    let (value, unit) = quantity(text, "24GB")?;
    match unit.to_lowercase().as_str() {
        prefix @ ("m" | "mb" | "g" | "gb" | "t" | "tb") => {
            format!("{value}{}iB", &prefix[..1]).parse()
        }
        "" => fail(format!("VRAM needs its unit, such as {value}GB")),
        _ => text.parse(),
    }
}

/// A length of context, where k means 1024.
pub fn parse_tokens(text: &str) -> Parsed<u64> {
    // A comma cannot be a decimal point in a count.
    let text = if text.contains(['k', 'K', 'M']) { text.to_owned() } else { text.replace(',', "") };
    let (value, unit) = quantity(&text, "8192 or 32k")?;
    let tokens = match unit.to_lowercase().trim_end_matches("tokens") {
        "" if !text.contains('.') => value,
        "k" => value * 1024.0,
        "m" => value * 1024.0 * 1024.0,
        _ => 0.0,
    };
    if (1.0..=f64::from(1 << 24)).contains(&tokens) {
        Ok(tokens as u64)
    } else {
        fail("write up to 16M tokens, such as 8192 or 32k")
    }
}

/// Parses a speed in tokens per second.
pub fn parse_speed(text: &str) -> Parsed<f64> {
    let (value, unit) = quantity(text, "24.7")?;
    match unit.to_lowercase().as_str() {
        "" | "t/s" | "tok/s" | "token/s" | "tokens/s" | "tps" => Ok(value),
        _ => fail(format!("write tokens per second, such as {value}")),
    }
}

impl FromStr for Nanos {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        let (value, unit) = quantity(text, "21.5ms")?;
        // A time may have several parts, as in 1m30s.
        let (unit, rest) = match unit.find(|letter: char| letter.is_ascii_digit()) {
            Some(at @ 1..) if unit.len() < 32 => (&unit[..at], unit[at..].parse::<Self>()?.0),
            _ => (&unit[..], 0),
        };
        let scale = match unit.trim().to_lowercase().as_str() {
            "ns" | "nsec" | "nanoseconds" => 1.0,
            "us" | "µs" | "μs" | "usec" | "microseconds" => 1e3,
            "ms" | "msec" | "milliseconds" => 1e6,
            "s" | "sec" | "secs" | "second" | "seconds" => 1e9,
            "m" | "min" | "minute" | "minutes" => 60e9,
            "h" | "hr" | "hour" | "hours" => 3600e9,
            _ => return fail(format!("a time needs its unit, such as {value}s or {value}ms")),
        };
        Ok(Self(((value * scale).round() as u64).saturating_add(rest).max(1)))
    }
}

impl FromStr for Transfers {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        let (value, unit) = quantity(text, "7001MHz")?;
        match unit.to_lowercase().as_str() {
            "khz" => Ok(Self::at_megahertz(value / 1e3)),
            "mhz" => Ok(Self::at_megahertz(value)),
            "ghz" => Ok(Self::at_megahertz(value * 1e3)),
            "mt/s" | "mbps" => Ok(Self(value)),
            "gt/s" | "gbps" | "gb/s" | "gbit/s" => Ok(Self(value * 1e3)),
            _ => fail(
                "write the clock that nvidia-smi shows, such as 7001MHz, or the data rate, such as 14Gbps",
            ),
        }
    }
}

/// A memory bus's width in bits, such as `256` or `256-bit`.
pub fn parse_bus_width(text: &str) -> Parsed<u32> {
    let text = text.trim().to_lowercase();
    let digits = text.trim_end_matches('s').trim_end_matches("bit").trim_end_matches([' ', '-']);
    digits
        .parse()
        .ok()
        .filter(|bits| (8..=65_536).contains(bits))
        .map_or_else(|| fail("write a number of bits, such as 256"), Ok)
}

impl FromStr for Link {
    type Err = ParseError;

    /// `gen3x16`, `PCIe 3.0 x16`, `x16 Gen 3`, `Gen3 16x`, `PCIe x16 3.0`, `8GT/s x16`.
    fn from_str(text: &str) -> Parsed<Self> {
        let text = text
            .to_lowercase()
            .replace('×', "x")
            .replace("express", " ")
            .replace("lanes", "x")
            .replace(",0", ".0");
        let mut numbers = Vec::new();
        let is_digit = |c: char| c.is_ascii_digit();
        let mut rest = text.as_str();
        while let Some(start) = rest.find(is_digit) {
            let len =
                rest[start..].find(|c| !is_digit(c) && c != '.').unwrap_or(rest.len() - start);
            let (before, after) = (&rest[..start], &rest[start + len..]);
            numbers.push((
                before.trim_end(),
                rest[start..][..len].trim_end_matches('.').parse().unwrap_or(0.0),
                after.trim_start(),
            ));
            rest = after;
        }
        let read = |speed: &(&str, f64, &str), lanes: &(&str, f64, &str)| {
            let generation = if speed.2.starts_with("gt") {
                Link::generation_at(speed.1)?
            } else {
                speed.1 as u8
            };
            Link::new(
                generation,
                u8::try_from(lanes.1 as u32).ok().filter(|_| lanes.1.fract() == 0.0)?,
            )
        };
        let link = match &numbers[..] {
            [first, second] if first.0.ends_with('x') || second.0.ends_with("gen") => {
                read(second, first)
            }
            [first, second] if second.0.ends_with('x') || second.2.starts_with('x') => {
                read(first, second)
            }
            _ => None,
        };
        link.map_or_else(
            || fail("write a PCIe generation from 1 to 6 and its lanes, such as gen3x16"),
            Ok,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_read<T: FromStr<Err = ParseError> + PartialEq + std::fmt::Debug>(
        expected: T,
        spellings: &[&str],
    ) {
        for text in spellings {
            assert_eq!(text.parse().as_ref(), Ok(&expected), "{text}");
        }
    }

    #[test]
    fn spellings_of_one_value_agree() {
        assert_read(
            Bytes(256 << 20),
            &["256MiB", "256 mib", "0.25 GiB", "256Mi", "268435456", "268,435,456 bytes"],
        );
        assert_read(
            Bytes(256_000_000),
            &["256 mb", "256MB", "2.56e8", "0,256 GB", "256\u{a0}000 kB"],
        );
        assert_read(
            Rate(12.5),
            &[
                "12.5GB/s",
                "12,5 gb/s",
                "12500 MB/sec",
                "12.5 GBps",
                "100 Gbit/s",
                "12,500.0 MB/s",
                "12.500,0 MB/s",
                "~12.5 GB / s",
            ],
        );
        assert_read(Nanos(21_500_000), &["21.5ms", "0.0215 s", "21500 µs", "2.15e-2 seconds"]);
        assert_read(Nanos(90_000_000_000), &["1m30s", "1 min 30 s", "1.5min"]);
        assert_read(Transfers(14_000.0), &["7000MHz", "7 GHz", "14 Gbps", "14000 MT/s"]);
        let spellings = [
            "gen3x16",
            "PCIe 3.0 x16",
            "PCI Express 3.0 ×16",
            "x16 Gen 3",
            "Gen3 16x",
            "PCIe x16 3.0",
            "3x16",
            "8GT/s x16",
            "16x gen3",
            "gen 3, 16 lanes",
            "PCIe 3,0 x16",
        ];
        assert_read(Link::new(3, 16).unwrap(), &spellings);
        assert_eq!(
            ["256", "256-bit", "256 Bits"].map(parse_bus_width),
            [Ok(256), Ok(256), Ok(256)]
        );
    }

    #[test]
    fn ambiguous_values_name_both_readings() {
        let rate = |text: &str| text.parse::<Rate>().unwrap_err().to_string();
        assert!(rate("5,700 MB/s").contains("5700 or 5.700"));
        assert!(
            rate("12 Gb/s").contains("bits or bytes") && rate("12 gbps").contains("bits or bytes")
        );
        assert!(rate("12.2").contains("12.2GB/s"));
        assert!("256M".parse::<Bytes>().unwrap_err().to_string().contains("MiB"));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in [
            "",
            "-1GB/s",
            "0GB/s",
            "NaN GB/s",
            "inf",
            "1e999GB/s",
            "12 İB/s",
            "1 éps",
            "1.2.3GB/s",
            "gen9x16",
            "gen3",
            "gen3x272",
        ] {
            assert!(
                text.parse::<Rate>().is_err()
                    && text.parse::<Link>().is_err()
                    && text.parse::<Bytes>().is_err(),
                "{text}"
            );
        }
    }
}
