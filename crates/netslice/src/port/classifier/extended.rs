//! The classifier as an XDP or TCX program: a translation into eBPF (RFC 9669).

use super::program::{Op, Program, Verdict, code};
use crate::sys::bpf::{Counter, Instruction, SocketMap};
use std::os::fd::{AsRawFd, OwnedFd};

// Registers. Calls keep r6 to r9 and take their arguments in r1 to r5.
const R0: u8 = 0;
const R1: u8 = 1;
const DATA: u8 = 2;
const DATA_END: u8 = 3;
const R4: u8 = 4;
const CONTEXT: u8 = 6;
const A: u8 = 7;
const X: u8 = 8;
const STACK: u8 = 10;

// Opcodes. Sizes, operations and conditions are the same bits as in classic BPF.
const LOAD: u8 = 0x61;
const STORE: u8 = 0x63;
const LOAD_WIDE: u8 = 0x18;
const ATOMIC_ADD: u8 = 0xdb;
const ALU32: u8 = 0x04;
const ALU64: u8 = 0x07;
const MOV: u8 = 0xb0;
const FROM_REGISTER: u8 = 0x08;
const FROM_BIG_ENDIAN: u8 = 0xdc;
const JUMP: u8 = 0x05;
const JUMP32: u8 = 0x06;
const JNE: u8 = 0x50;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const ADD: u8 = code::ADD as u8;
const JGT: u8 = code::JGT as u8;

// Helpers, and the meanings of a wide load's source register.
const GET_CPU: i32 = 8;
const SKB_LOAD_BYTES: i32 = 26;
const REDIRECT_MAP: i32 = 51;
const XDP_LOAD_BYTES: i32 = 189;
const MAP: u8 = 1;
const MAP_VALUE: u8 = 2;

const XDP_PASS: i32 = 2;
const TCX_NEXT: i32 = -1;
const TCX_DROP: i32 = 2;
/// The offset of `rx_queue_index` in `struct xdp_md`.
const RX_QUEUE: i16 = 16;
/// The verifier follows packet offsets up to 64 KiB.
const MAX_OFFSET: i32 = 0xfff0;
/// On the stack, below the 16 scratch words.
const LOADED: i16 = -72;

#[derive(Clone, Copy)]
pub enum Access {
    Direct,
    Helper,
}

pub struct Target<'a> {
    /// Where XDP sends our frames. Without it the program is for TCX, and drops them.
    pub sockets: Option<&'a SocketMap>,
    pub passed: &'a Counter,
    pub access: Access,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Op(usize),
    Take,
    Pass,
}

struct Translator<'a> {
    target: &'a Target<'a>,
    out: Vec<Instruction>,
    jumps: Vec<(usize, Place)>,
}

