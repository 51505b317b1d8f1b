//! The two messages that make a session. `docs/gateway-protocol.md` has their layout.
//!
//! Each is Noise inside an envelope. The envelope has a timestamp, and a MAC under a key that the
//! two gateways' static keys give. So a slice can tell a forged or replayed message with one HMAC,
//! and only the peer can make the control side do public-key work.

use super::noise::{self, Noise};
use super::shared::{Lane, Session};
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
const INITIATION: u8 = 1;
const RESPONSE: u8 = 2;
const STALE_STAMP: u8 = 3;
const HEADER: usize = 24;
const TAG: usize = 16;
const DIGEST: usize = 16;
const LONGEST: usize = 256;
/// The low byte of an SPI is the SA's place in its session.
pub const MAX_LANES: usize = 255;

/// A message that has passed its [`Gate`], without its MAC.
#[derive(Clone, Copy)]
pub struct Message([u8; LONGEST], usize);

/// Why a datagram gets no further than the [`Gate`].
pub enum Rejection {
    Forged,
    Replayed,
    /// An initiation with this stamp, which is lower than that of an earlier one.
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

fn word(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..)?.first_chunk().copied().map(u64::from_be_bytes)
}

/// Names the tunnel of a datagram that starts with the four zeros of RFC 3948 §2.2.
pub fn hint(datagram: &[u8]) -> Option<u64> {
    word(datagram, 8)
}

impl Message {
    pub fn is_initiation(&self) -> bool {
        self.0[5] == INITIATION
    }

    /// That of the initiation which it is, or which it answers.
    pub fn stamp(&self) -> u64 {
        word(&self.0, if self.0[5] == STALE_STAMP { HEADER } else { 16 }).unwrap_or(0)
    }

    /// The highest stamp that the peer has had from us, if it says that ours was lower.
    pub fn stamp_to_exceed(&self) -> Option<u64> {
        if self.0[5] == STALE_STAMP { word(&self.0, HEADER + 8) } else { None }
    }

    fn read(&self, noise: &mut Noise) -> Result<Vec<u8>, &'static str> {
        if self.0[4] != VERSION {
            return Err("the peer speaks another version");
        }
        let mut payload = [0; LONGEST];
        let len = noise.read_message(&self.0[HEADER..self.1], &mut payload);
        Ok(payload[..len.map_err(|_| "the peer's handshake is damaged")?].to_vec())
    }
}

pub struct Gate {
    mac: Hmac<Sha256>,
    /// Those of messages to us, and to the peer.
    pub hints: [u64; 2],
    /// The latest initiation from the peer, and ours that has had no response.
    newest: AtomicU64,
    awaited: AtomicU64,
}

/// HKDF (RFC 5869).
fn expand(key: &[u8], info: &[&[u8]], len: usize) -> Option<Secret> {
    let fill = |out: &mut [u8]| hkdf::Hkdf::<Sha256>::new(None, key).expand_multi_info(info, out);
    Secret::filled(len, fill).ok()
}

impl Gate {
    pub fn new(keys: &Negotiated) -> Result<Self> {
        let make = || {
            let shared = keys.private_key.agree(keys.peer_key)?;
            let hint = |to: PublicKey| {
                word(expand(shared.expose(), &[b"netslice hint", &to.0], 8)?.expose(), 0)
            };
            let mac =
                Hmac::new_from_slice(expand(shared.expose(), &[b"netslice gate"], 32)?.expose())
                    .ok()?;
            let hints = [hint(keys.private_key.public())?, hint(keys.peer_key)?];
            Some(Gate { mac, hints, newest: 0.into(), awaited: 0.into() })
        };
        make().ok_or_else(|| Error::new(keys.peer_key, "no gateway can have that key"))
    }

