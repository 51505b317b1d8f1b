//! Compiling a test of a field into the cheapest form that has the same result.

use super::index::Bound;
use super::packet::{ABSENT, Packet, Slot};
use super::program::Environment;
use netslice::kernel::nftables::{DeviceKey, Field, Operand, Ranges, Side};
use netslice::wire::ether_type;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Tcp};

const MSS_OPTION: u8 = 2;

const NFPROTO_IPV4: u128 = 2;
const NFPROTO_IPV6: u128 = 10;
const PACKET_HOST: u128 = 0;

/// What rules can ask about a device. The default is "no device".
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceInfo {
    pub name: String,
    pub index: u32,
    pub kind: Option<String>,
    pub link_type: Option<u16>,
    pub group: Option<u32>,
    /// Whether packets on this device are inside IPsec.
    pub is_tunnel: bool,
}

fn padded(name: &str) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0)))
}

impl DeviceInfo {
    pub fn value(&self, key: DeviceKey) -> Option<u128> {
        match key {
            DeviceKey::Index => Some(self.index.into()),
            DeviceKey::Name => Some(padded(&self.name)),
            DeviceKey::Type => self.link_type.map(u128::from),
            DeviceKey::Group => self.group.map(u128::from),
            DeviceKey::Kind => self.kind.as_deref().map(padded),
            DeviceKey::Ipsec => Some(self.is_tunnel.into()),
        }
    }
}

/// Why a field has no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// The packet lacks it, so the rule does not match.
    Absent,
    /// Only the kernel knows it.
    Unknown,
}

/// The test that some bits of a slot are within one range.
#[derive(Clone, Copy, Debug)]
pub struct SlotTest {
    slot: Slot,
    mask: u64,
    first: u64,
    span: u64,
}

impl SlotTest {
    pub fn slot(&self) -> Slot {
        self.slot
    }

    #[inline(always)]
    pub fn holds(&self, packet: &Packet<'_>) -> bool {
        (packet[self.slot] & self.mask).wrapping_sub(self.first) <= self.span
    }
}

/// Where an operand's value comes from.
enum Source {
    Constant(u128),
    /// The bits of a slot from `shift` upwards.
    Slot {
        slot: Slot,
        shift: u32,
    },
    /// The value for each device, by the number in `slot`.
    Device {
        slot: Slot,
        values: Box<[Option<u128>]>,
    },
    Other(Field),
}

/// Reads an operand.
pub struct Reader {
    source: Source,
    len: usize,
    mask: u128,
    xor: u128,
}

/// A compiled test.
pub enum Condition {
    Always,
    Never,
    /// All of these have to hold.
    Slots(Vec<SlotTest>),
    Within(Reader, Ranges),
}

/// A slot that holds some bytes of a header.
struct HeaderSlot {
    slot: Slot,
    offset: usize,
    len: usize,
}

/// The part of an operand that one slot holds.
struct Piece {
    slot: Slot,
    /// The position of its lowest bit in the operand, and in the slot.
    operand_shift: u32,
    slot_shift: u32,
    /// Its bits, before either shift.
    bits: u64,
}

impl Piece {
    fn in_slot(&self, number: u128) -> u64 {
        ((number >> self.operand_shift) as u64 & self.bits) << self.slot_shift
    }
}

/// The bit that makes a test fail for a packet without the field. An address is never absent.
fn absence(slot: Slot) -> u64 {
    if slot <= Slot::DestinationLow { 0 } else { ABSENT }
}

/// What conditions are compiled for.
#[derive(Clone, Copy)]
pub struct Target<'devices> {
    pub is_ipv6: bool,
    pub devices: &'devices [DeviceInfo],
}

