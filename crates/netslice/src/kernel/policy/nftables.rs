//! Reading nftables over netlink (`linux/netfilter/nf_tables.h`).

use super::firewall::{Chain, Expression, Family, Hook, Rule, Side, Step, Table, Verdict};
use super::{malformed, text, word_at};
use crate::sys::errno;
use crate::sys::netlink::{Netlink, attribute, attributes};
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_sys::protocols::NETLINK_NETFILTER;
use std::collections::BTreeMap;
use std::io;

/// The first attribute of a table, a chain and a rule.
const TABLE_NAME: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const TABLE_F_DORMANT: u32 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const HOOK_DEVICE: u16 = 3;
const HOOK_DEVICES: u16 = 4;
const DEVICE_PREFIX: u16 = 2;
const INET_INGRESS: u32 = 5;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const GENERATION_ID: u16 = 1;

/// Tables by their family's number and their name.
type Tables = BTreeMap<(u8, String), Table>;

pub fn read() -> io::Result<Vec<Table>> {
    let mut netlink = match Netlink::open_protocol(NETLINK_NETFILTER) {
        Err(error) if errno(&error) == libc::EPROTONOSUPPORT => return Ok(Vec::new()),
        netlink => netlink?,
    };
    // The three dumps fit together only if no transaction came between them.
    loop {
        let before = match generation(&mut netlink) {
            // The kernel has no nftables.
            Err(error) if matches!(errno(&error), libc::EINVAL | libc::EOPNOTSUPP) => {
                return Ok(Vec::new());
            }
            generation => generation?,
        };
        let tables = read_tables(&mut netlink)?;
        if generation(&mut netlink)? == before {
            return Ok(tables.into_values().collect());
        }
    }
}

/// Asks about all families. Returns each answer's family and attributes.
fn ask(netlink: &mut Netlink, kind: i32, flags: u16) -> io::Result<Vec<(u8, Vec<u8>)>> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    let split = |reply: Vec<u8>| Some((*reply.first()?, reply.get(4..)?.to_vec()));
    let replies = netlink.ask(kind, flags, &[0; 4])?;
    replies.into_iter().map(split).collect::<Option<_>>().ok_or_else(malformed)
}

fn generation(netlink: &mut Netlink) -> io::Result<Option<u32>> {
    let replies = ask(netlink, libc::NFT_MSG_GETGEN, NLM_F_ACK)?;
    Ok(replies.first().and_then(|(_, reply)| number(reply, GENERATION_ID)))
}

fn number(all: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_be_bytes(*attribute(all, kind)?.first_chunk()?))
}

fn name(all: &[u8], kind: u16) -> String {
    text(attribute(all, kind).unwrap_or_default())
}

