//! The programs that pick frames on their way out of a device, for a TCX program to change.

use super::program::code::*;
use super::program::{Assembler, NEXT, Program, Verdict};
use super::rules::skip_tags;
use netslice_wire::{ether_type, neighbour, protocol};

const SCRATCH: u32 = 0;

/// Picks neighbour advertisements, and leaves their first two bytes of flags in the accumulator.
pub fn advertisements() -> Program {
    let mut out = Assembler::default();
    let [other] = out.labels();
    let fields = [
        (HALF, 12, ether_type::IPV6),
        (BYTE, 14 + 6, protocol::ICMPV6.into()),
        (BYTE, 14 + 40, neighbour::ADVERTISEMENT.into()),
    ];
    for (size, offset, value) in fields {
        out.op(LD | size | ABS, offset);
        out.branch(JEQ, value.into(), NEXT, other);
    }
    out.op(LD | HALF | ABS, 14 + 40 + 4);
    out.end(Verdict::Ours);
    out.place(other);
    out.end(Verdict::Host);
    out.finish()
}

/// Picks the frames that have a VLAN tag in them, and leaves a hash of their hosts in the accumulator.
pub fn tagged_flows() -> Program {
    let mut out = Assembler::default();
    let [ipv4, ipv6, hashed, untagged] = out.labels();
    skip_tags(&mut out);
    out.op(ST, SCRATCH);
    out.op(MISC | TXA, 0);
    out.branch(JEQ, 14, untagged, NEXT);
    out.op(LD | MEM, SCRATCH);
    out.branch(JEQ, ether_type::IPV4.into(), ipv4, NEXT);
    out.branch(JEQ, ether_type::IPV6.into(), ipv6, NEXT);
    // The last word of each address: Ethernet's, and then those in the IP header.
    for (label, mode, [first, second]) in
        [(None, ABS, [2, 8]), (Some(ipv4), IND, [12, 16]), (Some(ipv6), IND, [20, 36])]
    {
        if let Some(label) = label {
            out.place(label);
        }
        out.op(LD | WORD | mode, first);
        out.op(ST, SCRATCH);
        out.op(LD | WORD | mode, second);
        out.op(LDX | MEM, SCRATCH);
        out.op(ALU | XOR | X, 0);
        out.goto(hashed);
    }
    out.place(hashed);
    // The kernel picks a queue by the highest bits, and multiplying mixes all bits into those.
    out.op(ALU | MUL, 0x9e37_79b1);
    out.end(Verdict::Ours);
    out.place(untagged);
    out.end(Verdict::Host);
    out.finish()
}
