//! The two-message handshake that makes a session. `docs/gateway-protocol.md` has the layout.
//!
//! Each message is Noise IK inside an envelope. The envelope has a timestamp, and a MAC under a key
//! derived from the two gateways' static keys. So a slice rejects a forged or replayed message with
//! one HMAC, and only the peer can make the control plane do public-key work.

use super::accelerate::format;
use super::noise::{self, Noise};
use super::sa::{SaSlot, Session};
use super::{Features, Negotiated, PublicKey, Tunnel};
use crate::common::esp::{Cipher, Inbound, Keys, Outbound, Secret};
use hmac::{Hmac, KeyInit, Mac};
use netslice::wire::Prefix;
use netslice::{Error, Result};
use sha2::{Digest, Sha256};
use std::cmp::Ordering;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const VERSION: u8 = 1;

// The kinds of message.
const INITIATION: u8 = 1;
const RESPONSE: u8 = 2;
const STALE_STAMP: u8 = 3;

// The offsets of the envelope's fields.
const VERSION_AT: usize = 4;
const KIND_AT: usize = 5;
const HINT_AT: usize = 8;
const STAMP_AT: usize = 16;

const HEADER: usize = 24;
const TAG: usize = 16;
const DIGEST: usize = 16;
const MAX_MESSAGE: usize = 256;
/// The most SAs in one direction of a session, since an SPI's low byte is the SA's index.
pub const MAX_SAS: usize = 255;

/// A message that has passed the [`Authenticator`], without its MAC. It has a fixed size, so that a
/// slice can queue it without allocating.
#[derive(Clone, Copy)]
pub struct Message {
    bytes: [u8; MAX_MESSAGE],
    len: usize,
}

/// Why the [`Authenticator`] rejects a datagram.
pub enum Rejection {
    Forged,
    Replayed,
    /// An initiation with this timestamp, which is lower than an earlier initiation's.
    Stale(u64),
}

impl Rejection {
    pub fn drop_reason(&self) -> &'static str {
        match self {
            Rejection::Forged => "bad_handshake",
            Rejection::Replayed | Rejection::Stale(_) => "replayed",
        }
    }
}

fn read_u64(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..)?.first_chunk().copied().map(u64::from_be_bytes)
}

/// The hint that identifies the tunnel of a datagram with the non-ESP marker (RFC 3948 §2.2).
pub fn hint(datagram: &[u8]) -> Option<u64> {
    read_u64(datagram, HINT_AT)
}

impl Message {
    pub fn is_initiation(&self) -> bool {
        self.bytes[KIND_AT] == INITIATION
    }

    /// The timestamp of this initiation, or of the initiation that this message answers.
    pub fn stamp(&self) -> u64 {
        read_u64(&self.bytes, if self.bytes[KIND_AT] == STALE_STAMP { HEADER } else { STAMP_AT })
            .unwrap_or(0)
    }

    /// If this is a notice that our timestamp was too low, the highest that the peer has seen from
    /// us.
    pub fn stamp_to_exceed(&self) -> Option<u64> {
        if self.bytes[KIND_AT] == STALE_STAMP { read_u64(&self.bytes, HEADER + 8) } else { None }
    }

    /// Decrypts the Noise message, and returns its payload.
    fn read(&self, noise: &mut Noise) -> Result<Vec<u8>, &'static str> {
        if self.bytes[VERSION_AT] != VERSION {
            return Err("the peer speaks another version");
        }
        let mut payload = [0; MAX_MESSAGE];
        let len = noise.read_message(&self.bytes[HEADER..self.len], &mut payload);
        Ok(payload[..len.map_err(|_| "the peer's handshake is damaged")?].to_vec())
    }
}

/// Checks and signs the envelopes of one tunnel, much like WireGuard's `mac1`.
pub struct Authenticator {
    mac: Hmac<Sha256>,
    /// The hint in messages to us, by which a slice finds the tunnel.
    pub inbound_hint: u64,
    /// The hint in messages to the peer.
    outbound_hint: u64,
    /// The timestamp of the peer's latest initiation.
    newest: AtomicU64,
    /// The timestamp of our initiation that awaits a response, or zero.
    awaited: AtomicU64,
}

/// HKDF (RFC 5869).
fn hkdf_expand(key: &[u8], info: &[&[u8]], len: usize) -> Option<Secret> {
    let fill = |out: &mut [u8]| hkdf::Hkdf::<Sha256>::new(None, key).expand_multi_info(info, out);
    Secret::filled(len, fill).ok()
}

