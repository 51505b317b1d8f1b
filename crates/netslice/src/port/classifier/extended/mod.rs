//! The classifier as an XDP, TCX or socket program: a translation into eBPF (RFC 9669).

mod extras;

pub use extras::{Extras, STAMP_CHECK, STAMP_LEN};

use super::ebpf::*;
use super::flows::{PortFlows, Site};
use super::program::{Op, Program, Verdict, code};
use super::tables::{TableId, value};
use super::{FROM_US, TO_HOST};
use crate::port::Intake;
use crate::sys::bpf::{Counter, Hook, Instruction, PrefixKey, PrefixMap, SocketMap};
use std::os::fd::{AsRawFd, OwnedFd};

/// The verifier follows packet offsets up to 64 KiB.
const MAX_OFFSET: i32 = 0xfff0;
/// The stack offset at which helpers store loaded bytes, below the 16 scratch words.
const LOADED: i16 = -72;
/// The stack offset of the [`PrefixKey`] of a lookup.
const KEY: i16 = LOADED - size_of::<PrefixKey>() as i16;

/// How the program reads a packet: through its data pointer, or with a `load_bytes` helper.
#[derive(Clone, Copy)]
pub enum Access {
    Direct,
    Helper,
}

/// What to do with a frame that is ours.
#[derive(Debug)]
pub enum Take {
    /// XDP: send it to its queue's socket.
    Socket { sockets: SocketMap, extras: Extras },
    /// TCX: drop it, since a packet socket has it already.
    Drop,
    /// Mark it as for the host, and let it arrive on this device.
    ArriveOn(u32),
    /// Send it out of this device instead.
    LeaveBy(u32),
    /// Change it, and let it go on.
    Change(Change),
}

#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// It is an untagged neighbour advertisement: set its Router flag.
    SetRouterFlag,
    /// It has a VLAN tag in it: give it the flow hash in the accumulator, unless it has one.
    SetFlowHash,
}

impl Take {
    pub fn extras(&self) -> Extras {
        match self {
            Take::Socket { extras, .. } => *extras,
            _ => Extras::default(),
        }
    }
}

/// Where the program runs.
pub enum Target<'a> {
    Device {
        hook: Hook,
        take: &'a Take,
        passed: &'a Counter,
        access: Access,
        /// TCX sees a frame without its outer VLAN tag, which a user's expression expects.
        leaves_tagged: bool,
    },
    /// As the filter of a packet socket, where to take a frame is to accept it.
    Socket { intake: &'a Intake },
}

impl Target<'_> {
    fn is_xdp(&self) -> bool {
        matches!(self, Target::Device { hook: Hook::Xdp { .. }, .. })
    }

    fn access(&self) -> Access {
        match self {
            Target::Device { access, .. } => *access,
            Target::Socket { .. } => Access::Helper,
        }
    }
}

/// The word of a [`PrefixKey`] that keeps the tables and the families apart.
pub fn table_word(id: TableId, ipv6: bool) -> u32 {
    u32::from(id.0) << 1 | u32::from(ipv6)
}

/// The target of a jump: an operation, or one of the endings.
#[derive(Clone, Copy, PartialEq, Eq)]
enum JumpTarget {
    Op(usize),
    Take,
    /// A socket gets a copy of a frame that is the host's too.
    Copy,
    Pass,
    Unmark,
}

struct Translator<'a> {
    target: &'a Target<'a>,
    tables: &'a PrefixMap,
    flows: Option<(&'a PortFlows, Site)>,
    out: Vec<Instruction>,
    jumps: Vec<(usize, JumpTarget)>,
}

