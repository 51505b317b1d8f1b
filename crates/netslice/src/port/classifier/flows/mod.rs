//! The parts of our programs that carry out the actions of [offloaded flows](crate::flow_offload).
//!
//! They run after the classifier has found a frame to be ours. Each part either ends the program, or
//! runs off its own end into the classifier's code that gives us the frame.
//!
//! | Port | Decides | Acts |
//! |---|---|---|
//! | `xdp:` | the XDP program | the same |
//! | `packet:` | the socket filter, since the socket gets a frame before TCX does | the TCX program |
//!
//! Headers are copied to the stack with helpers. That works alike in all three kinds of program, and
//! without `CAP_PERFMON`. `flow_offload/model.rs` does the same in software.

mod assembler;
mod checks;
mod find;
mod rewrite;

use super::ebpf::*;
use crate::flow_offload::Table;
use crate::flow_offload::layout::{Rule, decision, entry, ring, tally, verdict};
use crate::sys::bpf::{Instruction, SocketMap};
use assembler::Operand::{Constant, Register};
use assembler::Operation::Add;
use assembler::Test::{Above, Below, Equal, NotEqual};
use assembler::{Assembler, Label, Place};
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// The pointer to the flow's entry.
const ENTRY: u8 = 7;
/// The length of the transport header and its payload.
const SEGMENT_LEN: u8 = 8;
/// A register that calls keep, for whatever needs one.
const KEPT: u8 = 9;

// The stack, below what the classifier uses.
const fn local(offset: i16, len: u8) -> Place {
    Place::new(STACK, offset, len)
}
const KEY: Place = local(-168, 4);
/// The transport header, up to the start of TCP's options.
const TRANSPORT: Place = local(-192, 4);
const IP: Place = local(-232, 4);
/// It ends where the IP header starts.
const ETHERNET: Place = IP.part(-14, 2);
/// The key of a lookup in an array.
const INDEX: Place = local(-256, 4);
const SLOT: Place = local(-264, 8);
const FRAME_LEN: Place = local(-272, 8);
/// The frame's length without its padding.
const UNPADDED_LEN: Place = local(-280, 8);
/// The verdict to pass on if the packet goes to the stage.
const HOW_TO_WAIT: Place = local(-288, 8);
const CHUNK: Place = local(-416, 4);

/// A word of an element of one of the arrays.
const fn word(base: u8, index: usize) -> Place {
    Place::new(base, 8 * index as i16, 8)
}

/// The field of the flow's [`Rule`] at `offset`.
const fn rule(offset: usize, len: u8) -> Place {
    word(ENTRY, entry::RULE).part(offset as i16, len)
}

const VERDICT: Place = rule(offset_of!(Rule, verdict), 1);
const FLAGS: Place = rule(offset_of!(Rule, flags), 1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    V4,
    V6,
}

impl Family {
    fn header_len(self) -> i32 {
        if self == Family::V4 { 20 } else { 40 }
    }

    fn transport_offset(self) -> i32 {
        14 + self.header_len()
    }

    /// The two addresses in the copy of the IP header, and their length.
    fn addresses(self) -> (Place, i16) {
        if self == Family::V4 { (IP.part(12, 4), 8) } else { (IP.part(8, 4), 32) }
    }

    fn protocol(self) -> Place {
        IP.part(if self == Family::V4 { 9 } else { 6 }, 1)
    }

    fn ttl(self) -> Place {
        IP.part(if self == Family::V4 { 8 } else { 7 }, 1)
    }
}

/// One port's share in the run's offloaded flows.
#[derive(Clone, Debug)]
pub struct PortFlows {
    pub table: Arc<Table>,
    pub port: usize,
    /// Whether packets may come from a stack that has left their checksums unfinished.
    pub is_virtual: bool,
}

/// Where the code for flows runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    /// In the filter of the socket that has this [`ring`].
    Socket {
        ring: u32,
    },
    /// In the filter of the socket beside AF_XDP, which sees what the XDP program leaves to the host.
    Companion,
    Tcx,
    /// Queue *n* has the ring `first_ring` + *n*.
    Xdp {
        first_ring: u32,
    },
}

/// The descriptors of a [`Table`]'s maps.
#[derive(Clone, Copy)]
struct Maps<'a> {
    slots: &'a OwnedFd,
    entries: &'a OwnedFd,
    rings: &'a OwnedFd,
    windows: &'a OwnedFd,
    tallies: &'a OwnedFd,
    decisions: &'a OwnedFd,
}

