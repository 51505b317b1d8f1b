//! Conversations between hosts behind three ports: mostly proper, and often slightly wrong.

use super::random::Random;
use super::{PORTS, host_mac, port_mac};
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Tcp};
use netslice::wire::{Builder, Packet, protocol};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

pub const SERVICES: [u16; 6] = [22, 53, 80, 443, 1024, 8080];
const ACK: u8 = Tcp::ACK;
const SYN_ACK: u8 = Tcp::SYN | Tcp::ACK;
const FIN_ACK: u8 = Tcp::FIN | Tcp::ACK;

/// A frame, and the port that it is for.
pub type Sent = (usize, Vec<u8>);

/// Host 2 to 5 of a subnet. Subnets 0 to 2 are on the ports, and subnet 3 is behind a router on port 2.
pub fn address(subnet: usize, host: usize, ipv6: bool) -> IpAddr {
    match ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, subnet as u16, 0, 0, 0, 0, host as u16).into(),
        false => [198, 18, subnet as u8, host as u8].into(),
    }
}

/// The kind of conversations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Short ones, with many faults.
    Erratic,
    /// Long ones, most of whose packets can be offloaded.
    Steady,
    /// The same, each from port 2000 of a host in subnet 0 to one in subnet 1.
    Outbound,
}

impl Shape {
    /// Whether a packet gets a fault that an erratic one has once in `odds`.
    fn strays(self, odds: usize, random: &mut Random) -> bool {
        random.one_in(if self == Shape::Erratic { odds } else { 2 * odds })
    }
}

#[derive(Clone, Copy)]
struct End {
    port: usize,
    socket: SocketAddr,
    next_sequence: u32,
}

struct Conversation {
    shape: Shape,
    protocol: u8,
    ends: [End; 2],
    /// The sender and the flags of each TCP segment that is still to come, the last first.
    script: Vec<(usize, u8)>,
    options: Vec<u8>,
    /// The last packet and its sender, for an ICMP error to quote.
    last: Option<(usize, Vec<u8>)>,
}

fn tcp_script(shape: Shape, random: &mut Random) -> Vec<(usize, u8)> {
    let mut script = match random.below(8) {
        0 => vec![],
        1 => vec![(0, Tcp::SYN), (1, Tcp::SYN), (0, SYN_ACK), (1, SYN_ACK)],
        2 => vec![
            (0, Tcp::SYN),
            (0, Tcp::SYN),
            (1, Tcp::RST | ACK),
            (0, Tcp::SYN),
            (1, SYN_ACK),
            (0, ACK),
        ],
        _ => vec![(0, Tcp::SYN), (1, SYN_ACK), (0, ACK)],
    };
    let most_segments = if shape == Shape::Erratic { 8 } else { 120 };
    script.extend((0..random.below(most_segments)).map(|_| (random.below(2), ACK | Tcp::PSH)));
    let first = random.below(2);
    let second = 1 - first;
    script.extend(match random.below(4) {
        0 => vec![(first, Tcp::RST), (second, ACK)],
        1 => vec![(first, FIN_ACK), (second, FIN_ACK), (first, ACK), (second, ACK)],
        _ => vec![(first, FIN_ACK), (second, ACK), (second, FIN_ACK), (first, ACK)],
    });
    script.reverse();
    script
}

impl Conversation {
    fn new(shape: Shape, random: &mut Random) -> Self {
        let ipv6 = random.one_in(3);
        let mut ends = [2000 + random.below(3) as u16, random.pick(&SERVICES)].map(|port_number| {
            let subnet = random.below(4);
            // Now and then an address is forged, or has no route.
            let port = if random.one_in(12) { random.below(PORTS) } else { subnet.min(2) };
            let subnet = if random.one_in(25) { 9 } else { subnet };
            let socket = (address(subnet, 2 + random.below(4), ipv6), port_number).into();
            End { port, socket, next_sequence: random.pick(&[0, 1000, 1 << 31, u32::MAX - 20]) }
        });
        if shape == Shape::Outbound {
            for (port, end) in ends.iter_mut().enumerate() {
                end.port = port;
                end.socket.set_ip(address(port, 2 + random.below(4), ipv6));
            }
            ends[0].socket.set_port(2000);
        }
        if ends[0].socket.ip() == ends[1].socket.ip() {
            return Self::new(shape, random);
        }
        let options: &[&[u8]] = &[
            &[],
            &[2, 4, 5, 180],
            &[2, 4, 5, 180, 1, 3, 3, 7, 1, 1, 4, 2],
            &[2, 4, 35, 0, 1, 0, 0, 0],
        ];
        Conversation {
            shape,
            protocol: random.pick(&[6, 6, 6, 6, 17, 17, 1, 50]),
            ends,
            script: Vec::new(),
            options: random.pick(options).to_vec(),
            last: None,
        }
    }