    /// Lets each authentic message through once.
    pub fn admit(&self, datagram: &[u8]) -> Result<Message, Rejection> {
        let (body, tag) = datagram.split_last_chunk::<TAG>().ok_or(Rejection::Forged)?;
        let fits = (HEADER..=LONGEST).contains(&body.len());
        if !fits || self.mac.clone().chain_update(body).verify_truncated_left(tag).is_err() {
            return Err(Rejection::Forged);
        }
        let mut message = Message([0; LONGEST], body.len());
        message.0[..body.len()].copy_from_slice(body);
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

    /// The answer to a [stale](Rejection::Stale) initiation. The stamp in its header is zero, so a
    /// gateway that does not know this message drops it as a replay.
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
        [[0, 0, 0, 0, VERSION, kind, 0, 0], self.hints[1].to_be_bytes(), stamp.to_be_bytes()]
            .concat()
    }

    fn wrap(&self, mut datagram: Vec<u8>, noise: &mut Noise, payload: &[u8]) -> Option<Vec<u8>> {
        let mut message = [0; LONGEST];
        let len = noise.write_message(payload, &mut message).ok()?;
        datagram.extend(&message[..len]);
        Some(self.sign(datagram))
    }
}

/// What one end brings to a handshake. In a response the last two are decided.
#[derive(Clone, Copy)]
pub struct Offer {
    pub spi: u32,
    pub lanes: usize,
    pub in_udp: bool,
    pub spreads: bool,
}

impl Offer {
    const LEN: usize = 6;

    fn write(self) -> Vec<u8> {
        let flags = u8::from(self.in_udp) | u8::from(self.spreads) << 1;
        [&self.spi.to_be_bytes()[..], &[self.lanes as u8, flags]].concat()
    }

