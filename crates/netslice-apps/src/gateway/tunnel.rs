//! The settings of one tunnel, as the control plane takes them.

use super::accelerate::format;
use super::{Features, Ike, PrivateKey, PublicKey};
use crate::common::esp::{Cipher, Inbound, Keys};
use netslice::wire::{Mac, Prefix};
use netslice::{Error, Result};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

const MAX_NETS: usize = 256;
/// The first byte of a MAC address that no manufacturer has.
const LOCAL_UNICAST: u8 = 6;
/// Keeps the 16-byte blocks under one key at 2³⁶, far below the birthday bound of AES.
pub const MAX_REKEY_BYTES: u64 = 1 << 39;

/// The outer addresses of a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// Our address.
    pub local: IpAddr,
    /// The peer's address and UDP port.
    pub remote: SocketAddr,
}

/// The keys of a tunnel to another netslice gateway.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Negotiated {
    /// Our static key.
    pub private_key: PrivateKey,
    /// The peer's static key.
    pub peer_key: PublicKey,
    /// The cipher of the SAs. Both ends must have the same.
    pub cipher: Cipher,
    /// The tunnel is rekeyed after this long.
    pub rekey_time: Duration,
    /// The tunnel is also rekeyed after sending this many bytes, or 512 GiB if that is less. No SA
    /// sends more than twice as much.
    pub rekey_bytes: u64,
    /// Whether each SA may have its own UDP source port.
    pub spread_ports: bool,
}

impl Negotiated {
    /// Keys with the default cipher and limits.
    pub fn new(private_key: PrivateKey, peer_key: PublicKey) -> Self {
        let rekey_time = Duration::from_secs(600);
        let rekey_bytes = 1 << 36;
        Negotiated {
            private_key,
            peer_key,
            cipher: Cipher::default(),
            rekey_time,
            rekey_bytes,
            spread_ports: true,
        }
    }

    pub(super) fn soft_byte_limit(&self) -> u64 {
        self.rekey_bytes.min(MAX_REKEY_BYTES)
    }

    /// Keys for a private link, where **packets go in the clear**. The keys are derived from the
    /// networks, so they detect damage and mismatched ends but keep nobody out. The tunnel's path
    /// must be set.
    pub fn unencrypted(local_nets: &[Prefix], remote_nets: &[Prefix]) -> Self {
        let key = |nets| {
            PrivateKey::known_from(
                &[b"netslice none", &super::handshake::networks(nets)[..]].concat(),
            )
        };
        let keys =
            Self::new(key([local_nets, remote_nets]), key([remote_nets, local_nets]).public());
        Negotiated { cipher: Cipher::Aes128Gmac, ..keys }
    }
}

/// Where a tunnel's SAs come from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keying {
    /// A handshake makes the SAs.
    Negotiated(Negotiated),
    /// IKEv2 makes the SAs.
    Ike(Ike),
    /// The operator gives the SAs. They send only with sequence numbers that have been
    /// [reserved](super::Control::reserve).
    Manual {
        /// The SA that we send with.
        outbound: Keys,
        /// The SA that we receive with.
        inbound: Keys,
    },
}

/// One tunnel. Start from [`new`](Self::new) and set fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tunnel {
    /// The name in `ctl` and in errors.
    pub name: String,
    /// Our traffic selectors. The tunnel carries packets between these and `remote_nets`.
    pub local_nets: Vec<Prefix>,
    /// The peer's traffic selectors.
    pub remote_nets: Vec<Prefix>,
    /// Where the SAs come from.
    pub keying: Keying,
    /// Whether ESP is encapsulated in UDP. A handshake that detects a NAT chooses UDP in any case.
    pub in_udp: bool,
    /// The interval of the keepalives that hold a NAT's mapping open.
    pub keepalive: Option<Duration>,
    /// The MTU of the path, if it is known to be below the WAN port's.
    pub mtu: Option<usize>,
    /// The settings for a long or lossy link.
    pub features: Features,
    /// Whether the kernel's routes choose the tunnel for a packet, and not the selectors.
    pub is_route_based: bool,
}

impl Tunnel {
    /// A tunnel with a keepalive every 25 s, and UDP encapsulation if its keys are negotiated.
    pub fn new(
        name: &str,
        local_nets: Vec<Prefix>,
        remote_nets: Vec<Prefix>,
        keying: Keying,
    ) -> Self {
        let in_udp = !matches!(keying, Keying::Manual { .. });
        let keepalive = Some(Duration::from_secs(25));
        Tunnel {
            name: name.into(),
            local_nets,
            remote_nets,
            keying,
            in_udp,
            keepalive,
            mtu: None,
            features: Features::default(),
            is_route_based: false,
        }
    }

    /// The cipher of the outbound SAs. For IKE it is the one that would leave the least room in a packet.
    pub fn cipher(&self) -> Cipher {
        match &self.keying {
            Keying::Negotiated(keys) => keys.cipher,
            Keying::Ike(ike) => ike.bulkiest_cipher(),
            Keying::Manual { outbound, .. } => outbound.cipher,
        }
    }

    /// The longest inner packet that needs no fragmentation, for this WAN MTU and outer family.
    pub fn inner_mtu(&self, wan_mtu: usize, ipv6: bool) -> usize {
        self.inner_mtu_with(self.cipher(), wan_mtu, ipv6)
    }