impl Authenticator {
    pub fn new(keys: &Negotiated) -> Result<Self> {
        Self::derive(keys).ok_or_else(|| Error::new(keys.peer_key, "no gateway can have that key"))
    }

    fn derive(keys: &Negotiated) -> Option<Self> {
        let shared = keys.private_key.agree(keys.peer_key)?;
        let hint = |to: PublicKey| {
            read_u64(hkdf_expand(shared.expose(), &[b"netslice hint", &to.0], 8)?.expose(), 0)
        };
        let mac_key = hkdf_expand(shared.expose(), &[b"netslice gate"], 32)?;
        Some(Authenticator {
            mac: Hmac::new_from_slice(mac_key.expose()).ok()?,
            inbound_hint: hint(keys.private_key.public())?,
            outbound_hint: hint(keys.peer_key)?,
            newest: 0.into(),
            awaited: 0.into(),
        })
    }

    /// Accepts each authentic message once.
    pub fn admit(&self, datagram: &[u8]) -> Result<Message, Rejection> {
        let (body, tag) = datagram.split_last_chunk::<TAG>().ok_or(Rejection::Forged)?;
        let fits = (HEADER..=MAX_MESSAGE).contains(&body.len());
        if !fits || self.mac.clone().chain_update(body).verify_truncated_left(tag).is_err() {
            return Err(Rejection::Forged);
        }
        let mut message = Message { bytes: [0; MAX_MESSAGE], len: body.len() };
        message.bytes[..body.len()].copy_from_slice(body);
        let stamp = message.stamp();
        if message.is_initiation() {
            return match stamp.cmp(&self.newest.fetch_max(stamp, Relaxed)) {
                Ordering::Greater => Ok(message),
                Ordering::Equal => Err(Rejection::Replayed),
                Ordering::Less => Err(Rejection::Stale(stamp)),
            };
        }
        let is_awaited =
            stamp != 0 && self.awaited.compare_exchange(stamp, 0, Relaxed, Relaxed).is_ok();
        if is_awaited { Ok(message) } else { Err(Rejection::Replayed) }
    }

    /// The answer to a [stale](Rejection::Stale) initiation. The timestamp in its header is zero,
    /// so a gateway that does not know this kind of message drops it as a replay.
    pub fn stale_notice(&self, stamp: u64) -> Vec<u8> {
        let mut datagram = self.header(STALE_STAMP, 0);
        datagram.extend(stamp.to_be_bytes());
        datagram.extend(self.newest.load(Relaxed).to_be_bytes());
        self.sign(datagram)
    }

    fn sign(&self, mut datagram: Vec<u8>) -> Vec<u8> {
        let tag = self.mac.clone().chain_update(&datagram).finalize().into_bytes();
        datagram.extend(&tag[..TAG]);
        datagram
    }

    fn header(&self, kind: u8, stamp: u64) -> Vec<u8> {
        [[0, 0, 0, 0, VERSION, kind, 0, 0], self.outbound_hint.to_be_bytes(), stamp.to_be_bytes()]
            .concat()
    }

    /// Appends a Noise message with `payload` to the header in `datagram`, and signs the result.
    fn wrap(&self, mut datagram: Vec<u8>, noise: &mut Noise, payload: &[u8]) -> Option<Vec<u8>> {
        let mut message = [0; MAX_MESSAGE];
        let len = noise.write_message(payload, &mut message).ok()?;
        datagram.extend(&message[..len]);
        Some(self.sign(datagram))
    }
}

/// One end's parameters for a session. In a response, `in_udp` and `spreads_ports` are final.
#[derive(Clone, Copy)]
pub struct Offer {
    /// The first SPI that this end will receive with.
    pub spi: u32,
    /// How many SAs this end will send with.
    pub sa_count: usize,
    pub in_udp: bool,
    pub spreads_ports: bool,
}

impl Offer {
    const LEN: usize = 6;

    fn write(self) -> Vec<u8> {
        let flags = u8::from(self.in_udp) | u8::from(self.spreads_ports) << 1;
        [&self.spi.to_be_bytes()[..], &[self.sa_count as u8, flags]].concat()
    }

