//! Reading nftables over netlink (`linux/netfilter/nf_tables.h`).

use super::firewall::{
    Chain, DevicePattern, Expression, Family, Hook, Rule, Side, Step, Table, Verdict,
};
use super::{malformed, text, word_at};
use crate::sys::errno;
use crate::sys::netlink::nftables::attributes::*;
use crate::sys::netlink::nftables::{Object, dump, message_type};
use crate::sys::netlink::{Changes, Netlink, attribute, attributes};
use netlink_sys::protocols::NETLINK_NETFILTER;
use std::collections::BTreeMap;
use std::io;

const NF_INET_INGRESS: u32 = 5;
const NFT_OBJECT_SYNPROXY: u32 = 10;
/// How many times the ruleset is read before giving up, if it keeps changing.
const MAX_ATTEMPTS: usize = 10;

/// Tables by their family's number and their name.
type Tables = BTreeMap<(u8, String), Table>;

/// Reads the tables that have a chain whose hook `is_wanted`. The other chains lose their hooks.
pub fn read(is_wanted: fn(&Hook) -> bool) -> io::Result<Vec<Table>> {
    let mut netlink = match Netlink::open_protocol(NETLINK_NETFILTER) {
        Err(error) if errno(&error) == libc::EPROTONOSUPPORT => return Ok(Vec::new()),
        netlink => netlink?,
    };
    let changes = Changes::of_groups(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
    // The dumps are consistent only if no table, chain or rule has changed meanwhile.
    for _ in 0..MAX_ATTEMPTS {
        let tables = match read_tables(&mut netlink, is_wanted) {
            // The kernel has no nftables.
            Err(error) if matches!(errno(&error), libc::EINVAL | libc::EOPNOTSUPP) => Tables::new(),
            tables => tables?,
        };
        // A chain that has come meanwhile makes its monitor read again.
        if !changes.take_any(changes_rules) || tables.is_empty() {
            return Ok(tables.into_values().collect());
        }
    }
    Err(io::Error::other("they change faster than they can be read"))
}

/// Whether a notification of this type could change the result of [`read`]. Changes to the elements
/// of named sets, which some hosts make all the time, do not.
pub fn changes_rules(kind: u16) -> bool {
    let harmless = [libc::NFT_MSG_NEWSETELEM, libc::NFT_MSG_DELSETELEM, libc::NFT_MSG_NEWGEN];
    !harmless.map(message_type).contains(&kind)
}

fn number(all: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_be_bytes(*attribute(all, kind)?.first_chunk()?))
}

fn name(all: &[u8], kind: u16) -> String {
    text(attribute(all, kind).unwrap_or_default())
}

fn read_tables(netlink: &mut Netlink, is_wanted: fn(&Hook) -> bool) -> io::Result<Tables> {
    let mut tables = Tables::new();
    for Object { family: code, attributes: table } in dump(netlink, libc::NFT_MSG_GETTABLE, 0, &[])?
    {
        // A bridge's rules have seen a frame before it reaches a port on the bridge.
        let family = match i32::from(code) {
            libc::NFPROTO_IPV4 => Family::Ip,
            libc::NFPROTO_IPV6 => Family::Ip6,
            libc::NFPROTO_INET => Family::Inet,
            libc::NFPROTO_NETDEV => Family::Netdev,
            _ => continue,
        };
        if number(&table, TABLE_FLAGS).unwrap_or(0) & TABLE_F_DORMANT == 0 {
            let name = name(&table, TABLE_NAME);
            let table = Table { is_legacy: false, family, name, chains: BTreeMap::new() };
            tables.insert((code, table.name.clone()), table);
        }
    }
    for Object { family: code, attributes: chain } in dump(netlink, libc::NFT_MSG_GETCHAIN, 0, &[])?
    {
        if let Some(table) = tables.get_mut(&(code, name(&chain, TABLE_NAME))) {
            let mut read = read_chain(&chain, table.family).ok_or_else(malformed)?;
            read.hook = read.hook.filter(is_wanted);
            table.chains.insert(name(&chain, CHAIN_NAME), read);
        }
    }
    tables.retain(|_, table| table.chains.values().any(|chain| chain.hook.is_some()));
    for ((code, table_name), table) in &mut tables {
        for Object { attributes: rule, .. } in
            dump(netlink, libc::NFT_MSG_GETRULE, *code, &[(TABLE_NAME, table_name)])?
        {
            let keys_of = |set: &str| constant_keys(netlink, *code, table_name, set);
            if let Some(chain) = table.chains.get_mut(&name(&rule, RULE_CHAIN)) {
                chain.rules.push(read_rule(&rule, keys_of).ok_or_else(malformed)?);
            }
        }
    }
    Ok(tables)
}