/// Translates `program` into eBPF for `target`, with the code for offloaded `flows` if there are any.
pub fn lower(
    program: &Program,
    tables: &PrefixMap,
    target: &Target<'_>,
    flows: Option<(&PortFlows, Site)>,
) -> Vec<Instruction> {
    let mut this = Translator { target, tables, flows, out: Vec::new(), jumps: Vec::new() };
    this.copy(CONTEXT, R1);
    this.insert(PortFlows::prologue);
    this.prologue();
    this.set(A, 0);
    this.set(X, 0);
    // Without CAP_PERFMON, the verifier does not count on a helper to have initialised this slot.
    this.emit(STORE_WIDE, STACK, A, LOADED, 0);
    let mut starts = Vec::new();
    for (at, &op) in program.0.iter().enumerate() {
        starts.push(this.out.len());
        this.translate(op, at + 1);
    }
    let take = this.ending(JumpTarget::Take, Translator::take);
    let copy = this.ending(JumpTarget::Copy, Translator::accept);
    let pass = this.ending(JumpTarget::Pass, Translator::pass);
    let unmark = this.ending(JumpTarget::Unmark, Translator::unmark);
    for (from, to) in this.jumps {
        let to = match to {
            JumpTarget::Op(at) => starts[at],
            JumpTarget::Take => take,
            JumpTarget::Copy => copy,
            JumpTarget::Pass => pass,
            JumpTarget::Unmark => unmark,
        };
        // A jump that is too far becomes a jump to itself, which the verifier refuses.
        this.out[from].offset = i16::try_from(to - from - 1).unwrap_or(-1);
    }
    this.out
}

fn scratch(word: u32) -> i16 {
    -4 * (word as i16 + 1)
}

