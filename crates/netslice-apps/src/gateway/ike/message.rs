//! The header and the payloads of a message (§3).

use super::identity::Identity;
use super::proposal::Proposal;
use super::selector::Selector;
use std::ops::RangeInclusive;

pub mod exchange {
    pub const IKE_SA_INIT: u8 = 34;
    pub const IKE_AUTH: u8 = 35;
    pub const CREATE_CHILD_SA: u8 = 36;
    pub const INFORMATIONAL: u8 = 37;
}

pub mod payload {
    pub const NONE: u8 = 0;
    pub const SA: u8 = 33;
    pub const KEY_EXCHANGE: u8 = 34;
    pub const ID_INITIATOR: u8 = 35;
    pub const ID_RESPONDER: u8 = 36;
    pub const AUTH: u8 = 39;
    pub const NONCE: u8 = 40;
    pub const NOTIFY: u8 = 41;
    pub const DELETE: u8 = 42;
    pub const TS_INITIATOR: u8 = 44;
    pub const TS_RESPONDER: u8 = 45;
    pub const ENCRYPTED: u8 = 46;
    /// The last of the types that RFC 7296 defines.
    pub const EAP: u8 = 48;
    pub const ENCRYPTED_FRAGMENT: u8 = 53;
    pub const HEADER_LEN: usize = 4;
    pub const CRITICAL: u8 = 0x80;

    /// Whether a payload of this type and with these flags makes its message unacceptable (§2.5).
    pub fn is_unknown_critical(kind: u8, flags: u8) -> bool {
        flags & CRITICAL != 0 && !(SA..=EAP).contains(&kind)
    }
}

pub mod notify {
    pub const UNSUPPORTED_CRITICAL_PAYLOAD: u16 = 1;
    pub const INVALID_MAJOR_VERSION: u16 = 5;
    pub const INVALID_SYNTAX: u16 = 7;
    pub const NO_PROPOSAL_CHOSEN: u16 = 14;
    pub const INVALID_KE_PAYLOAD: u16 = 17;
    pub const AUTHENTICATION_FAILED: u16 = 24;
    pub const SINGLE_PAIR_REQUIRED: u16 = 34;
    pub const NO_ADDITIONAL_SAS: u16 = 35;
    pub const TS_UNACCEPTABLE: u16 = 38;
    pub const TEMPORARY_FAILURE: u16 = 43;
    pub const CHILD_SA_NOT_FOUND: u16 = 44;
    /// The lower types are errors.
    pub const INITIAL_CONTACT: u16 = 16384;
    pub const NAT_DETECTION_SOURCE_IP: u16 = 16388;
    pub const NAT_DETECTION_DESTINATION_IP: u16 = 16389;
    pub const COOKIE: u16 = 16390;
    pub const REKEY_SA: u16 = 16393;
    pub const FRAGMENTATION_SUPPORTED: u16 = 16430;
}

pub mod protocol {
    pub const IKE: u8 = 1;
    pub const ESP: u8 = 3;
}

const VERSION_2: u8 = 0x20;
const FLAG_INITIATOR: u8 = 0x08;
const FLAG_RESPONSE: u8 = 0x20;
const NONCE_LENGTHS: RangeInclusive<usize> = 16..=256;

/// Why a message cannot be used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Malformed {
    Syntax,
    /// It has a critical payload of this unknown type (§2.5).
    Critical(u8),
}

pub type Parsed<T> = Result<T, Malformed>;

