//! Keeping the classifier's tables current, wherever they are looked up.
//!
//! With BPF privilege the tables are one LPM trie, which the XDP or TCX program and the socket
//! filters share. It is updated in place, which resets no link and needs no privilege. Without BPF
//! privilege, a classic socket filter lists the entries. If there are too many, that filter lets
//! everything through to a [`Recheck`].

use super::extended::{self, Target};
use super::flows::{PortFlows, Site};
use super::program::{Program, Verdict};
use super::tables::{TableId, Tables};
use super::{Host, classic};
use crate::base::error::OrExplain;
use crate::port::intake::{Intake, Scope};
use crate::port::networks::Subscriber;
use crate::sys::bpf::{self, PrefixKey, PrefixMap};
use crate::sys::netlink::Link;
use crate::sys::packet::Socket;
use crate::{Frame, Result, Table, TableReader};
use netslice_wire::Prefix;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A classic filter compares with its entries one by one, so more would be slower than a recheck.
const MAX_LISTED: usize = 128;
/// Memory is taken only for the entries that exist.
const MAP_ENTRIES: u32 = 1 << 20;

/// The state that a [`Recheck`] reads.
#[derive(Debug, Default)]
struct Published {
    tables: Tables,
    checks_all: bool,
}

/// Decides in user space about the frames that a socket filter could not.
///
/// Those are all frames if the tables did not fit. With a user's expression they are the tagged
/// ones, since a socket filter sees a frame without its outer VLAN tag.
pub struct Recheck {
    program: Program,
    published: TableReader<Published>,
    checks_tagged: bool,
}

impl Recheck {
    #[inline]
    pub fn wants(&mut self, frame: &Frame, was_tagged: bool) -> bool {
        let published = self.published.current();
        let is_undecided = published.checks_all || (was_tagged && self.checks_tagged);
        if !is_undecided {
            return true;
        }
        let len = frame.len() as u32 + frame.record().missing;
        let lookup = |id, address| published.tables.lookup(id, address);
        self.program.run_with(frame, len, lookup) != Verdict::Host
    }
}

/// A classifier's program and tables, with every place that holds a copy of the tables.
#[derive(Debug)]
pub struct Lookups {
    pub intake: Intake,
    pub program: Program,
    published: Table<Published>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    host: Host,
    device: Link,
    tables: Tables,
    map: Option<Arc<PrefixMap>>,
    /// The sockets whose filters list the entries.
    classic: Vec<Arc<Socket>>,
    /// Whether the tables have outgrown a classic filter. This stays set, since unchecked frames
    /// may still be in a ring.
    checks_all: bool,
}

