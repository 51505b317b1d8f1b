//! Detects port scans: many connection attempts from one host that are not accepted.

use crate::common::mix::mix;
use crate::ids::Format;
use crate::ids::health::{Limit, Limits};
use crate::ids::log::alert::{Alert, label};
use crate::ids::log::lines::Lines;
use crate::ids::log::record::Record;
use crate::ids::rules::SignatureInfo;
use crate::ids::table::host_counts::{Count, HostCounts, Updated};
use netslice::wire::header::{Ipv4, Ipv6, Tcp};
use netslice::wire::{FlowKey, Packet, protocol};
use netslice::{Context, Frame};
use std::net::IpAddr;
use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(60);
/// The `gid` of Snort's port scan preprocessor.
const GID: u32 = 122;

struct ScanKind {
    sid: u32,
    message: &'static str,
    /// How many ports or hosts make a scan.
    threshold: u32,
}

const KINDS: [ScanKind; 3] = [
    ScanKind { sid: 1, message: "TCP port scan", threshold: 25 },
    ScanKind { sid: 3, message: "TCP sweep of one port", threshold: 64 },
    ScanKind { sid: 17, message: "UDP port scan", threshold: 25 },
];
const TCP_SCAN: usize = 0;
const SWEEP: usize = 1;
const UDP_SCAN: usize = 2;

/// A bitmap of the ports or hosts that have not accepted, indexed by their hash.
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
    attempts: HostCounts<Attempts>,
    labels: [Vec<u8>; KINDS.len()],
    format: Format,
}

/// The flow of the datagram that an ICMP "port unreachable" quotes.
fn refused_datagram(packet: &Packet<&[u8]>, frame: &[u8]) -> Option<FlowKey> {
    let quoted = packet.payload();
    let (ip_protocol, len) = match (packet.protocol(), frame.get(packet.transport_offset()..)?) {
        (protocol::ICMP, [3, 3, ..]) => {
            Ipv4::view(quoted).map(|ip| (ip.protocol(), ip.header_len()))?
        }
        (protocol::ICMPV6, [1, 4, ..]) => (Ipv6::view(quoted)?.next_header(), Ipv6::LEN),
        _ => return None,
    };
    if ip_protocol != protocol::UDP {
        return None;
    }
    let &[a, b, c, d] = quoted.get(len..)?.first_chunk()?;
    let from = (packet.destination(), u16::from_be_bytes([a, b]));
    let to = (packet.source(), u16::from_be_bytes([c, d]));
    Some(FlowKey::new(ip_protocol, from.into(), to.into()))
}

/// An unkeyed hash, so that a capture always gives the same alerts.
fn hash(host: IpAddr) -> u64 {
    match host {
        IpAddr::V4(host) => mix(host.to_bits().into()),
        IpAddr::V6(host) => mix(mix((host.to_bits() >> 64) as u64) ^ host.to_bits() as u64),
    }
}

impl Scans {
    pub fn new(format: Format) -> Self {
        let describe = |ScanKind { sid, message, .. }| {
            let message = message.into();
            let category = "Detection of a Network Scan".into();
            label(
                &SignatureInfo {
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
        Scans { attempts: HostCounts::new(), labels: KINDS.map(describe), format }
    }

    /// Counts the packet if it is an attempt or an answer to one, and sends any alert to `output`.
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
                // A SYN, or the probe of a FIN, Xmas or null scan.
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
                let alert = Alert::new(Record::new(key, frame.timestamp()), &self.labels[kind]);
                let mut lines = Lines::new(output);
                alert.send(self.format, &mut lines, cx);
                lines.flush(cx);
            }
            if has_evicted {
                limits.count(Limit::Scans, cx);
            }
        }
    }

    /// Records an attempt or its acceptance. The result says whether this completes a scan.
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
            let is_new_scan = attempts.count() >= KINDS[kind].threshold && !attempts.is_reported;
            attempts.is_reported |= is_new_scan;
            is_new_scan
        })
    }
}
