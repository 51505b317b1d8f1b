//! IPv4 fragmentation (RFC 791 §3.2).

use crate::Malformed;
use crate::checksum::sum;
use crate::header::{Ethernet, Ipv4};

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const COPIED: u8 = 0x80;

/// The fragments of the IPv4 packet in a frame. The DF flag is ignored.
#[derive(Clone, Copy, Debug)]
pub struct Fragments<'frame> {
    /// From the Ethernet header to the end of the IP header.
    head: &'frame [u8],
    body: &'frame [u8],
    network: usize,
    /// The payload bytes in each fragment but the last.
    fragment_len: usize,
}

impl<'frame> Fragments<'frame> {
    /// Plans the fragments for a link whose MTU is `mtu`. The frame's checksums must be finished.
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
        Ok(Fragments { head, body, network, fragment_len })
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
        self.head.len() + self.piece(index).len()
    }

    /// Writes the frame of fragment `index`.
    ///
    /// # Panics
    /// If `out` is not [`len_of`](Self::len_of) bytes long.
    pub fn write(&self, index: usize, out: &mut [u8]) {
        let (head, body) = out.split_at_mut(self.head.len());
        head.copy_from_slice(self.head);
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