impl Target<'_> {
    fn header_slots(&self, field: Field) -> (usize, Vec<HeaderSlot>) {
        use Slot::*;
        let (start, slots): (usize, &[(Slot, usize, usize)]) = match field {
            Field::Transport(at) => {
                (at, &[(SourcePort, 0, 2), (DestinationPort, 2, 2), (TcpFlags, 13, 1)])
            }
            Field::Network(at) if self.is_ipv6 => (
                at,
                &[
                    (SourceHigh, 8, 8),
                    (SourceLow, 16, 8),
                    (DestinationHigh, 24, 8),
                    (DestinationLow, 32, 8),
                ],
            ),
            Field::Network(at) => {
                (at, &[(Protocol, 9, 1), (SourceLow, 12, 4), (DestinationLow, 16, 4)])
            }
            _ => (0, &[]),
        };
        (start, slots.iter().map(|&(slot, offset, len)| HeaderSlot { slot, offset, len }).collect())
    }

    /// The pieces of an operand, from its highest bits down, or none unless slots hold all of it.
    fn pieces(&self, operand: &Operand) -> Vec<Piece> {
        let whole =
            |slot| vec![Piece { slot, operand_shift: 0, slot_shift: 0, bits: u32::MAX.into() }];
        match operand.field {
            Field::Protocol => return whole(Slot::Protocol),
            Field::Length => return whole(Slot::Length),
            Field::Mark => return whole(Slot::Mark),
            Field::State => return whole(Slot::State),
            Field::Status => return whole(Slot::Status),
            Field::Direction => return whole(Slot::Direction),
            Field::ConnectionMark => return whole(Slot::ConnectionMark),
            _ => {}
        }
        let (start, slots) = self.header_slots(operand.field);
        let end = start + operand.len;
        let mut pieces = Vec::new();
        let mut covered = 0;
        for HeaderSlot { slot, offset, len } in slots {
            let shared = start.max(offset)..end.min(offset + len);
            if !shared.is_empty() {
                covered += shared.len();
                pieces.push(Piece {
                    slot,
                    operand_shift: 8 * (end - shared.end) as u32,
                    slot_shift: 8 * (offset + len - shared.end) as u32,
                    bits: u64::MAX >> (64 - 8 * shared.len()),
                });
            }
        }
        if covered == operand.len { pieces } else { Vec::new() }
    }

    pub fn reader(&self, operand: &Operand) -> Reader {
        let by_version = |ipv4, ipv6| Source::Constant(if self.is_ipv6 { ipv6 } else { ipv4 });
        let source = match (operand.field, &self.pieces(operand)[..]) {
            (_, [piece]) => Source::Slot { slot: piece.slot, shift: piece.slot_shift },
            (Field::Constant(value), _) => Source::Constant(value.into()),
            (Field::Family, _) => by_version(NFPROTO_IPV4, NFPROTO_IPV6),
            (Field::EtherType, _) => by_version(ether_type::IPV4.into(), ether_type::IPV6.into()),
            // A router takes only the frames to its own Ethernet address.
            (Field::PacketType, _) => Source::Constant(PACKET_HOST),
            (Field::Device(side, key), _) => Source::Device {
                slot: if side == Side::Input { Slot::Input } else { Slot::Output },
                values: self.devices.iter().map(|device| device.value(key)).collect(),
            },
            (field, _) => Source::Other(field),
        };
        Reader { source, len: operand.len, mask: operand.mask, xor: operand.xor }
    }

    /// Compiles the test that `operand` is within `ranges`. The bounds are for an index.
    pub fn condition(&self, operand: &Operand, ranges: &Ranges) -> (Condition, Vec<Bound>) {
        let reader = self.reader(operand);
        let passes = |value| is_within(ranges, value & operand.mask ^ operand.xor);
        let condition = match &reader.source {
            _ if ranges.is_empty() => Condition::Never,
            &Source::Constant(value) if passes(value) => Condition::Always,
            Source::Constant(_) => Condition::Never,
            Source::Device { slot, values } => {
                return device_condition(
                    *slot,
                    values.iter().map(|value| value.is_some_and(passes)),
                );
            }
            _ => self
                .slot_tests(operand, ranges)
                .unwrap_or(Condition::Within(reader, ranges.clone())),
        };
        (condition, self.bounds(operand, ranges))
    }

    fn slot_tests(&self, operand: &Operand, ranges: &Ranges) -> Option<Condition> {
        let [range] = &ranges[..] else { return None };
        let (first, last) = (*range.start(), *range.end());
        let test = |piece: &Piece, mask, first, last| SlotTest {
            slot: piece.slot,
            mask: piece.in_slot(mask) | absence(piece.slot),
            first: piece.in_slot(first),
            span: piece.in_slot(last) - piece.in_slot(first),
        };
        let pieces = self.pieces(operand);
        if let ([piece], 0) = (&pieces[..], operand.xor) {
            return Some(Condition::Slots(vec![test(piece, operand.mask, first, last)]));
        }
        // A range that is a prefix is an equality of its fixed bits, which each piece can test.
        let free_bits = first ^ last;
        let is_prefix = free_bits & free_bits.wrapping_add(1) == 0 && first & free_bits == 0;
        let value = (first ^ operand.xor) & !free_bits;
        let tests = pieces.iter().map(|piece| test(piece, operand.mask & !free_bits, value, value));
        (is_prefix && !pieces.is_empty()).then(|| Condition::Slots(tests.collect()))
    }

    /// Ranges of slots outside which the test cannot hold. Only the slots that no rule changes count.
    fn bounds(&self, operand: &Operand, ranges: &Ranges) -> Vec<Bound> {
        let ignored = operand.max() & !operand.mask;
        if operand.xor != 0 || ignored & ignored.wrapping_add(1) != 0 {
            return Vec::new();
        }
        let mut bounds = Vec::new();
        for piece in self.pieces(operand).iter().filter(|piece| piece.slot <= Slot::DestinationPort)
        {
            // The operand has to begin with the slot's first byte.
            let (start, slots) = self.header_slots(operand.field);
            if slots.iter().any(|it| it.slot == piece.slot && it.offset < start) {
                break;
            }
            let below = (1 << piece.slot_shift) - 1;
            let mut is_exact = true;
            for range in ranges {
                let first = piece.in_slot(*range.start());
                let last = piece.in_slot(range.end() | ignored);
                is_exact &= first == last;
                bounds.push(Bound { field: piece.slot as usize, first, last: last | below });
            }
            // The next piece is free to take any value, unless this one has just one in each range.
            if !is_exact {
                break;
            }
        }
        bounds
    }
}

