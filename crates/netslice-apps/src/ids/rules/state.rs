//! Parses the keywords that test and change what is known of a flow or a host.

use super::text::{Parsed, bounds, integer, negation};
use super::{Bounds, Operator, Rule};
use crate::common::app_layer::App;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum BitChange {
    Set,
    Unset,
    Toggle,
}

/// Whose bit it is, in terms of the packet.
#[derive(Clone, Copy)]
pub enum Hosts {
    Source,
    Destination,
    Pair,
}

#[derive(Clone, Copy)]
pub struct HostBit {
    pub name: u64,
    pub hosts: Hosts,
    pub lifetime: Duration,
}

#[derive(Clone, Copy)]
pub enum Operand {
    Is(u32),
    /// The name of another `flowint`.
    Variable(u64),
}

/// Whose stream `stream_size` measures.
#[derive(Clone, Copy)]
pub enum Side {
    Client,
    Server,
    Both,
    Either,
}

/// Names are [hashed](name_of).
#[derive(Clone)]
pub enum FlowTest {
    /// Holds if any of these flowbits or integers is set, or with `false` if any is not.
    IsSet(bool, Vec<u64>),
    Integer {
        name: u64,
        operator: Operator,
        negated: bool,
        value: Operand,
    },
    HostBit(bool, HostBit),
    StreamSize(Side, Bounds),
    App {
        app: App,
        negated: bool,
    },
}

#[derive(Clone, Copy)]
pub enum Change {
    Bit(BitChange, u64),
    HostBit(BitChange, HostBit),
    Assign(u64, Operand),
    Add(u64, Operand),
    Subtract(u64, Operand),
}

impl FlowTest {
    pub fn names(&self) -> impl Iterator<Item = u64> {
        let (list, one): (&[u64], _) = match self {
            FlowTest::IsSet(_, names) => (names, None),
            FlowTest::Integer { name, .. } | FlowTest::HostBit(_, HostBit { name, .. }) => {
                (&[], Some(*name))
            }
            FlowTest::StreamSize(..) | FlowTest::App { .. } => (&[], None),
        };
        list.iter().copied().chain(one)
    }

    /// Whether it holds while nothing is set.
    pub fn wants_absence(&self) -> bool {
        matches!(self, FlowTest::IsSet(false, _) | FlowTest::HostBit(false, _))
    }
}

impl Change {
    pub fn name(&self) -> u64 {
        match *self {
            Change::HostBit(_, HostBit { name, .. })
            | Change::Bit(_, name)
            | Change::Assign(name, _)
            | Change::Add(name, _)
            | Change::Subtract(name, _) => name,
        }
    }

    pub fn may_set(&self) -> bool {
        !matches!(self, Change::Bit(BitChange::Unset, _) | Change::HostBit(BitChange::Unset, _))
    }
}

/// Hashes the name of something that `keyword` keeps. The hash is the same in every rule set, so that
/// the state outlasts a reload.
fn name_of(keyword: &str, name: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((keyword, name.trim()))
}

fn bit_change(verb: &str) -> Option<BitChange> {
    match verb {
        "set" => Some(BitChange::Set),
        "unset" => Some(BitChange::Unset),
        "toggle" => Some(BitChange::Toggle),
        _ => None,
    }
}

fn unsupported<T>(parts: &[&str]) -> Parsed<T> {
    Err(format!("`{}` is not supported", parts.join(",")))
}

fn flowbits(parts: &[&str], rule: &mut Rule) -> Parsed<()> {
    let verb = parts[0].to_lowercase();
    let is_name = |name: &str| !name.trim().is_empty() && !name.contains(['&', '|']);
    let hash = |name| name_of("flowbits", name);
    match (verb.as_str(), bit_change(&verb), &parts[1..]) {
        ("noalert", _, []) => rule.is_silent = true,
        ("isset" | "isnotset", _, [names]) if names.split('|').all(is_name) => {
            let names = names.split('|').map(hash).collect();
            rule.flow_tests.push(FlowTest::IsSet(verb == "isset", names));
        }
        (_, Some(change), [name]) if is_name(name) => {
            rule.changes.push(Change::Bit(change, hash(name)))
        }
        _ => return unsupported(parts),
    }
    Ok(())
}