/// Where a packet can go after it has been looked up.
#[derive(Clone, Copy)]
struct Exits {
    /// It belongs to no offloaded flow.
    unknown: Label,
    /// It has to go to the stage, and its flow has to wait for it.
    to_stage: Label,
}

struct Writer<'a> {
    out: Assembler,
    flows: &'a PortFlows,
    maps: Maps<'a>,
    site: Site,
}

impl PortFlows {
    /// Returns no code for a table without kernel maps.
    fn write(&self, site: Site, write: impl FnOnce(&mut Writer<'_>)) -> Vec<Instruction> {
        let Table { kernel, entries, rings, windows, .. } = &*self.table;
        let (Some(kernel), Some(entries), Some(rings), Some(windows)) =
            (kernel, &entries.map, &rings.map, &windows.map)
        else {
            return Vec::new();
        };
        let maps = Maps {
            slots: &kernel.slots.0,
            entries,
            rings,
            windows,
            tallies: &kernel.tallies.0,
            decisions: &kernel.decisions.0,
        };
        let mut writer = Writer { out: Assembler::default(), flows: self, maps, site };
        write(&mut writer);
        writer.out.finish()
    }

    /// The code that comes before the classifier's.
    pub(super) fn prologue(&self, site: Site) -> Vec<Instruction> {
        self.write(site, |writer| match site {
            // Another TCX program may have kept the last packet from ours, whose decision is then stale.
            Site::Socket { .. } | Site::Companion => writer.tell_tcx(Constant(0)),
            Site::Tcx => writer.follow_decision(),
            Site::Xdp { .. } => {}
        })
    }

    /// The code for a frame that a socket filter has found to be ours alone.
    pub(super) fn for_socket(&self, site: Site) -> Vec<Instruction> {
        self.write(site, |writer| writer.decide_for_socket())
    }

    /// The code for any frame that a socket filter accepts.
    pub(super) fn count_offer(&self, site: Site) -> Vec<Instruction> {
        self.write(site, |writer| {
            if let Site::Socket { ring } = site {
                let [done] = writer.out.labels();
                writer.element(writer.maps.rings, Constant(ring as i32), done);
                writer.offer();
                writer.out.place(done);
            }
        })
    }

    /// The code for a frame that the XDP program has found to be ours.
    pub(super) fn for_xdp(&self, first_ring: u32, sockets: &SocketMap) -> Vec<Instruction> {
        self.write(Site::Xdp { first_ring }, |writer| writer.decide_for_xdp(first_ring, sockets))
    }
}

impl Writer<'_> {
    fn is_xdp(&self) -> bool {
        matches!(self.site, Site::Xdp { .. })
    }

    /// Leaves a pointer to an array's element in R0, or goes to `missing`.
    fn element(&mut self, array: &OwnedFd, index: assembler::Operand, missing: Label) {
        self.out.store(INDEX, index);
        self.out.look_up(array, INDEX, missing);
    }

    /// Copies bytes of the frame to the stack, or goes to `too_short`.
    fn read_frame(
        &mut self,
        to: Place,
        offset: assembler::Operand,
        len: assembler::Operand,
        too_short: Label,
    ) {
        self.out.set(R4, len);
        self.out.set(R2, offset);
        self.out.set(R1, Register(CONTEXT));
        self.out.address_of(R3, to);
        self.out.call(if self.is_xdp() { XDP_LOAD_BYTES } else { SKB_LOAD_BYTES });
        self.out.when(R0, NotEqual, Constant(0), too_short);
    }

    /// Counts a frame for the ring that R0 points to.
    fn offer(&mut self) {
        self.out.set(R1, Constant(1));
        self.out.add_atomically(word(R0, ring::OFFERED), R1);
    }

    /// Has the flow wait for all that has been offered to the ring in R0, whose index is in `INDEX`.
    fn await_ring(&mut self) {
        let [for_next, done] = self.out.labels();
        self.out.load(R1, word(R0, ring::OFFERED));
        self.out.store(word(R0, ring::AWAITED), Register(R1));
        self.out.store(word(ENTRY, entry::AWAITED_POSITION), Register(R1));
        self.out.when_at(HOW_TO_WAIT, NotEqual, Constant(verdict::WAIT.into()), for_next);
        self.out.load(R1, INDEX);
        self.out.store(word(ENTRY, entry::AWAITED_RING), Register(R1));
        self.out.goto(done);
        self.out.place(for_next);
        self.out.store(word(ENTRY, entry::AWAITED_RING), Constant(entry::NEXT_PACKET as i32));
        self.out.place(done);
    }