impl Lookups {
    pub fn new(intake: &Intake, program: Program, device: &Link, host: &Host) -> Arc<Self> {
        let lookups = Arc::new(Lookups {
            intake: intake.clone(),
            program,
            published: Table::new(Published::default()),
            state: Mutex::default(),
        });
        // Subscribing comes before the sets are read, so that no change is missed.
        let mut state = lookups.state();
        for networks in intake.networks() {
            networks.subscribe(Arc::<Self>::downgrade(&lookups));
        }
        state.host = host.clone();
        state.device = device.clone();
        state.tables = Tables::new(intake, host, device);
        drop(state);
        lookups
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The BPF map, which the first call creates.
    pub fn map(&self) -> io::Result<Arc<PrefixMap>> {
        let mut state = self.state();
        if let Some(map) = &state.map {
            return Ok(Arc::clone(map));
        }
        let map = Arc::new(PrefixMap::new(MAP_ENTRIES)?);
        update_map(&map, &Tables::default(), &state.tables)?;
        state.map = Some(Arc::clone(&map));
        Ok(map)
    }

    /// Filters `socket` from now on. Its reader must apply the recheck, if there is one. With `flows`
    /// the filter has their code, or this fails.
    pub fn filter(
        &self,
        socket: Arc<Socket>,
        flows: Option<(&PortFlows, Site)>,
    ) -> io::Result<Option<Recheck>> {
        let wants_map = self.program.has_lookups() && self.intake.scope != Scope::Copies;
        let is_exact = match flows {
            Some(_) => self.filter_by_map(&socket, flows).map(|()| true)?,
            None => wants_map && self.filter_by_map(&socket, None).is_ok(),
        };
        if !is_exact {
            let mut state = self.state();
            state.classic.push(socket);
            self.write_classic_filters(&mut state)?;
        }
        let checks_tagged = self.intake.has_filters();
        let may_overflow = !is_exact && self.program.has_lookups();
        Ok((checks_tagged || may_overflow).then(|| Recheck {
            program: self.program.clone(),
            published: self.published.reader(),
            checks_tagged,
        }))
    }

    fn filter_by_map(&self, socket: &Socket, flows: Option<(&PortFlows, Site)>) -> io::Result<()> {
        let map = self.map()?;
        let target = Target::Socket { intake: &self.intake };
        let program =
            bpf::load_socket_filter(&extended::lower(&self.program, &map, &target, flows))?;
        socket.set_program(&program)?;
        self.publish(&self.state());
        Ok(())
    }

    fn publish(&self, state: &State) {
        let is_read = state.checks_all || self.intake.has_filters();
        if is_read {
            let tables = state.tables.clone();
            self.published.publish(Published { tables, checks_all: state.checks_all });
        }
    }

    fn write_classic_filters(&self, state: &mut State) -> io::Result<()> {
        self.publish(state);
        if state.classic.is_empty() {
            return Ok(());
        }
        let set_all = |state: &State, program: &Program| {
            let filter = classic::lower(program, &self.intake);
            state.classic.iter().try_for_each(|socket| socket.set_filter(&filter))
        };
        if !state.checks_all && state.tables.entries.len() <= MAX_LISTED {
            let listed = set_all(state, &classic::list_entries(&self.program, &state.tables));
            if listed.is_ok() || !self.program.has_lookups() {
                return listed;
            }
        }
        state.checks_all = true;
        self.publish(state);
        set_all(state, &Program::giving(Verdict::Both))
    }

    /// Updates the tables for the host's current addresses.
    pub fn follow(&self, host: &Host, device: &Link) -> Result<()> {
        let mut state = self.state();
        if device.index == state.device.index {
            state.device = device.clone();
        }
        state.host = host.clone();
        self.refresh(&mut state)
    }

    fn refresh(&self, state: &mut State) -> Result<()> {
        let tables = Tables::new(&self.intake, &state.host, &state.device);
        if tables == state.tables {
            return Ok(());
        }
        let action = "update the classifier's addresses";
        if let Some(map) = &state.map {
            update_map(map, &state.tables, &tables).or_explain(&state.device.name, action)?;
        }
        state.tables = tables;
        self.write_classic_filters(state).or_explain(&state.device.name, action)
    }
}

impl Subscriber for Lookups {
    fn networks_changed(&self) -> Result<()> {
        self.refresh(&mut self.state())
    }
}

/// Adds before it removes, so that an address which both cover always matches.
fn update_map(map: &PrefixMap, old: &Tables, new: &Tables) -> io::Result<()> {
    if new.entries.len() > MAP_ENTRIES as usize / 2 {
        let limit = MAP_ENTRIES / 2;
        return Err(io::Error::other(format!("there are more than {limit} of them")));
    }
    for (entry @ &(id, prefix), value) in &new.entries {
        if old.entries.get(entry) != Some(value) {
            map.insert(&key(id, prefix), *value)?;
        }
    }
    for entry @ &(id, prefix) in old.entries.keys() {
        if !new.entries.contains_key(entry) {
            map.remove(&key(id, prefix))?;
        }
    }
    Ok(())
}

fn key(id: TableId, prefix: Prefix) -> PrefixKey {
    let address = match prefix.network() {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    };
    PrefixKey {
        bits: PrefixKey::TABLE_BITS + u32::from(prefix.bits()),
        table: extended::table_word(id, prefix.network().is_ipv6()),
        address: address.to_be_bytes(),
    }
}
