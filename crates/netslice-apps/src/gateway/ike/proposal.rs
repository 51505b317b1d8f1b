//! Proposals and their transforms (§3.3), and the choice among them (§2.7).

use super::message::{Malformed, Parsed, Reader, protocol, write_structure};
use crate::common::esp::Cipher;
use ring::hmac;

/// The types of transforms.
pub mod kind {
    pub const ENCRYPTION: u8 = 1;
    pub const PRF: u8 = 2;
    pub const INTEGRITY: u8 = 3;
    pub const GROUP: u8 = 4;
    pub const SEQUENCE_NUMBERS: u8 = 5;
}

/// IANA's numbers for the transforms that we have.
pub mod id {
    pub const NONE: u16 = 0;
    pub const AES_CBC: u16 = 12;
    pub const AES_GCM_16: u16 = 20;
    pub const CHACHA20_POLY1305: u16 = 28;
    pub const PRF_SHA256: u16 = 5;
    pub const PRF_SHA384: u16 = 6;
    pub const PRF_SHA512: u16 = 7;
    pub const SHA256_128: u16 = 12;
    pub const SHA384_192: u16 = 13;
    pub const SHA512_256: u16 = 14;
    pub const MODP_2048: u16 = 14;
    pub const ECP_256: u16 = 19;
    pub const ECP_384: u16 = 20;
    pub const CURVE_25519: u16 = 31;
}

const MORE_PROPOSALS: u8 = 2;
const MORE_TRANSFORMS: u8 = 3;
/// The type of the attribute, with the bit for a value of two bytes.
const KEY_LENGTH: [u8; 2] = [0x80, 14];
/// Stands for attributes that we do not know, which make a transform unacceptable (§3.3.6).
const UNKNOWN_ATTRIBUTES: u16 = u16::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transform {
    pub kind: u8,
    pub id: u16,
    /// Zero if it has no key length.
    pub key_bits: u16,
}

impl Transform {
    pub const fn new(kind: u8, id: u16) -> Self {
        Transform { kind, id, key_bits: 0 }
    }

    pub const fn cipher(id: u16, key_bits: u16) -> Self {
        Transform { kind: kind::ENCRYPTION, id, key_bits }
    }

    fn parse(mut body: Reader<'_>) -> Parsed<Self> {
        let [kind, _reserved] = body.array()?;
        let id = body.u16()?;
        let key_bits = match body.0.split_first_chunk() {
            _ if body.is_empty() => 0,
            Some((&KEY_LENGTH, &[high, low])) => u16::from_be_bytes([high, low]).max(1),
            _ => UNKNOWN_ATTRIBUTES,
        };
        Ok(Transform { kind, id, key_bits })
    }

