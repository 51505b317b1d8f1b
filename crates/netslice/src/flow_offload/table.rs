//! The table of a run's offloaded flows, which all threads share.
//!
//! Its lock is taken to add a flow, to take flows back and to read their counts.

use super::census::Census;
use super::flow::map_key;
use super::layout::{Key, Rule, decision, entry, ring, tally, window};
use super::sweep::Record;
use super::tally::{Fate, Tallies};
use super::{Action, End, Flow};
use crate::sys::bpf::{PerCpuArray, SharedArray, SlotMap};
use crate::sys::netlink::xdp_features;
use hashbrown::HashMap;
use netslice_wire::FlowKey;
use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use zerocopy::transmute;

/// The most flows that a run has in the kernel. Each direction of a connection is one.
pub const MAX_FLOWS: usize = 65_536;

type FlowFilter = Box<dyn Fn(&Flow) -> bool + Send>;

/// The programs that carry out a port's actions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Programs {
    /// A socket filter decides, and a TCX program acts.
    Tcx,
    Xdp,
    /// The harness does it in software.
    Model,
}

/// What one port can do for offloaded flows.
#[derive(Clone, Copy, Debug, Default)]
pub struct PortSupport {
    /// `None` unless the flows that arrive on it can be offloaded.
    pub programs: Option<Programs>,
    /// What to forward by, if the kernel may send on it. See [`Rule::device`].
    pub device: Option<u32>,
    /// Whether its link is up, and its MTU.
    pub link: (bool, usize),
    pub takes_xdp: bool,
}

impl PortSupport {
    pub fn new(programs: Option<Programs>, device: Option<u32>, link: (bool, usize)) -> Self {
        let support = PortSupport { programs, device, link, takes_xdp: false };
        PortSupport { takes_xdp: support.ask_for_xdp(), ..support }
    }

    /// Whether XDP can redirect to the port. On a veth that depends on the peer, and changes unannounced.
    pub(super) fn ask_for_xdp(&self) -> bool {
        let device = self.device.filter(|_| self.programs == Some(Programs::Xdp));
        device.and_then(xdp_features).is_some_and(|features| features.redirect_target)
    }
}

/// The maps that only the kernel's programs need.
pub struct KernelMaps {
    pub slots: SlotMap<Key>,
    pub tallies: PerCpuArray<{ tally::WORDS }>,
    /// By port.
    pub decisions: PerCpuArray<{ decision::WORDS }>,
}

pub(super) struct State {
    /// The slots of the flows that are active.
    pub slots: HashMap<Key, u32>,
    /// By slot. A flow that has ended keeps its slot until its last report.
    pub records: Vec<Record>,
    pub free_slots: Vec<u32>,
    /// The one that has been free for longest is used first, since a late reader may still have its number.
    pub free_windows: VecDeque<u32>,
    pub tallies: Tallies,
    pub ports: Vec<PortSupport>,
    rings: usize,
    /// The flows that a trace or a capture wants to see.
    watched: Option<FlowFilter>,
    is_closed: bool,
}

pub struct Table {
    /// `None` in the harness.
    pub kernel: Option<KernelMaps>,
    pub entries: SharedArray<{ entry::WORDS }>,
    pub rings: SharedArray<{ ring::WORDS }>,
    pub windows: SharedArray<{ window::WORDS }>,
    /// While these differ, something that actions depend on is changing.
    changes_begun: AtomicU64,
    changes_ended: AtomicU64,
    census: Census,
    /// How far this process's monotonic clock is ahead of the one that programs read.
    clock_offset: i64,
    state: Mutex<State>,
}

impl std::fmt::Debug for Table {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("the table of offloaded flows")
    }
}

fn array<const WORDS: usize>(len: usize, is_model: bool) -> io::Result<SharedArray<WORDS>> {
    if is_model { SharedArray::private(len) } else { SharedArray::new(len) }
}

/// In nanoseconds. It is zero outside a time namespace, and in a kernel that has none.
fn time_namespace_offset() -> i64 {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let mut numbers = offsets.split_whitespace().skip(1).map(|it| it.parse().unwrap_or(0));
    numbers.next().unwrap_or(0) * 1_000_000_000 + numbers.next().unwrap_or(0)
}

