//! Rates as a share of the line.

use netslice::units::{self, Rate};
use netslice::{Error, Result};
use std::str::FromStr;

/// The preamble and the gap, which each frame takes of an Ethernet line beside its own bytes.
const FRAME_OVERHEAD: f64 = 20.0;

/// How fast to send: `1Mpps`, `500Mbit` or `50%`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Pace {
    /// In packets or bits a second.
    Fixed(Rate),
    /// This share of the frames that the line can carry.
    OfLine(f64),
}

impl Pace {
    /// How many frames of `size` bytes with their FCS a `line` of so many bits a second can carry.
    pub fn frames_of_line(line: f64, size: f64) -> f64 {
        line / (8.0 * (size + FRAME_OVERHEAD))
    }

    pub(super) fn rate(self, size: f64, line: Option<f64>) -> Result<Rate> {
        match (self, line) {
            (Pace::Fixed(rate), _) => Ok(rate),
            (Pace::OfLine(share), Some(line)) => {
                Ok(Rate::Packets(share * Self::frames_of_line(line, size)))
            }
            (Pace::OfLine(_), None) => {
                Err(Error::new("a rate in %", "the port does not tell its speed")
                    .fix("give that, as in --line-rate 10Gbit"))
            }
        }
    }
}

impl FromStr for Pace {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if !text.trim_end().ends_with('%') {
            return text.parse().map(Pace::Fixed);
        }
        match units::fraction(text)? {
            0.0 => Err(Error::new(format!("`{text}`"), "a rate must be above zero")),
            share => Ok(Pace::OfLine(share)),
        }
    }
}

pub(super) fn line_rate(text: &str) -> Result<f64> {
    match text.parse()? {
        Rate::Bits(bits) => Ok(bits),
        Rate::Packets(_) => Err(Error::new(format!("`{text}`"), "a line's speed is in bits")
            .fix("write it like 10Gbit")),
    }
}
