//! Decoding the netlink attributes of tables, chains and rules.

use super::{Chain, Family, Hook, Rule, Ruleset, Set, Statement, Table, Verdict, expressions};
use crate::sys::netlink::nftables::attributes::*;
use crate::sys::netlink::nftables::message_type;
use crate::sys::netlink::{attribute, messages};
use std::collections::BTreeMap;

/// How the names of our own tables begin. They are not the host's policy.
const OWN_TABLES: [&str; 3] = ["netslice-gateway-", "netslice-nat-", "netslice-router-"];

pub fn number(all: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_be_bytes(*attribute(all, kind)?.first_chunk()?))
}

pub fn handle(all: &[u8], kind: u16) -> Option<u64> {
    Some(u64::from_be_bytes(*attribute(all, kind)?.first_chunk()?))
}

/// Text up to its first zero byte.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn string(all: &[u8], kind: u16) -> Option<String> {
    attribute(all, kind).map(text)
}

/// The bytes of a nested `NFTA_DATA_VALUE`.
pub fn value_of(all: &[u8], kind: u16) -> Option<&[u8]> {
    attribute(attribute(all, kind)?, DATA_VALUE)
}

/// Decodes a nested `NFTA_DATA_VERDICT`. The inner `None` is `continue`.
pub fn verdict(data: &[u8]) -> Option<Option<Verdict>> {
    const CODE: u16 = 1;
    const CHAIN: u16 = 2;
    let verdict = attribute(data, DATA_VERDICT)?;
    Some(Some(match number(verdict, CODE)? as i32 {
        libc::NF_ACCEPT => Verdict::Accept,
        libc::NF_DROP => Verdict::Drop,
        libc::NFT_RETURN => Verdict::Return,
        libc::NFT_JUMP => Verdict::Jump(string(verdict, CHAIN)?),
        libc::NFT_GOTO => Verdict::Goto(string(verdict, CHAIN)?),
        libc::NFT_CONTINUE => return Some(None),
        _ => return None,
    }))
}

/// The comment in a rule's user data, which is a list of type, length and value.
fn comment(mut data: &[u8]) -> Option<String> {
    const COMMENT: u8 = 0;
    loop {
        let (&[kind, len], rest) = data.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(len.into())?;
        if kind == COMMENT {
            return Some(text(value));
        }
        data = rest;
    }
}

/// A table while its objects are being added. Each method returns `None` for a malformed object.
pub struct TableBuilder {
    pub table: Table,
    is_dormant: bool,
    /// All of the table's sets, without elements.
    pub declared_sets: BTreeMap<String, Set>,
}

impl TableBuilder {
    /// Returns `None` also for a table that has nothing to say about routed packets.
    pub fn new(family: u8, table: &[u8]) -> Option<Self> {
        const TABLE_HANDLE: u16 = 4;
        let family = match i32::from(family) {
            libc::NFPROTO_IPV4 => Family::Ip,
            libc::NFPROTO_IPV6 => Family::Ip6,
            libc::NFPROTO_INET => Family::Inet,
            _ => return None,
        };
        let name = string(table, TABLE_NAME)
            .filter(|name| !OWN_TABLES.iter().any(|own| name.starts_with(own)))?;
        let handle = handle(table, TABLE_HANDLE).unwrap_or(0);
        Some(TableBuilder {
            table: Table { family, name, handle, chains: BTreeMap::new(), sets: BTreeMap::new() },
            is_dormant: number(table, TABLE_FLAGS).unwrap_or(0) & TABLE_F_DORMANT != 0,
            declared_sets: BTreeMap::new(),
        })
    }

    pub fn add_chain(&mut self, chain: &[u8]) -> Option<()> {
        const CHAIN_HANDLE: u16 = 2;
        let mut new = Chain { handle: handle(chain, CHAIN_HANDLE)?, ..Chain::default() };
        if let Some(hook) = attribute(chain, CHAIN_HOOK).filter(|_| !self.is_dormant) {
            new.hook = Hook::from_number(number(hook, HOOK_NUMBER)?);
            new.priority = number(hook, HOOK_PRIORITY)? as i32;
            new.is_nat = string(chain, CHAIN_TYPE).as_deref() == Some("nat");
            new.drops = number(chain, CHAIN_POLICY) == Some(libc::NF_DROP as u32);
        }
        self.table.chains.insert(string(chain, CHAIN_NAME)?, new);
        Some(())
    }

    pub fn add_set(&mut self, set: &[u8]) -> Option<()> {
        self.declared_sets.insert(string(set, SET_NAME)?, Set::decode(set)?);
        Some(())
    }

    /// The sets and the chains have to come first. A rule without its chain is left out, since a
    /// transaction has come between the dumps, and the table will be read again.
    pub fn add_rule(&mut self, rule: &[u8]) -> Option<()> {
        const RULE_USER_DATA: u16 = 7;
        let mut new = Rule {
            handle: handle(rule, RULE_HANDLE)?,
            comment: attribute(rule, RULE_USER_DATA).and_then(comment),
            ..Rule::default()
        };
        let list = attribute(rule, RULE_EXPRESSIONS).unwrap_or_default();
        let key_len = |name: &str| Some(self.declared_sets.get(name)?.key_len);
        expressions::decode(list, self.table.family == Family::Ip6, key_len, &mut new);
        for statement in &mut new.statements {
            if let Statement::InSet { key, set, .. } | Statement::VerdictMap { key, set } =
                statement
                && self.declared_sets[set.as_str()].has_ranges_in_host_order(key)
            {
                *statement = Statement::Unknown("lookup".into());
            }
        }
        if let Some(set) = new.updated_set.as_ref().and_then(|it| self.declared_sets.get_mut(it)) {
            set.is_opaque = true;
        }
        if let Some(chain) = self.table.chains.get_mut(&string(rule, RULE_CHAIN)?) {
            chain.rules.push(new);
        }
        Some(())
    }
}

/// Builds a rule set of one table from netlink messages: the table's, and then those of its chains,
/// sets, rules and elements. It lets a fuzzer reach the decoder.
#[doc(hidden)]
pub fn decode_messages(bytes: &[u8]) -> Option<Ruleset> {
    let mut messages = messages(bytes);
    let first = messages.next()?;
    let (&[family, ..], table) = first.payload().split_first_chunk::<4>()?;
    let mut builder = TableBuilder::new(family, table)?;
    for message in messages {
        let object = message.payload().get(4..)?;
        let is = |kind| message.message_type() == message_type(kind);
        if is(libc::NFT_MSG_NEWCHAIN) {
            builder.add_chain(object)?;
        } else if is(libc::NFT_MSG_NEWSET) {
            builder.add_set(object)?;
        } else if is(libc::NFT_MSG_NEWRULE) {
            builder.add_rule(object)?;
        } else if let Some(set) = builder.declared_sets.get_mut(&string(object, SET_NAME)?) {
            set.apply(object, is(libc::NFT_MSG_DELSETELEM));
        }
    }
    let table = Table { sets: builder.declared_sets, ..builder.table };
    Some(Ruleset { tables: [((family, table.name.clone()), table)].into() })
}