impl Table {
    pub fn new(ports: usize, is_model: bool) -> io::Result<Arc<Self>> {
        let kernel_maps = || -> io::Result<KernelMaps> {
            Ok(KernelMaps {
                slots: SlotMap::new(MAX_FLOWS as u32)?,
                tallies: PerCpuArray::new(tally::COUNT as u32)?,
                decisions: PerCpuArray::new(ports as u32)?,
            })
        };
        Ok(Arc::new(Table {
            kernel: (!is_model).then(kernel_maps).transpose()?,
            entries: array(MAX_FLOWS, is_model)?,
            rings: array(ring::COUNT, is_model)?,
            windows: array(MAX_FLOWS, is_model)?,
            changes_begun: AtomicU64::new(0),
            changes_ended: AtomicU64::new(0),
            census: Census::new(),
            clock_offset: time_namespace_offset(),
            state: Mutex::new(State {
                // With twice the room, the map never has to grow to get rid of its tombstones.
                slots: HashMap::with_capacity(2 * MAX_FLOWS),
                records: Vec::with_capacity(MAX_FLOWS),
                free_slots: Vec::with_capacity(MAX_FLOWS),
                free_windows: (0..MAX_FLOWS as u32 / 2).collect(),
                tallies: Tallies::new(ports),
                ports: vec![PortSupport::default(); ports],
                rings: 1,
                watched: None,
                is_closed: false,
            }),
        }))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn entry(&self, slot: u32) -> &[AtomicU64; entry::WORDS] {
        &self.entries.elements()[slot as usize]
    }

    /// Reserves `count` [`ring`]s, and returns the index of the first.
    pub fn add_rings(&self, count: usize) -> io::Result<u32> {
        let rings = &mut self.state().rings;
        if *rings + count > ring::COUNT {
            return Err(io::Error::other(format!("there are over {} RX queues", ring::COUNT - 1)));
        }
        *rings += count;
        Ok((*rings - count) as u32)
    }

    pub fn set_port(&self, port: usize, support: PortSupport) {
        self.state().ports[port] = support;
    }

    /// Takes back the flows that leave by `port`, if its link has changed.
    pub fn follow_link(&self, port: usize, link: (bool, usize)) {
        let mut state = self.state();
        if std::mem::replace(&mut state.ports[port].link, link) != link {
            self.end_all(&mut state, |record| record.out_port == Some(port));
        }
    }

    /// Read this before anything that an action is made from, and give it to [`add`](Self::add).
    #[inline]
    pub fn version(&self) -> u64 {
        self.changes_ended.load(Acquire)
    }

    pub fn has(&self, flow: &Flow) -> bool {
        let state = self.state();
        let slot = state.slots.get(&flow.map_key());
        slot.is_some_and(|&slot| state.records[slot as usize].is_for(flow))
    }

    /// Adds a flow, in the place of one with the same key, and returns its slot. `out_port` is where
    /// its action's output leads.
    pub fn add(
        &self,
        flow: Flow,
        action: Action,
        out_port: Option<usize>,
        version: u64,
    ) -> Option<u32> {
        let mut state = self.state();
        let key = flow.map_key();
        if let Some(&slot) = state.slots.get(&key) {
            let old = &state.records[slot as usize];
            if old.flow == flow && old.action == action {
                return None;
            }
            self.end(&mut state, slot, End::TakenBack);
        }
        if state.is_closed || self.changes_begun.load(SeqCst) != version {
            return None;
        }
        let record = Record::new(flow, action, out_port);
        if state.watched.as_ref().is_some_and(|is_watched| record.shows_as(is_watched)) {
            return None;
        }
        let rule = state.rule_for(&record)?;
        let slot = state.take_slot(record)?;
        self.write_entry(slot, rule);
        if self.kernel.as_ref().is_some_and(|maps| maps.slots.insert(&key, slot).is_err()) {
            state.free_slots.push(slot);
            return None;
        }
        state.slots.insert(key, slot);
        self.census.add(&state.records[slot as usize]);
        std::sync::atomic::fence(SeqCst);
        Some(slot)
    }

    fn write_entry(&self, slot: u32, rule: Rule) {
        let words = self.entry(slot);
        let values: [u64; entry::WORDS - entry::RULE] = transmute!(rule);
        for (word, value) in words[entry::RULE..].iter().zip(values) {
            word.store(value, Relaxed);
        }
        words[entry::PACKETS].store(0, Relaxed);
        words[entry::BYTES].store(0, Relaxed);
        // Earlier packets may be anywhere in the ring. Once the next one is through, so are they.
        words[entry::AWAITED_RING].store(entry::NEXT_PACKET, Relaxed);
        words[entry::IS_ACTIVE].store(1, Release);
        self.renew_lease();
    }

    pub(super) fn renew_lease(&self) {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        let nanos = now.tv_sec * 1_000_000_000 + now.tv_nsec - self.clock_offset;
        self.rings.elements()[0][ring::LEASE_END].store(nanos as u64 + ring::LEASE_NANOS, Relaxed);
    }

    /// Ends an active flow. Its key stays in the kernel's map until the next sweep.
    pub(super) fn end(&self, state: &mut State, slot: u32, end: End) {
        self.entry(slot)[entry::IS_ACTIVE].store(0, SeqCst);
        let record = &mut state.records[slot as usize];
        record.end = Some(end);
        self.census.remove(record);
        state.slots.remove(&record.flow.map_key());
    }

    pub(super) fn end_all(&self, state: &mut State, mut is_chosen: impl FnMut(&Record) -> bool) {
        if state.slots.is_empty() {
            return;
        }
        let State { slots, records, .. } = state;
        slots.retain(|_, &mut slot| {
            let record = &mut records[slot as usize];
            if is_chosen(record) {
                self.entry(slot)[entry::IS_ACTIVE].store(0, SeqCst);
                record.end = Some(End::TakenBack);
                self.census.remove(record);
            }
            record.end.is_none()
        });
    }

    pub fn take_back(&self, port: usize, key: FlowKey) -> bool {
        if !self.census.may_have(key.source()) {
            return false;
        }
        let mut state = self.state();
        let slot = state.slots.get(&map_key(port, key)).copied();
        slot.inspect(|&slot| self.end(&mut state, slot, End::TakenBack)).is_some()
    }

    /// Keeps the flows that `is_watched` picks with the stages, until the next call.
    pub fn watch(&self, is_watched: Option<FlowFilter>) {
        let mut state = self.state();
        if let Some(is_watched) = &is_watched {
            self.end_all(&mut state, |record| record.shows_as(is_watched));
        }
        state.watched = is_watched;
    }

    /// Takes all flows back, for good.
    pub fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        self.end_all(&mut state, |_| true);
    }
}

