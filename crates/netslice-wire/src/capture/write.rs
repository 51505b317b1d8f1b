//! Writes pcap and pcapng, in little-endian order and with nanosecond timestamps.

use super::*;

const NANOS: u64 = 1_000_000_000;
const INTERFACE_DROPS: u32 = 5;
const SYSTEM_DROPS: u32 = 7;

/// A file format. Each method appends to `out`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// One link type, and no drop counts or directions.
    Pcap,
    /// The newer format, which has several interfaces, drop counts and directions.
    Pcapng,
}

#[inline]
fn words<const N: usize>(out: &mut Vec<u8>, words: [u32; N]) {
    out.extend_from_slice(words.map(u32::to_le_bytes).as_flattened());
}

fn halves(value: u64) -> [u32; 2] {
    [(value >> 32) as u32, value as u32]
}

/// Appends a pcapng block, whose `fields` are followed by `data` and then by `options`.
fn block(kind: u32, fields: &[u32], data: &[u8], options: &[u8], out: &mut Vec<u8>) {
    let padded = data.len().next_multiple_of(4);
    let end_marker = if options.is_empty() { 0 } else { 4 };
    let len = (12 + 4 * fields.len() + padded + options.len() + end_marker) as u32;
    words(out, [kind, len]);
    out.extend(fields.iter().flat_map(|field| field.to_le_bytes()));
    out.extend_from_slice(data);
    out.resize(out.len() + padded - data.len(), 0);
    out.extend_from_slice(options);
    out.resize(out.len() + end_marker, 0);
    words(out, [len]);
}

impl Format {
    /// The most that a record adds to the bytes of its packet.
    pub const RECORD_OVERHEAD: usize = 48;
    /// The length of [`statistics`](Self::statistics), where the format has them.
    pub const STATISTICS_LEN: usize = 52;

    /// The last time that a record can have, in nanoseconds since the Unix epoch. For pcap it is in
    /// February 2106.
    #[inline]
    pub fn latest_time(self) -> u64 {
        if self == Format::Pcap { (NANOS << 32) - 1 } else { u64::MAX }
    }

    /// The start of a file. An [`interface`](Self::interface) must follow before any record.
    pub fn start(self, out: &mut Vec<u8>) {
        self.start_section(&[], out);
    }

    fn start_section(self, comments: &[u8], out: &mut Vec<u8>) {
        if self == Format::Pcapng {
            block(SECTION, &[BYTE_ORDER, 1, u32::MAX, u32::MAX], &[], comments, out);
        }
    }

    /// Describes the next interface. Pcap has exactly one.
    pub fn interface(self, link_type: LinkType, snap: u32, out: &mut Vec<u8>) {
        self.describe(&Interface::new(link_type), snap, out);
    }

    /// The start of a file with its first interface, and the comments of that one's section.
    pub fn start_with(self, first: &Interface, snap: u32, out: &mut Vec<u8>) {
        self.start_section(&first.section_comments, out);
        self.describe(&Interface { section_comments: Vec::new(), ..first.clone() }, snap, out);
    }

    /// Like [`interface`](Self::interface), for one that was read from a file. The comments of its
    /// section become its own.
    pub fn describe(self, interface: &Interface, snap: u32, out: &mut Vec<u8>) {
        let mut link_type = u32::from(interface.link_type.0);
        if self == Format::Pcap {
            if interface.fcs_len > 0 {
                link_type |= PCAP_HAS_FCS | u32::from(interface.fcs_len / 2) << PCAP_FCS_SHIFT;
            }
            return words(out, [PCAP_NANOS, 2 | 4 << 16, 0, 0, snap, link_type]);
        }
        let mut all = [&interface.options[..], &interface.section_comments].concat();
        options::push(TIME_RESOLUTION, &[9], &mut all);
        if interface.fcs_len > 0 {
            options::push(FCS_LENGTH, &[interface.fcs_len * 8], &mut all);
        }
        block(INTERFACE, &[link_type, snap], &[], &all, out);
    }