    fn segment(&mut self, random: &mut Random) -> (usize, Vec<u8>) {
        if self.script.is_empty() {
            self.script = tcp_script(self.shape, random);
        }
        let (sender, mut flags) = self.script.pop().unwrap();
        let [from, to] = [self.ends[sender], self.ends[1 - sender]];
        let len = if flags & Tcp::PSH != 0 { random.pick(&[1, 30, 700]) } else { 0 };
        let mut numbers = [from.next_sequence, if flags & ACK != 0 { to.next_sequence } else { 0 }];
        if self.shape.strays(5, random) {
            self.script.push((sender, flags));
            let offsets = [1, -1, 500, -700, 999, 1001, 2500, -1100, 70_000, -70_000, 1 << 30];
            match random.below(4) {
                0 => flags = random.below(64) as u8,
                1 => {
                    flags =
                        random.pick(&[Tcp::SYN, SYN_ACK, ACK, FIN_ACK, Tcp::RST, Tcp::RST | ACK])
                }
                _ => {}
            }
            for number in &mut numbers {
                *number = number.wrapping_add_signed(if random.one_in(2) {
                    random.pick(&offsets)
                } else {
                    0
                });
            }
        } else {
            let consumed = len + u32::from(flags & (Tcp::SYN | Tcp::FIN) != 0);
            self.ends[sender].next_sequence = from.next_sequence.wrapping_add(consumed);
        }
        let options = match flags & Tcp::SYN {
            0 if random.one_in(8) => {
                let edges = [numbers[1], numbers[1].wrapping_add(random.pick(&[0, 10, 5000]))];
                [&[1, 1, 5, 10][..], &edges.map(u32::to_be_bytes).concat()].concat()
            }
            0 => Vec::new(),
            _ => self.options.clone(),
        };
        let payload = [options.as_slice(), &vec![7; len as usize]].concat();
        let mut frame = Builder::tcp(from.socket, to.socket, flags)
            .sequence(numbers[0], numbers[1])
            .payload(&payload)
            .build();
        let start = Packet::parse(&frame[..]).unwrap().transport_offset();
        let header = Tcp::view_mut(&mut frame[start..]).unwrap();
        header
            .set_data_offset((5 + options.len() as u8 / 4) << 4)
            .set_window(random.pick(&[0, 1000, 1000, 1000, 65_535]));
        (sender, frame)
    }

    fn error(&self, random: &mut Random) -> Option<Sent> {
        let (sender, quoted) = self.last.as_ref()?;
        let [from, to] =
            [self.ends[1 - sender], self.ends[if random.one_in(8) { 1 - sender } else { *sender }]];
        let ipv6 = from.socket.is_ipv6();
        let (kind, code) =
            random.pick(if ipv6 { &[(1, 4), (2, 0), (3, 0)] } else { &[(3, 3), (3, 4), (11, 0)] });
        let len = if ipv6 { Ipv6::LEN } else { Ipv4::LEN } + random.pick(&[2, 8, 8, 20]);
        let quote: Vec<u8> = quoted[Ethernet::LEN..].iter().copied().take(len).collect();
        Some((
            from.port,
            Builder::icmp(from.socket.ip(), to.socket.ip(), kind, code, 1280)
                .payload(&quote)
                .build(),
        ))
    }

    fn next(&mut self, random: &mut Random) -> Sent {
        if let Some(error) = self.error(random).filter(|_| random.one_in(10)) {
            return error;
        }
        let sender = usize::from(random.one_in(3));
        let [from, to] = [self.ends[sender].socket, self.ends[1 - sender].socket];
        let data = vec![7; random.pick(&[8, 100, 100, 1350])];
        let (sender, frame) = match self.protocol {
            protocol::TCP => self.segment(random),
            protocol::UDP => (sender, Builder::udp(from, to).payload(&data).build()),
            protocol::ICMP => {
                let kind = if from.is_ipv6() { [128, 129] } else { [8, 0] }[sender];
                (
                    sender,
                    Builder::icmp(from.ip(), to.ip(), kind, 0, 77 << 16).payload(&data).build(),
                )
            }
            other => (sender, Builder::ip(from.ip(), to.ip(), other).payload(&data).build()),
        };
        self.last = Some((sender, frame.clone()));
        (self.ends[sender].port, frame)
    }
}