impl State {
    /// The rule that carries out an action, if the ports can do that.
    fn rule_for(&mut self, record: &Record) -> Option<Rule> {
        let port = record.flow.port();
        let programs = self.ports.get(port)?.programs?;
        let mut rule = record.action.rule(&record.flow)?;
        let fate = match record.action {
            Action::Drop(reason) => Fate::Dropped(reason),
            Action::Host => Fate::Host,
            Action::Forward(_) => {
                let out_port = record.out_port?;
                let PortSupport { device, link: (is_up, mtu), takes_xdp, .. } =
                    self.ports[out_port];
                if !is_up || (programs == Programs::Xdp && !takes_xdp) {
                    return None;
                }
                rule.device = device?;
                rule.mtu = rule.mtu.min(mtu.try_into().unwrap_or(u16::MAX));
                Fate::Sent(out_port)
            }
        };
        rule.tally = self.tallies.index_of(port, fate)?;
        Some(rule)
    }

    fn take_slot(&mut self, record: Record) -> Option<u32> {
        if let Some(slot) = self.free_slots.pop() {
            self.records[slot as usize] = record;
            return Some(slot);
        }
        let slot = self.records.len();
        (slot < MAX_FLOWS).then(|| self.records.push(record))?;
        Some(slot as u32)
    }
}

/// All offloaded flows of a run, for taking them back from any thread.
#[derive(Clone, Debug)]
pub struct OffloadedFlows(pub(crate) Arc<Table>);

impl OffloadedFlows {
    /// Takes back the flow with this 5-tuple that arrives on `port`, and returns whether there was one.
    pub fn take_back(&self, port: usize, key: FlowKey) -> bool {
        self.0.take_back(port, key)
    }

    /// Returns false, without a lock, only if no flow comes from `end` or is sent to it.
    #[doc(hidden)]
    pub fn may_have_end(&self, end: std::net::SocketAddr) -> bool {
        self.0.census.may_have(end)
    }

    /// The same for the MAC addresses that flows arrive with.
    #[doc(hidden)]
    pub fn may_have_station(&self, station: netslice_wire::Mac) -> bool {
        self.0.census.may_have(station)
    }

    /// Changes something that actions were made from, such as a [`Table`](crate::Table) of rules.
    ///
    /// The flows that `is_touched` picks are taken back before `apply` runs. No stage can offload a flow
    /// by what it has read before `apply` has ended.
    pub fn change<T>(
        &self,
        mut is_touched: impl FnMut(&Flow, &Action) -> bool,
        apply: impl FnOnce() -> T,
    ) -> T {
        let table = &self.0;
        table.changes_begun.fetch_add(1, SeqCst);
        table.end_all(&mut table.state(), |record| is_touched(&record.flow, &record.action));
        let outcome = apply();
        table.changes_ended.fetch_add(1, Release);
        outcome
    }

    /// Like [`change`](Self::change), for a change that has been made already.
    pub fn take_back_if(&self, is_touched: impl FnMut(&Flow, &Action) -> bool) {
        self.change(is_touched, || ());
    }
}
