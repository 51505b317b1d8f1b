//! Proposals as text, in strongSwan's spelling, such as `aes256gcm16-prfsha384-ecp384`.

use super::message::protocol;
use super::proposal::{Choice, Proposal, Transform, id, kind};
use netslice::{Error, Result};

const MAX_PROPOSALS: usize = 16;
const NO_GROUP: Transform = Transform::new(kind::GROUP, id::NONE);
const SHORT_NUMBERS: Transform = Transform::new(kind::SEQUENCE_NUMBERS, id::NONE);

const DEFAULT_CIPHERS: [&str; 2] =
    ["aes128gcm16-aes256gcm16-chacha20poly1305", "aes128-aes256-sha256-sha384-sha512"];
const DEFAULT_PRFS: &str = "prfsha256-prfsha384-prfsha512";
const DEFAULT_GROUPS: &str = "ecp256-x25519-ecp384-modp2048";

/// The transforms that we have. The first name is the one that is shown.
const NAMES: [(&[&str], Transform); 17] = [
    (&["aes128gcm16", "aes128gcm", "aes128gcm128"], Transform::cipher(id::AES_GCM_16, 128)),
    (&["aes256gcm16", "aes256gcm", "aes256gcm128"], Transform::cipher(id::AES_GCM_16, 256)),
    (&["chacha20poly1305"], Transform::cipher(id::CHACHA20_POLY1305, 0)),
    (&["aes128", "aes"], Transform::cipher(id::AES_CBC, 128)),
    (&["aes256"], Transform::cipher(id::AES_CBC, 256)),
    (&["sha256", "sha2_256"], Transform::new(kind::INTEGRITY, id::SHA256_128)),
    (&["sha384", "sha2_384"], Transform::new(kind::INTEGRITY, id::SHA384_192)),
    (&["sha512", "sha2_512"], Transform::new(kind::INTEGRITY, id::SHA512_256)),
    (&["prfsha256"], Transform::new(kind::PRF, id::PRF_SHA256)),
    (&["prfsha384"], Transform::new(kind::PRF, id::PRF_SHA384)),
    (&["prfsha512"], Transform::new(kind::PRF, id::PRF_SHA512)),
    (&["modp2048"], Transform::new(kind::GROUP, id::MODP_2048)),
    (&["ecp256"], Transform::new(kind::GROUP, id::ECP_256)),
    (&["ecp384"], Transform::new(kind::GROUP, id::ECP_384)),
    (&["x25519", "curve25519"], Transform::new(kind::GROUP, id::CURVE_25519)),
    (&["none", "modpnone"], NO_GROUP),
    (&["noesn"], SHORT_NUMBERS),
];

/// What peers often propose and we do not have, so that a disagreement can be read.
const OTHER_NAMES: [(&str, Transform); 14] = [
    ("3des", Transform::cipher(3, 0)),
    ("aes192", Transform::cipher(id::AES_CBC, 192)),
    ("aes192gcm16", Transform::cipher(id::AES_GCM_16, 192)),
    ("prfmd5", Transform::new(kind::PRF, 1)),
    ("prfsha1", Transform::new(kind::PRF, 2)),
    ("md5", Transform::new(kind::INTEGRITY, 1)),
    ("sha1", Transform::new(kind::INTEGRITY, 2)),
    ("modp1024", Transform::new(kind::GROUP, 2)),
    ("modp1536", Transform::new(kind::GROUP, 5)),
    ("modp3072", Transform::new(kind::GROUP, 15)),
    ("modp4096", Transform::new(kind::GROUP, 16)),
    ("ecp521", Transform::new(kind::GROUP, 21)),
    ("modp2048s256", Transform::new(kind::GROUP, 24)),
    ("esn", Transform::new(kind::SEQUENCE_NUMBERS, 1)),
];

fn name_of(transform: &Transform) -> String {
    let ours = NAMES.iter().map(|(names, transform)| (names[0], *transform));
    match ours.chain(OTHER_NAMES).find(|(_, known)| known == transform) {
        Some((name, _)) => name.into(),
        None => format!("type{}id{}", transform.kind, transform.id),
    }
}

/// Shows the start of a list, which may be a stranger's.
pub fn show(proposals: &[Proposal]) -> String {
    const MAX_TRANSFORMS: usize = 32;
    let one = |proposal: &Proposal| {
        let shown = proposal.transforms.iter().filter(|&&transform| transform != SHORT_NUMBERS);
        shown.take(MAX_TRANSFORMS).map(name_of).collect::<Vec<_>>().join("-")
    };
    proposals.iter().take(MAX_PROPOSALS).map(one).collect::<Vec<_>>().join(",")
}

fn transform_named(word: &str) -> Result<Transform> {
    let found =
        NAMES.iter().find(|(names, _)| names.iter().any(|it| it.eq_ignore_ascii_case(word)));
    found.map(|(_, transform)| *transform).ok_or_else(|| {
        let names: Vec<_> = NAMES.iter().map(|(names, _)| names[0]).collect();
        Error::new(format!("`{word}`"), "the gateway has no such algorithm")
            .fix(format!("choose from {}", names.join(", ")))
    })
}

/// The PRF with the hash of an integrity algorithm.
fn prf_of(integrity: Transform) -> Transform {
    Transform::new(kind::PRF, integrity.id - id::SHA256_128 + id::PRF_SHA256)
}