/// Parses `xbits` and `hostbits`, whose bits last for `seconds` unless the rule says otherwise.
fn host_bits(parts: &[&str], seconds: u64, rule: &mut Rule) -> Parsed<()> {
    let verb = parts[0].to_lowercase();
    let [_, name, options @ ..] = parts else {
        rule.is_silent = true;
        return if verb == "noalert" { Ok(()) } else { unsupported(parts) };
    };
    let lifetime = Duration::from_secs(seconds);
    let mut bit = HostBit { name: name_of("xbits", name), hosts: Hosts::Source, lifetime };
    for option in options {
        match option.to_lowercase().split_whitespace().collect::<Vec<_>>()[..] {
            ["track", "ip_src"] | ["src"] => bit.hosts = Hosts::Source,
            ["track", "ip_dst"] | ["dst"] => bit.hosts = Hosts::Destination,
            ["track", "ip_pair"] => bit.hosts = Hosts::Pair,
            ["expire", seconds] => {
                bit.lifetime = Duration::from_secs(integer::<u32>(seconds)?.into());
            }
            _ => return unsupported(&[option]),
        }
    }
    match (verb.as_str(), bit_change(&verb)) {
        ("isset" | "isnotset", _) => rule.flow_tests.push(FlowTest::HostBit(verb == "isset", bit)),
        (_, Some(change)) => rule.changes.push(Change::HostBit(change, bit)),
        _ => return unsupported(parts),
    }
    Ok(())
}

fn flowint(parts: &[&str], rule: &mut Rule) -> Parsed<()> {
    let name = name_of("flowint", parts[0]);
    let (sign, value) = match parts[1..] {
        [verb @ ("isset" | "notset" | "isnotset")] => {
            rule.flow_tests.push(FlowTest::IsSet(verb == "isset", vec![name]));
            return Ok(());
        }
        [sign, value] if value.starts_with(|it: char| it.is_ascii_digit()) => {
            (sign, Operand::Is(integer(value)?))
        }
        [sign, other] => (sign, Operand::Variable(name_of("flowint", other))),
        _ => return unsupported(parts),
    };
    match sign {
        "=" => rule.changes.push(Change::Assign(name, value)),
        "+" => rule.changes.push(Change::Add(name, value)),
        "-" => rule.changes.push(Change::Subtract(name, value)),
        _ => {
            let (negated, operator) = super::bytes::operator(sign)?;
            rule.flow_tests.push(FlowTest::Integer { name, operator, negated, value });
        }
    }
    Ok(())
}

fn stream_size(parts: &[&str]) -> Parsed<FlowTest> {
    let [side, sign, size] = parts else { return Err("write it like server,>,100".into()) };
    let side = match side.to_lowercase().as_str() {
        "client" => Side::Client,
        "server" => Side::Server,
        "both" => Side::Both,
        "either" => Side::Either,
        _ => return unsupported(&[side]),
    };
    Ok(FlowTest::StreamSize(side, bounds(&format!("{sign}{size}"))?))
}

fn app_layer_protocol(value: &str) -> Parsed<FlowTest> {
    let (negated, name) = negation(value);
    let app = App::named(name).ok_or_else(|| format!("`{name}` is not recognised"))?;
    Ok(FlowTest::App { app, negated })
}

/// Adds an option to `rule`. Returns `None` if the keyword is of another kind.
pub fn parse(keyword: &str, value: &str, rule: &mut Rule) -> Option<Parsed<()>> {
    let parts: Vec<_> = value.split(',').map(str::trim).collect();
    Some(match keyword {
        "flowbits" => flowbits(&parts, rule),
        "xbits" => host_bits(&parts, 30, rule),
        "hostbits" => host_bits(&parts, 300, rule),
        "flowint" => flowint(&parts, rule),
        "stream_size" => stream_size(&parts).map(|test| rule.flow_tests.push(test)),
        "app-layer-protocol" => app_layer_protocol(value).map(|test| rule.flow_tests.push(test)),
        _ => return None,
    })
}