/// The test that the device in `slot` is one for which `passes` is true.
fn device_condition(
    slot: Slot,
    passes: impl ExactSizeIterator<Item = bool>,
) -> (Condition, Vec<Bound>) {
    let devices = passes.len();
    let numbers: Vec<u64> =
        (0..).zip(passes).filter_map(|(number, it)| it.then_some(number)).collect();
    let bounds = numbers.iter().map(|&it| Bound { field: slot as usize, first: it, last: it });
    let condition = match numbers[..] {
        [] => Condition::Never,
        _ if numbers.len() == devices => return (Condition::Always, Vec::new()),
        [first, ..] if numbers[numbers.len() - 1] - first + 1 == numbers.len() as u64 => {
            let span = numbers.len() as u64 - 1;
            Condition::Slots(vec![SlotTest { slot, mask: u64::MAX, first, span }])
        }
        _ => {
            let reader =
                Reader { source: Source::Slot { slot, shift: 0 }, len: 8, mask: !0, xor: 0 };
            Condition::Within(reader, numbers.iter().map(|&it| it.into()..=it.into()).collect())
        }
    };
    (condition, bounds.collect())
}

#[inline]
pub fn is_within(ranges: &Ranges, value: u128) -> bool {
    let next = ranges.partition_point(|range| *range.end() < value);
    ranges.get(next).is_some_and(|range| *range.start() <= value)
}

impl Reader {
    /// The slot that it reads, if it reads one.
    pub fn slot(&self) -> Option<Slot> {
        match self.source {
            Source::Slot { slot, .. } | Source::Device { slot, .. } => Some(slot),
            Source::Constant(_) | Source::Other(_) => None,
        }
    }