    /// Adds the frame to the tally whose index is in R0.
    fn tally(&mut self) {
        let [is_sent, done] = self.out.labels();
        self.element(self.maps.tallies, Register(R0), done);
        self.out.load(R2, FRAME_LEN);
        self.out.set(R3, Register(R2));
        self.out.load(R1, FLAGS);
        self.out.apply(R1, assembler::Operation::And, Constant(checks::ROUTED));
        self.out.when(R1, Equal, Constant(0), is_sent);
        self.out.load(R3, UNPADDED_LEN);
        self.out.place(is_sent);
        let counts = [
            (tally::PACKETS, Constant(1)),
            (tally::RECEIVED_BYTES, Register(R2)),
            (tally::SENT_BYTES, Register(R3)),
        ];
        for (counter, more) in counts {
            self.out.load(R1, word(R0, counter));
            self.out.apply(R1, Add, more);
            self.out.store(word(R0, counter), Register(R1));
        }
        self.out.place(done);
    }

    /// Counts the packet for its flow and in the account.
    fn count(&mut self) {
        self.out.set(R1, Constant(1));
        self.out.add_atomically(word(ENTRY, entry::PACKETS), R1);
        self.out.load(R1, UNPADDED_LEN);
        self.out.add_atomically(word(ENTRY, entry::BYTES), R1);
        self.out.load(R0, rule(offset_of!(Rule, tally), 2));
        self.tally();
    }

    /// Goes to `to_stage` while an earlier packet of the flow is with the stage.
    ///
    /// A busy flow could then never move while its ring overflows, although moving would end the
    /// overflow. So in that case its packets go to `missed` until the earlier ones are through.
    fn keep_order(&mut self, to_stage: Label, missed: Label) {
        let [is_waiting, is_through] = self.out.labels();
        self.out.when_at(word(ENTRY, entry::AWAITED_RING), Equal, Constant(0), is_through);
        self.element(self.maps.rings, Register(R0), to_stage);
        self.out.load(R1, word(R0, ring::DONE));
        self.out.load(R2, word(ENTRY, entry::AWAITED_POSITION));
        self.out.when(R1, Below, Register(R2), is_waiting);
        self.out.store(word(ENTRY, entry::AWAITED_RING), Constant(0));
        self.out.goto(is_through);
        self.out.place(is_waiting);
        self.out.when_at(word(R0, ring::OVERFLOWS), Equal, Constant(0), to_stage);
        self.out.goto(missed);
        self.out.place(is_through);
    }

    /// Goes to `lapsed` if we have stopped looking after the flows.
    fn check_lease(&mut self, lapsed: Label) {
        self.out.call(COARSE_TIME);
        self.out.set(KEPT, Register(R0));
        self.element(self.maps.rings, Constant(0), lapsed);
        self.out.load(R1, word(R0, ring::LEASE_END));
        self.out.when(KEPT, Above, Register(R1), lapsed);
    }

    /// Finds the packet's flow, and makes all checks. `act` writes the code for a packet that passes.
    fn decide(&mut self, exits: Exits, missed: Label, act: impl Fn(&mut Self, Family)) {
        let [ipv6] = self.out.labels();
        self.read_ethernet(ipv6, exits.unknown);
        for family in [Family::V4, Family::V6] {
            if family == Family::V6 {
                self.out.place(ipv6);
            }
            let [passes] = self.out.labels();
            self.find_flow(family, exits);
            self.check_lease(exits.to_stage);
            self.check_headers(family, exits.to_stage);
            if self.site == Site::Companion {
                self.out.when_at(VERDICT, NotEqual, Constant(verdict::HOST.into()), exits.to_stage);
            } else {
                self.out.when_at(VERDICT, Equal, Constant(verdict::DROP.into()), passes);
                self.keep_order(exits.to_stage, missed);
                self.out.when_at(VERDICT, Equal, Constant(verdict::HOST.into()), passes);
                self.check_forwarding(family, exits.to_stage);
            }
            self.out.place(passes);
            act(self, family);
        }
    }

