//! Classic BPF with labels in place of offsets, and verdicts in place of return values.

use super::tables::TableId;

/// The parts of a classic opcode (`linux/filter.h`).
pub mod code {
    pub const CLASS: u16 = 0x07;
    pub const LD: u16 = 0x00;
    pub const LDX: u16 = 0x01;
    pub const ST: u16 = 0x02;
    pub const STX: u16 = 0x03;
    pub const ALU: u16 = 0x04;
    pub const JMP: u16 = 0x05;
    pub const RET: u16 = 0x06;
    pub const MISC: u16 = 0x07;

    pub const SIZE: u16 = 0x18;
    pub const WORD: u16 = 0x00;
    pub const HALF: u16 = 0x08;
    pub const BYTE: u16 = 0x10;

    pub const MODE: u16 = 0xe0;
    pub const IMM: u16 = 0x00;
    pub const ABS: u16 = 0x20;
    pub const IND: u16 = 0x40;
    pub const MEM: u16 = 0x60;
    pub const LEN: u16 = 0x80;
    /// Four times the low half of a byte: the length of an IPv4 header.
    pub const MSH: u16 = 0xa0;

    pub const OPERATION: u16 = 0xf0;
    pub const ADD: u16 = 0x00;
    pub const SUB: u16 = 0x10;
    pub const MUL: u16 = 0x20;
    pub const DIV: u16 = 0x30;
    pub const OR: u16 = 0x40;
    pub const AND: u16 = 0x50;
    pub const LSH: u16 = 0x60;
    pub const RSH: u16 = 0x70;
    pub const MOD: u16 = 0x90;
    pub const XOR: u16 = 0xa0;

    pub const JEQ: u16 = 0x10;
    pub const JGT: u16 = 0x20;
    pub const JGE: u16 = 0x30;
    pub const JSET: u16 = 0x40;

    /// The operand is the index register, not the constant.
    pub const X: u16 = 0x08;
    pub const TAX: u16 = 0x00;
    pub const TXA: u16 = 0x80;
}

const SHIFT_LEFT_BY_X: u16 = code::ALU | code::LSH | code::X;
const SHIFT_RIGHT_BY_X: u16 = code::ALU | code::RSH | code::X;
/// libpcap reaches this word only with 16 values in flight.
const LAST_SCRATCH: u32 = 15;

fn is_packet_load(code: u16) -> bool {
    code & code::CLASS == code::LD && matches!(code & code::MODE, code::ABS | code::IND)
}

/// Who gets a frame. A load past its end gives it to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Host,
    Ours,
    Both,
}

/// Jumps lead forwards only. In a [`Program`], their targets are indices of operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Do {
        code: u16,
        k: u32,
    },
    If {
        code: u16,
        k: u32,
        yes: usize,
        no: usize,
    },
    Goto(usize),
    End(Verdict),
    /// Loads the accumulator from a table, by the address at `offset` past the index register.
    Lookup {
        table: TableId,
        ipv6: bool,
        offset: u32,
    },
    /// Loads the accumulator with the TCI of the VLAN tag that the kernel has taken out of the
    /// frame, or with zero.
    StrippedTag,
}