    /// Whether it reads, outside the slots, only what all packets of an offloaded flow have in common.
    pub fn reads_only_flow(&self, packet: &Packet<'_>) -> bool {
        // The bits of each header before its addresses that do not vary.
        const IPV4: [u8; 12] = [0xff, 0xfc, 0, 0, 0, 0, 0xbf, 0xff, 0, 0xff, 0, 0];
        const IPV6: [u8; 8] = [0xff, 0xc0, 0, 0, 0, 0, 0xff, 0];
        const PORTS_LEN: usize = 4;
        let Source::Other(field) = self.source else { return true };
        let (before_addresses, header_len): (&[u8], _) =
            if packet.is_ipv6 { (&IPV6, Ipv6::LEN) } else { (&IPV4, Ipv4::LEN) };
        match field {
            Field::Link(offset) => offset + self.len <= Ethernet::LEN,
            Field::Transport(offset) => offset + self.len <= PORTS_LEN,
            Field::Network(offset) => {
                let append = |bits: u128, at| {
                    bits << 8 | u128::from(before_addresses.get(at).copied().unwrap_or(0xff))
                };
                let steady_bits = (offset..offset + self.len).fold(0, append);
                let all_bits = u128::MAX >> (128 - 8 * self.len.clamp(1, 16));
                offset + self.len <= header_len && self.mask & all_bits & !steady_bits == 0
            }
            Field::ExtensionHeader(..) | Field::Route(_) | Field::RouteMss => true,
            _ => false,
        }
    }

    #[inline(always)]
    pub fn read(
        &self,
        packet: &Packet<'_>,
        environment: &Environment<'_>,
    ) -> Result<u128, Unreadable> {
        let value = match &self.source {
            &Source::Slot { slot, .. } if packet[slot] & absence(slot) != 0 => None,
            &Source::Slot { slot, shift } => Some((packet[slot] >> shift).into()),
            &Source::Constant(value) => Some(value),
            Source::Device { slot, values } => {
                values.get(packet[*slot] as usize).copied().flatten()
            }
            &Source::Other(field) => Some(self.read_other(field, packet, environment)?),
        };
        Ok(value.ok_or(Unreadable::Absent)? & self.mask ^ self.xor)
    }

    #[inline(never)]
    fn read_other(
        &self,
        field: Field,
        packet: &Packet<'_>,
        environment: &Environment<'_>,
    ) -> Result<u128, Unreadable> {
        let (header, offset) = match field {
            Field::Link(offset) => (Some(packet.frame), Some(offset)),
            Field::Network(offset) => {
                let append =
                    |number: u128, at| Some(number << 8 | u128::from(packet.network_byte(at)?));
                return (offset..offset + self.len).try_fold(0, append).ok_or(Unreadable::Absent);
            }
            Field::Transport(offset) => (Some(packet.transport), Some(offset)),
            Field::ExtensionHeader(kind, offset) => (packet.extension_header(kind), offset),
            // The frame is changed only at the end, but later rules see the MSS as it will be.
            Field::TcpOption(MSS_OPTION, Some(2)) if self.len == 2 && packet.mss.is_some() => {
                let option =
                    packet.tcp_option(MSS_OPTION).and_then(|it| it.get(2..)?.first_chunk());
                let mss = u16::from_be_bytes(*option.ok_or(Unreadable::Absent)?);
                return Ok(packet.mss.map_or(mss, |limit| limit.min(mss)).into());
            }
            Field::TcpOption(kind, offset) => (packet.tcp_option(kind), offset),
            Field::Route(query) => return environment.routes.query(query, packet),
            Field::RouteMss => {
                let headers = Tcp::LEN + if packet.is_ipv6 { Ipv6::LEN } else { Ipv4::LEN };
                return Ok(environment.routes.path_mtu(packet).saturating_sub(headers) as u128);
            }
            _ => return Err(Unreadable::Unknown),
        };
        let Some(offset) = offset else { return Ok(header.is_some().into()) };
        let bytes = header.and_then(|header| header.get(offset..)?.get(..self.len));
        let bytes = bytes.ok_or(Unreadable::Absent)?;
        Ok(bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte)))
    }
}