    fn read(payload: &[u8]) -> Result<Self, &'static str> {
        match payload.first_chunk::<{ Self::LEN }>() {
            Some(&[a, b, c, 0, lanes @ 1..=255, flags @ 0..=3]) if [a, b, c] != [0; 3] => {
                let spi = u32::from_be_bytes([a, b, c, 0]);
                Ok(Offer {
                    spi,
                    lanes: lanes.into(),
                    in_udp: flags & 1 != 0,
                    spreads: flags & 2 != 0,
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

/// The local and the remote networks, in a form that their order does not change.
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

/// What a difference in each digest but the last means. A refusal is an index into these.
const DIFFERENCES: [&str; 5] = [
    "the peer's networks are not the mirror image of ours",
    "the peer has another cipher",
    "only one end has fec",
    "the ends differ in dedup",
    "only one end has split_tcp",
];

/// What both ends must agree on, and how the initiator sees the path: a hash of each.
fn digests(nets: [&[Prefix]; 2], tunnel: &Tunnel, ends: [SocketAddr; 2]) -> [Vec<u8>; 6] {
    let Features { fec, dedup, split_tcp, .. } = tunnel.features;
    let ends = ends.map(|end| [&octets(end.ip())[..], &end.port().to_be_bytes()].concat());
    let [fec, split] = [fec.is_some(), split_tcp].map(|is_on| vec![is_on.into()]);
    let cache = dedup.unwrap_or(0).to_be_bytes().into();
    [networks(nets), tunnel.cipher().to_string().into(), fec, cache, split, ends.concat()]
        .map(|bytes| Sha256::digest(bytes)[..DIGEST].to_vec())
}

fn session(
    noise: &mut Noise,
    keys: &Negotiated,
    ours: Offer,
    theirs: Offer,
    agreed: Offer,
) -> Option<Session> {
    let (first, second) = noise.dangerously_get_raw_split();
    let mut directions = zeroize::Zeroizing::new([first, second]);
    if !noise.is_initiator() {
        directions.swap(0, 1);
    }
    let cipher = keys.cipher;
    let transcript = noise.get_handshake_hash();
    let sa = |direction: usize, spi: u32, lane: usize| {
        let derive = |name: &[u8], len| {
            expand(&directions[direction], &[name, transcript, &[lane as u8]], len)
        };
        let key = derive(b"netslice esp key", cipher.key_lens().0)?;
        let auth_key = derive(b"netslice esp auth", cipher.key_lens().1)?;
        Some(Keys {
            extended: cipher != Cipher::Aes128Gmac,
            ..Keys::new(spi + lane as u32, cipher, key, auth_key)
        })
    };
    let outbound =
        |lane| Some(Lane::new(Outbound::new(&sa(0, theirs.spi, lane)?, 0).ok()?, 0, u64::MAX));
    let inbound = |lane| Some(Lane::new(Inbound::new(&sa(1, ours.spi, lane)?, 0).ok()?, 0, 0));
    Some(Session {
        spi: ours.spi,
        peer_spi: theirs.spi,
        soft_byte_limit: keys.soft_byte_limit(),
        outbound: (0..ours.lanes).map(outbound).collect::<Option<_>>()?,
        inbound: (0..theirs.lanes).map(inbound).collect::<Option<_>>()?,
        in_udp: agreed.in_udp,
        spreads: agreed.spreads,
        confirmed: noise.is_initiator().into(),
    })
}

const FAILED: &str = "no keys could be made";

/// A handshake that we have begun.
pub struct Initiation {
    noise: Noise,
    pub offer: Offer,
    pub stamp: u64,
}

impl Initiation {
    /// `ends` are ours and the peer's. Returns the datagram too.
    pub fn new(
        tunnel: &Tunnel,
        gate: &Gate,
        offer: Offer,
        stamp: u64,
        ends: [SocketAddr; 2],
    ) -> Option<(Self, Vec<u8>)> {
        let keys = tunnel.negotiated()?;
        let header = gate.header(INITIATION, stamp);
        let mut noise = noise::begin(&keys.private_key, Some(keys.peer_key), &header)?;
        let digests = digests([&tunnel.local_nets, &tunnel.remote_nets], tunnel, ends);
        let datagram =
            gate.wrap(header, &mut noise, &[offer.write(), digests.concat()].concat())?;
        gate.awaited.store(stamp, Relaxed);
        Some((Initiation { noise, offer, stamp }, datagram))
    }

    pub fn finish(mut self, tunnel: &Tunnel, response: &Message) -> Result<Session, &'static str> {
        let payload = response.read(&mut self.noise)?;
        if let [refusal] = payload[..] {
            return Err(DIFFERENCES.get(usize::from(refusal)).unwrap_or(&"the peer refuses us"));
        }
        let theirs = Offer::read(&payload)?;
        tunnel
            .negotiated()
            .and_then(|keys| session(&mut self.noise, keys, self.offer, theirs, theirs))
            .ok_or(FAILED)
    }
}

/// What is wrong, and the datagram that tells the peer so.
pub type Refusal = (&'static str, Option<Vec<u8>>);

/// Answers an initiation. `ends` are its source and destination as it arrived.
pub fn respond(
    tunnel: &Tunnel,
    gate: &Gate,
    offer: Offer,
    initiation: &Message,
    ends: [SocketAddr; 2],
) -> Result<(Session, Vec<u8>), Refusal> {
    let read = || {
        let keys = tunnel.negotiated().ok_or(FAILED)?;
        let mut noise =
            noise::begin(&keys.private_key, None, &initiation.0[..HEADER]).ok_or(FAILED)?;
        let payload = initiation.read(&mut noise)?;
        if noise.get_remote_static() != Some(&keys.peer_key.0) {
            return Err("the handshake is from another key");
        }
        Ok((keys, noise, Offer::read(&payload)?, payload))
    };
    let (keys, mut noise, theirs, payload) = read().map_err(|trouble| (trouble, None))?;
    let digests = digests([&tunnel.remote_nets, &tunnel.local_nets], tunnel, ends);
    let differs =
        |&index: &usize| payload[Offer::LEN..].chunks(DIGEST).nth(index) != Some(&digests[index]);
    let header = gate.header(RESPONSE, initiation.stamp());
    if let Some(index) = (0..DIFFERENCES.len()).find(differs) {
        return Err((DIFFERENCES[index], gate.wrap(header, &mut noise, &[index as u8])));
    }
    let has_nat = differs(&DIFFERENCES.len());
    let in_udp = offer.in_udp || theirs.in_udp || has_nat;
    let agreed = Offer { in_udp, spreads: offer.spreads && theirs.spreads && !has_nat, ..offer };
    let datagram = gate.wrap(header, &mut noise, &agreed.write());
    session(&mut noise, keys, offer, theirs, agreed).zip(datagram).ok_or((FAILED, None))
}
