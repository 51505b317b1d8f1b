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

    /// Finds mistakes, also those between it and `others`.
    pub(super) fn check(&self, others: &[Tunnel]) -> Result<()> {
        let refuse = |cause: &str, fix: &str| Err(Error::new(&self.name, cause).fix(fix));
        let families = |nets: &[Prefix]| {
            [false, true].map(|ipv6| nets.iter().any(|net| net.network().is_ipv6() == ipv6))
        };
        let shares =
            |ours: &[Prefix], theirs: &[Prefix]| ours.iter().any(|net| theirs.contains(net));
        if [&self.local_nets, &self.remote_nets]
            .iter()
            .any(|nets| !(1..=MAX_NETS).contains(&nets.len()))
        {
            return refuse(
                "it has no networks on one side, or too many",
                "give 1 to 256 local_nets and remote_nets",
            );
        } else if families(&self.local_nets) != families(&self.remote_nets) {
            return refuse(
                "one side has a family that the other lacks",
                "give both IPv4, IPv6 or both",
            );
        } else if self.features.split_tcp && shares(&self.local_nets, &self.remote_nets) {
            return refuse(
                "split_tcp cannot tell its sides apart",
                "give each side its own networks",
            );
        } else if self.mtu.is_some_and(|mtu| mtu < 576) {
            return refuse("its MTU is too small", "use 576 or more");
        }
        self.features.check(&self.name)?;
        match &self.keying {
            Keying::Negotiated(keys) if keys.private_key.public() == keys.peer_key => {
                return refuse(
                    "the peer's key is our own",
                    "use the public key of the other gateway",
                );
            }
            Keying::Negotiated(keys) => _ = super::handshake::Gate::new(keys)?,
            Keying::Manual { outbound, inbound } => {
                if outbound.cipher.has_counter() || inbound.cipher.has_counter() {
                    return refuse(
                        "manual keys cannot be used with a cipher that has a counter (RFC 8221 §5)",
                        "use aes128-cbc-sha256",
                    );
                } else if outbound.auth_key == inbound.auth_key {
                    return refuse(
                        "both directions have the same auth_key",
                        "give each its own keys",
                    );
                }
                [outbound, inbound]
                    .into_iter()
                    .try_for_each(|keys| Inbound::new(keys, 0).map(drop))?;
            }
        }
        for other in others {
            let clashes = match (&self.keying, &other.keying) {
                (Keying::Negotiated(ours), Keying::Negotiated(theirs)) => {
                    ours.peer_key == theirs.peer_key
                }
                (
                    Keying::Manual { inbound, outbound },
                    Keying::Manual { inbound: into, outbound: out },
                ) => inbound.spi == into.spi || outbound.fingerprint() == out.fingerprint(),
                _ => false,
            };
            if clashes
                || other.name == self.name
                || shares(&self.local_nets, &other.local_nets)
                    && shares(&self.remote_nets, &other.remote_nets)
            {
                return refuse(
                    &format!("it has the name, peer, SA or networks of {}", other.name),
                    "give each its own, or make one tunnel of them",
                );
            }
        }
        Ok(())
    }
}
