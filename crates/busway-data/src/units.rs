//! Quantities as types. In JSON each is a bare number; in text it carries its unit.

use std::{fmt, iter::Sum, time::Duration};

use serde::{Deserialize, Serialize};

macro_rules! whole_quantity {
    ($(#[$doc:meta] $name:ident,)*) => {$(
        #[$doc]
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(values: I) -> Self {
                Self(values.fold(0, |total, value| total.saturating_add(value.0)))
            }
        }
    )*};
}

whole_quantity! {
    /// A number of things.
    Count,
    /// An amount of data, shown in decimal units as rates are.
    Bytes,
    /// A length of time.
    Nanos,
}

/// Gigabytes (10⁹ bytes) a second.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Rate(pub f64);

impl Bytes {
    /// The rate of moving this much in `time`, unless no time passed.
    pub fn per(self, time: Nanos) -> Option<Rate> {
        (time.0 > 0).then(|| Rate(self.0 as f64 / time.0 as f64))
    }

    /// Formats the size in binary units, for sizes that were chosen in them.
    pub fn binary(self) -> String {
        let unit = (self.0.max(1).ilog2() / 10).min(4);
        let value = self.0 as f64 / (1u64 << (10 * unit)) as f64;
        let decimals = if value.fract() == 0.0 { 0 } else { 1 };
        format!("{value:.decimals$} {}", ["B", "KiB", "MiB", "GiB", "TiB"][unit as usize])
    }
}

impl Nanos {
    /// A negative time becomes zero.
    pub fn clamped(nanoseconds: i64) -> Self {
        Self(nanoseconds.max(0) as u64)
    }
}

impl From<Duration> for Nanos {
    fn from(time: Duration) -> Self {
        Self(time.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

/// Writes `value` of the first unit to three significant digits, in the largest unit that fits.
fn write_scaled(f: &mut fmt::Formatter<'_>, mut value: f64, units: &[&str]) -> fmt::Result {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= 1000.0;
        unit += 1;
    }
    let decimals = match value {
        _ if unit == 0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    write!(f, "{value:.decimals$} {}", units[unit])
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_scaled(f, self.0 as f64, &["B", "kB", "MB", "GB", "TB", "PB"])
    }
}

impl fmt::Display for Nanos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_scaled(f, self.0 as f64, &["ns", "µs", "ms", "s"])
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..0.095 => write!(f, "{:.2} MB/s", self.0 * 1000.0),
            ..0.995 => write!(f, "{:.2} GB/s", self.0),
            ..999.95 => write!(f, "{:.1} GB/s", self.0),
            rate => write!(f, "{} GB/s", Count(rate.round() as u64)),
        }
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..1000 => write!(f, "{}", self.0),
            count => write!(f, "{},{:03}", Self(count / 1000), count % 1000),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_read_as_people_write_them() {
        assert_eq!(Bytes(999).to_string(), "999 B");
        assert_eq!(Bytes(999_600).to_string(), "1.00 MB");
        assert_eq!(Bytes(256 << 20).to_string(), "268 MB");
        assert_eq!(Nanos(12_940_000).to_string(), "12.9 ms");
        assert_eq!(Nanos(4_000_000_000_000).to_string(), "4000 s");
        assert_eq!(
            [4, 1536, 256 << 20].map(|bytes| Bytes(bytes).binary()),
            ["4 B", "1.5 KiB", "256 MiB"]
        );
        assert_eq!(Count(1_002_030).to_string(), "1,002,030");
        assert_eq!(Bytes(55_100).per(Nanos(1000)).unwrap().to_string(), "55.1 GB/s");
        assert_eq!(Bytes(1).per(Nanos(0)), None);
    }
}
