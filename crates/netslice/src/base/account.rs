//! Where every packet went.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::{fmt, ops::AddAssign};

/// The packet account: `received + created = sent + consumed + held + dropped`.
///
/// No term is derived from the others. `held` is counted from the buffers that are out of the
/// pool, so a packet that went uncounted shows as an account that is not [`balanced`](Self::balanced).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Account {
    /// Frames taken from ports.
    pub received: u64,
    /// Frames that a stage made, and segments cut from super-frames.
    pub created: u64,
    /// Frames that a port's device accepted.
    pub sent: u64,
    /// Frames that ended here on purpose, and super-frames that were segmented.
    pub consumed: u64,
    /// Frames still kept by a stage or waiting to be sent.
    pub held: u64,
    /// Frames lost here, by reason.
    pub dropped: BTreeMap<String, u64>,
    /// Frames that the kernel or the NIC lost before we saw them. Not a term of the sum.
    pub missed: u64,
    /// Frames that a port had to copy in order to send them. Not a term of the sum.
    pub copied: u64,
    /// The part of all these that the kernel has handled for a stage.
    #[serde(default)]
    pub offloaded: Offloaded,
    /// What stages counted with [`Context::count`](crate::Context::count).
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub counters: BTreeMap<String, u64>,
}

/// The frames of [offloaded flows](crate::flow_offload). They count as received, and as sent, dropped
/// or consumed, just as if the stage had had them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Offloaded {
    /// Frames that the kernel has sent out of a port.
    pub forwarded: u64,
    /// Frames that it has dropped.
    pub dropped: u64,
    /// Frames that it has left to the host.
    pub to_host: u64,
    /// How many flows it has at present.
    pub flows: u64,
}

impl Offloaded {
    /// All frames, whatever became of them.
    pub fn total(&self) -> u64 {
        self.forwarded + self.dropped + self.to_host
    }
}

impl AddAssign for Offloaded {
    fn add_assign(&mut self, other: Offloaded) {
        self.forwarded += other.forwarded;
        self.dropped += other.dropped;
        self.to_host += other.to_host;
        self.flows += other.flows;
    }
}

impl Account {
    /// Frames dropped for any reason.
    pub fn total_dropped(&self) -> u64 {
        self.dropped.values().sum()
    }

    /// Whether the sum holds. While threads hand frames to each other, only their total does, and
    /// only at rest.
    pub fn balanced(&self) -> bool {
        self.received + self.created == self.sent + self.consumed + self.held + self.total_dropped()
    }
}

impl AddAssign<&Account> for Account {
    fn add_assign(&mut self, other: &Account) {
        self.received += other.received;
        self.created += other.created;
        self.sent += other.sent;
        self.consumed += other.consumed;
        self.held += other.held;
        self.missed += other.missed;
        self.copied += other.copied;
        self.offloaded += other.offloaded;
        add_by_name(&mut self.dropped, &other.dropped);
        add_by_name(&mut self.counters, &other.counters);
    }
}

fn add_by_name(totals: &mut BTreeMap<String, u64>, more: &BTreeMap<String, u64>) {
    for (name, count) in more {
        *totals.entry(name.clone()).or_default() += count;
    }
}

impl fmt::Display for Account {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Account { received, created, sent, consumed, held, missed, copied, .. } = self;
        let equals = if self.balanced() { "=" } else { "≠" };
        write!(out, "received {received} + created {created} {equals} sent {sent} + ")?;
        write!(out, "consumed {consumed} + held {held} + dropped {}", self.total_dropped())?;
        let reasons: Vec<_> = self.dropped.iter().map(|(why, n)| format!("{why} {n}")).collect();
        if !reasons.is_empty() {
            write!(out, " ({})", reasons.join(", "))?;
        }
        write!(out, "; missed {missed}, copied {copied}")?;
        match self.offloaded.total() {
            0 => Ok(()),
            offloaded => write!(out, ", offloaded {offloaded}"),
        }
    }
}

/// What went through one port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortCounts {
    /// Frames taken from the port.
    pub received: u64,
    /// Frames that its device accepted.
    pub sent: u64,
    /// Bytes of the frames taken, without FCS.
    pub received_bytes: u64,
    /// Bytes handed to the device, without FCS.
    pub sent_bytes: u64,
    /// Frames lost before we saw them.
    pub missed: u64,
}

impl PortCounts {
    #[inline]
    pub(crate) fn count_received(&mut self, len: usize) {
        self.received += 1;
        self.received_bytes += len as u64;
    }

    #[inline]
    pub(crate) fn count_sent(&mut self, len: usize) {
        self.sent += 1;
        self.sent_bytes += len as u64;
    }
}

impl AddAssign for PortCounts {
    fn add_assign(&mut self, other: PortCounts) {
        self.received += other.received;
        self.sent += other.sent;
        self.received_bytes += other.received_bytes;
        self.sent_bytes += other.sent_bytes;
        self.missed += other.missed;
    }
}

/// The reasons for which the runtime itself drops frames. `docs/counters.md` explains each.
pub(crate) mod reason {
    pub const UNHANDLED: &str = "unhandled";
    pub const NO_BUFFER: &str = "no_buffer";
    pub const NO_SUCH_OUTPUT: &str = "no_such_output";
    pub const EDGE_FULL: &str = "edge_full";
    pub const CHANNEL_FULL: &str = "channel_full";
    pub const SEND_ONLY: &str = "send_only";
    pub const STOPPING: &str = "stopping";
    pub const LINK_DOWN: &str = "link_down";
    pub const TX_FULL: &str = "tx_full";
    pub const TX_REFUSED: &str = "tx_refused";
    pub const TOO_LONG: &str = "too_long";
    pub const FILTERED: &str = "filtered";
    pub const LINK_TYPE: &str = "link_type";
    pub const READ_ONLY: &str = "read_only";
    pub const WRITE_FAILED: &str = "write_failed";
    pub const TOO_SHORT: &str = "too_short";
}
