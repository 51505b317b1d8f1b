//! tcpdump's filter expressions.

use super::program::{Op, Program, Verdict, code};
use crate::flow_offload::Flow;
use crate::sys::libpcap::{self, CompileError};
use crate::sys::packet::Instruction;
use crate::{Error, ErrorKind, Result};
use netslice_wire::capture::{Format, LinkType, MAX_RECORD};
use netslice_wire::{Builder, protocol};
use std::ops::Range;

/// The kernel's `BPF_MAXINSNS`.
const MAX_INSTRUCTIONS: usize = 4096;

/// A compiled filter expression, in the language of tcpdump. See `man pcap-filter`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    pub(crate) text: String,
    /// The program gives [`Verdict::Ours`] for a match.
    pub(super) program: Program,
}

impl Filter {
    /// Compiles an expression for Ethernet frames, with the system's libpcap.
    pub fn new(text: &str) -> Result<Self> {
        Self::compile(text, LinkType::ETHERNET, false)
    }

    /// Whether the filter matches an Ethernet frame.
    #[inline]
    pub fn accepts(&self, frame: &[u8]) -> bool {
        self.matches(frame, frame.len())
    }

    pub(crate) fn everything() -> Self {
        Filter { text: String::new(), program: Program::giving(Verdict::Ours) }
    }

    /// The program as classic BPF, to send to another process.
    pub(crate) fn instructions(&self) -> Vec<(u16, u8, u8, u32)> {
        let instruction = |(at, op): (usize, &Op)| match *op {
            Op::End(verdict) => (code::RET, 0, 0, (verdict == Verdict::Ours).into()),
            Op::Goto(to) => (code::JMP, 0, 0, to.wrapping_sub(at + 1) as u32),
            Op::If { code, k, yes, no } => (code, (yes - at - 1) as u8, (no - at - 1) as u8, k),
            Op::Do { code, k } => (code, 0, 0, k),
            // No compiled expression has these.
            Op::Lookup { .. } | Op::StrippedTag => (code::RET, 0, 0, 0),
        };
        self.program.0.iter().enumerate().map(instruction).collect()
    }

    /// A filter from another process. Any instructions are safe to interpret, so this only bounds
    /// the time that they take.
    pub(crate) fn from_instructions(instructions: &[(u16, u8, u8, u32)]) -> Option<Self> {
        if instructions.len() > MAX_INSTRUCTIONS {
            return None;
        }
        let whole = |&(code, if_true, if_false, k): &_| Instruction { code, if_true, if_false, k };
        let ops =
            instructions.iter().enumerate().map(|(at, fields)| operation((at, &whole(fields))));
        let filter = Filter { text: String::new(), program: Program(ops.collect()) };
        filter.without_loops().ok()
    }

    /// Compiles an expression for any link type. A loopback header is in the byte order of its
    /// file, which `big_endian` gives.
    pub(crate) fn compile(text: &str, link_type: LinkType, big_endian: bool) -> Result<Self> {
        let mut bytes = Vec::new();
        Format::Pcap.interface(link_type, MAX_RECORD as u32, &mut bytes);
        if big_endian {
            // These are the fields of the file header that are not zero.
            for field in [0..4, 4..6, 6..8, 16..20, 20..24] {
                bytes[field].reverse();
            }
        }
        let thing = match link_type {
            LinkType::ETHERNET => format!("the filter `{text}`"),
            other => format!("the filter `{text}` on link type {other}"),
        };
        let instructions =
            libpcap::compile(text, bytes.try_into().unwrap_or_default()).map_err(|refusal| {
                match refusal {
                    CompileError::Failed(complaint) => {
                        Error::new(thing, complaint).fix("see `man pcap-filter`")
                    }
                    CompileError::NotInstalled => {
                        Error::new(thing, "libpcap compiles filters, and is not installed")
                            .with_kind(ErrorKind::Unsupported)
                            .fix("install it, on Debian as libpcap0.8")
                    }
                }
            })?;
        Ok(Filter {
            text: text.into(),
            program: Program(instructions.iter().enumerate().map(operation).collect()),
        })
    }

    /// Whether the filter matches a packet, whose length was `len` before any snap length cut it.
    #[inline]
    pub(crate) fn matches(&self, packet: &[u8], len: usize) -> bool {
        self.program.run(packet, len as u32) == Verdict::Ours
    }

    /// Whether the filter could match some packet of an offloaded flow.
    pub(crate) fn may_match(&self, flow: &Flow) -> bool {
        const IPV4_FLAGS: usize = 20;
        let key = flow.key();
        let builder = match key.protocol() {
            protocol::TCP => Builder::tcp(key.source(), key.destination(), 0),
            _ => Builder::udp(key.source(), key.destination()),
        };
        let mut packet = builder.macs(flow.source_mac(), flow.destination_mac()).build();
        let may_match = |packet: &[u8], known: &[Range<usize>]| {
            self.program.run_partly(packet, known) != Some(Verdict::Host)
        };
        // These are the Ethernet header, the protocol, the addresses and the ports. IPv4 adds the
        // header length and the flags, of which DF may be either way.
        if key.source().is_ipv6() {
            return may_match(&packet, &[0..14, 20..21, 22..58]);
        }
        [0x40, 0].into_iter().any(|flags| {
            packet[IPV4_FLAGS] = flags;
            may_match(&packet, &[0..15, 20..22, 23..24, 26..38])
        })
    }

    /// Fails if the program jumps backwards, which the kernel does not allow.
    pub(crate) fn without_loops(self) -> Result<Self> {
        let backwards = |(at, op): (usize, &Op)| matches!(*op, Op::Goto(to) if to <= at);
        if self.program.0.iter().enumerate().any(backwards) {
            Err(Error::new(format!("the filter `{}`", self.text), "the kernel runs no loops")
                .fix("use `proto` in place of `protochain`"))
        } else {
            Ok(self)
        }
    }
}

fn operation((at, &Instruction { code, if_true, if_false, k }): (usize, &Instruction)) -> Op {
    match code & code::CLASS {
        code::RET => Op::End(if k == 0 { Verdict::Host } else { Verdict::Ours }),
        code::JMP if code == code::JMP => Op::Goto((at + 1).wrapping_add_signed(k as i32 as isize)),
        code::JMP => Op::If {
            code,
            k,
            yes: at + 1 + usize::from(if_true),
            no: at + 1 + usize::from(if_false),
        },
        _ => Op::Do { code, k },
    }
}

impl std::str::FromStr for Filter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(text)
    }
}