/// The keys of an anonymous set without intervals. Such a set lasts as long as its rule, unchanged.
fn constant_keys(
    netlink: &mut Netlink,
    family: u8,
    table: &str,
    set: &str,
) -> Option<Vec<Vec<u8>>> {
    if !set.starts_with("__set") {
        return None;
    }
    let names = [(TABLE_NAME, table), (SET_NAME, set)];
    let mut keys = Vec::new();
    for Object { attributes: list, .. } in
        dump(netlink, libc::NFT_MSG_GETSETELEM, family, &names).ok()?
    {
        for (_, element) in attributes(attribute(&list, SET_ELEMENTS).unwrap_or_default()) {
            if number(element, ELEMENT_FLAGS).unwrap_or(0) != 0 {
                return None;
            }
            keys.push(attribute(attribute(element, ELEMENT_KEY)?, DATA_VALUE)?.to_vec());
        }
    }
    Some(keys)
}

fn read_chain(chain: &[u8], family: Family) -> Option<Chain> {
    let Some(hook) = attribute(chain, CHAIN_HOOK) else { return Some(Chain::default()) };
    let listed = attributes(attribute(hook, HOOK_DEVICES).unwrap_or_default());
    let devices = listed
        .map(|(kind, name)| if kind == DEVICE_PREFIX { text(name) + "*" } else { text(name) })
        .chain(attribute(hook, HOOK_DEVICE).map(text))
        .collect();
    let hook_point = match (family, number(hook, HOOK_NUMBER)?) {
        (Family::Netdev, 0) | (Family::Inet, NF_INET_INGRESS) => Hook::Ingress(devices),
        (Family::Netdev, _) => Hook::Egress(devices),
        (_, number) => Hook::from_number(number)?,
    };
    Some(Chain {
        hook: Some(hook_point),
        priority: number(hook, HOOK_PRIORITY)? as i32,
        drops: number(chain, CHAIN_POLICY) == Some(libc::NF_DROP as u32),
        rules: Vec::new(),
    })
}

fn read_rule(rule: &[u8], mut keys_of: impl FnMut(&str) -> Option<Vec<Vec<u8>>>) -> Option<Rule> {
    let expression = |(_, entry): (u16, &[u8])| Expression {
        name: name(entry, EXPRESSION_NAME),
        data: attribute(entry, EXPRESSION_DATA).unwrap_or_default().to_vec(),
    };
    let listed = attribute(rule, RULE_EXPRESSIONS).unwrap_or_default();
    let mut expressions = attributes(listed).map(expression).peekable();
    let mut steps = Vec::new();
    while let Some(expression) = expressions.next() {
        match expressions.peek().and_then(|next| known_match(&expression, next, &mut keys_of)) {
            Some(step) => {
                expressions.next();
                steps.push(step);
            }
            None => steps.push(step(expression)),
        }
    }
    let handle = u64::from_be_bytes(*attribute(rule, RULE_HANDLE)?.first_chunk()?);
    Some(Rule { number: handle, steps })
}

/// Recognises a load followed by its test, if the pair matches a device or is
/// `fib daddr type local`.
fn known_match(
    load: &Expression,
    test: &Expression,
    keys_of: impl FnOnce(&str) -> Option<Vec<Vec<u8>>>,
) -> Option<Step> {
    const FIB_RESULT_TYPE: u32 = 3;
    const FIB_BY_DESTINATION: u32 = 2;
    // In both `meta` and `fib`, attribute 1 is the destination register and attribute 2 is what is
    // loaded.
    let register = number(&load.data, 1)?;
    let loaded = number(&load.data, 2)?;
    if load.name == "fib" {
        let is_type =
            loaded == FIB_RESULT_TYPE && number(&load.data, 3) == Some(FIB_BY_DESTINATION);
        let local = u32::from(libc::RTN_LOCAL).to_ne_bytes();
        let (values, negated) = tested_values(test, register, |_| None)?;
        return (is_type && !negated && values == [local]).then_some(Step::ToHost);
    }
    let (side, is_by_name) = match (load.name.as_str(), loaded as i32) {
        ("meta", libc::NFT_META_IIF) => (Side::Input, false),
        ("meta", libc::NFT_META_OIF) => (Side::Output, false),
        ("meta", libc::NFT_META_IIFNAME) => (Side::Input, true),
        ("meta", libc::NFT_META_OIFNAME) => (Side::Output, true),
        _ => return None,
    };
    let (values, negated) = tested_values(test, register, keys_of)?;
    let pattern = |value: Vec<u8>| {
        if is_by_name {
            Some(DevicePattern::Name(value))
        } else {
            word_at(&value, 0).map(DevicePattern::Index)
        }
    };
    let among = values.into_iter().map(pattern).collect::<Option<_>>()?;
    Some(Step::Device { side, among, negated })
}

