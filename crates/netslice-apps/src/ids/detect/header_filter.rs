//! Tests the headers of rules without a cache miss on the rules themselves.
//!
//! Nearly all rules use the same few address sets, such as `$HOME_NET`. A flow is looked up in those once.

use crate::common::app_layer::App;
use crate::ids::rules::{AddressSet, Rule};
use hashbrown::HashMap;
use netslice::wire::{FlowKey, protocol};
use std::cmp::Reverse;

/// A bit for each of the [`CommonSets`].
pub type SetBits = u8;

/// The address sets that the most rules use.
pub struct CommonSets(Vec<AddressSet>);

impl CommonSets {
    pub fn of<'a>(rules: impl Iterator<Item = &'a Rule>) -> Self {
        let mut counts = HashMap::<AddressSet, usize>::new();
        for set in rules.filter_map(|rule| rule.header.addresses()).flatten() {
            *counts.entry(set).or_default() += 1;
        }
        let mut sets: Vec<_> = counts.into_iter().map(|(set, uses)| (Reverse(uses), set)).collect();
        sets.sort_unstable();
        CommonSets(sets.into_iter().take(SetBits::BITS as usize).map(|it| it.1).collect())
    }

    /// The sets that have the source of `key`, and those that have its destination.
    pub fn containing(&self, key: &FlowKey) -> [SetBits; 2] {
        [key.source().ip(), key.destination().ip()].map(|address| {
            let sets = self.0.iter().rev();
            sets.fold(0, |bits, set| bits << 1 | SetBits::from(set.contains(address)))
        })
    }

    /// Zero for a set that is not common.
    fn bit_of(&self, set: &AddressSet) -> SetBits {
        self.0.iter().position(|common| common == set).map_or(0, |index| 1 << index)
    }
}

/// What the filters test of one direction of a flow. Each pair is for the source and the destination.
#[derive(Clone, Copy)]
pub struct FlowHeader {
    pub ports: [u16; 2],
    pub sets: [SetBits; 2],
    pub protocol: u8,
    pub to_client: bool,
}

/// The parts of a rule's header that are quick to test.
#[derive(Clone, Copy)]
pub struct HeaderFilter {
    /// The lowest and the highest source port, and the same for the destination.
    ports: [[u16; 2]; 2],
    sets: [SetBits; 2],
    protocol: Option<u8>,
    app: Option<App>,
    to_client: Option<bool>,
    /// Whether these are all of the header.
    is_whole: bool,
}

impl HeaderFilter {
    pub fn of(rule: &Rule, common: &CommonSets) -> Self {
        let header = &rule.header;
        let sets = header.addresses().map_or([0; 2], |sets| sets.map(|set| common.bit_of(&set)));
        HeaderFilter {
            ports: header.port_bounds(),
            sets,
            protocol: header.protocol,
            app: header.app,
            to_client: rule.to_client,
            is_whole: !sets.contains(&0) && !header.has_port_gaps(),
        }
    }

    /// Whether the rule is for `app`, or for any protocol.
    #[inline(always)]
    pub fn allows(&self, app: App) -> bool {
        self.app.is_none_or(|own| own == app)
    }

    /// Whether the header matches, or `None` if only the rule itself can tell.
    #[inline(always)]
    pub fn decide(&self, flow: &FlowHeader) -> Option<bool> {
        let has_end = |end: usize| {
            let [lowest, highest] = self.ports[end];
            (lowest..=highest).contains(&flow.ports[end]) && self.sets[end] & !flow.sets[end] == 0
        };
        if !has_end(1) || !has_end(0) || self.to_client == Some(!flow.to_client) {
            return Some(false);
        }
        let has_ports = matches!(flow.protocol, protocol::TCP | protocol::UDP);
        (self.is_whole && has_ports).then(|| self.protocol.is_none_or(|own| own == flow.protocol))
    }
}
