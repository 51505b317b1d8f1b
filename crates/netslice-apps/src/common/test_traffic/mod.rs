//! What the generator, the sink and the verdict know of each other.
//!
//! The packets of a run are numbered from zero, through the flows in turn. So packet `n` belongs to
//! flow `n % flows`, and has the sequence number `n / flows`.

mod stamp;

pub use stamp::Stamp;

use crate::common::ranges::UdpPorts;
use crate::common::schedule::Lateness;
use std::ops::Range;

/// The UDP port that test traffic goes to unless told otherwise: *discard* (RFC 863).
pub const DEFAULT_PORT: u16 = 9;

/// `ports`, or else the default port.
pub fn ports_or_default(ports: Option<UdpPorts>) -> UdpPorts {
    ports.unwrap_or(UdpPorts(DEFAULT_PORT..=DEFAULT_PORT))
}

/// What a generator is going to send, for a sink in the same process.
#[derive(Clone, Debug)]
pub struct RunPlan {
    pub(crate) run: u8,
    pub(crate) flows: u32,
    pub(crate) ports: UdpPorts,
    /// The only address of the host at which those ports are taken, if not at all of them.
    pub(crate) only_to: Option<std::net::IpAddr>,
    pub(crate) has_tcp: bool,
    /// The lengths that the payloads have, in rising order.
    pub(crate) payload_lens: Vec<usize>,
}

/// What one replica of a generator has sent.
#[derive(Clone, Debug)]
pub struct Sent {
    /// How many flows the whole run has.
    pub(crate) all_flows: u32,
    pub(crate) own_flows: Range<u32>,
    /// The flow and the sequence number of the first packet that was not sent.
    pub(crate) next_flow: u32,
    pub(crate) next_sequence: u64,
    /// `None` unless the run was paced and has ended.
    pub(crate) lateness: Option<Lateness>,
}

impl Sent {
    /// How many packets that is.
    pub fn packets(&self) -> u64 {
        let in_last_round = u64::from(self.next_flow - self.own_flows.start);
        self.next_sequence * self.own_flows.len() as u64 + in_last_round
    }

    /// Whether this replica has sent packet `number` of the run.
    pub(crate) fn includes(&self, number: u64) -> bool {
        let flow = (number % u64::from(self.all_flows)) as u32;
        self.own_flows.contains(&flow) && number < self.end()
    }

    /// A number above those of all packets that this replica has sent.
    pub(crate) fn end(&self) -> u64 {
        self.next_sequence * u64::from(self.all_flows) + u64::from(self.next_flow)
    }
}

/// What one replica of a sink has received of a planned run.
#[derive(Clone, Copy, Debug)]
pub struct Received<'sink> {
    /// Intact test packets, with duplicates.
    pub(crate) test_packets: u64,
    /// A bit for each packet of the run, which is set if the packet arrived.
    pub(crate) bitmap: &'sink [u64],
}
