//! Reading legacy iptables (`linux/netfilter_ipv4/ip_tables.h`, `netfilter_ipv6/ip6_tables.h`).
//!
//! A table comes as one block of entries, in which chains and jumps are offsets.

use super::firewall::{
    Chain, DevicePattern, Expression, Family, Hook, Rule, Side, Step, Table, Verdict,
};
use super::{malformed, text, word_at};
use crate::sys::xtables::{self, RawTable};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

/// A match or a target starts with its length, its name and its revision.
const EXTENSION_HEADER: usize = 32;
const INVERTS_INPUT: u8 = 1;
const INVERTS_OUTPUT: u8 = 2;

/// The offsets of the fields in `struct ipt_entry` or `struct ip6t_entry`.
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
        for raw in xtables::read(family == Family::Ip6)? {
            let chains = read_chains(&raw, layout).ok_or_else(malformed)?;
            tables.push(Table { is_legacy: true, family, name: raw.name, chains });
        }
    }
    Ok(tables)
}

/// Classifies an xtables match or target by its effect on a packet. iptables-nft uses these
/// extensions too.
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
    let fields = (u16_at(info, 0), u16_at(info, 2), word_at(info, 4));
    info.len() == 8 && fields == (Some(0), Some(1 << libc::RTN_LOCAL), Some(0))
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}

/// The match or target at the start of `bytes`, and what follows it.
fn split_extension(bytes: &[u8]) -> Option<(Expression, &[u8])> {
    let (own, rest) = bytes.split_at_checked(u16_at(bytes, 0)?)?;
    let (header, data) = own.split_at_checked(EXTENSION_HEADER)?;
    Some((Expression { name: text(&header[2..31]), data: data.into() }, rest))
}

/// One rule of a table, split into its parts.
struct Entry<'a> {
    range: Range<usize>,
    header: &'a [u8],
    matches: &'a [u8],
    target: Expression,
}

fn split_entries<'a>(bytes: &'a [u8], layout: &Layout) -> Option<Vec<Entry<'a>>> {
    let mut entries = Vec::new();
    let mut start = 0;
    while start < bytes.len() {
        let range = start..start + u16_at(bytes, start + layout.offsets + 2)?;
        let entry = bytes.get(range.clone())?;
        let (tests, target) = entry.split_at_checked(u16_at(entry, layout.offsets)?)?;
        let (header, matches) = tests.split_at_checked(layout.matches)?;
        start = range.end;
        entries.push(Entry { range, header, matches, target: split_extension(target)?.0 });
    }
    Some(entries)
}

fn read_chains(raw: &RawTable, layout: &Layout) -> Option<BTreeMap<String, Chain>> {
    let entries = split_entries(&raw.entries, layout)?;
    let mut starts = BTreeMap::new();
    // An entry with the target `ERROR` precedes each user-defined chain, and holds its name.
    for entry in entries.iter().filter(|entry| entry.target.name == "ERROR") {
        starts.insert(entry.range.end, (text(&entry.target.data), None));
    }
    for hook in &raw.hooks {
        let hook_point = Hook::from_number(hook.number)?;
        starts
            .insert(hook.first_entry, (format!("{hook_point:?}").to_uppercase(), Some(hook_point)));
    }
    let name_at = |offset: usize| Some(starts.get(&offset)?.0.clone());
    let mut chains = BTreeMap::<String, Chain>::new();
    for entry in entries.iter().filter(|entry| entry.target.name != "ERROR") {
        let (_, (name, hook)) = starts.range(..=entry.range.start).next_back()?;
        let chain = chains.entry(name.clone()).or_default();
        chain.hook.clone_from(hook);
        let steps = read_steps(entry, layout, name_at)?;
        if raw.hooks.iter().any(|hook| hook.policy_entry == entry.range.start) {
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
    // The standard target holds either `-verdict - 1`, or the offset of the entry to continue at.
    let verdict = match word_at(&target.data, 0)? as i32 {
        -1 => Verdict::Drop,
        -2 => Verdict::Accept,
        -5 => Verdict::Return,
        ..0 => {
            steps.push(Step::Act(Expression { name: "QUEUE".into(), data: Vec::new() }));
            return Some(steps);
        }
        offset if offset as usize == entry.range.end => return Some(steps),
        offset if flags & layout.goto_flag != 0 => Verdict::Goto(chain_at(offset as usize)?),
        offset => Verdict::Jump(chain_at(offset as usize)?),
    };
    steps.push(Step::Verdict(verdict));
    Some(steps)
}
