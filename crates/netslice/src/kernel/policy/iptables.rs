//! Reading legacy iptables (`linux/netfilter_ipv4/ip_tables.h`, `netfilter_ipv6/ip6_tables.h`).
//!
//! A table comes as one block of entries, in which chains and jumps are offsets.

use super::firewall::{
    Chain, DevicePattern, Expression, Family, Hook, Rule, Side, Step, Table, Verdict,
};
use super::{malformed, text, word_at};
use crate::sys::xtables::{self, Block};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

/// A match or a target starts with its length, its name and its revision.
const EXTENSION_HEADER: usize = 32;
const INVERTS_INPUT: u8 = 1;
const INVERTS_OUTPUT: u8 = 2;

/// Where an entry has its fields.
struct Layout {
    /// The names of both devices and then their masks, 16 bytes each. Addresses come before them.
    devices: usize,
    flags: usize,
    goto_flag: u8,
    /// The offsets of the target and of the next entry.
    offsets: usize,
    matches: usize,
}

const IPV4: Layout = Layout { devices: 16, flags: 82, goto_flag: 2, offsets: 88, matches: 112 };
const IPV6: Layout = Layout { devices: 64, flags: 131, goto_flag: 4, offsets: 140, matches: 168 };

pub fn read() -> io::Result<Vec<Table>> {
    let mut tables = Vec::new();
    for (family, layout) in [(Family::Ip, &IPV4), (Family::Ip6, &IPV6)] {
        for block in xtables::read(family == Family::Ip6)? {
            let chains = read_chains(&block, layout).ok_or_else(malformed)?;
            tables.push(Table { is_legacy: true, family, name: block.name, chains });
        }
    }
    Ok(tables)
}

/// For a match or a target of iptables, which iptables-nft uses too.
pub fn step(extension: Expression, is_target: bool) -> Step {
    match (is_target, extension.name.as_str()) {
        (false, "comment") => Step::Record(extension),
        (false, "addrtype") if is_to_host(&extension.data) => Step::ToHost,
        (false, _) => Step::Match(extension),
        (true, "LOG" | "NFLOG" | "TRACE" | "MARK" | "CONNMARK" | "CT" | "NOTRACK" | "SET") => {
            Step::Record(extension)
        }
        (true, _) => Step::Act(extension),
    }
}

/// Whether a `struct xt_addrtype_info_v1` says `--dst-type LOCAL` and no more.
fn is_to_host(info: &[u8]) -> bool {
    let fields = (half_at(info, 0), half_at(info, 2), word_at(info, 4));
    info.len() == 8 && fields == (Some(0), Some(1 << libc::RTN_LOCAL), Some(0))
}

fn half_at(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}

/// The match or target at the start of `bytes`, and what follows it.
fn split_extension(bytes: &[u8]) -> Option<(Expression, &[u8])> {
    let (own, rest) = bytes.split_at_checked(half_at(bytes, 0)?)?;
    let (header, data) = own.split_at_checked(EXTENSION_HEADER)?;
    Some((Expression { name: text(&header[2..31]), data: data.into() }, rest))
}

struct Entry<'a> {
    place: Range<usize>,
    header: &'a [u8],
    matches: &'a [u8],
    target: Expression,
}

fn split_entries<'a>(bytes: &'a [u8], layout: &Layout) -> Option<Vec<Entry<'a>>> {
    let mut entries = Vec::new();
    let mut start = 0;
    while start < bytes.len() {
        let place = start..start + half_at(bytes, start + layout.offsets + 2)?;
        let entry = bytes.get(place.clone())?;
        let (tests, target) = entry.split_at_checked(half_at(entry, layout.offsets)?)?;
        let (header, matches) = tests.split_at_checked(layout.matches)?;
        start = place.end;
        entries.push(Entry { place, header, matches, target: split_extension(target)?.0 });
    }
    Some(entries)
}

fn read_chains(block: &Block, layout: &Layout) -> Option<BTreeMap<String, Chain>> {
    let entries = split_entries(&block.entries, layout)?;
    let mut starts = BTreeMap::new();
    // An entry with this target stands before each user's chain, and has its name.
    for entry in entries.iter().filter(|entry| entry.target.name == "ERROR") {
        starts.insert(entry.place.end, (text(&entry.target.data), None));
    }
    for hook in &block.hooks {
        let place = Hook::from_number(hook.number)?;
        starts.insert(hook.first_entry, (format!("{place:?}").to_uppercase(), Some(place)));
    }
    let name_at = |offset: usize| Some(starts.get(&offset)?.0.clone());
    let mut chains = BTreeMap::<String, Chain>::new();
    for entry in entries.iter().filter(|entry| entry.target.name != "ERROR") {
        let (_, (name, hook)) = starts.range(..=entry.place.start).next_back()?;
        let chain = chains.entry(name.clone()).or_default();
        chain.hook.clone_from(hook);
        let steps = read_steps(entry, layout, name_at)?;
        if block.hooks.iter().any(|hook| hook.policy_entry == entry.place.start) {
            chain.drops = steps.contains(&Step::Verdict(Verdict::Drop));
        } else {
            chain.rules.push(Rule { number: chain.rules.len() as u64 + 1, steps });
        }
    }
    Some(chains)
}

fn read_steps(
    entry: &Entry<'_>,
    layout: &Layout,
    chain_at: impl Fn(usize) -> Option<String>,
) -> Option<Vec<Step>> {
    let Entry { header, target, .. } = entry;
    let flags = header[layout.flags];
    let inversions = header[layout.flags + 1];
    let mut steps = Vec::new();
    for (side, at, inverts) in [(Side::Input, 0, INVERTS_INPUT), (Side::Output, 16, INVERTS_OUTPUT)]
    {
        let name = &header[layout.devices + at..][..16];
        let mask = &header[layout.devices + at + 32..][..16];
        let len = mask.iter().take_while(|&&byte| byte != 0).count();
        let negated = inversions & inverts != 0;
        if len > 0 || negated {
            let among = vec![DevicePattern::Name(name[..len].into())];
            steps.push(Step::Device { side, among, negated });
        }
    }
    let addresses = &header[..layout.devices];
    let protocol = &header[layout.devices + 64..layout.flags];
    let tests_header = addresses.iter().chain(protocol).any(|&byte| byte != 0)
        || flags & !layout.goto_flag != 0
        || inversions & !(INVERTS_INPUT | INVERTS_OUTPUT) != 0;
    if tests_header {
        let data = header[..layout.flags + 2].into();
        steps.push(Step::Match(Expression { name: "ip".into(), data }));
    }
    let mut matches = entry.matches;
    while !matches.is_empty() {
        let (extension, rest) = split_extension(matches)?;
        steps.push(step(extension, false));
        matches = rest;
    }
    if !target.name.is_empty() {
        steps.push(step(target.clone(), true));
        return Some(steps);
    }
    // The standard target: a verdict as its negative less one, or the offset to go on at.
    let verdict = match word_at(&target.data, 0)? as i32 {
        -1 => Verdict::Drop,
        -2 => Verdict::Accept,
        -5 => Verdict::Return,
        ..0 => {
            steps.push(Step::Act(Expression { name: "QUEUE".into(), data: Vec::new() }));
            return Some(steps);
        }
        offset if offset as usize == entry.place.end => return Some(steps),
        offset if flags & layout.goto_flag != 0 => Verdict::Goto(chain_at(offset as usize)?),
        offset => Verdict::Jump(chain_at(offset as usize)?),
    };
    steps.push(Step::Verdict(verdict));
    Some(steps)
}
