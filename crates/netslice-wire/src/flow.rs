//! Flow keys and their hash.

use std::net::{IpAddr, SocketAddr};

/// What tells one flow from another: the protocol and both endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowKey {
    source: (IpAddr, u16),
    destination: (IpAddr, u16),
    protocol: u8,
}

impl FlowKey {
    /// The key of packets from `source` to `destination`.
    #[inline]
    pub fn new(protocol: u8, source: SocketAddr, destination: SocketAddr) -> Self {
        let split = |endpoint: SocketAddr| (endpoint.ip(), endpoint.port());
        FlowKey { source: split(source), destination: split(destination), protocol }
    }

    /// The sender.
    pub fn source(&self) -> SocketAddr {
        self.source.into()
    }

    /// The receiver.
    pub fn destination(&self) -> SocketAddr {
        self.destination.into()
    }

    /// The transport protocol.
    pub fn protocol(&self) -> u8 {
        self.protocol
    }

    /// The key of the replies.
    pub fn reversed(self) -> Self {
        FlowKey { source: self.destination, destination: self.source, ..self }
    }

    /// The key without protocol and ports, which fragments share with the rest of their flow.
    #[inline]
    pub fn hosts(self) -> Self {
        FlowKey { source: (self.source.0, 0), destination: (self.destination.0, 0), protocol: 0 }
    }

    /// A hash that is equal for both directions, to spread flows over cores.
    ///
    /// It has no secret, so do not index a table with it, and it may differ between releases.
    #[inline]
    pub fn symmetric_hash(&self) -> u32 {
        let ends = endpoint(self.source).wrapping_add(endpoint(self.destination));
        (mix(ends ^ u64::from(self.protocol)) >> 32) as u32
    }
}

#[inline]
fn endpoint((address, port): (IpAddr, u16)) -> u64 {
    let address = match address {
        IpAddr::V4(address) => u64::from(address.to_bits()),
        IpAddr::V6(address) => mix((address.to_bits() >> 64) as u64) ^ address.to_bits() as u64,
    };
    mix(address ^ u64::from(port) << 48)
}

/// Multiplies by 2⁶⁴/φ and folds the upper half of the product into the lower.
#[inline]
fn mix(value: u64) -> u64 {
    let product = u128::from(value) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