    /// A packet of at most [`MAX_RECORD`] bytes, whose time is not after
    /// [`latest_time`](Self::latest_time).
    #[inline(always)]
    pub fn record(self, interface: u32, record: Record, packet: &[u8], out: &mut Vec<u8>) {
        let captured = packet.len() as u32;
        let original = captured.saturating_add(record.missing);
        if self == Format::Pcap {
            let time = record.unix_nanos.min(self.latest_time());
            let seconds = time / NANOS;
            let nanos = time % NANOS;
            words(out, [seconds as u32, nanos as u32, captured, original]);
            return out.extend_from_slice(packet);
        }
        let padded = captured.next_multiple_of(4);
        let len = 32 + padded + if record.direction.is_some() { 12 } else { 0 };
        let [high, low] = halves(record.unix_nanos);
        words(out, [ENHANCED_PACKET, len, interface, high, low, captured, original]);
        out.extend_from_slice(packet);
        out.resize(out.len() + (padded - captured) as usize, 0);
        match record.direction {
            Some(direction) => {
                words(out, [u32::from(PACKET_FLAGS) | 4 << 16, direction as u32, 0, len])
            }
            None => words(out, [len]),
        }
    }

    /// Like [`record`](Self::record), with the options that [`Parser::copy_options`] gave. Those
    /// include the direction. Pcap has no room for them.
    pub fn annotated_record(
        self,
        interface: u32,
        record: Record,
        packet: &[u8],
        options: &[u8],
        out: &mut Vec<u8>,
    ) {
        if self == Format::Pcap || options.is_empty() {
            return self.record(interface, record, packet, out);
        }
        let captured = packet.len() as u32;
        let original = captured.saturating_add(record.missing);
        let [high, low] = halves(record.unix_nanos);
        block(ENHANCED_PACKET, &[interface, high, low, captured, original], packet, options, out);
    }

    /// Adds a comment to the last [`record`](Self::record), which starts at `start`. Pcap has none.
    pub fn comment(self, start: usize, text: &str, out: &mut Vec<u8>) {
        let word =
            |at: usize| Some(u32::from_le_bytes(*out.get(start + at..)?.first_chunk()?) as usize);
        let Some(len) = word(4) else { return };
        let Some(captured) = word(20) else { return };
        if self == Format::Pcapng && len >= 32 && start + len == out.len() {
            // Remove the trailing length, and the end-of-options marker if there is one.
            out.truncate(out.len() - if len > 32 + captured.next_multiple_of(4) { 8 } else { 4 });
            let text = &text.as_bytes()[..text.len().min(0xfffc)];
            words(out, [u32::from(COMMENT) | (text.len() as u32) << 16]);
            out.extend_from_slice(text);
            out.resize(start + (out.len() - start).next_multiple_of(4), 0);
            let len = (out.len() + 8 - start) as u32;
            words(out, [0, len]);
            out[start + 4..start + 8].copy_from_slice(&len.to_le_bytes());
        }
    }

    /// The length of the record that [`record`](Self::record) wrote at the start of `bytes`.
    #[inline]
    pub fn record_len(self, bytes: &[u8]) -> Option<usize> {
        let (at, header) = if self == Format::Pcap { (8, 16) } else { (4, 0) };
        Some(header + u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
    }

    /// Packets lost so far: `missed` before the capturing program saw them, `dropped` by it.
    pub fn statistics(self, unix_nanos: u64, missed: u64, dropped: u64, out: &mut Vec<u8>) {
        if self == Format::Pcapng {
            let [high, low] = halves(unix_nanos);
            let len = Self::STATISTICS_LEN as u32;
            words(out, [STATISTICS, len, 0, high, low]);
            for (code, count) in [(INTERFACE_DROPS, missed), (SYSTEM_DROPS, dropped)] {
                words(out, [code | 8 << 16]);
                out.extend(count.to_le_bytes());
            }
            words(out, [0, len]);
        }
    }
}
