//! Port scans: many attempts from one host that are not accepted.

use super::Format;
use super::alert::{Alert, label};
use super::health::{Limit, Limits};
use super::rules::About;
use super::tracker::{Count, Tracker, Updated};
use crate::common::mix::mix;
use netslice::wire::header::{Ipv4, Ipv6, Tcp};
use netslice::wire::{FlowKey, Packet, protocol};
use netslice::{Context, Frame};
use std::net::IpAddr;
use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(60);
/// Snort's generator of these, with its signatures and how many ports or hosts make one.
const GID: u32 = 122;
const KINDS: [(u32, &str, u32); 3] =
    [(1, "TCP port scan", 25), (3, "TCP sweep of one port", 64), (17, "UDP port scan", 25)];
const TCP_SCAN: usize = 0;
const SWEEP: usize = 1;
const UDP_SCAN: usize = 2;

/// A bit for each port or host that has not accepted, by its hash.
#[derive(Default, PartialEq)]
struct Attempts {
    open: [u64; 8],
    is_reported: bool,
}

impl Attempts {
    fn count(&self) -> u32 {
        self.open.iter().map(|word| word.count_ones()).sum()
    }
}

impl Count for Attempts {
    fn is_repeated(&self) -> bool {
        self.count() > 1
    }
}

pub struct Scans {
    attempts: Tracker<Attempts>,
    labels: [Vec<u8>; KINDS.len()],
}

/// The datagram that an ICMP "port unreachable" is about.
fn refused_datagram(packet: &Packet<&[u8]>, frame: &[u8]) -> Option<FlowKey> {
    let quoted = packet.payload();
    let (carried, len) = match (packet.protocol(), frame.get(packet.transport_offset()..)?) {
        (protocol::ICMP, [3, 3, ..]) => {
            Ipv4::view(quoted).map(|ip| (ip.protocol(), ip.header_len()))?
        }
        (protocol::ICMPV6, [1, 4, ..]) => (Ipv6::view(quoted)?.next_header(), Ipv6::LEN),
        _ => return None,
    };
    let &[a, b, c, d] = quoted.get(len..)?.first_chunk().filter(|_| carried == protocol::UDP)?;
    let [from, to] = [(packet.destination(), [a, b]), (packet.source(), [c, d])]
        .map(|(host, port)| (host, u16::from_be_bytes(port)).into());
    Some(FlowKey::new(carried, from, to))
}

/// The same in every run, so that a capture always gives the same alerts.
fn hash(host: IpAddr) -> u64 {
    match host {
        IpAddr::V4(host) => mix(host.to_bits().into()),
        IpAddr::V6(host) => mix(mix((host.to_bits() >> 64) as u64) ^ host.to_bits() as u64),
    }
}

impl Scans {
    pub fn new(format: Format) -> Self {
        let describe = |(sid, message, _): (u32, &str, u32)| {
            let message = message.into();
            let category = "Detection of a Network Scan".into();
            label(
                &About {
                    gid: GID,
                    sid,
                    rev: 1,
                    message,
                    category,
                    severity: 3,
                    metadata: Vec::new(),
                },
                format,
            )
        };
        Scans { attempts: Tracker::new(), labels: KINDS.map(describe) }
    }

    #[inline]
    pub fn watch(
        &self,
        packet: &Packet<&[u8]>,
        frame: &Frame,
        output: usize,
        limits: &Limits,
        cx: &mut Context,
    ) {
        let (kinds, attempt, is_accepted): (&[_], _, _) =
            match packet.tcp().map(|tcp| tcp.flags() & (Tcp::SYN | Tcp::ACK | Tcp::RST)) {
                // A SYN, or the FIN or nothing of a stealthy scan.
                Some(0 | Tcp::SYN) => (&[TCP_SCAN, SWEEP], Some(packet.flow()), false),
                Some(flags) if flags == Tcp::SYN | Tcp::ACK => {
                    (&[TCP_SCAN, SWEEP], Some(packet.flow().reversed()), true)
                }
                Some(_) => return,
                None => (&[UDP_SCAN], refused_datagram(packet, frame), false),
            };
        let Some(key) = attempt else { return };
        for &kind in kinds {
            let Updated { result: is_scan, has_evicted } = self.note(kind, key, is_accepted, frame);
            if is_scan {
                Alert::new(key, frame.timestamp(), &self.labels[kind]).send(output, cx);
            }
            if has_evicted {
                limits.count(Limit::Scans, cx);
            }
        }
    }

    /// Returns whether this attempt makes it a scan.
    fn note(
        &self,
        kind: usize,
        attempt: FlowKey,
        is_accepted: bool,
        frame: &Frame,
    ) -> Updated<bool> {
        let from = attempt.source().ip();
        let to = attempt.destination();
        let (key, bit) = match kind {
            SWEEP => (
                (u64::from(to.port()) << 8 | kind as u64, [Some(from), None]),
                hash(to.ip()) as usize,
            ),
            _ => ((kind as u64, [Some(from), Some(to.ip())]), to.port().into()),
        };
        self.attempts.update(key, frame.timestamp(), PERIOD, |attempts| {
            let word = &mut attempts.open[bit / 64 % 8];
            let mask = 1 << (bit % 64);
            *word = if is_accepted { *word & !mask } else { *word | mask };
            attempts.count() >= KINDS[kind].2 && !std::mem::replace(&mut attempts.is_reported, true)
        })
    }
}