impl Translator<'_> {
    fn emit(&mut self, code: u8, to: u8, from: u8, offset: i16, immediate: i32) {
        self.out.push(Instruction { code, registers: from << 4 | to, offset, immediate });
    }

    /// Appends some of the code for offloaded flows.
    fn insert(&mut self, write: impl FnOnce(&PortFlows, Site) -> Vec<Instruction>) {
        if let Some((flows, site)) = self.flows {
            self.out.extend(write(flows, site));
        }
    }

    fn set(&mut self, register: u8, value: i32) {
        self.emit(ALU32 | MOV, register, 0, 0, value);
    }

    fn copy(&mut self, to: u8, from: u8) {
        self.emit(ALU64 | MOV | FROM_REGISTER, to, from, 0, 0);
    }

    fn jump(&mut self, code: u8, left: u8, right: u8, immediate: i32, to: JumpTarget) {
        self.jumps.push((self.out.len(), to));
        self.emit(code, left, right, 0, immediate);
    }

    fn goto(&mut self, to: JumpTarget) {
        self.jump(JUMP, 0, 0, 0, to);
    }

    /// Writes `body`, which is skipped if the test `code` of the two operands holds.
    fn skip_if(&mut self, code: u8, left: u8, right: u8, immediate: i32, body: impl Fn(&mut Self)) {
        let at = self.out.len();
        self.emit(code, left, right, 0, immediate);
        body(self);
        self.out[at].offset = (self.out.len() - at - 1) as i16;
    }

    fn map(&mut self, register: u8, what: u8, map: &OwnedFd) {
        self.emit(LOAD_WIDE, register, what, 0, map.as_raw_fd());
        self.emit(0, 0, 0, 0, 0);
    }

    /// Decides about the frames that the program need not see.
    fn prologue(&mut self) {
        match *self.target {
            Target::Device { hook: Hook::Xdp { .. }, take, .. } => {
                self.insert_tag(take.extras());
                self.find_data();
            }
            Target::Device { take: Take::Change(Change::SetRouterFlag), .. } => {
                self.test_field(HAS_VLAN_TAG, JNE, 0, JumpTarget::Pass);
            }
            Target::Device { take: Take::Change(Change::SetFlowHash), .. } => {
                self.test_field(FLOW_HASH, JNE, 0, JumpTarget::Pass);
            }
            Target::Device { hook, leaves_tagged, .. } => {
                let mark = if hook == Hook::TcxEgress { FROM_US } else { TO_HOST };
                self.test_field(MARK, JEQ, mark, JumpTarget::Unmark);
                if leaves_tagged {
                    self.test_field(HAS_VLAN_TAG, JNE, 0, JumpTarget::Pass);
                }
            }
            Target::Socket { intake } => {
                if !intake.outgoing {
                    self.test_field(
                        PACKET_TYPE,
                        JEQ,
                        libc::PACKET_OUTGOING.into(),
                        JumpTarget::Pass,
                    );
                }
                self.test_field(MARK, JEQ, TO_HOST, JumpTarget::Pass);
                if intake.has_filters() {
                    self.test_field(HAS_VLAN_TAG, JNE, 0, JumpTarget::Take);
                }
            }
        }
    }

    fn test_field(&mut self, field: i16, test: u8, value: u32, to: JumpTarget) {
        self.emit(LOAD, R0, CONTEXT, field, 0);
        self.jump(JUMP32 | test, R0, 0, value as i32, to);
    }

    fn find_data(&mut self) {
        self.emit(LOAD, DATA, CONTEXT, 0, 0);
        self.emit(LOAD, DATA_END, CONTEXT, 4, 0);
    }

    fn lookup(&mut self, table: TableId, ipv6: bool, offset: u32) {
        let words = if ipv6 { 4 } else { 1 };
        self.emit(STORE_CONSTANT, STACK, 0, KEY, (PrefixKey::TABLE_BITS + 32 * words) as i32);
        self.emit(STORE_CONSTANT, STACK, 0, KEY + 4, table_word(table, ipv6) as i32);
        for word in 0..4 {
            let place = KEY + 8 + 4 * word as i16;
            if word < words {
                self.load_unswapped(A, code::WORD, true, offset + 4 * word);
                self.emit(STORE, STACK, A, place, 0);
            } else {
                self.emit(STORE_CONSTANT, STACK, 0, place, 0);
            }
        }
        self.map(R1, MAP, &self.tables.0);
        self.copy(2, STACK);
        self.emit(ALU64 | ADD, 2, 0, 0, KEY.into());
        self.emit(CALL, 0, 0, 0, MAP_LOOKUP);
        self.set(A, value::NONE as i32);
        self.emit(JUMP | JEQ, R0, 0, 1, 0);
        self.emit(LOAD, A, R0, 0, 0);
        if self.target.is_xdp() {
            // The call has overwritten the data pointers.
            self.find_data();
        }
    }

    fn translate(&mut self, op: Op, next: usize) {
        match op {
            Op::Do { code, k } => self.statement(code, k),
            Op::If { code, k, yes, no } => {
                let (from, k) = operand(code, k);
                self.jump(JUMP32 | code as u8 & 0xf8, A, from, k, JumpTarget::Op(yes));
                if no != next {
                    self.goto(JumpTarget::Op(no));
                }
            }
            Op::Goto(to) => self.goto(JumpTarget::Op(to)),
            Op::Lookup { table, ipv6, offset } => self.lookup(table, ipv6, offset),
            Op::StrippedTag if self.target.is_xdp() => self.set(A, 0),
            Op::StrippedTag => {
                self.emit(LOAD, A, CONTEXT, HAS_VLAN_TAG, 0);
                self.skip_if(JUMP | JEQ, A, 0, 0, |this| this.emit(LOAD, A, CONTEXT, VLAN_TCI, 0));
            }
            Op::End(Verdict::Ours) => self.goto(JumpTarget::Take),
            Op::End(Verdict::Both) if matches!(self.target, Target::Socket { .. }) => {
                self.goto(JumpTarget::Copy);
            }
            Op::End(_) => self.goto(JumpTarget::Pass),
        }
    }

    fn statement(&mut self, code: u16, k: u32) {
        let register = if matches!(code & code::CLASS, code::LDX | code::STX) { X } else { A };
        match (code & code::CLASS, code & code::MODE) {
            (code::LD | code::LDX, code::IMM) => self.set(register, k as i32),
            (code::LD | code::LDX, code::MEM) => self.emit(LOAD, register, STACK, scratch(k), 0),
            (code::LD | code::LDX, code::LEN) => self.length(register),
            (code::LD | code::LDX, code::MSH) => {
                self.load(X, code::BYTE, false, k);
                self.emit(ALU32 | code::AND as u8, X, 0, 0, 0x0f);
                self.emit(ALU32 | code::LSH as u8, X, 0, 0, 2);
            }
            (code::LD | code::LDX, mode) => self.load(A, code & code::SIZE, mode == code::IND, k),
            (code::ST | code::STX, _) => self.emit(STORE, STACK, register, scratch(k), 0),
            (code::ALU, _) => {
                let (from, k) = operand(code, k);
                if from == X && matches!(code & code::OPERATION, code::DIV | code::MOD) {
                    self.jump(JUMP32 | JEQ, X, 0, 0, JumpTarget::Pass);
                }
                self.emit(code as u8, A, from, 0, k);
            }
            _ if code & code::TXA == 0 => self.copy(X, A),
            _ => self.copy(A, X),
        }
    }

    fn length(&mut self, register: u8) {
        match self.target.access() {
            _ if !self.target.is_xdp() => self.emit(LOAD, R0, CONTEXT, 0, 0),
            Access::Direct => {
                self.copy(R0, DATA_END);
                self.emit(ALU64 | code::SUB as u8 | FROM_REGISTER, R0, DATA, 0, 0);
            }
            Access::Helper => {
                self.copy(R1, CONTEXT);
                self.emit(CALL, 0, 0, 0, XDP_LENGTH);
            }
        }
        self.emit(ALU32 | MOV | FROM_REGISTER, register, R0, 0, 0);
    }

    /// Loads a register from the packet.
    fn load(&mut self, register: u8, size: u16, indexed: bool, k: u32) {
        let bytes = self.load_unswapped(register, size, indexed, k);
        if bytes > 1 {
            self.emit(FROM_BIG_ENDIAN, register, 0, 0, 8 * bytes);
        }
    }

    /// Leaves the bytes in network order, and returns how many they are.
    fn load_unswapped(&mut self, register: u8, size: u16, indexed: bool, k: u32) -> i32 {
        let bytes = match size {
            code::WORD => 4,
            code::HALF => 2,
            _ => 1,
        };
        self.set(R0, k as i32);
        if indexed {
            self.emit(ALU64 | ADD | FROM_REGISTER, R0, X, 0, 0);
        }
        self.jump(JUMP | JGT, R0, 0, MAX_OFFSET, JumpTarget::Pass);
        match self.target.access() {
            Access::Direct => {
                self.emit(ALU64 | ADD | FROM_REGISTER, R0, DATA, 0, 0);
                self.copy(R1, R0);
                self.emit(ALU64 | ADD, R1, 0, 0, bytes);
                self.jump(JUMP | JGT | FROM_REGISTER, R1, DATA_END, 0, JumpTarget::Pass);
                self.emit(LOAD | size as u8, register, R0, 0, 0);
            }
            Access::Helper => {
                self.copy(R1, CONTEXT);
                self.copy(2, R0);
                self.copy(3, STACK);
                self.emit(ALU64 | ADD, 3, 0, 0, LOADED.into());
                self.set(R4, bytes);
                let xdp = self.target.is_xdp();
                self.emit(CALL, 0, 0, 0, if xdp { XDP_LOAD_BYTES } else { SKB_LOAD_BYTES });
                self.jump(JUMP32 | JNE, R0, 0, 0, JumpTarget::Pass);
                self.emit(LOAD | size as u8, register, STACK, LOADED, 0);
            }
        }
        bytes
    }

    /// Writes an ending if anything jumps to it, and returns where it starts.
    fn ending(&mut self, place: JumpTarget, write: fn(&mut Self)) -> usize {
        let start = self.out.len();
        if self.jumps.iter().any(|&(_, to)| to == place) {
            write(self);
            self.emit(EXIT, 0, 0, 0, 0);
        }
        start
    }

    fn take(&mut self) {
        let take = match *self.target {
            Target::Device { take, .. } => take,
            Target::Socket { .. } => {
                self.insert(PortFlows::for_socket);
                return self.accept();
            }
        };
        let (device, flags) = match *take {
            Take::Drop => return self.set(R0, TCX_DROP),
            Take::Socket { ref sockets, extras } => return self.redirect(sockets, extras),
            Take::Change(Change::SetRouterFlag) => return self.set_router_flag(),
            Take::Change(Change::SetFlowHash) => return self.set_flow_hash(),
            Take::LeaveBy(device) => (device, 0),
            Take::ArriveOn(device) => {
                self.set(R0, TO_HOST as i32);
                self.emit(STORE, CONTEXT, R0, MARK, 0);
                (device, INGRESS)
            }
        };
        self.set(R1, device as i32);
        self.set(2, flags);
        self.emit(CALL, 0, 0, 0, REDIRECT);
    }

    /// Ends a socket filter with the frame going to the socket.
    fn accept(&mut self) {
        self.insert(PortFlows::count_offer);
        if let Target::Socket { intake } = self.target {
            self.set(R0, intake.snap() as i32);
        }
    }

    /// A frame of a queue that has no socket goes on into the stack, where a packet socket has it.
    fn redirect(&mut self, sockets: &SocketMap, extras: Extras) {
        if let Some((flows, Site::Xdp { first_ring })) = self.flows {
            self.out.extend(flows.for_xdp(first_ring, sockets));
        }
        self.stamp(extras);
        self.map(R1, MAP, &sockets.0);
        self.emit(LOAD, 2, CONTEXT, RX_QUEUE, 0);
        self.set(3, XDP_PASS);
        self.emit(CALL, 0, 0, 0, REDIRECT_MAP);
        self.skip_if(JUMP32 | JEQ, R0, 0, XDP_REDIRECT, |this| {
            this.remove_tag(extras);
            this.set(R0, XDP_PASS);
        });
    }

    fn set_flow_hash(&mut self) {
        self.copy(R1, CONTEXT);
        self.copy(2, A);
        self.emit(CALL, 0, 0, 0, SET_HASH);
        self.set(R0, TCX_NEXT);
    }

    /// The program has left the advertisement's first two bytes of flags in the accumulator.
    fn set_router_flag(&mut self) {
        const CHECKSUM: i32 = 14 + 40 + 2;
        const FLAGS: i32 = CHECKSUM + 2;
        // Both helpers take the bytes in network order.
        self.copy(X, A);
        self.emit(ALU32 | code::OR as u8, X, 0, 0, 0x8000);
        self.emit(FROM_BIG_ENDIAN, A, 0, 0, 16);
        self.emit(FROM_BIG_ENDIAN, X, 0, 0, 16);

        self.copy(R1, CONTEXT);
        self.set(2, CHECKSUM);
        self.copy(3, A);
        self.copy(R4, X);
        self.set(5, 2);
        self.emit(CALL, 0, 0, 0, REPLACE_L4_CHECKSUM);

        self.emit(STORE | code::HALF as u8, STACK, X, LOADED, 0);
        self.copy(R1, CONTEXT);
        self.set(2, FLAGS);
        self.copy(3, STACK);
        self.emit(ALU64 | ADD, 3, 0, 0, LOADED.into());
        self.set(R4, 2);
        self.set(5, 0);
        self.emit(CALL, 0, 0, 0, STORE_BYTES);
        self.set(R0, TCX_NEXT);
    }

    /// Clears the mark of a frame that has been through us, and lets it go on.
    fn unmark(&mut self) {
        self.set(R0, 0);
        self.emit(STORE, CONTEXT, R0, MARK, 0);
        self.set(R0, TCX_NEXT);
    }

    /// Leaves the frame to the host. On a device it is counted, in a cache line for each CPU.
    fn pass(&mut self) {
        let Target::Device { passed, take, .. } = *self.target else { return self.set(R0, 0) };
        self.remove_tag(take.extras());
        self.emit(CALL, 0, 0, 0, GET_CPU);
        self.emit(ALU64 | code::AND as u8, R0, 0, 0, Counter::LINES as i32 - 1);
        self.emit(ALU64 | code::LSH as u8, R0, 0, 0, Counter::LINE.ilog2() as i32);
        self.map(R1, MAP_VALUE, &passed.0);
        self.emit(ALU64 | ADD | FROM_REGISTER, R1, R0, 0, 0);
        self.set(R0, 1);
        self.emit(ATOMIC_ADD, R1, R0, 0, 0);
        self.set(R0, if self.target.is_xdp() { XDP_PASS } else { TCX_NEXT });
    }
}

/// The source register and the constant of an operation, of which one is unused.
fn operand(code: u16, k: u32) -> (u8, i32) {
    if code & code::X == 0 { (0, k as i32) } else { (X, 0) }
}
