//! What is known of a flow and its hosts, and how rules test and change that.

use super::inspect::Inspection;
use super::transaction::Transactions;
use crate::common::app_layer::App;
use crate::ids::health::Limit;
use crate::ids::log::record::Traffic;
use crate::ids::rules::{Action, BitChange, Change, FlowTest, HostBit, Hosts, Operand, Rule, Side};

/// A flow's list of variables grows by this many entries.
const AT_ONCE: usize = 2;

/// How far a flow has got.
#[derive(Clone, Copy, Default)]
pub struct Phase {
    pub app: Option<App>,
    pub is_established: bool,
}

/// The state that both directions of a flow share. Arrays have the direction to the server first.
#[derive(Default)]
pub struct FlowState {
    /// The flowbits that are set and the values of `flowint`, by the hashes of their names.
    variables: Vec<(u64, u32)>,
    pub phase: Phase,
    /// The protocol that the rules on nothing but the protocol have been told of.
    pub announced: [Option<App>; 2],
    pub transactions: Transactions,
    pub traffic: Traffic,
    /// The bytes of each stream.
    pub sizes: [u64; 2],
    /// Whether all that follows is ciphertext, in which no rule can find anything.
    pub is_encrypted: bool,
    pub has_alerted: bool,
    /// The action for the rest of the flow. Once it is set, the flow is no longer inspected.
    pub action: Option<Action>,
    /// Whether the flow is blocked because a part of it could not be inspected, and not for a match.
    pub is_uninspected: bool,
}

impl FlowState {
    pub fn block_uninspected(&mut self) {
        self.action = Some(Action::Drop);
        self.is_uninspected = true;
    }

    pub fn has_variables(&self) -> bool {
        !self.variables.is_empty()
    }

    /// The bytes that it has taken from the memcap.
    #[inline]
    pub fn memory(&self) -> usize {
        size_of::<(u64, u32)>() * self.variables.capacity() + self.transactions.charged
    }

    pub fn forget_variables(&mut self) {
        self.variables = Vec::new();
    }

    fn variable(&self, name: u64) -> Option<u32> {
        self.variables.iter().find(|it| it.0 == name).map(|it| it.1)
    }

    fn value(&self, operand: Operand) -> u32 {
        match operand {
            Operand::Is(value) => value,
            Operand::Variable(name) => self.variable(name).unwrap_or(0),
        }
    }
}

impl Inspection<'_> {
    /// Tests the conditions that change during a flow.
    #[inline]
    pub fn flow_state_matches(&self, rule: &Rule, phase: Phase) -> bool {
        rule.established.is_none_or(|it| it == phase.is_established)
            && rule.header.app.is_none_or(|it| Some(it) == phase.app)
            && rule.flow_tests.iter().all(|test| self.flow_test_holds(test, phase))
    }

    fn flow_test_holds(&self, test: &FlowTest, phase: Phase) -> bool {
        let state = &*self.state;
        match *test {
            FlowTest::IsSet(wanted, ref names) => {
                names.iter().any(|&name| state.variable(name).is_some() == wanted)
            }
            FlowTest::Integer { name, operator, negated, value } => {
                let holds = |own: u32| operator.holds(own.into(), state.value(value).into());
                state.variable(name).is_some_and(|own| holds(own) != negated)
            }
            FlowTest::HostBit(wanted, bit) => {
                self.update_host_bit(bit, |is_set| is_set).0 == wanted
            }
            FlowTest::StreamSize(side, bounds) => {
                // Suricata counts the SYN too.
                let [client, server] = state.sizes.map(|size| bounds.hold(size as usize + 1));
                let holds = match side {
                    Side::Client => client,
                    Side::Server => server,
                    Side::Both => client && server,
                    Side::Either => client || server,
                };
                holds && self.key.protocol() == netslice::wire::protocol::TCP
            }
            FlowTest::App { app, negated } => phase.app.is_some_and(|own| (own == app) != negated),
        }
    }

    /// Returns whether the bit was set, and whether another was lost to make room for it.
    #[cold]
    fn update_host_bit(&self, bit: HostBit, change: impl FnOnce(bool) -> bool) -> (bool, bool) {
        let [source, destination] = [self.key.source().ip(), self.key.destination().ip()];
        let hosts = match bit.hosts {
            Hosts::Source => [Some(source), None],
            Hosts::Destination => [Some(destination), None],
            Hosts::Pair => [Some(source.min(destination)), Some(source.max(destination))],
        };
        let updated =
            self.shared.host_bits.update((bit.name, hosts), self.time, bit.lifetime, |value| {
                let was_set = *value != 0;
                *value = change(was_set).into();
                was_set
            });
        (updated.result, updated.has_evicted)
    }

    /// Returns false if there was no memory for it.
    pub fn apply_change(&mut self, change: Change) -> bool {
        let state = &*self.state;
        let name = change.name();
        let old = state.variable(name);
        let new = match change {
            Change::Bit(BitChange::Set, _) => Some(1),
            Change::Bit(BitChange::Unset, _) => None,
            Change::Bit(BitChange::Toggle, _) => old.xor(Some(1)),
            Change::Assign(_, value) => Some(state.value(value)),
            Change::Add(_, value) => Some(old.unwrap_or(0).wrapping_add(state.value(value))),
            Change::Subtract(_, value) => old.map(|old| old.wrapping_sub(state.value(value))),
            Change::HostBit(change, bit) => {
                // Unsetting it first gives it a new lifetime.
                let (was_set, _) = self.update_host_bit(bit, |_| false);
                let is_set = change == BitChange::Set || (change == BitChange::Toggle && !was_set);
                if self.update_host_bit(bit, |_| is_set).1 {
                    self.shared.count(Limit::Thresholds, self.cx);
                }
                return true;
            }
        };
        let variables = &mut self.state.variables;
        variables.retain(|it| it.0 != name);
        let Some(value) = new else { return true };
        if variables.len() == variables.capacity() {
            if !self.shared.memory.take(AT_ONCE * size_of::<(u64, u32)>()) {
                return false;
            }
            variables.reserve_exact(AT_ONCE);
        }
        variables.push((name, value));
        true
    }
}
