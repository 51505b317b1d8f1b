//! Detects a NAT between the two ends (§2.23).

use super::Endpoints;
use super::message::{Notify, Payloads, notify};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use std::net::{IpAddr, SocketAddr};

fn hash(spis: [u64; 2], end: SocketAddr) -> Vec<u8> {
    let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    context.update(&spis.map(u64::to_be_bytes).concat());
    match end.ip() {
        IpAddr::V4(address) => context.update(&address.octets()),
        IpAddr::V6(address) => context.update(&address.octets()),
    }
    context.update(&end.port().to_be_bytes());
    context.finish().as_ref().into()
}

/// With `forces_udp`, they name a port that is not ours. The peer then sees a NAT, and sends ESP in UDP.
pub fn notifies(spis: [u64; 2], ends: Endpoints, forces_udp: bool) -> [Notify; 2] {
    let source = if forces_udp { SocketAddr::new(ends.local.ip(), 0) } else { ends.local };
    [
        Notify::new(notify::NAT_DETECTION_SOURCE_IP, &hash(spis, source)),
        Notify::new(notify::NAT_DETECTION_DESTINATION_IP, &hash(spis, ends.remote)),
    ]
}

/// What the first exchange has shown about the path.
#[derive(Clone, Copy, Default)]
pub struct Nat {
    /// Whether the peer does NAT traversal at all.
    pub is_supported: bool,
    /// Whether ESP goes in UDP.
    pub in_udp: bool,
    /// Whether the peer's address or port may change. Only an end without a NAT follows that.
    pub follows_peer: bool,
}

impl Nat {
    /// `spis` are those in the header of the peer's message.
    pub fn detect(theirs: &Payloads, spis: [u64; 2], ends: Endpoints, forces_udp: bool) -> Self {
        let is_translated = |kind: u16, end: SocketAddr| {
            let mut hashes = theirs.notifies.iter().filter(|it| it.kind == kind).peekable();
            hashes.peek()?;
            let expected = hash(spis, end);
            Some(hashes.all(|notify| notify.data != expected))
        };
        let remote = is_translated(notify::NAT_DETECTION_SOURCE_IP, ends.remote);
        let local = is_translated(notify::NAT_DETECTION_DESTINATION_IP, ends.local);
        let Some((remote, local)) = remote.zip(local) else { return Nat::default() };
        Nat {
            is_supported: true,
            in_udp: remote || local || forces_udp,
            follows_peer: remote && !local,
        }
    }
}
