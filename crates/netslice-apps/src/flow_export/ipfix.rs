//! IPFIX messages (RFC 7011), with the information elements of RFC 7012.

use super::meter::Counts;
use netslice::Time;
use netslice::wire::FlowKey;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

/// The longest message. With its UDP and IP headers it fits the smallest MTU of IPv6.
pub const MAX_MESSAGE: usize = 1232;
const VERSION: u16 = 10;
const TEMPLATE_SET: u16 = 2;
/// The templates of IPv4 and of IPv6, which are also the IDs of their data sets.
const TEMPLATES: [u16; 2] = [256, 257];
const SET_HEADER: usize = 4;
/// A collector that restarts can read no record until it has the templates again.
const TEMPLATE_INTERVAL: Duration = Duration::from_secs(1);

/// The element and the length of the source and of the destination address, for each family.
const ADDRESSES: [[(u16, u16); 2]; 2] = [[(8, 4), (12, 4)], [(27, 16), (28, 16)]];
/// The other fields, in the order in which [`Record::write`] writes them.
const FIELDS: [(u16, u16); 11] = [
    (7, 2),   // sourceTransportPort
    (11, 2),  // destinationTransportPort
    (4, 1),   // protocolIdentifier
    (5, 1),   // ipClassOfService
    (6, 1),   // tcpControlBits, in its reduced size
    (136, 1), // flowEndReason
    (10, 4),  // ingressInterface
    (2, 8),   // packetDeltaCount
    (1, 8),   // octetDeltaCount
    (152, 8), // flowStartMilliseconds
    (153, 8), // flowEndMilliseconds
];

/// The values of `flowEndReason`.
#[derive(Clone, Copy, Debug)]
pub enum EndReason {
    IdleTimeout = 1,
    ActiveTimeout = 2,
    EndOfFlow = 3,
    ForcedEnd = 4,
    LackOfResources = 5,
}

#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub flow: FlowKey,
    pub counts: Counts,
    pub reason: EndReason,
}

fn fields(family: usize) -> impl Iterator<Item = (u16, u16)> + Clone {
    ADDRESSES[family].into_iter().chain(FIELDS)
}

impl Record {
    fn family(&self) -> usize {
        self.flow.source().is_ipv6().into()
    }

    fn write(&self, out: &mut Vec<u8>) {
        let Record { flow, counts, reason } = self;
        let ends = [flow.source(), flow.destination()];
        for end in ends {
            match end.ip() {
                IpAddr::V4(address) => out.extend(address.octets()),
                IpAddr::V6(address) => out.extend(address.octets()),
            }
        }
        out.extend(ends.map(|end| end.port().to_be_bytes()).as_flattened());
        out.extend([flow.protocol(), counts.traffic_class, counts.tcp_flags, *reason as u8]);
        out.extend(counts.device.to_be_bytes());
        let [first, last] = [counts.first, counts.last].map(|time| time.as_nanos() / 1_000_000);
        out.extend(
            [counts.packets, counts.bytes, first, last].map(u64::to_be_bytes).as_flattened(),
        );
    }
}

/// Writes the messages of one observation domain.
pub struct Encoder {
    domain: u32,
    /// How many records have been written (RFC 7011 §3.1).
    sequence: u32,
    templates_due: Time,
    message: Vec<u8>,
}

impl Encoder {
    pub fn new(domain: u32) -> Self {
        let message = Vec::with_capacity(MAX_MESSAGE);
        Encoder { domain, sequence: 0, templates_due: Time::default(), message }
    }

    /// Takes as many records from the front of `records` as fit into one message, and returns that.
    pub fn encode(&mut self, records: &mut VecDeque<Record>, now: Time) -> &[u8] {
        let seconds = (now.as_nanos() / 1_000_000_000) as u32;
        self.message.clear();
        self.message.extend([VERSION, 0].map(u16::to_be_bytes).as_flattened());
        self.message
            .extend([seconds, self.sequence, self.domain].map(u32::to_be_bytes).as_flattened());
        if now >= self.templates_due || self.templates_due.since(now) > TEMPLATE_INTERVAL {
            self.templates_due = now + TEMPLATE_INTERVAL;
            self.write_templates();
        }
        while let Some(family) = records.front().map(Record::family) {
            let len: usize = fields(family).map(|(_, len)| usize::from(len)).sum();
            if self.message.len() + SET_HEADER + len > MAX_MESSAGE {
                break;
            }
            let set = self.begin_set(TEMPLATES[family]);
            while self.message.len() + len <= MAX_MESSAGE
                && let Some(record) = records.front().filter(|record| record.family() == family)
            {
                record.write(&mut self.message);
                records.pop_front();
                self.sequence = self.sequence.wrapping_add(1);
            }
            self.write_length(set);
        }
        self.write_length(0);
        &self.message
    }

    fn write_templates(&mut self) {
        let set = self.begin_set(TEMPLATE_SET);
        for (family, id) in TEMPLATES.into_iter().enumerate() {
            let head = (id, fields(family).count() as u16);
            for (first, second) in [head].into_iter().chain(fields(family)) {
                self.message.extend([first, second].map(u16::to_be_bytes).as_flattened());
            }
        }
        self.write_length(set);
    }

    /// Returns where the set starts.
    fn begin_set(&mut self, id: u16) -> usize {
        self.message.extend([id, 0].map(u16::to_be_bytes).as_flattened());
        self.message.len() - SET_HEADER
    }

    /// Fills in the length of the message or set that begins at `start`, which is its second word.
    fn write_length(&mut self, start: usize) {
        let len = (self.message.len() - start) as u16;
        self.message[start + 2..][..2].copy_from_slice(&len.to_be_bytes());
    }
}
