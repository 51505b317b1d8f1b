//! IP fragmentation (RFC 791 §3.2, RFC 8200 §4.5).

use crate::checksum::sum;
use crate::header::{Ethernet, Ipv4, Ipv6};
use crate::layout::{DESTINATION_OPTIONS, Fragmentation, HOP_BY_HOP, Layout, ROUTING};
use crate::{Malformed, protocol};

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const COPIED: u8 = 0x80;

/// The length of IPv6's Fragment header.
const FRAGMENT_HEADER: usize = 8;
/// The offset of the Next Header field in the fixed IPv6 header.
const NEXT_HEADER_AT: usize = 6;

/// The fragments of the IP packet in a frame. IPv4's DF flag is ignored.
#[derive(Clone, Copy, Debug)]
pub struct Fragments<'frame> {
    /// From the Ethernet header to the end of the IP headers that each fragment repeats.
    head: &'frame [u8],
    body: &'frame [u8],
    network: usize,
    /// The payload bytes in each fragment but the last.
    fragment_len: usize,
    ipv6: Option<Ipv6Fragments>,
}

#[derive(Clone, Copy, Debug)]
struct Ipv6Fragments {
    id: u32,
    /// The offset in the frame of the field that is to name the Fragment header.
    next_header_at: usize,
}

impl<'frame> Fragments<'frame> {
    /// Plans the fragments of IPv4 for a link whose MTU is `mtu`. The frame's checksums must be finished.
    pub fn new(frame: &'frame [u8], mtu: usize) -> Result<Self, Malformed> {
        let (crate::ether_type::IPV4, network) =
            Ethernet::skip_tags(frame).ok_or(Malformed::Truncated)?
        else {
            return Err(Malformed::NotIp);
        };
        let ip = Ipv4::view(&frame[network..]).ok_or(Malformed::Truncated)?;
        let packet =
            frame.get(..network + usize::from(ip.total_len())).ok_or(Malformed::Truncated)?;
        let (head, body) =
            packet.split_at_checked(network + ip.header_len()).ok_or(Malformed::BadHeader)?;
        let fragment_len = mtu.saturating_sub(ip.header_len()) / 8 * 8;
        let valid = ip.header_len() >= Ipv4::LEN
            && fragment_len > 0
            && ip.fragment_offset() + body.len() <= 0xffff;
        if !valid {
            return Err(Malformed::BadHeader);
        }
        Ok(Fragments { head, body, network, fragment_len, ipv6: None })
    }

    /// Like [`new`](Self::new), for an IPv6 packet that is no fragment itself. Its fragments get the
    /// identification `id`.
    pub fn of_ipv6(frame: &'frame [u8], mtu: usize, id: u32) -> Result<Self, Malformed> {
        let layout = Layout::parse(frame)?;
        if !layout.ipv6 {
            return Err(Malformed::NotIp);
        }
        let network = layout.network;
        let (head_len, next_header_at) = per_fragment_headers(frame, &layout);
        let (head, body) = frame[..layout.end].split_at(head_len);
        let fragment_len = mtu.saturating_sub(head_len - network + FRAGMENT_HEADER) / 8 * 8;
        // The first fragment has to hold all headers (RFC 7112).
        let valid = layout.fragmentation == Fragmentation::Whole
            && fragment_len >= (layout.payload - head_len).max(1)
            && layout.end - network - Ipv6::LEN <= 0xffff;
        if !valid {
            return Err(Malformed::BadHeader);
        }
        let ipv6 = Some(Ipv6Fragments { id, next_header_at });
        Ok(Fragments { head, body, network, fragment_len, ipv6 })
    }

    /// The number of fragments.
    pub fn count(&self) -> usize {
        self.body.len().div_ceil(self.fragment_len).max(1)
    }

    fn piece(&self, index: usize) -> &[u8] {
        self.body.chunks(self.fragment_len).nth(index).unwrap_or_default()
    }

    /// The length of the frame of fragment `index`.
    pub fn len_of(&self, index: usize) -> usize {
        self.head.len() + self.ipv6.map_or(0, |_| FRAGMENT_HEADER) + self.piece(index).len()
    }

    /// Writes the frame of fragment `index`.
    ///
    /// # Panics
    /// If `out` is not [`len_of`](Self::len_of) bytes long.
    pub fn write(&self, index: usize, out: &mut [u8]) {
        let (head, body) = out.split_at_mut(self.head.len());
        head.copy_from_slice(self.head);
        match self.ipv6 {
            Some(ipv6) => self.write_ipv6(ipv6, index, head, body),
            None => self.write_ipv4(index, head, body),
        }
    }

    fn write_ipv6(&self, ipv6: Ipv6Fragments, index: usize, head: &mut [u8], body: &mut [u8]) {
        let payload_len = head.len() - self.network - Ipv6::LEN + body.len();
        if let Some(ip) = Ipv6::view_mut(&mut head[self.network..]) {
            ip.set_payload_len(payload_len as u16);
        }
        let next = std::mem::replace(&mut head[ipv6.next_header_at], protocol::IPV6_FRAGMENT);
        let has_more = index + 1 < self.count();
        let [high, low] = ((index * self.fragment_len) as u16 | u16::from(has_more)).to_be_bytes();
        body[..4].copy_from_slice(&[next, 0, high, low]);
        body[4..FRAGMENT_HEADER].copy_from_slice(&ipv6.id.to_be_bytes());
        body[FRAGMENT_HEADER..].copy_from_slice(self.piece(index));
    }

    fn write_ipv4(&self, index: usize, head: &mut [u8], body: &mut [u8]) {
        body.copy_from_slice(self.piece(index));
        let header = &mut head[self.network..];
        if index > 0 {
            blank_uncopied(&mut header[Ipv4::LEN..]);
        }
        let len = (header.len() + body.len()) as u16;
        if let Some(ip) = Ipv4::view_mut(header) {
            let more = if index + 1 < self.count() { Ipv4::MORE_FRAGMENTS } else { 0 };
            let fragment = (ip.fragment() + (index * self.fragment_len / 8) as u16) | more;
            ip.set_total_len(len).set_checksum(0).set_fragment(fragment);
        }
        let checksum = !sum(header);
        if let Some(ip) = Ipv4::view_mut(header) {
            ip.set_checksum(checksum);
        }
    }
}

/// Where the IPv6 headers end that nodes on the way have to read, and where the last of them names the next.
fn per_fragment_headers(frame: &[u8], layout: &Layout) -> (usize, usize) {
    let mut start = layout.network + Ipv6::LEN;
    let mut named_at = layout.network + NEXT_HEADER_AT;
    let mut found = (start, named_at);
    while start < layout.transport
        && let kind @ (HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS) = frame[named_at]
    {
        named_at = start;
        start += 8 + 8 * usize::from(frame[start + 1]);
        if kind != DESTINATION_OPTIONS {
            found = (start, named_at);
        }
    }
    found
}

/// Overwrites with no-ops the options that belong only in the first fragment.
fn blank_uncopied(mut options: &mut [u8]) {
    loop {
        let len = match *options {
            [NO_OPERATION, ..] => 1,
            [kind, len @ 2..=255, ..] if kind != END && usize::from(len) <= options.len() => {
                len.into()
            }
            _ => return,
        };
        let option;
        (option, options) = options.split_at_mut(len);
        if option[0] & COPIED == 0 {
            option.fill(NO_OPERATION);
        }
    }
}