/// The values that `test` compares `register` with, and whether the comparison is negated.
fn tested_values(
    test: &Expression,
    register: u32,
    keys_of: impl FnOnce(&str) -> Option<Vec<Vec<u8>>>,
) -> Option<(Vec<Vec<u8>>, bool)> {
    const CMP_REGISTER: u16 = 1;
    const CMP_OPERATOR: u16 = 2;
    const CMP_DATA: u16 = 3;
    const LOOKUP_SET: u16 = 1;
    const LOOKUP_REGISTER: u16 = 2;
    const LOOKUP_FLAGS: u16 = 5;
    let data = &test.data;
    match test.name.as_str() {
        "cmp" if number(data, CMP_REGISTER)? == register => {
            let value = attribute(attribute(data, CMP_DATA)?, DATA_VALUE)?.to_vec();
            match number(data, CMP_OPERATOR)? as i32 {
                libc::NFT_CMP_EQ => Some((vec![value], false)),
                libc::NFT_CMP_NEQ => Some((vec![value], true)),
                _ => None,
            }
        }
        "lookup" if number(data, LOOKUP_REGISTER)? == register => {
            let negated = number(data, LOOKUP_FLAGS).unwrap_or(0) != 0;
            Some((keys_of(&name(data, LOOKUP_SET))?, negated))
        }
        _ => None,
    }
}

/// Classifies an expression by its effect on a packet. An unknown one counts as an action, to fail
/// closed.
fn step(expression: Expression) -> Step {
    const PAYLOAD_SOURCE: u16 = 5;
    const EXTHDR_DESTINATION: u16 = 1;
    const LOOKUP_DESTINATION: u16 = 3;
    const META_SOURCE: u16 = 3;
    const XT_NAME: u16 = 1;
    const XT_INFO: u16 = 3;
    let data = &expression.data;
    let named = |name: &str| Expression { name: name.into(), data: data.clone() };
    let is_verdict = |register| number(data, register) == Some(libc::NFT_REG_VERDICT as u32);
    match expression.name.as_str() {
        "immediate" if is_verdict(1) => verdict(data).unwrap_or_else(|| Step::Act(named("queue"))),
        "lookup" if is_verdict(LOOKUP_DESTINATION) => Step::Act(named("vmap")),
        "payload" if attribute(data, PAYLOAD_SOURCE).is_some() => Step::Act(named("set")),
        "exthdr" if attribute(data, EXTHDR_DESTINATION).is_none() => Step::Act(named("set")),
        "meta" if attribute(data, META_SOURCE).is_some() => Step::Record(expression),
        "match" | "target" => {
            let info = attribute(data, XT_INFO).unwrap_or_default();
            let extension = Expression { name: name(data, XT_NAME), data: info.into() };
            super::iptables::step(extension, expression.name == "target")
        }
        "counter" | "log" | "last" | "notrack" | "flow_offload" | "immediate" => {
            Step::Record(expression)
        }
        "payload" | "exthdr" | "meta" | "cmp" | "range" | "bitwise" | "byteorder" | "lookup"
        | "ct" | "fib" | "rt" | "socket" | "osf" | "hash" | "numgen" | "limit" | "quota"
        | "connlimit" | "xfrm" | "tunnel" | "inner" | "dynset" => Step::Match(expression),
        // Of the named objects, only a SYN proxy decides a packet's fate.
        "objref" if number(data, 1) != Some(NFT_OBJECT_SYNPROXY) => Step::Match(expression),
        "nat" => Step::Act(named(if number(data, 1) == Some(0) { "snat" } else { "dnat" })),
        "masq" => Step::Act(named("masquerade")),
        _ => Step::Act(expression),
    }
}

fn verdict(immediate: &[u8]) -> Option<Step> {
    const IMMEDIATE_DATA: u16 = 2;
    const VERDICT_CODE: u16 = 1;
    const VERDICT_CHAIN: u16 = 2;
    let verdict = attribute(attribute(immediate, IMMEDIATE_DATA)?, DATA_VERDICT)?;
    Some(Step::Verdict(match number(verdict, VERDICT_CODE)? as i32 {
        libc::NF_ACCEPT => Verdict::Accept,
        libc::NF_DROP => Verdict::Drop,
        libc::NFT_RETURN => Verdict::Return,
        libc::NFT_JUMP => Verdict::Jump(name(verdict, VERDICT_CHAIN)),
        libc::NFT_GOTO => Verdict::Goto(name(verdict, VERDICT_CHAIN)),
        libc::NFT_CONTINUE | libc::NFT_BREAK => {
            return Some(Step::Match(Expression { name: "continue".into(), data: Vec::new() }));
        }
        _ => return None,
    }))
}