    fn write(&self) -> Vec<u8> {
        let mut out = vec![self.kind, 0];
        out.extend(self.id.to_be_bytes());
        if self.key_bits != 0 {
            out.extend(KEY_LENGTH);
            out.extend(self.key_bits.to_be_bytes());
        }
        out
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposal {
    pub number: u8,
    pub protocol: u8,
    /// The SPI with which its sender would receive. It is empty in the first exchange.
    pub spi: Vec<u8>,
    pub transforms: Vec<Transform>,
}

impl Proposal {
    pub fn parse_all(mut body: Reader<'_>) -> Parsed<Vec<Self>> {
        let mut all = Vec::new();
        while !body.is_empty() {
            let (_, mut fields) = body.structure()?;
            let [number, protocol, spi_len, count] = fields.array()?;
            let spi = fields.take(spi_len.into())?.into();
            let transforms = (0..count).map(|_| Transform::parse(fields.structure()?.1));
            let transforms = transforms.collect::<Parsed<_>>()?;
            if !fields.is_empty() {
                return Err(Malformed::Syntax);
            }
            all.push(Proposal { number, protocol, spi, transforms });
        }
        Ok(all)
    }

    pub fn write_all(all: &[Self]) -> Vec<u8> {
        let mut out = Vec::new();
        for (index, Proposal { number, protocol, spi, transforms }) in all.iter().enumerate() {
            let mut fields = vec![*number, *protocol, spi.len() as u8, transforms.len() as u8];
            fields.extend(spi);
            for (index, transform) in transforms.iter().enumerate() {
                let more = if index + 1 < transforms.len() { MORE_TRANSFORMS } else { 0 };
                write_structure([more, 0], &transform.write(), &mut fields);
            }
            let more = if index + 1 < all.len() { MORE_PROPOSALS } else { 0 };
            write_structure([more, 0], &fields, &mut out);
        }
        out
    }

    pub fn of_kind(&self, kind: u8) -> impl Iterator<Item = Transform> + Clone {
        self.transforms.iter().copied().filter(move |transform| transform.kind == kind)
    }

    /// The first exchange has no key exchange for its child SA, so groups do not count there (§1.2).
    /// The group `NONE` stays, since the answer needs a transform of each type that was offered (§2.7).
    pub fn without_groups(&self) -> Self {
        let mut proposal = self.clone();
        proposal.transforms.retain(|it| it.kind != kind::GROUP || it.id == id::NONE);
        proposal
    }

    /// One transform of each type that both have, in a copy of `theirs`.
    fn intersect(&self, theirs: &Proposal, preferred_group: Option<u16>) -> Option<Proposal> {
        let last_kind =
            if self.protocol == protocol::IKE { kind::GROUP } else { kind::SEQUENCE_NUMBERS };
        let kinds = kind::ENCRYPTION..=last_kind;
        // A proposal with a type that we do not know is unacceptable (§3.3.6).
        if theirs.protocol != self.protocol
            || theirs.transforms.iter().any(|transform| !kinds.contains(&transform.kind))
        {
            return None;
        }
        let mut transforms = Vec::new();
        for kind in kinds {
            let none = Transform::new(kind, id::NONE);
            if self.of_kind(kind).next().is_some() {
                let common = self.of_kind(kind).filter(|own| theirs.transforms.contains(own));
                let is_preferred =
                    |it: &Transform| kind == kind::GROUP && Some(it.id) == preferred_group;
                transforms.push(common.min_by_key(|it| !is_preferred(it))?);
            } else if theirs.transforms.contains(&none) {
                transforms.push(none);
            } else if theirs.of_kind(kind).next().is_some() && kind != kind::INTEGRITY {
                // Some peers list integrity beside an AEAD cipher, where it has no meaning.
                return None;
            }
        }
        Some(Proposal { transforms, ..theirs.clone() })
    }

    /// The algorithms of a proposal that has one transform of each type.
    fn suite(&self) -> Option<Suite> {
        let id_of = |kind| self.of_kind(kind).next().map_or(id::NONE, |transform| transform.id);
        let encryption = self.of_kind(kind::ENCRYPTION).next()?;
        let cipher = match (encryption.id, encryption.key_bits, id_of(kind::INTEGRITY)) {
            (id::AES_GCM_16, 128, _) => Cipher::Aes128Gcm,
            (id::AES_GCM_16, 256, _) => Cipher::Aes256Gcm,
            (id::CHACHA20_POLY1305, 0, _) => Cipher::ChaCha20Poly1305,
            (id::AES_CBC, 128, id::SHA256_128) => Cipher::Aes128CbcSha256,
            (id::AES_CBC, 256, id::SHA256_128) => Cipher::Aes256CbcSha256,
            (id::AES_CBC, 128, id::SHA384_192) => Cipher::Aes128CbcSha384,
            (id::AES_CBC, 256, id::SHA384_192) => Cipher::Aes256CbcSha384,
            (id::AES_CBC, 128, id::SHA512_256) => Cipher::Aes128CbcSha512,
            (id::AES_CBC, 256, id::SHA512_256) => Cipher::Aes256CbcSha512,
            _ => return None,
        };
        let prf = match id_of(kind::PRF) {
            id::PRF_SHA384 => hmac::HMAC_SHA384,
            id::PRF_SHA512 => hmac::HMAC_SHA512,
            _ => hmac::HMAC_SHA256,
        };
        let group = Some(id_of(kind::GROUP)).filter(|&group| group != id::NONE);
        Some(Suite { cipher, prf, group })
    }
}

/// The algorithms of one SA.
#[derive(Clone, Copy)]
pub struct Suite {
    pub cipher: Cipher,
    /// A child SA has none of its own, and does not use this.
    pub prf: hmac::Algorithm,
    pub group: Option<u16>,
}

/// What both ends have agreed on.
pub struct Choice {
    /// It has the number and the SPI that the peer gave.
    pub proposal: Proposal,
    pub suite: Suite,
}

impl Choice {
    /// A responder's choice. Our order counts, but the group of the peer's key exchange saves a round trip.
    pub fn among(ours: &[Proposal], theirs: &[Proposal], sent_group: Option<u16>) -> Option<Self> {
        let mut pairs = ours.iter().flat_map(|own| theirs.iter().map(move |other| (own, other)));
        let proposal = pairs.find_map(|(own, other)| own.intersect(other, sent_group))?;
        Some(Choice { suite: proposal.suite()?, proposal })
    }

    /// An initiator's check that the answer is one of its proposals, with one transform of each type (§3.3.6).
    pub fn confirmed(ours: &[Proposal], answer: &[Proposal]) -> Option<Self> {
        let [only] = answer else { return None };
        let is_single = only.transforms.iter().all(|it| only.of_kind(it.kind).count() == 1);
        if is_single { Self::among(ours, answer, None) } else { None }
    }

    /// The answer to the proposals, with our `spi`.
    pub fn answer(&self, spi: &[u8]) -> Vec<Proposal> {
        vec![Proposal { spi: spi.into(), ..self.proposal.clone() }]
    }
}
