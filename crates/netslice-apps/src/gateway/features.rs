//! A tunnel's settings for long or lossy links. `docs/long-links.md` explains each.

use super::accelerate::MAX_HOLD;
use netslice::{Error, Result};
use std::str::FromStr;
use std::time::Duration;

const MIB: u64 = 1 << 20;

/// How a tunnel repairs loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fec {
    /// Lost packets are resent, and the code follows the path and the traffic.
    Auto,
    /// Each layer sends one repair packet for every `packets` data packets.
    Fixed {
        /// From 2 to 32.
        packets: u8,
        /// From 1 to 4.
        layers: u8,
    },
}

impl Fec {
    fn is_valid(self) -> bool {
        matches!(self, Fec::Auto | Fec::Fixed { packets: 2..=32, layers: 1..=4 })
    }

    fn refusal(what: impl std::fmt::Display) -> Error {
        Error::new(what, "that is no code")
            .fix("write auto, or 2 to 32 packets and 1 to 4 layers, as in \"8,3\"")
    }
}

/// Reads `auto` or `8,3`.
impl FromStr for Fec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let fixed = || {
            let (packets, layers) = text.split_once(',')?;
            Some(Fec::Fixed {
                packets: packets.trim().parse().ok()?,
                layers: layers.trim().parse().ok()?,
            })
        };
        let fec = if text.eq_ignore_ascii_case("auto") { Some(Fec::Auto) } else { fixed() };
        fec.filter(|fec| fec.is_valid()).ok_or_else(|| Fec::refusal(format!("`{text}`")))
    }
}

/// The optional features of a tunnel. All are off by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Features {
    /// Loss repair. The peer must have it too, but may use another code.
    pub fec: Option<Fec>,
    /// The longest that a packet waits for the repair of an earlier one. Without it, that follows
    /// the round trip.
    pub hold: Option<Duration>,
    /// The size in bytes of each direction's deduplication cache. Both ends must have the same.
    pub dedup: Option<u64>,
    /// The limit on what the tunnel sends, in bits per second on the wire.
    pub rate: Option<u64>,
    /// Whether TCP connections are terminated at the gateway. Both ends must agree.
    pub split_tcp: bool,
}

impl Features {
    /// The memory that the caches of both directions take, with their index.
    pub fn memory(&self) -> u64 {
        self.dedup
            .map_or(0, |cache| cache.saturating_mul(2).saturating_add(cache / 8 + cache / 256))
    }

    /// Whether the tunnel's packets have the header of [`format`](super::accelerate::format).
    #[inline]
    pub(super) fn has_header(&self) -> bool {
        self.fec.is_some() || self.dedup.is_some()
    }

    /// Whether the tunnel needs an [`Accelerate`](super::Accelerate) stage.
    pub fn accelerates(&self) -> bool {
        self.has_header() || self.rate.is_some()
    }

    pub(super) fn check(&self, tunnel: &str) -> Result<()> {
        let refuse = |cause: &str, fix: &str| Err(Error::new(tunnel, cause).fix(fix));
        if self.fec.is_some_and(|fec| !fec.is_valid()) {
            Err(Fec::refusal(tunnel))
        } else if self
            .hold
            .is_some_and(|hold| !(Duration::from_millis(1)..=MAX_HOLD).contains(&hold))
        {
            refuse("its hold is out of range", "use 1ms to 2s")
        } else if self.dedup.is_some_and(|cache| !(1_000_000..=65_536 * MIB).contains(&cache)) {
            refuse("its cache is too small or too large", "give dedup 1MB to 64GiB")
        } else if self.rate.is_some_and(|rate| rate < 10_000) {
            refuse("its rate is too low", "use 10kbit or more")
        } else {
            Ok(())
        }
    }
}