    pub(super) fn inner_mtu_with(&self, cipher: Cipher, wan_mtu: usize, ipv6: bool) -> usize {
        let outer = super::outer::len(ipv6, self.in_udp || !self.is_manual());
        let path_mtu = wan_mtu.min(self.mtu.unwrap_or(usize::MAX));
        let capacity = cipher.capacity(path_mtu.saturating_sub(outer));
        let most = if self.features.fec.is_some() { format::LONGEST } else { usize::MAX };
        capacity.saturating_sub(format::overhead(&self.features)).min(most)
    }

    pub(super) fn is_encrypted(&self) -> bool {
        self.cipher() != Cipher::Aes128Gmac
    }

    pub(super) fn negotiated(&self) -> Option<&Negotiated> {
        if let Keying::Negotiated(keys) = &self.keying { Some(keys) } else { None }
    }

    #[inline]
    pub(super) fn is_manual(&self) -> bool {
        matches!(self.keying, Keying::Manual { .. })
    }

    pub(super) fn ike(&self) -> Option<&Ike> {
        if let Keying::Ike(ike) = &self.keying { Some(ike) } else { None }
    }

    /// The MAC address to which the kernel sends what it routes into this tunnel, if that is route-based.
    pub(super) fn next_hop_mac(&self) -> Option<Mac> {
        self.is_route_based.then(|| {
            let digest = ring::digest::digest(&ring::digest::SHA256, self.name.as_bytes());
            let mut mac = [LOCAL_UNICAST; 6];
            mac[1..].copy_from_slice(&digest.as_ref()[..5]);
            Mac(mac)
        })
    }

    fn refuse(&self, cause: &str, fix: &str) -> Result<()> {
        Err(Error::new(&self.name, cause).fix(fix))
    }

    /// Refuses settings that contradict each other or are out of range.
    pub(super) fn check(&self) -> Result<()> {
        let allowed = 1..=MAX_NETS;
        if !allowed.contains(&self.local_nets.len()) || !allowed.contains(&self.remote_nets.len()) {
            return self.refuse(
                "it has no networks on one side, or too many",
                "give 1 to 256 local_nets and remote_nets",
            );
        }
        if families(&self.local_nets) != families(&self.remote_nets) {
            return self.refuse(
                "one side has a family that the other lacks",
                "give both IPv4, IPv6 or both",
            );
        }
        if self.features.split_tcp && share_a_network(&self.local_nets, &self.remote_nets) {
            return self.refuse(
                "split_tcp cannot tell its sides apart",
                "give each side its own networks",
            );
        }
        if self.mtu.is_some_and(|mtu| mtu < 576) {
            return self.refuse("its MTU is too small", "use 576 or more");
        }
        self.features.check(&self.name)?;
        self.check_keys()
    }

    fn check_keys(&self) -> Result<()> {
        match &self.keying {
            Keying::Negotiated(keys) => {
                if keys.private_key.public() == keys.peer_key {
                    return self.refuse(
                        "the peer's key is our own",
                        "use the public key of the other gateway",
                    );
                }
                super::handshake::Authenticator::new(keys)?;
            }
            Keying::Ike(_) => {
                if self.features.has_header() || self.features.split_tcp {
                    return self.refuse(
                        "fec, dedup and split_tcp need netslice's own handshake",
                        "leave them out, or replace [tunnel.ike] with the two key lines",
                    );
                }
            }
            Keying::Manual { outbound, inbound } => {
                if outbound.cipher.has_counter() || inbound.cipher.has_counter() {
                    return self.refuse(
                        "manual keys cannot be used with a cipher that has a counter (RFC 8221 §5)",
                        "use aes128-cbc-sha256",
                    );
                }
                if outbound.auth_key == inbound.auth_key {
                    return self.refuse(
                        "both directions have the same auth_key",
                        "give each its own keys",
                    );
                }
                // Making an SA checks the SPI and the key lengths.
                Inbound::new(outbound, 0)?;
                Inbound::new(inbound, 0)?;
            }
        }
        Ok(())
    }

    /// Refuses a tunnel that could not be told apart from one of `others`.
    pub(super) fn check_distinct_from(&self, others: &[Tunnel]) -> Result<()> {
        for other in others {
            let has_same_keys = match (&self.keying, &other.keying) {
                (Keying::Negotiated(ours), Keying::Negotiated(theirs)) => {
                    ours.peer_key == theirs.peer_key
                }
                (
                    Keying::Manual { inbound, outbound },
                    Keying::Manual { inbound: other_in, outbound: other_out },
                ) => {
                    inbound.spi == other_in.spi || outbound.fingerprint() == other_out.fingerprint()
                }
                _ => false,
            };
            let has_same_selectors = !self.is_route_based
                && !other.is_route_based
                && share_a_network(&self.local_nets, &other.local_nets)
                && share_a_network(&self.remote_nets, &other.remote_nets);
            if has_same_keys || has_same_selectors || other.name == self.name {
                return self.refuse(
                    &format!("it has the name, peer, SA or networks of {}", other.name),
                    "give each its own, or make one tunnel of them",
                );
            }
        }
        Ok(())
    }
}

/// Whether `nets` have any IPv4 network, and whether they have any IPv6 network.
fn families(nets: &[Prefix]) -> [bool; 2] {
    [false, true].map(|ipv6| nets.iter().any(|net| net.network().is_ipv6() == ipv6))
}

fn share_a_network(ours: &[Prefix], theirs: &[Prefix]) -> bool {
    ours.iter().any(|net| theirs.contains(net))
}
