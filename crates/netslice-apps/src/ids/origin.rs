//! Where a frame has come from: its number in a capture, and the tunnel that it was in.
//!
//! The mark has no room for this, so it follows the packet like padding. Only frames that are never
//! forwarded get it.

use netslice::Frame;
use netslice::wire::FlowKey;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::LazyLock;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// It is random, so that no sender can forge a trailer.
static MAGIC: LazyLock<[u8; 8]> = LazyLock::new(|| RandomState::new().hash_one(0).to_ne_bytes());

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Origin {
    /// The source and the destination of the outermost tunnel, with IPv4 mapped into IPv6.
    addresses: [[u8; 16]; 2],
    ports: [[u8; 2]; 2],
    /// Zero if the tunnel has no IP header.
    protocol: u8,
    /// How many tunnels the packet was in.
    pub depth: u8,
    is_reassembled: u8,
    number: [u8; 8],
    magic: [u8; 8],
}

impl Origin {
    /// The first packet of a capture has the number 1, and zero means that there is none.
    pub fn numbered(number: u64) -> Self {
        Origin { number: number.to_ne_bytes(), ..Origin::default() }
    }

    /// Splits a frame into its own bytes, and its trailer if it has one.
    #[inline]
    pub fn split(frame: &[u8]) -> (&[u8], Option<&Origin>) {
        match Origin::ref_from_suffix(frame) {
            Ok((bytes, origin)) if origin.magic == *MAGIC => (bytes, Some(origin)),
            _ => (frame, None),
        }
    }

    /// Does nothing if there is nothing to say, or if the frame's buffer is full.
    #[inline]
    pub fn append_to(&self, frame: &mut Frame) {
        let says_anything = self.depth > 0 || self.is_reassembled() || self.number().is_some();
        if says_anything && let Ok(room) = frame.append(size_of::<Self>()) {
            room.copy_from_slice(Origin { magic: *MAGIC, ..*self }.as_bytes());
        }
    }

    /// The origin of what is inside a tunnel. `outer` is the tunnel's own flow, if it runs over IP.
    pub fn inside(mut self, outer: Option<FlowKey>) -> Self {
        if self.protocol == 0
            && let Some(key) = outer
        {
            let ends = [key.source(), key.destination()];
            self.addresses = ends.map(|end| match end.ip() {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            });
            self.ports = ends.map(|end| end.port().to_be_bytes());
            self.protocol = key.protocol();
        }
        Origin { depth: self.depth + 1, is_reassembled: 0, ..self }
    }

    pub fn reassembled(self) -> Self {
        Origin { is_reassembled: 1, ..self }
    }

    pub fn is_reassembled(&self) -> bool {
        self.is_reassembled != 0
    }

    pub fn number(&self) -> Option<u64> {
        Some(u64::from_ne_bytes(self.number)).filter(|&number| number > 0)
    }

    pub fn tunnel(&self) -> Option<FlowKey> {
        let end = |side: usize| {
            let address = Ipv6Addr::from(self.addresses[side]).to_canonical();
            SocketAddr::new(address, u16::from_be_bytes(self.ports[side]))
        };
        (self.protocol != 0).then(|| FlowKey::new(self.protocol, end(0), end(1)))
    }
}