    /// Leaves a verdict for the TCX program, with the flow's slot and our ring unless it is a constant.
    fn tell_tcx(&mut self, verdict: assembler::Operand) {
        let [done] = self.out.labels();
        self.element(self.maps.decisions, Constant(self.flows.port as i32), done);
        self.out.store(word(R0, decision::VERDICT), verdict);
        if let (Register(_), Site::Socket { ring }) = (verdict, self.site) {
            self.out.load(R1, SLOT);
            self.out.store(word(R0, decision::SLOT), Register(R1));
            self.out.store(word(R0, decision::RING), Constant(ring as i32));
        }
        self.out.place(done);
    }

    fn decide_for_socket(&mut self) {
        let [unknown, to_stage, missed, handled] = self.out.labels();
        self.out.when_at(Place::new(CONTEXT, HAS_VLAN_TAG, 4), NotEqual, Constant(0), unknown);
        self.decide(Exits { unknown, to_stage }, missed, |writer, _| writer.out.goto(handled));

        self.out.place(handled);
        self.count();
        self.out.load(KEPT, VERDICT);
        self.tell_tcx(Register(KEPT));
        self.out.exit_with(0);

        if self.site == Site::Companion {
            self.out.place(to_stage);
        } else {
            self.out.place(missed);
            self.out.set(R0, Constant(self.flows.port as i32));
            self.tally();
            self.tell_tcx(Constant(verdict::DROP.into()));
            self.out.exit_with(0);

            self.out.place(to_stage);
            self.out.load(KEPT, HOW_TO_WAIT);
            self.tell_tcx(Register(KEPT));
        }
        self.out.place(unknown);
    }

    /// Does what the socket filter has decided.
    fn follow_decision(&mut self) {
        let [unknown, drop, forward, to_host] = self.out.labels();
        self.element(self.maps.decisions, Constant(self.flows.port as i32), unknown);
        self.out.load(KEPT, word(R0, decision::VERDICT));
        self.out.when(KEPT, Equal, Constant(0), unknown);
        self.out.store(word(R0, decision::VERDICT), Constant(0));
        self.out.when(KEPT, Equal, Constant(verdict::DROP.into()), drop);
        self.out.when(KEPT, Equal, Constant(verdict::HOST.into()), to_host);
        self.out.load(SEGMENT_LEN, word(R0, decision::RING));
        self.out.load(R0, word(R0, decision::SLOT));
        self.element(self.maps.entries, Register(R0), drop);
        self.out.set(ENTRY, Register(R0));
        self.out.when(KEPT, Equal, Constant(verdict::FORWARD.into()), forward);

        // The packet is in the ring by now. Other CPUs may have put theirs ahead of it, so only a count
        // that is read now is sure to cover it.
        self.out.store(HOW_TO_WAIT, Register(KEPT));
        self.element(self.maps.rings, Register(SEGMENT_LEN), drop);
        self.await_ring();
        self.out.place(drop);
        self.out.exit_with(TCX_DROP);

        self.out.place(to_host);
        self.out.exit_with(TCX_NEXT);

        self.out.place(forward);
        self.forward_by_tcx();
        self.out.place(unknown);
    }

    fn decide_for_xdp(&mut self, first_ring: u32, sockets: &SocketMap) {
        let [unknown, to_stage, missed, drop, to_host, done] = self.out.labels();
        self.decide(Exits { unknown, to_stage }, missed, |writer, family| {
            // The filter of the companion socket counts what goes to the host.
            writer.out.when_at(VERDICT, Equal, Constant(verdict::HOST.into()), to_host);
            writer.count();
            writer.out.when_at(VERDICT, Equal, Constant(verdict::DROP.into()), drop);
            writer.forward(family);
        });

        self.out.place(missed);
        self.out.set(R0, Constant(self.flows.port as i32));
        self.tally();
        self.out.place(drop);
        self.out.exit_with(XDP_DROP);

        self.out.place(to_host);
        self.out.exit_with(XDP_PASS);

        // One CPU at a time serves a queue, so the count is the frame's position.
        for (label, is_awaited) in [(to_stage, true), (unknown, false)] {
            self.out.place(label);
            self.out.load(KEPT, Place::new(CONTEXT, RX_QUEUE, 4));
            self.element(&sockets.0, Register(KEPT), done);
            self.out.apply(KEPT, Add, Constant(first_ring as i32));
            self.element(self.maps.rings, Register(KEPT), done);
            self.offer();
            if is_awaited {
                self.await_ring();
                self.out.goto(done);
            }
        }
        self.out.place(done);
    }
}
