//! What an operator says about a tunnel.

use super::accelerate::format;
use super::{Features, PrivateKey, PublicKey};
use crate::common::esp::{Cipher, Inbound, Keys};
use netslice::wire::Prefix;
use netslice::{Error, Result};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

const MAX_NETS: usize = 256;
/// Keeps the 16-byte blocks under one key at 2³⁶, far below the birthday bound of AES.
const MAX_REKEY_BYTES: u64 = 1 << 39;

/// The two outer ends of a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// Our address.
    pub local: IpAddr,
    /// The peer's, with its UDP port.
    pub remote: SocketAddr,
}

/// The keys of a tunnel to another netslice gateway.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Negotiated {
    /// Ours.
    pub private_key: PrivateKey,
    /// The peer's.
    pub peer_key: PublicKey,
    /// The same at both ends.
    pub cipher: Cipher,
    /// New SAs are made after this long.
    pub rekey_time: Duration,
    /// Or after this many bytes have been sent, and at most 512 GiB. No SA sends more than twice that.
    pub rekey_bytes: u64,
    /// Whether packets may come from, and go out by, several source ports.
    pub spread_ports: bool,
}

impl Negotiated {
    /// With the default cipher and limits.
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

    /// For a private link: **packets go in the clear**, and the keys follow from the networks, so
    /// they find damage and mismatched ends but keep nobody out. The peer's path must be set.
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
    /// From a handshake.
    Negotiated(Negotiated),
    /// They are given. They send only the numbers that have been [reserved](super::Control::reserve).
    Manual {
        /// For what we send.
        outbound: Keys,
        /// For what we receive.
        inbound: Keys,
    },
}

/// One tunnel. Start from [`new`](Self::new) and set fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tunnel {
    /// For `ctl` and for errors.
    pub name: String,
    /// It carries what goes between one of these and one of `remote_nets`.
    pub local_nets: Vec<Prefix>,
    /// The peer's networks.
    pub remote_nets: Vec<Prefix>,
    /// Its keys.
    pub keying: Keying,
    /// Whether ESP goes in UDP. A negotiated tunnel does that in any case if it finds a NAT.
    pub in_udp: bool,
    /// How often to send something, so that a NAT keeps its mapping.
    pub keepalive: Option<Duration>,
    /// The MTU of the path, if it is known to be below the WAN port's.
    pub mtu: Option<usize>,
    /// What it does for a long or lossy link.
    pub features: Features,
}

impl Tunnel {
    /// In UDP if it is negotiated, and with a keepalive every 25 s.
    pub fn new(
        name: &str,
        local_nets: Vec<Prefix>,
        remote_nets: Vec<Prefix>,
        keying: Keying,
    ) -> Self {
        let in_udp = matches!(keying, Keying::Negotiated(_));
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
        }
    }

    /// The cipher of what it sends.
    pub fn cipher(&self) -> Cipher {
        match &self.keying {
            Keying::Negotiated(keys) => keys.cipher,
            Keying::Manual { outbound, .. } => outbound.cipher,
        }
    }

    /// The longest packet that it carries whole, over a WAN of that MTU and family.
    pub fn inner_mtu(&self, wan_mtu: usize, ipv6: bool) -> usize {
        let outer = super::outer::len(ipv6, self.in_udp || self.negotiated().is_some());
        let carried = self
            .cipher()
            .capacity(wan_mtu.min(self.mtu.unwrap_or(usize::MAX)).saturating_sub(outer));
        let most = if self.features.fec.is_some() { format::LONGEST } else { usize::MAX };
        carried.saturating_sub(format::overhead(&self.features)).min(most)
    }

    pub(super) fn is_encrypted(&self) -> bool {
        self.cipher() != Cipher::Aes128Gmac
    }

    pub(super) fn negotiated(&self) -> Option<&Negotiated> {
        if let Keying::Negotiated(keys) = &self.keying { Some(keys) } else { None }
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
                super::handshake::Gate::new(keys)?;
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
            let has_same_selectors = share_a_network(&self.local_nets, &other.local_nets)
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