fn parse_one(text: &str, protocol: u8) -> Result<Proposal> {
    let mut proposal = Proposal { number: 0, protocol, spi: Vec::new(), transforms: Vec::new() };
    for word in text.split('-') {
        let transform = transform_named(word.trim())?;
        if !proposal.transforms.contains(&transform) {
            proposal.transforms.push(transform);
        }
    }
    let refuse = |cause: &str, fix: &str| Err(Error::new(format!("`{text}`"), cause).fix(fix));
    let has = |proposal: &Proposal, kind| proposal.of_kind(kind).next().is_some();
    let has_cbc = proposal.of_kind(kind::ENCRYPTION).any(|it| it.id == id::AES_CBC);
    let has_aead = proposal.of_kind(kind::ENCRYPTION).any(|it| it.id != id::AES_CBC);
    if has_cbc == has_aead {
        return refuse(
            "it needs AES-CBC or AEAD ciphers, and not both",
            "give each kind a proposal",
        );
    }
    if has_cbc && !has(&proposal, kind::INTEGRITY) {
        return refuse("AES-CBC needs an integrity algorithm", "add -sha256");
    }
    if protocol == protocol::IKE {
        if !has(&proposal, kind::PRF) {
            let prfs: Vec<_> = proposal.of_kind(kind::INTEGRITY).map(prf_of).collect();
            proposal.transforms.extend(prfs);
        }
        proposal.transforms.retain(|it| ![NO_GROUP, SHORT_NUMBERS].contains(it));
        if !has(&proposal, kind::PRF) || !has(&proposal, kind::GROUP) {
            return refuse(
                "IKE needs a PRF and a group",
                "write it like aes256gcm16-prfsha384-ecp384",
            );
        }
    } else {
        proposal.transforms.retain(|it| it.kind != kind::PRF && *it != SHORT_NUMBERS);
        proposal.transforms.push(SHORT_NUMBERS);
    }
    proposal.transforms.retain(|it| has_cbc || it.kind != kind::INTEGRITY);
    Ok(proposal)
}

/// The proposals for IKE or for ESP, the best first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposals(pub(super) Vec<Proposal>);

impl Proposals {
    /// Reads proposals for the IKE SA. Commas separate them.
    pub fn for_ike(text: &str) -> Result<Self> {
        Self::parse(text, protocol::IKE)
    }

    /// Reads proposals for child SAs. A group asks for perfect forward secrecy (PFS), and `none` makes that optional.
    pub fn for_esp(text: &str) -> Result<Self> {
        Self::parse(text, protocol::ESP)
    }

    pub(super) fn default_for_ike() -> Result<Self> {
        let all = DEFAULT_CIPHERS.map(|it| format!("{it}-{DEFAULT_PRFS}-{DEFAULT_GROUPS}"));
        Self::for_ike(&all.join(","))
    }

    pub(super) fn default_for_esp() -> Result<Self> {
        Self::for_esp(&DEFAULT_CIPHERS.map(|it| format!("{it}-{DEFAULT_GROUPS}-none")).join(","))
    }

    fn parse(text: &str, protocol: u8) -> Result<Self> {
        let mut all = Vec::new();
        let mut without_pfs = Vec::new();
        // ipsec.conf ends a list with `!` to keep its own defaults out.
        for part in text.trim_end_matches('!').split(',') {
            let mut proposal = parse_one(part.trim(), protocol)?;
            // Some peers refuse the group `none`, so it becomes a proposal without any.
            if proposal.transforms.contains(&NO_GROUP) {
                proposal.transforms.retain(|&transform| transform != NO_GROUP);
                without_pfs.push(proposal.without_groups());
            }
            all.push(proposal);
        }
        if all.len() > MAX_PROPOSALS / 2 {
            return Err(Error::new("the list", "it has more than 8 proposals")
                .fix("join some, as in aes128-aes256-sha256-ecp256-modp2048"));
        }
        all.extend(without_pfs);
        Ok(Proposals(all))
    }

    pub(super) fn without_groups(&self) -> Self {
        let mut all = Vec::new();
        for proposal in self.0.iter().map(Proposal::without_groups) {
            if !all.contains(&proposal) {
                all.push(proposal);
            }
        }
        Proposals(all)
    }

    /// The proposals as they are sent, numbered from 1 (§3.3.1).
    pub(super) fn offer(&self, spi: &[u8]) -> Vec<Proposal> {
        let numbered =
            |(it, number): (&Proposal, u8)| Proposal { number, spi: spi.into(), ..it.clone() };
        self.0.iter().zip(1..).map(numbered).collect()
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = u16> {
        self.0.iter().flat_map(|proposal| proposal.of_kind(kind::GROUP)).map(|group| group.id)
    }

    /// Whether `chosen`, which has one transform of each type, is among these.
    pub(super) fn allow(&self, chosen: &Proposal) -> bool {
        Choice::among(&self.0, std::slice::from_ref(chosen), None).is_some()
    }

    /// Each group once, and then `None` if PFS is optional.
    pub(super) fn key_exchanges(&self) -> Vec<Option<u16>> {
        let mut all = Vec::new();
        for group in self.groups().map(Some) {
            if !all.contains(&group) {
                all.push(group);
            }
        }
        if !self.those_without_pfs().0.is_empty() {
            all.push(None);
        }
        all
    }

    pub(super) fn those_without_pfs(&self) -> Self {
        let has_no_group = |proposal: &&Proposal| proposal.of_kind(kind::GROUP).next().is_none();
        Proposals(self.0.iter().filter(has_no_group).cloned().collect())
    }

    /// The integrity algorithm with the longest check value, if any proposal has AES-CBC.
    pub(super) fn longest_integrity(&self) -> Option<u16> {
        self.0.iter().flat_map(|it| it.of_kind(kind::INTEGRITY)).map(|it| it.id).max()
    }
}