/// The number that [`generate`] has given to the packet that starts here.
pub fn tag_of(packet: &[u8]) -> u16 {
    let at = if packet[0] >> 4 == 6 { 2 } else { 4 };
    u16::from_be_bytes([packet[at], packet[at + 1]])
}

/// Sets the fields that are the same for every protocol. The tag is the IP ID, or the flow label.
fn finish(frame: &mut [u8], port: usize, tag: u16, shape: Shape, random: &mut Random) {
    frame[..12].copy_from_slice(&[port_mac(port).0, host_mac(port).0].concat());
    let is_ipv6 = frame[12] != 8;
    let at = Ethernet::LEN + if is_ipv6 { 2 } else { 4 };
    frame[at..at + 2].copy_from_slice(&tag.to_be_bytes());
    let is_as_built = shape != Shape::Erratic && !random.one_in(8);
    if !is_ipv6 && !is_as_built {
        frame[20] = random.pick(&[0, 0x40]);
    }
    let mut packet = Packet::parse(&mut *frame).unwrap();
    packet.set_ttl(if random.one_in(40) { 1 } else { random.pick(&[2, 64, 64, 64]) });
    // The low bits are those of ECN.
    packet.set_traffic_class(random.pick(if is_as_built {
        &[0, 2]
    } else {
        &[0, 0, 0, 0x10, 0xb8]
    }));
    packet.recompute_checksums();
    if random.one_in(40) {
        *frame.last_mut().unwrap() ^= 0x10;
    }
}

/// The fragment of `frame` that has these bytes of its payload.
fn fragment(frame: &[u8], part: std::ops::Range<usize>) -> Vec<u8> {
    let is_ipv6 = frame[12] != 8;
    let (headers, payload) =
        frame.split_at(Ethernet::LEN + if is_ipv6 { Ipv6::LEN } else { Ipv4::LEN });
    let has_more = u16::from(part.end < payload.len());
    let mut fragment = headers.to_vec();
    if let Some(ip) = Ipv6::view_mut(&mut fragment[Ethernet::LEN..]) {
        let [high, low] = (part.start as u16 | has_more).to_be_bytes();
        let header = [ip.next_header(), 0, high, low, 0, 0, headers[16], headers[17]];
        ip.set_next_header(protocol::IPV6_FRAGMENT).set_payload_len(8 + part.len() as u16);
        if headers[17] % 4 == 0 {
            const DESTINATION_OPTIONS: u8 = 60;
            ip.set_next_header(DESTINATION_OPTIONS).set_payload_len(16 + part.len() as u16);
            fragment.extend([protocol::IPV6_FRAGMENT, 0, 1, 4, 0, 0, 0, 0]);
        }
        fragment.extend(header);
    } else {
        let ip = Ipv4::view_mut(&mut fragment[Ethernet::LEN..]).unwrap();
        ip.set_fragment(has_more << 13 | (part.start as u16 / 8))
            .set_total_len((Ipv4::LEN + part.len()) as u16);
        let checksum = !netslice::wire::checksum::sum(ip.set_checksum(0).bytes());
        ip.set_checksum(checksum);
    }
    [&fragment, &payload[part]].concat()
}

/// Three fragments, which may be out of order, overlap, or lack one.
fn fragments(frame: &[u8], random: &mut Random) -> Vec<Vec<u8>> {
    let len = frame.len() - Packet::parse(frame).unwrap().transport_offset();
    let mut parts = vec![0..48, 48..72, 72..len];
    match random.below(8) {
        0 => parts.reverse(),
        1 => parts.swap(0, 1),
        2 => parts[1].start = 40,
        3 => _ = parts.remove(random.below(3)),
        _ => {}
    }
    parts.into_iter().map(|part| fragment(frame, part)).collect()
}

/// About `count` frames. Those of one datagram have one tag.
pub fn generate(count: u16, shape: Shape, random: &mut Random) -> Vec<Sent> {
    let parallel = if shape == Shape::Erratic { 24 } else { 10 };
    let mut conversations: Vec<_> =
        (0..parallel).map(|_| Conversation::new(shape, random)).collect();
    let mut frames = Vec::new();
    for tag in 1..=count {
        let (port, mut frame) = conversations[random.below(parallel)].next(random);
        finish(&mut frame, port, tag, shape, random);
        if shape != Shape::Erratic && random.one_in(2) {
            // A wire pads short frames.
            frame.resize(frame.len().max(60), 0);
        }
        if frame.len() > 140 && shape.strays(5, random) {
            frames.extend(fragments(&frame, random).into_iter().map(|fragment| (port, fragment)));
        } else {
            frames.push((port, frame));
        }
    }
    frames
}