    fn read(payload: &[u8]) -> Result<Self, &'static str> {
        match payload.first_chunk::<{ Self::LEN }>() {
            Some(&[a, b, c, 0, sa_count @ 1..=255, flags @ 0..=3]) if [a, b, c] != [0; 3] => {
                let spi = u32::from_be_bytes([a, b, c, 0]);
                Ok(Offer {
                    spi,
                    sa_count: sa_count.into(),
                    in_udp: flags & 1 != 0,
                    spreads_ports: flags & 2 != 0,
                })
            }
            _ => Err("the peer wants a feature that this version lacks"),
        }
    }
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// A hash of the local networks and one of the remote networks, independent of their order.
pub fn networks(nets: [&[Prefix]; 2]) -> Vec<u8> {
    let side = |nets: &[Prefix]| {
        let each = |net: &Prefix| {
            [&octets(net.network())[..], &[net.bits(), net.network().is_ipv6().into()]].concat()
        };
        let mut all: Vec<_> = nets.iter().map(each).collect();
        all.sort();
        all.dedup();
        Sha256::digest(all.concat())
    };
    nets.map(side).concat()
}

/// What a mismatch in each of the first five digests means. A refusal carries an index into this.
const DIFFERENCES: [&str; 5] = [
    "the peer's networks are not the mirror image of ours",
    "the peer has another cipher",
    "only one end has fec",
    "the ends differ in dedup",
    "only one end has split_tcp",
];

/// The digests of what both ends must agree on, and last of the path as the initiator sees it.
fn digests(nets: [&[Prefix]; 2], tunnel: &Tunnel, ends: [SocketAddr; 2]) -> [Vec<u8>; 6] {
    let Features { fec, dedup, split_tcp, .. } = tunnel.features;
    let ends = ends.map(|end| [&octets(end.ip())[..], &end.port().to_be_bytes()].concat());
    let [fec, split] = [fec.is_some(), split_tcp].map(|is_on| vec![is_on.into()]);
    let cache = dedup.unwrap_or(0).to_be_bytes().into();
    [networks(nets), tunnel.cipher().to_string().into(), fec, cache, split, ends.concat()]
        .map(|bytes| Sha256::digest(bytes)[..DIGEST].to_vec())
}

/// What ends the payload of both messages: the version of the header for `fec` and `dedup`, if the
/// tunnel has one. A gateway with version 1 of that header neither sends nor reads this byte.
fn header_version(tunnel: &Tunnel) -> &'static [u8] {
    if tunnel.features.has_header() { &[format::VERSION] } else { &[] }
}

/// Derives the SAs from a finished Noise handshake. `trailer` is the end of the peer's payload.
fn derive_session(
    noise: &mut Noise,
    tunnel: &Tunnel,
    [ours, theirs, agreed]: [Offer; 3],
    trailer: &[u8],
) -> Option<Session> {
    let keys = tunnel.negotiated()?;
    const SENDING: usize = 0;
    const RECEIVING: usize = 1;
    let (first, second) = noise.dangerously_get_raw_split();
    let mut directions = zeroize::Zeroizing::new([first, second]);
    if !noise.is_initiator() {
        directions.swap(SENDING, RECEIVING);
    }
    let cipher = keys.cipher;
    let transcript = noise.get_handshake_hash();
    let sa = |direction: usize, spi: u32, index: usize| {
        let derive = |name: &[u8], len| {
            hkdf_expand(&directions[direction], &[name, transcript, &[index as u8]], len)
        };
        let key = derive(b"netslice esp key", cipher.key_lens().0)?;
        let auth_key = derive(b"netslice esp auth", cipher.key_lens().1)?;
        Some(Keys {
            extended: cipher != Cipher::Aes128Gmac,
            ..Keys::new(spi + index as u32, cipher, key, auth_key)
        })
    };
    let outbound = |index| {
        let sa = Outbound::new(&sa(SENDING, theirs.spi, index)?, 0).ok()?;
        Some(SaSlot::new(sa, 0, u64::MAX))
    };
    let inbound = |index| {
        let sa = Inbound::new(&sa(RECEIVING, ours.spi, index)?, 0).ok()?;
        Some(SaSlot::new(sa, 0, 0))
    };
    Some(Session {
        cipher: keys.cipher,
        shared_number: None,
        selectors: None,
        spi: ours.spi,
        peer_spi: theirs.spi,
        soft_byte_limit: keys.soft_byte_limit(),
        outbound: (0..ours.sa_count).map(outbound).collect::<Option<_>>()?,
        inbound: (0..theirs.sa_count).map(inbound).collect::<Option<_>>()?,
        in_udp: agreed.in_udp,
        spreads_ports: agreed.spreads_ports,
        has_other_header: !trailer.starts_with(header_version(tunnel)),
        confirmed: noise.is_initiator().into(),
        is_off_path: false.into(),
    })
}