pub fn lower(program: &Program, target: &Target<'_>) -> Vec<Instruction> {
    let mut this = Translator { target, out: Vec::new(), jumps: Vec::new() };
    this.copy(CONTEXT, R1);
    this.emit(LOAD, DATA, CONTEXT, 0, 0);
    this.emit(LOAD, DATA_END, CONTEXT, 4, 0);
    [A, X].into_iter().for_each(|register| this.set(register, 0));
    let mut starts = Vec::new();
    for (at, &op) in program.0.iter().enumerate() {
        starts.push(this.out.len());
        this.translate(op, at + 1);
    }
    let take = this.ending(Place::Take, Translator::take);
    let pass = this.ending(Place::Pass, Translator::pass);
    for (from, to) in this.jumps {
        let to = match to {
            Place::Op(at) => starts[at],
            Place::Take => take,
            Place::Pass => pass,
        };
        // Out of reach becomes a jump to itself, which the verifier refuses.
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

    fn set(&mut self, register: u8, value: i32) {
        self.emit(ALU32 | MOV, register, 0, 0, value);
    }

    fn copy(&mut self, to: u8, from: u8) {
        self.emit(ALU64 | MOV | FROM_REGISTER, to, from, 0, 0);
    }

    fn jump(&mut self, code: u8, left: u8, right: u8, immediate: i32, to: Place) {
        self.jumps.push((self.out.len(), to));
        self.emit(code, left, right, 0, immediate);
    }

    fn goto(&mut self, to: Place) {
        self.jump(JUMP, 0, 0, 0, to);
    }

    fn map(&mut self, register: u8, what: u8, map: &OwnedFd) {
        self.emit(LOAD_WIDE, register, what, 0, map.as_raw_fd());
        self.emit(0, 0, 0, 0, 0);
    }

    fn translate(&mut self, op: Op, next: usize) {
        match op {
            Op::Do { code, k } => self.statement(code, k),
            Op::If { code, k, yes, no } => {
                let (from, k) = operand(code, k);
                self.jump(JUMP32 | code as u8 & 0xf8, A, from, k, Place::Op(yes));
                if no != next {
                    self.goto(Place::Op(no));
                }
            }
            Op::Goto(to) => self.goto(Place::Op(to)),
            Op::End(Verdict::Ours) => self.goto(Place::Take),
            Op::End(Verdict::Host | Verdict::Both) => self.goto(Place::Pass),
        }
    }

    fn statement(&mut self, code: u16, k: u32) {
        let register = if matches!(code & code::CLASS, code::LDX | code::STX) { X } else { A };
        match (code & code::CLASS, code & code::MODE) {
            (code::LD | code::LDX, code::IMM) => self.set(register, k as i32),
            (code::LD | code::LDX, code::MEM) => self.emit(LOAD, register, STACK, scratch(k), 0),
            (code::LD | code::LDX, mode) => self.load(code & code::SIZE, mode == code::IND, k),
            (code::ST | code::STX, _) => self.emit(STORE, STACK, register, scratch(k), 0),
            (code::ALU, _) => {
                let (from, k) = operand(code, k);
                self.emit(code as u8, A, from, 0, k);
            }
            _ => self.copy(X, A),
        }
    }

    /// Loads the accumulator from the packet.
    fn load(&mut self, size: u16, indexed: bool, k: u32) {
        let bytes = match size {
            code::WORD => 4,
            code::HALF => 2,
            _ => 1,
        };
        self.set(R0, k as i32);
        if indexed {
            self.emit(ALU64 | ADD | FROM_REGISTER, R0, X, 0, 0);
        }
        self.jump(JUMP | JGT, R0, 0, MAX_OFFSET, Place::Pass);
        match self.target.access {
            Access::Direct => {
                self.emit(ALU64 | ADD | FROM_REGISTER, R0, DATA, 0, 0);
                self.copy(R1, R0);
                self.emit(ALU64 | ADD, R1, 0, 0, bytes);
                self.jump(JUMP | JGT | FROM_REGISTER, R1, DATA_END, 0, Place::Pass);
                self.emit(LOAD | size as u8, A, R0, 0, 0);
            }
            Access::Helper => {
                self.copy(R1, CONTEXT);
                self.copy(2, R0);
                self.copy(3, STACK);
                self.emit(ALU64 | ADD, 3, 0, 0, LOADED.into());
                self.set(R4, bytes);
                let xdp = self.target.sockets.is_some();
                self.emit(CALL, 0, 0, 0, if xdp { XDP_LOAD_BYTES } else { SKB_LOAD_BYTES });
                self.jump(JUMP32 | JNE, R0, 0, 0, Place::Pass);
                self.emit(LOAD | size as u8, A, STACK, LOADED, 0);
            }
        }
        if bytes > 1 {
            self.emit(FROM_BIG_ENDIAN, A, 0, 0, 8 * bytes);
        }
    }

    /// Writes an ending if anything jumps to it, and returns where it starts.
    fn ending(&mut self, place: Place, write: fn(&mut Self)) -> usize {
        let start = self.out.len();
        if self.jumps.iter().any(|&(_, to)| to == place) {
            write(self);
            self.emit(EXIT, 0, 0, 0, 0);
        }
        start
    }

    fn take(&mut self) {
        let Some(sockets) = self.target.sockets else { return self.set(R0, TCX_DROP) };
        self.map(R1, MAP, &sockets.0);
        self.emit(LOAD, 2, CONTEXT, RX_QUEUE, 0);
        // What to do if the queue has no socket.
        self.set(3, XDP_PASS);
        self.emit(CALL, 0, 0, 0, REDIRECT_MAP);
    }

    fn pass(&mut self) {
        self.emit(CALL, 0, 0, 0, GET_CPU);
        self.emit(ALU64 | code::AND as u8, R0, 0, 0, Counter::LINES as i32 - 1);
        self.emit(ALU64 | code::LSH as u8, R0, 0, 0, Counter::LINE.ilog2() as i32);
        self.map(R1, MAP_VALUE, &self.target.passed.0);
        self.emit(ALU64 | ADD | FROM_REGISTER, R1, R0, 0, 0);
        self.set(R0, 1);
        self.emit(ATOMIC_ADD, R1, R0, 0, 0);
        self.set(R0, if self.target.sockets.is_some() { XDP_PASS } else { TCX_NEXT });
    }
}

/// The source register and the constant of an operation, of which one is unused.
fn operand(code: u16, k: u32) -> (u8, i32) {
    if code & code::X == 0 { (0, k as i32) } else { (X, 0) }
}