/// The bytes that are still to be read.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, len: usize) -> Parsed<&'a [u8]> {
        self.0.split_off(..len).ok_or(Malformed::Syntax)
    }

    pub fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| Malformed::Syntax)
    }

    pub fn u16(&mut self) -> Parsed<u16> {
        self.array().map(u16::from_be_bytes)
    }

    /// Reads a payload, a proposal, a transform or a selector. Each begins with two bytes and its length.
    pub fn structure(&mut self) -> Parsed<([u8; 2], Reader<'a>)> {
        let first = self.array()?;
        let len = usize::from(self.u16()?).checked_sub(payload::HEADER_LEN);
        Ok((first, Reader(self.take(len.ok_or(Malformed::Syntax)?)?)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Appends what [`Reader::structure`] reads.
pub fn write_structure(first: [u8; 2], body: &[u8], out: &mut Vec<u8>) {
    out.extend(first);
    out.extend(((payload::HEADER_LEN + body.len()) as u16).to_be_bytes());
    out.extend(body);
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub spis: [u64; 2],
    pub first_payload: u8,
    pub version: u8,
    pub exchange: u8,
    /// Whether the sender is the one that began the IKE SA.
    pub is_from_initiator: bool,
    pub is_response: bool,
    pub id: u32,
}

impl Header {
    pub const LEN: usize = 28;

    /// Returns `None` unless the header has the length of all of `message`.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let mut reader = Reader(message);
        let spis = [reader.array().ok()?, reader.array().ok()?].map(u64::from_be_bytes);
        let [first_payload, version, exchange, flags] = reader.array().ok()?;
        let id = u32::from_be_bytes(reader.array().ok()?);
        let len = u32::from_be_bytes(reader.array().ok()?);
        (len as usize == message.len() && spis[0] != 0).then_some(Header {
            spis,
            first_payload,
            version,
            exchange,
            is_from_initiator: flags & FLAG_INITIATOR != 0,
            is_response: flags & FLAG_RESPONSE != 0,
            id,
        })
    }

    pub fn request(spis: [u64; 2], exchange: u8, is_from_initiator: bool, id: u32) -> Self {
        Header {
            spis,
            first_payload: payload::NONE,
            version: VERSION_2,
            exchange,
            is_from_initiator,
            is_response: false,
            id,
        }
    }

    /// The header of the response to this request.
    pub fn response(self) -> Self {
        let is_from_initiator = !self.is_from_initiator;
        Header { version: VERSION_2, is_from_initiator, is_response: true, ..self }
    }

    /// The minor version is ignored (§3.1).
    pub fn is_version_2(self) -> bool {
        self.version & 0xf0 == VERSION_2
    }

    pub fn is_older_version(self) -> bool {
        self.version < VERSION_2
    }

    /// The start of a message whose payloads will have `body_len` bytes.
    pub fn write(self, first_payload: u8, body_len: usize) -> Vec<u8> {
        let initiator = if self.is_from_initiator { FLAG_INITIATOR } else { 0 };
        let response = if self.is_response { FLAG_RESPONSE } else { 0 };
        let mut out = self.spis.map(u64::to_be_bytes).concat();
        out.extend([first_payload, self.version, self.exchange, initiator | response]);
        out.extend(self.id.to_be_bytes());
        out.extend(((Self::LEN + body_len) as u32).to_be_bytes());
        out
    }

    /// A whole message that is not encrypted.
    pub fn in_clear(self, payloads: &Payloads) -> Vec<u8> {
        let (first, body) = payloads.write(self.exchange);
        [self.write(first, body.len()), body].concat()
    }

    /// The payloads of such a message, whose header this is.
    pub fn clear_payloads(self, message: &[u8]) -> Parsed<Payloads> {
        Payloads::parse(self.first_payload, message.get(Self::LEN..).unwrap_or_default())
    }
}

#[derive(Clone)]
pub struct Notify {
    pub kind: u16,
    /// The child SA that it is about, by the SPI with which the exchange's initiator receives.
    pub spi: Option<u32>,
    pub data: Vec<u8>,
}

impl Notify {
    pub fn new(kind: u16, data: &[u8]) -> Self {
        Notify { kind, spi: None, data: data.into() }
    }

    fn parse(mut body: Reader<'_>) -> Parsed<Self> {
        let [protocol, spi_len] = body.array()?;
        let kind = body.u16()?;
        let spi = body.take(spi_len.into())?.try_into().map(u32::from_be_bytes);
        let spi = if protocol == protocol::ESP { spi.ok() } else { None };
        Ok(Notify { kind, spi, data: body.0.into() })
    }

    fn write(&self) -> Vec<u8> {
        let mut out = if self.spi.is_some() { vec![protocol::ESP, 4] } else { vec![0, 0] };
        out.extend(self.kind.to_be_bytes());
        out.extend(self.spi.iter().flat_map(|spi| spi.to_be_bytes()));
        out.extend(&self.data);
        out
    }
}

impl From<Malformed> for Notify {
    fn from(malformed: Malformed) -> Self {
        match malformed {
            Malformed::Syntax => Notify::new(notify::INVALID_SYNTAX, &[]),
            Malformed::Critical(kind) => Notify::new(notify::UNSUPPORTED_CRITICAL_PAYLOAD, &[kind]),
        }
    }
}

#[derive(Clone)]
pub struct KeyExchange {
    pub group: u16,
    pub public: Vec<u8>,
}

pub struct Auth {
    pub method: u8,
    pub data: Vec<u8>,
}

/// The payloads of one message that we have a use for.
#[derive(Default)]
pub struct Payloads {
    pub identities: [Option<Identity>; 2],
    pub auth: Option<Auth>,
    pub proposals: Option<Vec<Proposal>>,
    pub key_exchange: Option<KeyExchange>,
    pub nonce: Option<Vec<u8>>,
    pub selectors: [Option<Vec<Selector>>; 2],
    pub notifies: Vec<Notify>,
    pub deletes_ike_sa: bool,
    /// By the SPIs with which the sender receives.
    pub deleted_children: Vec<u32>,
}

impl From<Notify> for Payloads {
    fn from(notify: Notify) -> Self {
        Payloads { notifies: vec![notify], ..Payloads::default() }
    }
}

fn set_once<T>(place: &mut Option<T>, value: T) -> Parsed<()> {
    if place.replace(value).is_some() { Err(Malformed::Syntax) } else { Ok(()) }
}

impl Payloads {
    /// Reads a chain of payloads, in any order (§2.5).
    pub fn parse(mut kind: u8, bytes: &[u8]) -> Parsed<Self> {
        let mut payloads = Payloads::default();
        let mut reader = Reader(bytes);
        while kind != payload::NONE {
            let ([next, flags], body) = reader.structure()?;
            if payload::is_unknown_critical(kind, flags) {
                return Err(Malformed::Critical(kind));
            }
            payloads.add(kind, body)?;
            kind = next;
        }
        if reader.is_empty() { Ok(payloads) } else { Err(Malformed::Syntax) }
    }

    fn add(&mut self, kind: u8, mut body: Reader<'_>) -> Parsed<()> {
        match kind {
            payload::SA => set_once(&mut self.proposals, Proposal::parse_all(body)?),
            payload::KEY_EXCHANGE => {
                let group = body.u16()?;
                let _reserved = body.u16()?;
                set_once(&mut self.key_exchange, KeyExchange { group, public: body.0.into() })
            }
            payload::ID_INITIATOR | payload::ID_RESPONDER => {
                let side = usize::from(kind - payload::ID_INITIATOR);
                set_once(&mut self.identities[side], Identity::parse(body)?)
            }
            payload::AUTH => {
                let [method, ..] = body.array::<4>()?;
                set_once(&mut self.auth, Auth { method, data: body.0.into() })
            }
            payload::NONCE if !NONCE_LENGTHS.contains(&body.0.len()) => Err(Malformed::Syntax),
            payload::NONCE => set_once(&mut self.nonce, body.0.into()),
            payload::NOTIFY => Notify::parse(body).map(|notify| self.notifies.push(notify)),
            payload::DELETE => self.add_delete(body),
            payload::TS_INITIATOR | payload::TS_RESPONDER => {
                let side = usize::from(kind - payload::TS_INITIATOR);
                set_once(&mut self.selectors[side], Selector::parse_all(body)?)
            }
            _ => Ok(()),
        }
    }

    fn add_delete(&mut self, mut body: Reader<'_>) -> Parsed<()> {
        let [protocol, spi_len] = body.array()?;
        let count = body.u16()?;
        let spis = body.take(usize::from(count) * usize::from(spi_len))?;
        match (protocol, spi_len) {
            (protocol::IKE, _) => self.deletes_ike_sa = true,
            (protocol::ESP, 4) => {
                let spis = spis.as_chunks().0.iter().map(|&spi| u32::from_be_bytes(spi));
                self.deleted_children.extend(spis);
            }
            _ => {}
        }
        Ok(())
    }

    pub fn notify(&self, kind: u16) -> Option<&Notify> {
        self.notifies.iter().find(|notify| notify.kind == kind)
    }

    pub fn error(&self) -> Option<&Notify> {
        self.notifies.iter().find(|notify| notify.kind < notify::INITIAL_CONTACT)
    }

    /// Each payload's type and body, in the order of appendix C.
    fn bodies(&self, exchange: u8) -> Vec<(u8, Vec<u8>)> {
        let notifies = |are_leading: bool| {
            let is_leading = |it: &Notify| [notify::COOKIE, notify::REKEY_SA].contains(&it.kind);
            let chosen = self.notifies.iter().filter(move |it| is_leading(it) == are_leading);
            chosen.map(|notify| (payload::NOTIFY, notify.write()))
        };
        let mut all: Vec<_> = notifies(true).collect();
        let mut add = |kind: u8, body: Option<Vec<u8>>| all.extend(body.map(|body| (kind, body)));
        for (identity, kind) in self.identities.iter().zip(payload::ID_INITIATOR..) {
            add(kind, identity.as_ref().map(|it| it.body().into()));
        }
        let auth = |it: &Auth| [&[it.method, 0, 0, 0], &it.data[..]].concat();
        add(payload::AUTH, self.auth.as_ref().map(auth));
        add(payload::SA, self.proposals.as_deref().map(Proposal::write_all));
        let public = |it: &KeyExchange| [&it.group.to_be_bytes(), &[0, 0], &it.public[..]].concat();
        let public = self.key_exchange.as_ref().map(public);
        if exchange == exchange::IKE_SA_INIT {
            add(payload::KEY_EXCHANGE, public);
            add(payload::NONCE, self.nonce.clone());
        } else {
            add(payload::NONCE, self.nonce.clone());
            add(payload::KEY_EXCHANGE, public);
        }
        for (selectors, kind) in self.selectors.iter().zip(payload::TS_INITIATOR..) {
            add(kind, selectors.as_deref().map(Selector::write_all));
        }
        add(payload::DELETE, self.deletes_ike_sa.then(|| vec![protocol::IKE, 0, 0, 0]));
        if !self.deleted_children.is_empty() {
            let mut body = vec![protocol::ESP, 4];
            body.extend((self.deleted_children.len() as u16).to_be_bytes());
            body.extend(self.deleted_children.iter().flat_map(|spi| spi.to_be_bytes()));
            add(payload::DELETE, Some(body));
        }
        all.extend(notifies(false));
        all
    }

    /// Returns the type of the first payload, and the chain.
    pub fn write(&self, exchange: u8) -> (u8, Vec<u8>) {
        let bodies = self.bodies(exchange);
        let kind_at = |index: usize| bodies.get(index).map_or(payload::NONE, |it| it.0);
        let mut out = Vec::new();
        for (index, (_, body)) in bodies.iter().enumerate() {
            write_structure([kind_at(index + 1), 0], body, &mut out);
        }
        (kind_at(0), out)
    }
}
