//! The classifier as a classic socket filter, which needs no privilege and has no maps.

use super::TO_HOST;
use super::program::code::{ABS, ALU, AND, IMM, IND, JEQ, JMP, LD, RET, WORD};
use super::program::{Assembler, Label, NEXT, Op, Program, Verdict};
use super::tables::{Tables, value};
use crate::port::{Intake, intake::Scope};
use crate::sys::packet::Instruction;
use netslice_wire::Prefix;
use std::net::IpAddr;

pub const REJECT: Instruction = statement(RET, 0);
// Each of these is `SKF_AD_OFF` plus the number of an ancillary field.
const PACKET_TYPE: u32 = 0xffff_f004;
const MARK: u32 = 0xffff_f014;
const VLAN_TAG: u32 = 0xffff_f02c;
const HAS_VLAN_TAG: u32 = 0xffff_f030;

const fn statement(code: u16, k: u32) -> Instruction {
    Instruction { code, if_true: 0, if_false: 0, k }
}

/// Ends the filter with `result` if the extension `field` does, or does not, equal `value`.
fn decide(field: u32, equals: bool, value: u32, result: Instruction) -> [Instruction; 3] {
    let test = Instruction {
        code: JMP | JEQ,
        k: value,
        if_true: u8::from(!equals),
        if_false: u8::from(equals),
    };
    [statement(LD | ABS, field), test, result]
}

/// Replaces each lookup by comparisons with the entries of its table, and reads stripped tags from
/// the ancillary fields.
pub fn list_entries(program: &Program, tables: &Tables) -> Program {
    let mut out = Assembler::default();
    out.copy(program, |out, op| {
        if op == Op::StrippedTag {
            let [done] = out.labels();
            out.op(LD | ABS, HAS_VLAN_TAG);
            out.branch(JEQ, 0, done, NEXT);
            out.op(LD | ABS, VLAN_TAG);
            out.place(done);
            return true;
        }
        let Op::Lookup { table, ipv6, offset } = op else { return false };
        let [done] = out.labels();
        // A frame that ends inside the address goes to the host, even if the table is empty.
        out.op(LD | WORD | IND, if ipv6 { offset + 12 } else { offset });
        for (prefix, value) in tables.longest_first(table, ipv6) {
            let [other] = out.labels();
            unless_within(out, prefix, offset, other);
            out.op(LD | IMM, value);
            out.goto(done);
            out.place(other);
        }
        out.op(LD | IMM, value::NONE);
        out.place(done);
        true
    });
    out.finish()
}

/// Jumps to `label` unless the address at `offset` is in `prefix`.
fn unless_within(out: &mut Assembler, prefix: Prefix, offset: u32, label: Label) {
    let bits = u32::from(prefix.bits());
    let network = match prefix.network() {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    };
    // The last word is compared first, since it is the likeliest to differ.
    for word in (0..bits.div_ceil(32)).rev() {
        out.op(LD | WORD | IND, offset + 4 * word);
        let unused_bits = (32 * word + 32).saturating_sub(bits);
        if unused_bits > 0 {
            out.op(ALU | AND, u32::MAX << unused_bits);
        }
        out.branch(JEQ, (network >> (96 - 32 * word)) as u32, NEXT, label);
    }
}

/// A filter that accepts the frames that are not only the host's. The program must have been through
/// [`list_entries`].
pub fn lower(program: &Program, intake: &Intake) -> Vec<Instruction> {
    let ops = &program.0;
    // A conditional jump reaches 255 instructions. One that has to go further becomes three,
    // which may push others out of reach in turn.
    let mut far = vec![false; ops.len()];
    let starts = loop {
        let mut starts: Vec<usize> = Vec::new();
        let mut end = 0;
        for &is_far in &far {
            starts.push(end);
            end += if is_far { 3 } else { 1 };
        }
        let mut has_grown = false;
        for (at, &op) in ops.iter().enumerate() {
            if let Op::If { yes, no, .. } = op
                && !far[at]
                && starts[yes.max(no)] - starts[at] > 256
            {
                far[at] = true;
                has_grown = true;
            }
        }
        if !has_grown {
            break starts;
        }
    };

    let accept = statement(RET, intake.snap() as u32);
    let mut filter = Vec::new();
    // Before Linux 6.2, a fan-out group cannot be told to ignore outgoing frames.
    if !intake.outgoing || intake.without_incoming {
        filter.extend(decide(PACKET_TYPE, !intake.outgoing, libc::PACKET_OUTGOING.into(), REJECT));
    }
    if intake.scope == Scope::Everything {
        filter.extend(decide(MARK, true, TO_HOST, REJECT));
    }
    if intake.has_filters() {
        filter.extend(decide(HAS_VLAN_TAG, false, 0, accept));
    }
    for (at, &op) in ops.iter().enumerate() {
        let skip = |to: usize, own: usize| (starts[to] - starts[at] - own) as u32;
        match op {
            Op::Do { code, k } => filter.push(statement(code, k)),
            Op::Lookup { .. } | Op::StrippedTag => filter.push(REJECT),
            Op::Goto(to) => filter.push(statement(JMP, skip(to, 1))),
            Op::End(Verdict::Host) => filter.push(REJECT),
            Op::End(Verdict::Ours | Verdict::Both) => filter.push(accept),
            Op::If { code, k, yes, no } if far[at] => filter.extend([
                Instruction { code, k, if_true: 0, if_false: 1 },
                statement(JMP, skip(yes, 2)),
                statement(JMP, skip(no, 3)),
            ]),
            Op::If { code, k, yes, no } => {
                let if_true = skip(yes, 1) as u8;
                let if_false = skip(no, 1) as u8;
                filter.push(Instruction { code, k, if_true, if_false });
            }
        }
    }
    filter
}
