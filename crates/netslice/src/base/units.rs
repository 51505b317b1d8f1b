//! Quantities as people type and read them.

use crate::{Error, Result};
use std::{str::FromStr, time::Duration};

/// A rate in packets or bits per second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    /// Such as `1Mpps`.
    Packets(f64),
    /// Such as `500Mbit`. Frames count with their FCS, without preamble and gap.
    Bits(f64),
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Rate> {
        let refuse = |cause| invalid(text, cause, "1Mpps or 500Mbit");
        let (number, unit) = split_number(text).ok_or_else(|| refuse("not a rate"))?;
        if unit.ends_with("Bps") || unit.ends_with("B/s") {
            return Err(refuse("a capital B could mean bits or bytes"));
        }
        let (scale, unit) = split_si_prefix(&unit.to_lowercase());
        match (number * scale, unit.as_str()) {
            (0.0, _) => Err(refuse("a rate must be above zero")),
            (rate, "pps" | "p/s" | "fps") => Ok(Rate::Packets(rate)),
            (rate, "bit" | "bits" | "bit/s" | "bits/s" | "bps" | "b/s") => Ok(Rate::Bits(rate)),
            (_, "") => Err(refuse("that could mean packets or bits")),
            _ => Err(refuse("unknown unit")),
        }
    }
}

/// Reads `5s`, `50 ms` or `1.5min`. A bare number other than zero is refused.
pub fn duration(text: &str) -> Result<Duration> {
    let refuse = |cause| invalid(text, cause, "5s or 50ms");
    let (number, unit) = split_number(text).ok_or_else(|| refuse("not a length of time"))?;
    let seconds = match unit.to_lowercase().as_str() {
        "ns" | "nsec" => 1e-9,
        "us" | "µs" | "μs" | "usec" => 1e-6,
        "ms" | "msec" => 1e-3,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        "" if number == 0.0 => 0.0,
        "" => return Err(refuse("the unit is missing")),
        _ => return Err(refuse("unknown unit")),
    };
    Duration::try_from_secs_f64(number * seconds).map_err(|_| refuse("too long"))
}

/// Like [`duration`], but a bare number means seconds, as it does for `timeout` and `iperf3`.
pub fn seconds(text: &str) -> Result<Duration> {
    match text.trim().parse::<f64>() {
        Ok(0.0..) => duration(&format!("{text}s")),
        _ => duration(text),
    }
}

/// Reads a whole number, such as `1000`, `10k`, `1.5M` or `1e6`.
pub fn count(text: &str) -> Result<u64> {
    if let Ok(exact) = text.trim().parse() {
        return Ok(exact);
    }
    let refuse = || invalid(text, "not a whole number", "1000, 10k or 1.5M");
    let (number, unit) = split_number(text).ok_or_else(refuse)?;
    let (scale, rest) = split_si_prefix(&unit.to_lowercase());
    let count = number * scale;
    let whole = count.round();
    let exact = rest.is_empty() && (count - whole).abs() < 1e-6 && whole < u64::MAX as f64;
    exact.then_some(whole as u64).ok_or_else(refuse)
}

/// Reads a number of bytes, such as `4096`, `100MB`, `100M` or `1 GiB`.
pub fn bytes(text: &str) -> Result<u64> {
    let plain = text.trim().to_lowercase();
    let plain = plain.strip_suffix('b').unwrap_or(&plain);
    let binary = |(power, unit): (i32, &str)| {
        let (number, rest) = split_number(plain.strip_suffix(unit)?)?;
        rest.is_empty().then(|| (number * 1024f64.powi(power)) as u64)
    };
    let bytes = (1..).zip(["ki", "mi", "gi", "ti"]).find_map(binary).or_else(|| count(plain).ok());
    bytes.ok_or_else(|| invalid(text, "not a number of bytes", "100MB or 1GiB"))
}

/// Reads a share such as `0.1%`. A bare number other than zero is refused.
pub fn fraction(text: &str) -> Result<f64> {
    match split_number(text) {
        Some((0.0, "")) => Ok(0.0),
        Some((percent @ ..=100.0, "%")) => Ok(percent / 100.0),
        Some((_, "")) => Err(invalid(text, "that could be a fraction or a percentage", "0.1%")),
        _ => Err(invalid(text, "not a percentage", "0.1%")),
    }
}