const FAILED: &str = "no keys could be made";

/// A handshake that we have started, which awaits its response.
pub struct Initiation {
    noise: Noise,
    pub offer: Offer,
    pub stamp: u64,
}

impl Initiation {
    /// Returns the state and the datagram to send. `ends` are our endpoint and the peer's.
    pub fn new(
        tunnel: &Tunnel,
        authenticator: &Authenticator,
        offer: Offer,
        stamp: u64,
        ends: [SocketAddr; 2],
    ) -> Option<(Self, Vec<u8>)> {
        let keys = tunnel.negotiated()?;
        let header = authenticator.header(INITIATION, stamp);
        let mut noise = noise::begin(&keys.private_key, Some(keys.peer_key), &header)?;
        let digests = digests([&tunnel.local_nets, &tunnel.remote_nets], tunnel, ends);
        let payload = [&offer.write(), &digests.concat(), header_version(tunnel)].concat();
        let datagram = authenticator.wrap(header, &mut noise, &payload)?;
        authenticator.awaited.store(stamp, Relaxed);
        Some((Initiation { noise, offer, stamp }, datagram))
    }

    /// Completes the handshake with the peer's `response`.
    pub fn finish(mut self, tunnel: &Tunnel, response: &Message) -> Result<Session, &'static str> {
        let payload = response.read(&mut self.noise)?;
        if let [refusal] = payload[..] {
            return Err(DIFFERENCES.get(usize::from(refusal)).unwrap_or(&"the peer refuses us"));
        }
        let theirs = Offer::read(&payload)?;
        let offers = [self.offer, theirs, theirs];
        derive_session(&mut self.noise, tunnel, offers, &payload[Offer::LEN..]).ok_or(FAILED)
    }
}

/// Why an initiation was refused.
pub struct Refusal {
    pub reason: &'static str,
    /// The response that tells the peer, if the handshake got far enough to send one.
    pub response: Option<Vec<u8>>,
}

impl From<&'static str> for Refusal {
    fn from(reason: &'static str) -> Self {
        Refusal { reason, response: None }
    }
}

/// Answers an initiation with a session and the datagram to send. `ends` are the initiation's
/// source and destination as they arrived.
pub fn respond(
    tunnel: &Tunnel,
    authenticator: &Authenticator,
    offer: Offer,
    initiation: &Message,
    ends: [SocketAddr; 2],
) -> Result<(Session, Vec<u8>), Refusal> {
    let keys = tunnel.negotiated().ok_or(FAILED)?;
    let mut noise =
        noise::begin(&keys.private_key, None, &initiation.bytes[..HEADER]).ok_or(FAILED)?;
    let payload = initiation.read(&mut noise)?;
    if noise.get_remote_static() != Some(&keys.peer_key.0) {
        return Err("the handshake is from another key".into());
    }
    let theirs = Offer::read(&payload)?;

    let digests = digests([&tunnel.remote_nets, &tunnel.local_nets], tunnel, ends);
    let differs =
        |&index: &usize| payload[Offer::LEN..].chunks(DIGEST).nth(index) != Some(&digests[index]);
    let header = authenticator.header(RESPONSE, initiation.stamp());
    if let Some(index) = (0..DIFFERENCES.len()).find(differs) {
        let response = authenticator.wrap(header, &mut noise, &[index as u8]);
        return Err(Refusal { reason: DIFFERENCES[index], response });
    }
    // The last digest is of the addresses and ports, which only a NAT changes.
    let has_nat = differs(&DIFFERENCES.len());
    let in_udp = offer.in_udp || theirs.in_udp || has_nat;
    let agreed = Offer {
        in_udp,
        spreads_ports: offer.spreads_ports && theirs.spreads_ports && !has_nat,
        ..offer
    };
    let response = [&agreed.write(), header_version(tunnel)].concat();
    let datagram = authenticator.wrap(header, &mut noise, &response);
    let trailer = payload.get(Offer::LEN + digests.len() * DIGEST..).unwrap_or_default();
    let session = derive_session(&mut noise, tunnel, [offer, theirs, agreed], trailer);
    Ok((session.ok_or(FAILED)?, datagram.ok_or(FAILED)?))
}