impl Op {
    fn retarget(self, target: impl Fn(usize) -> usize) -> Op {
        match self {
            Op::If { code, k, yes, no } => Op::If { code, k, yes: target(yes), no: target(no) },
            Op::Goto(to) => Op::Goto(target(to)),
            other => other,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program(pub Vec<Op>);

impl Program {
    pub fn giving(verdict: Verdict) -> Self {
        Program(vec![Op::End(verdict)])
    }

    pub fn has_lookups(&self) -> bool {
        self.0.iter().any(|op| matches!(op, Op::Lookup { .. }))
    }
}

#[derive(Clone, Copy)]
pub struct Label(usize);

/// The operation after this one.
pub const NEXT: Label = Label(usize::MAX);

/// An assembler that builds a [`Program`] from operations and labels.
#[derive(Default)]
pub struct Assembler {
    ops: Vec<Op>,
    /// The index of the operation at each label.
    places: Vec<usize>,
}

impl Assembler {
    pub fn labels<const N: usize>(&mut self) -> [Label; N] {
        std::array::from_fn(|_| {
            self.places.push(0);
            Label(self.places.len() - 1)
        })
    }

    pub fn place(&mut self, label: Label) {
        self.places[label.0] = self.ops.len();
    }

    pub fn op(&mut self, code: u16, k: u32) {
        self.ops.push(Op::Do { code, k });
    }

    pub fn branch(&mut self, test: u16, k: u32, yes: Label, no: Label) {
        self.ops.push(Op::If { code: code::JMP | test, k, yes: yes.0, no: no.0 });
    }

    pub fn goto(&mut self, label: Label) {
        self.ops.push(Op::Goto(label.0));
    }

    pub fn end(&mut self, verdict: Verdict) {
        self.ops.push(Op::End(verdict));
    }

    pub fn lookup(&mut self, table: TableId, ipv6: bool, offset: u32) {
        self.ops.push(Op::Lookup { table, ipv6, offset });
    }

    pub fn stripped_tag(&mut self) {
        self.ops.push(Op::StrippedTag);
    }

    /// Copies `program`, except for the operations that `rewrite` writes itself and returns true
    /// for.
    pub fn copy(&mut self, program: &Program, mut rewrite: impl FnMut(&mut Self, Op) -> bool) {
        let first = self.places.len();
        self.places.resize(first + program.0.len(), 0);
        for (at, &op) in program.0.iter().enumerate() {
            self.place(Label(first + at));
            if !rewrite(self, op) {
                self.ops.push(op.retarget(|at| first + at));
            }
        }
    }

    /// Runs `inner`, and goes on at `yes` if it gives [`Verdict::Ours`], and otherwise at `no`.
    pub fn embed(&mut self, inner: &Program, yes: Label, no: Label) {
        self.op(code::LD | code::IMM, 0);
        self.op(code::LDX | code::IMM, 0);
        self.copy(inner, |out, op| {
            match op {
                Op::End(verdict) => out.goto(if verdict == Verdict::Ours { yes } else { no }),
                // The kernel would take such an offset for one of its extensions.
                Op::Do { code, k: 0x8000_0000.. } if is_packet_load(code) => out.end(Verdict::Host),
                Op::Do { code: shift @ (SHIFT_LEFT_BY_X | SHIFT_RIGHT_BY_X), .. } => {
                    out.shift(shift)
                }
                _ => return false,
            }
            true
        });
    }

    /// Writes a shift by X. One by 32 or more gives zero in libpcap, while the kernel shifts modulo
    /// 32.
    fn shift(&mut self, shift: u16) {
        let [short, done] = self.labels();
        self.op(code::ST, LAST_SCRATCH);
        self.op(code::MISC | code::TXA, 0);
        self.branch(code::JGE, 32, NEXT, short);
        self.op(code::LD | code::IMM, 0);
        self.goto(done);
        self.place(short);
        self.op(code::LD | code::MEM, LAST_SCRATCH);
        self.op(shift, 0);
        self.place(done);
    }

    /// Resolves the labels and leaves out what cannot be reached, which the verifier would refuse.
    pub fn finish(self) -> Program {
        let mut reached = vec![false; self.ops.len()];
        let mut kept = Vec::new();
        let mut moved_to = Vec::new();
        reached[0] = true;
        for (at, op) in self.ops.iter().enumerate() {
            moved_to.push(kept.len());
            if reached[at] {
                let op = op.retarget(|label| self.places.get(label).copied().unwrap_or(at + 1));
                match op {
                    Op::Do { .. } | Op::Lookup { .. } | Op::StrippedTag => reached[at + 1] = true,
                    Op::If { yes, no, .. } => {
                        reached[yes] = true;
                        reached[no] = true;
                    }
                    Op::Goto(to) => reached[to] = true,
                    Op::End(_) => {}
                }
                kept.push(op);
            }
        }
        Program(kept.into_iter().map(|op| op.retarget(|at| moved_to[at])).collect())
    }
}
