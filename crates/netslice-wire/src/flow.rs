//! Flow keys and their hash.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, SocketAddr};

/// The 5-tuple of a flow: the protocol and both endpoints.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FlowKey {
    /// The source and the destination as 64-bit words, which are quick to write, compare and hash.
    /// The high half comes first.
    addresses: [[u64; 2]; 2],
    /// From the high bits down: whether each address is IPv6, the protocol, and the two ports.
    rest: u64,
}

const IS_IPV6: [u64; 2] = [1 << 41, 1 << 40];

impl FlowKey {
    /// The key of packets from `source` to `destination`.
    #[inline(always)]
    pub fn new(protocol: u8, source: SocketAddr, destination: SocketAddr) -> Self {
        let words = |end: SocketAddr, flag| match end.ip() {
            IpAddr::V4(address) => ([0, address.to_bits().into()], 0),
            IpAddr::V6(address) => {
                ([(address.to_bits() >> 64) as u64, address.to_bits() as u64], flag)
            }
        };
        let (from, from_flag) = words(source, IS_IPV6[0]);
        let (to, to_flag) = words(destination, IS_IPV6[1]);
        let ports = u64::from(source.port()) << 16 | u64::from(destination.port());
        FlowKey {
            addresses: [from, to],
            rest: from_flag | to_flag | u64::from(protocol) << 32 | ports,
        }
    }

    #[inline]
    fn port(&self, end: usize) -> u16 {
        (self.rest >> (16 - 16 * end)) as u16
    }

    #[inline]
    fn end(&self, end: usize) -> SocketAddr {
        let [high, low] = self.addresses[end];
        let address = match self.rest & IS_IPV6[end] {
            0 => IpAddr::V4((low as u32).into()),
            _ => IpAddr::V6((u128::from(high) << 64 | u128::from(low)).into()),
        };
        (address, self.port(end)).into()
    }

    /// The sender.
    #[inline]
    pub fn source(&self) -> SocketAddr {
        self.end(0)
    }

    /// The receiver.
    #[inline]
    pub fn destination(&self) -> SocketAddr {
        self.end(1)
    }

    /// The transport protocol.
    #[inline]
    pub fn protocol(&self) -> u8 {
        (self.rest >> 32) as u8
    }

    /// The key of the replies.
    #[inline]
    pub fn reversed(self) -> Self {
        Self::new(self.protocol(), self.destination(), self.source())
    }

    /// The key without protocol and ports, which fragments share with the rest of their flow.
    #[inline]
    pub fn hosts(self) -> Self {
        FlowKey { rest: self.rest & (IS_IPV6[0] | IS_IPV6[1]), ..self }
    }

    /// A hash that is equal for both directions, to spread flows over cores as symmetric RSS does.
    ///
    /// The hash is unkeyed, so do not index a table with it. It may differ between releases.
    #[inline]
    pub fn symmetric_hash(&self) -> u32 {
        let endpoint = |end: usize| {
            let [high, low] = self.addresses[end];
            mix(mix(high) ^ low ^ u64::from(self.port(end)) << 48)
        };
        (mix(endpoint(0).wrapping_add(endpoint(1)) ^ u64::from(self.protocol())) >> 32) as u32
    }
}

impl Hash for FlowKey {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        for [high, low] in self.addresses {
            hasher.write_u128(u128::from(high) << 64 | u128::from(low));
        }
        hasher.write_u64(self.rest);
    }
}

impl fmt::Debug for FlowKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} -> {} proto {}", self.source(), self.destination(), self.protocol())
    }
}

/// Multiplies by 2⁶⁴/φ and folds the upper half of the product into the lower.
#[inline]
fn mix(value: u64) -> u64 {
    let product = u128::from(value) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