/// Three significant digits and an SI prefix: `si(1.234e6, "pps")` is `1.23 Mpps`.
pub fn si(value: f64, unit: &str) -> String {
    const MULTIPLES: [(f64, &str); 5] =
        [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, "")];
    const SUBMULTIPLES: [(f64, &str); 3] = [(1e-3, "m"), (1e-6, "µ"), (1e-9, "n")];
    // Only times are shown in fractions of their unit.
    let submultiples: &[(f64, &str)] = if unit == "s" { &SUBMULTIPLES } else { &[] };
    let mut scales = MULTIPLES.iter().chain(submultiples).copied();
    // A value that would round to 1000 takes the next prefix.
    let (scale, prefix) = scales.find(|(scale, _)| value >= scale * 0.9995).unwrap_or((1.0, ""));
    let decimals = match value / scale {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{:.decimals$} {prefix}{unit}", value / scale)
}

fn invalid(text: &str, cause: &str, examples: &str) -> Error {
    Error::new(format!("`{text}`"), cause).fix(format!("write it like {examples}"))
}

/// Splits `text` into its leading number and the rest.
fn split_number(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    if !text.starts_with(|first: char| first.is_ascii_digit() || first == '.') {
        return None;
    }
    let end = text.find(|c: char| !c.is_ascii_digit() && !"._eE".contains(c)).unwrap_or(text.len());
    let number: f64 = text[..end].replace('_', "").parse().ok()?;
    number.is_finite().then(|| (number, text[end..].trim_start()))
}

/// Splits a lower-case unit into the factor of its SI prefix and the rest.
fn split_si_prefix(unit: &str) -> (f64, String) {
    let scales = [('k', 1e3), ('m', 1e6), ('g', 1e9), ('t', 1e12)];
    let strip = |(letter, scale)| Some((scale, unit.strip_prefix(letter)?.trim_start()));
    let (scale, rest) = scales.into_iter().find_map(strip).unwrap_or((1.0, unit));
    (scale, rest.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_read_as_typed_or_refused() {
        for text in ["100Mbit", "100 mbps", "0.1G bit/s", " 100 Mb/s", "1e8bps", "100MBIT"] {
            assert_eq!(text.parse(), Ok(Rate::Bits(1e8)), "{text}");
        }
        assert_eq!("1.5 Mpps".parse(), Ok(Rate::Packets(1.5e6)));
        for text in ["1.5G", "100", "10MB/s", "10MBps", "0pps", "-1pps", "1,5Mpps", "infpps", ""] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }

    #[test]
    fn durations_and_counts_are_read_as_typed_or_refused() {
        for text in ["50ms", "50 ms", "0.05s", "50000µs", "50 MS"] {
            assert_eq!(duration(text), Ok(Duration::from_millis(50)), "{text}");
        }
        assert!(["50", "5 parsecs", "1e300s", "s"].iter().all(|text| duration(text).is_err()));
        for text in ["1100000", "1.1M", "1_100_000", "1100 k", "1.1e6"] {
            assert_eq!(count(text), Ok(1_100_000), "{text}");
        }
        assert!(["1.5", "1,000", "1kB", "1e30", "-1"].iter().all(|text| count(text).is_err()));
    }

    #[test]
    fn sizes_and_shares_are_read_as_typed_or_refused() {
        let sizes =
            ["100MB", "100 m", "1.5 GiB", "4ki", "512", "512 B"].map(|text| bytes(text).unwrap());
        assert_eq!(sizes, [100_000_000, 100_000_000, 3 << 29, 4096, 512, 512]);
        assert!(["100Mbit", "GiB", "1,5G"].iter().all(|text| bytes(text).is_err()));
        assert_eq!(["0", "0.5 %", "100%"].map(|text| fraction(text).unwrap()), [0.0, 0.005, 1.0]);
        assert!(["0.1", "101%", "-1%"].iter().all(|text| fraction(text).is_err()));
    }

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(si(999_900.0, "pps"), "1.00 Mpps");
        assert_eq!(si(12_340.0, "pps"), "12.3 kpps");
        assert_eq!(si(0.0, "pps"), "0 pps");
        assert_eq!(si(4.56e-4, "s"), "456 µs");
    }
}
