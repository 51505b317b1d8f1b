//! An assembler for eBPF (RFC 9669), with labels.

use crate::port::classifier::ebpf::*;
use crate::port::classifier::program::code;
use crate::sys::bpf::Instruction;
use std::os::fd::{AsRawFd, OwnedFd};

#[derive(Clone, Copy)]
pub struct Label(usize);

/// The second operand of an instruction.
#[derive(Clone, Copy)]
pub enum Operand {
    Register(u8),
    Constant(i32),
}

/// Memory at an offset from a register.
#[derive(Clone, Copy)]
pub struct Place {
    pub base: u8,
    pub offset: i16,
    /// In bytes: 1, 2, 4 or 8.
    pub len: u8,
}

impl Place {
    pub const fn new(base: u8, offset: i16, len: u8) -> Self {
        Place { base, offset, len }
    }

    /// `len` bytes that start `offset` bytes into this place.
    pub const fn part(self, offset: i16, len: u8) -> Self {
        Place { offset: self.offset + offset, len, ..self }
    }

    fn size_bits(self) -> u8 {
        match self.len {
            1 => code::BYTE as u8,
            2 => code::HALF as u8,
            4 => code::WORD as u8,
            _ => LOAD_DOUBLE_WORD ^ LOAD,
        }
    }
}

/// Comparisons are unsigned and of 64 bits, unless the name says otherwise.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Test {
    Equal = JUMP | JEQ,
    NotEqual = JUMP | JNE,
    Above = JUMP | JGT,
    Below = JUMP | 0xa0,
    AtLeast = JUMP | code::JGE as u8,
    HasBits = JUMP | code::JSET as u8,
    SignedBelow = JUMP | 0xc0,
    SignedAbove32 = JUMP32 | 0x60,
    SignedBelow32 = JUMP32 | 0xc0,
}

#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Operation {
    Add = ADD,
    Subtract = code::SUB as u8,
    Or = code::OR as u8,
    And = code::AND as u8,
    ShiftLeft = code::LSH as u8,
    ShiftRight = code::RSH as u8,
    Xor = code::XOR as u8,
    Set = MOV,
}

#[derive(Default)]
pub struct Assembler {
    out: Vec<Instruction>,
    /// The position of each label.
    places: Vec<usize>,
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    fn emit(&mut self, code: u8, to: u8, from: u8, offset: i16, immediate: i32) {
        self.out.push(Instruction { code, registers: from << 4 | to, offset, immediate });
    }

    fn emit_with(&mut self, code: u8, register: u8, operand: Operand) {
        match operand {
            Operand::Register(from) => self.emit(code | FROM_REGISTER, register, from, 0, 0),
            Operand::Constant(value) => self.emit(code, register, 0, 0, value),
        }
    }

    pub fn labels<const N: usize>(&mut self) -> [Label; N] {
        std::array::from_fn(|_| {
            self.places.push(0);
            Label(self.places.len() - 1)
        })
    }

    pub fn place(&mut self, label: Label) {
        self.places[label.0] = self.out.len();
    }

    pub fn apply(&mut self, register: u8, operation: Operation, operand: Operand) {
        self.emit_with(ALU64 | operation as u8, register, operand);
    }

    pub fn set(&mut self, register: u8, operand: Operand) {
        self.apply(register, Operation::Set, operand);
    }

    pub fn address_of(&mut self, register: u8, place: Place) {
        self.set(register, Operand::Register(place.base));
        self.apply(register, Operation::Add, Operand::Constant(place.offset.into()));
    }

    pub fn load(&mut self, register: u8, from: Place) {
        self.emit(LOAD | from.size_bits(), register, from.base, from.offset, 0);
    }

    /// Loads a number that is in network order.
    pub fn load_number(&mut self, register: u8, from: Place) {
        self.load(register, from);
        self.swap_bytes(register, from.len);
    }

    pub fn swap_bytes(&mut self, register: u8, len: u8) {
        self.emit(FROM_BIG_ENDIAN, register, 0, 0, 8 * i32::from(len));
    }

    pub fn store(&mut self, to: Place, operand: Operand) {
        match operand {
            Operand::Register(from) => {
                self.emit(STORE | to.size_bits(), to.base, from, to.offset, 0)
            }
            Operand::Constant(value) => {
                self.emit(STORE_CONSTANT | to.size_bits(), to.base, 0, to.offset, value);
            }
        }
    }

    /// Copies `len` bytes in pieces as long as `from`, through R0.
    pub fn copy(&mut self, to: Place, from: Place, len: i16) {
        for offset in (0..len).step_by(from.len.into()) {
            self.load(R0, from.part(offset, from.len));
            self.store(to.part(offset, from.len), Operand::Register(R0));
        }
    }

    pub fn add_atomically(&mut self, to: Place, register: u8) {
        self.emit(ATOMIC_ADD, to.base, register, to.offset, 0);
    }

    pub fn goto(&mut self, to: Label) {
        self.jumps.push((self.out.len(), to));
        self.emit(JUMP, 0, 0, 0, 0);
    }

    pub fn when(&mut self, register: u8, test: Test, operand: Operand, to: Label) {
        self.jumps.push((self.out.len(), to));
        self.emit_with(test as u8, register, operand);
    }

    /// Like [`when`](Self::when), for a value in memory, which it leaves in R0.
    pub fn when_at(&mut self, place: Place, test: Test, operand: Operand, to: Label) {
        self.load(R0, place);
        self.when(R0, test, operand, to);
    }

    pub fn call(&mut self, helper: i32) {
        self.emit(CALL, 0, 0, 0, helper);
    }

    /// Leaves a pointer to the value of `key` in R0, or goes to `missing`.
    pub fn look_up(&mut self, map: &OwnedFd, key: Place, missing: Label) {
        self.emit(LOAD_WIDE, R1, MAP, 0, map.as_raw_fd());
        self.emit(0, 0, 0, 0, 0);
        self.address_of(R2, key);
        self.call(MAP_LOOKUP);
        self.when(R0, Test::Equal, Operand::Constant(0), missing);
    }

    /// Ends the program with the value of R0.
    pub fn exit(&mut self) {
        self.emit(EXIT, 0, 0, 0, 0);
    }

    pub fn exit_with(&mut self, value: i32) {
        self.set(R0, Operand::Constant(value));
        self.exit();
    }

    /// Folds a sum of up to 48 bits into 16, with end-around carry (RFC 1071). It overwrites R5.
    pub fn fold(&mut self, register: u8) {
        for _ in 0..4 {
            self.set(R5, Operand::Register(register));
            self.apply(R5, Operation::ShiftRight, Operand::Constant(16));
            self.apply(register, Operation::And, Operand::Constant(0xffff));
            self.apply(register, Operation::Add, Operand::Register(R5));
        }
    }

    pub fn finish(mut self) -> Vec<Instruction> {
        for (from, to) in self.jumps {
            self.out[from].offset = (self.places[to.0] - from - 1) as i16;
        }
        self.out
    }
}
