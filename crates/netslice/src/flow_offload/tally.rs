//! The kernel's part of the account.

use super::layout::tally;
use super::table::Table;
use crate::{Account, PortCounts};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// By this port.
    Sent(usize),
    Dropped(&'static str),
    Host,
    /// The packet had to follow its flow into a ring that was overflowing.
    Missed,
}

/// What each of the kernel's tallies counts.
pub struct Tallies {
    /// The port that the packets came by, and their fate. Tally *n* has what port *n* has missed.
    meanings: Vec<(usize, Fate)>,
    /// The counts, where no kernel keeps them.
    pub modelled: Vec<[u64; tally::WORDS]>,
}

impl Tallies {
    pub fn new(ports: usize) -> Self {
        let mut meanings = Vec::with_capacity(tally::COUNT);
        meanings.extend((0..ports).map(|port| (port, Fate::Missed)));
        Tallies { meanings, modelled: vec![[0; tally::WORDS]; tally::COUNT] }
    }

    /// Returns `None` if all tallies have other meanings.
    pub fn index_of(&mut self, port: usize, fate: Fate) -> Option<u16> {
        let known = self.meanings.iter().position(|&meaning| meaning == (port, fate));
        let index = known.unwrap_or(self.meanings.len());
        if known.is_none() && index < tally::COUNT {
            self.meanings.push((port, fate));
        }
        (index < tally::COUNT).then_some(index as u16)
    }
}

impl Table {
    /// All that the kernel has done, in total and by port.
    pub fn account(&self) -> (Account, Vec<PortCounts>) {
        let state = self.state();
        let meanings = state.tallies.meanings.clone();
        let modelled = state.tallies.modelled[..meanings.len()].to_vec();
        let mut ports = vec![PortCounts::default(); state.ports.len()];
        let mut account = Account::default();
        account.offloaded.flows = state.slots.len() as u64;
        drop(state);

        let counts = match &self.kernel {
            Some(maps) => maps.tallies.sums(meanings.len() as u32).unwrap_or_default(),
            None => modelled,
        };
        for ((port, fate), counts) in meanings.into_iter().zip(counts) {
            let packets = counts[tally::PACKETS];
            match fate {
                _ if packets == 0 => continue,
                Fate::Missed => {
                    account.missed += packets;
                    ports[port].missed += packets;
                    continue;
                }
                Fate::Sent(out_port) => {
                    account.sent += packets;
                    account.offloaded.forwarded += packets;
                    ports[out_port].sent += packets;
                    ports[out_port].sent_bytes += counts[tally::SENT_BYTES];
                }
                Fate::Dropped(reason) => {
                    *account.dropped.entry(reason.into()).or_default() += packets;
                    account.offloaded.dropped += packets;
                }
                Fate::Host => {
                    account.consumed += packets;
                    account.offloaded.to_host += packets;
                }
            }
            account.received += packets;
            ports[port].received += packets;
            ports[port].received_bytes += counts[tally::RECEIVED_BYTES];
        }
        (account, ports)
    }
}
