//! The user-space interpreter. It follows libpcap's rules: a load past the end or a division by
//! zero ends the program without a match, and a shift by 32 or more gives zero.

use super::program::code::*;
use super::program::{Op, Program, Verdict};
use super::tables::{TableId, value};
use std::net::IpAddr;
use std::ops::Range;

/// The most backward jumps. `protochain` loops, and a crafted header can keep it from ever ending.
const MAX_LOOPS: u32 = 256;

impl Program {
    #[inline]
    pub fn run(&self, packet: &[u8], len: u32) -> Verdict {
        self.run_with(packet, len, |_, _| value::NONE)
    }

    /// Runs a program that has lookups.
    #[inline]
    pub fn run_with(
        &self,
        packet: &[u8],
        len: u32,
        lookup: impl Fn(TableId, IpAddr) -> u32,
    ) -> Verdict {
        self.try_run(packet, len, lookup, |_| {}).unwrap_or(Verdict::Host)
    }

    /// Runs the program on a packet of which only the `known` bytes are. Returns `None` if the verdict
    /// may depend on others, or on the length.
    pub fn run_partly(&self, packet: &[u8], known: &[Range<usize>]) -> Option<Verdict> {
        let mut is_certain = true;
        let on_read = |read: Range<usize>| {
            is_certain &= known.iter().any(|it| it.start <= read.start && read.end <= it.end);
        };
        let verdict = self.try_run(packet, 0, |_, _| value::NONE, on_read);
        is_certain.then(|| verdict.unwrap_or(Verdict::Host))
    }

    #[inline]
    fn try_run(
        &self,
        packet: &[u8],
        len: u32,
        lookup: impl Fn(TableId, IpAddr) -> u32,
        mut on_read: impl FnMut(Range<usize>),
    ) -> Option<Verdict> {
        let mut a = 0u32;
        let mut x = 0u32;
        let mut memory = [0u32; 16];
        let mut at = 0;
        let mut loops_left = MAX_LOOPS;
        loop {
            let op = *self.0.get(at)?;
            at += 1;
            match op {
                Op::End(verdict) => return Some(verdict),
                Op::Lookup { table, ipv6, offset } => {
                    let bytes = packet.get(x as usize + offset as usize..)?;
                    let address = if ipv6 {
                        IpAddr::from(*bytes.first_chunk::<16>()?)
                    } else {
                        IpAddr::from(*bytes.first_chunk::<4>()?)
                    };
                    a = lookup(table, address);
                }
                // A tag has been put back before a frame gets here.
                Op::StrippedTag => a = 0,
                Op::Goto(to) => {
                    loops_left = loops_left.checked_sub(u32::from(to < at))?;
                    at = to;
                }
                Op::If { code, k, yes, no } => {
                    let operand = if code & X == 0 { k } else { x };
                    let holds = match code & OPERATION {
                        JEQ => a == operand,
                        JGT => a > operand,
                        JGE => a >= operand,
                        _ => a & operand != 0,
                    };
                    at = if holds { yes } else { no };
                }
                Op::Do { code, k } => match code & CLASS {
                    class @ (LD | LDX) => {
                        *(if class == LD { &mut a } else { &mut x }) = match code & MODE {
                            IMM => k,
                            ABS => load(packet, k as usize, code, &mut on_read)?,
                            IND => load(packet, x as usize + k as usize, code, &mut on_read)?,
                            MEM => *memory.get(k as usize)?,
                            LEN => {
                                on_read(0..usize::MAX);
                                len
                            }
                            _ => 4 * (load(packet, k as usize, BYTE, &mut on_read)? & 0x0f),
                        };
                    }
                    class @ (ST | STX) => {
                        *memory.get_mut(k as usize)? = if class == ST { a } else { x }
                    }
                    ALU => a = calculate(code, a, if code & X == 0 { k } else { x })?,
                    _ if code & TXA == 0 => x = a,
                    _ => a = x,
                },
            }
        }
    }
}

#[inline]
fn load(packet: &[u8], at: usize, code: u16, mut on_read: impl FnMut(Range<usize>)) -> Option<u32> {
    let len = match code & SIZE {
        WORD => 4,
        HALF => 2,
        _ => 1,
    };
    on_read(at..at + len);
    let bytes = packet.get(at..)?;
    Some(match code & SIZE {
        WORD => u32::from_be_bytes(*bytes.first_chunk()?),
        HALF => u16::from_be_bytes(*bytes.first_chunk()?).into(),
        _ => (*bytes.first()?).into(),
    })
}

#[inline]
fn calculate(code: u16, a: u32, operand: u32) -> Option<u32> {
    Some(match code & OPERATION {
        ADD => a.wrapping_add(operand),
        SUB => a.wrapping_sub(operand),
        MUL => a.wrapping_mul(operand),
        DIV => a.checked_div(operand)?,
        MOD => a.checked_rem(operand)?,
        OR => a | operand,
        AND => a & operand,
        XOR => a ^ operand,
        LSH => a.checked_shl(operand).unwrap_or(0),
        RSH => a.checked_shr(operand).unwrap_or(0),
        _ => a.wrapping_neg(),
    })
}