fn read_tables(netlink: &mut Netlink) -> io::Result<Tables> {
    let mut tables = Tables::new();
    for (code, table) in ask(netlink, libc::NFT_MSG_GETTABLE, NLM_F_DUMP)? {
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
    for (code, chain) in ask(netlink, libc::NFT_MSG_GETCHAIN, NLM_F_DUMP)? {
        if let Some(table) = tables.get_mut(&(code, name(&chain, TABLE_NAME))) {
            let read = read_chain(&chain, table.family).ok_or_else(malformed)?;
            table.chains.insert(name(&chain, CHAIN_NAME), read);
        }
    }
    for (code, rule) in ask(netlink, libc::NFT_MSG_GETRULE, NLM_F_DUMP)? {
        if let Some(table) = tables.get_mut(&(code, name(&rule, TABLE_NAME)))
            && let Some(chain) = table.chains.get_mut(&name(&rule, RULE_CHAIN))
        {
            chain.rules.push(read_rule(&rule).ok_or_else(malformed)?);
        }
    }
    Ok(tables)
}

fn read_chain(chain: &[u8], family: Family) -> Option<Chain> {
    let Some(hook) = attribute(chain, CHAIN_HOOK) else { return Some(Chain::default()) };
    let listed = attributes(attribute(hook, HOOK_DEVICES).unwrap_or_default());
    let devices = listed
        .map(|(kind, name)| if kind == DEVICE_PREFIX { text(name) + "*" } else { text(name) })
        .chain(attribute(hook, HOOK_DEVICE).map(text))
        .collect();
    let place = match (family, number(hook, HOOK_NUMBER)?) {
        (Family::Netdev, 0) | (Family::Inet, INET_INGRESS) => Hook::Ingress(devices),
        (Family::Netdev, _) => Hook::Egress(devices),
        (_, number) => Hook::from_number(number)?,
    };
    Some(Chain {
        hook: Some(place),
        priority: number(hook, HOOK_PRIORITY)? as i32,
        drops: number(chain, CHAIN_POLICY) == Some(libc::NF_DROP as u32),
        rules: Vec::new(),
    })
}

fn read_rule(rule: &[u8]) -> Option<Rule> {
    let expression = |(_, entry): (u16, &[u8])| Expression {
        name: name(entry, EXPRESSION_NAME),
        data: attribute(entry, EXPRESSION_DATA).unwrap_or_default().to_vec(),
    };
    let listed = attribute(rule, RULE_EXPRESSIONS).unwrap_or_default();
    let mut expressions = attributes(listed).map(expression).peekable();
    let mut steps = Vec::new();
    while let Some(expression) = expressions.next() {
        match expressions.peek().and_then(|next| device_match(&expression, next)) {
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

/// `iif`, `oif`, `iifname` or `oifname` with one value.
fn device_match(load: &Expression, compare: &Expression) -> Option<Step> {
    const REGISTER: u16 = 1;
    const META_KEY: u16 = 2;
    const CMP_OPERATOR: u16 = 2;
    const CMP_DATA: u16 = 3;
    if (load.name.as_str(), compare.name.as_str()) != ("meta", "cmp")
        || number(&load.data, REGISTER)? != number(&compare.data, REGISTER)?
    {
        return None;
    }
    let negated = match number(&compare.data, CMP_OPERATOR)? as i32 {
        libc::NFT_CMP_EQ => false,
        libc::NFT_CMP_NEQ => true,
        _ => return None,
    };
    let value = attribute(attribute(&compare.data, CMP_DATA)?, DATA_VALUE)?;
    let by_name = |side| Some(Step::DeviceName { side, start: value.into(), negated });
    let by_index = |side| Some(Step::DeviceIndex { side, index: word_at(value, 0)?, negated });
    match number(&load.data, META_KEY)? as i32 {
        libc::NFT_META_IIF => by_index(Side::Input),
        libc::NFT_META_OIF => by_index(Side::Output),
        libc::NFT_META_IIFNAME => by_name(Side::Input),
        libc::NFT_META_OIFNAME => by_name(Side::Output),
        _ => None,
    }
}

fn step(expression: Expression) -> Step {
    const PAYLOAD_SOURCE: u16 = 5;
    const EXTHDR_DESTINATION: u16 = 1;
    const LOOKUP_DESTINATION: u16 = 3;
    const META_SOURCE: u16 = 3;
    const XT_NAME: u16 = 1;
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
            let extension = named(&name(data, XT_NAME));
            super::iptables::step(extension, expression.name == "target")
        }
        "counter" | "log" | "last" | "notrack" | "flow_offload" | "immediate" => {
            Step::Record(expression)
        }
        "payload" | "exthdr" | "meta" | "cmp" | "range" | "bitwise" | "byteorder" | "lookup"
        | "ct" | "fib" | "rt" | "socket" | "osf" | "hash" | "numgen" | "limit" | "quota"
        | "connlimit" | "xfrm" | "tunnel" | "inner" | "dynset" => Step::Match(expression),
        // Of the named objects, only a SYN proxy decides a packet's fate.
        "objref" if number(data, 1) != Some(10) => Step::Match(expression),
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
