//! What the classifier decides.
//!
//! | Frame | Goes to |
//! |---|---|
//! | A question about an address of `addr=`, or a match for `claim=` | us |
//! | No match for `filter=` | the host |
//! | Claimed, and addressed to the host or to all on the link | us |
//! | IP to one of the host's addresses, and ARP about one | the host |
//! | Link chatter: broadcast ARP and IP, 224.0.0.0/24, ff02::/16, 01:80:c2:00:00:0x | both |
//! | Everything else | us |
//!
//! Throughout, the index register holds the offset of the header being read.

use super::Host;
use super::program::code::*;
use super::program::{Label, NEXT, Program, Verdict, Writer};
use crate::port::intake::{Claim, Intake, Scope};
use netslice_wire::{Mac, ether_type, neighbour, protocol};
use std::net::IpAddr;

/// The scratch word that holds the protocol while the index register moves on.
const PROTOCOL: u32 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    V4,
    V6,
}

struct Rules<'a> {
    out: Writer,
    claims: &'a [Claim],
    /// Addresses that no claim is for.
    spared: Vec<IpAddr>,
    host: &'a Host,
    mac: Mac,
    to_host: Label,
    ours: Label,
    both: Label,
    chatter: Label,
}

pub fn write(intake: &Intake, host: &Host, device: u32, mac: Mac) -> Program {
    let mut out = Writer::default();
    let [to_host, ours, both] = out.labels();
    let chatter = if intake.without_chatter { to_host } else { both };
    let spared = if intake.spares_device && !host.is_crowded() {
        host.addresses_of(device)
    } else {
        Vec::new()
    };
    let mut rules =
        Rules { out, spared, claims: &intake.claims, host, mac, to_host, ours, both, chatter };
    let behind_us = if intake.scope == Scope::Transit { &host.behind_us[..] } else { &[] };
    let answered = [&intake.addresses, behind_us].concat();
    if !answered.is_empty() {
        rules.questions(&answered);
    }
    if let Some(filter) = &intake.filter {
        let [matches] = rules.out.labels();
        rules.out.embed(&filter.program, matches, to_host);
        rules.out.place(matches);
    }
    match intake.scope {
        Scope::Nothing => rules.out.goto(to_host),
        Scope::Copies => rules.out.goto(both),
        Scope::Everything => rules.out.goto(ours),
        Scope::Transit => rules.ethernet(),
    }
    for (label, verdict) in [(to_host, Verdict::Host), (both, Verdict::Both), (ours, Verdict::Ours)]
    {
        rules.out.place(label);
        if let Some(claim) = intake.claim_filter.as_ref().filter(|_| verdict != Verdict::Ours) {
            let [unclaimed] = rules.out.labels();
            rules.out.embed(&claim.program, ours, unclaimed);
            rules.out.place(unclaimed);
        }
        rules.out.end(verdict);
    }
    rules.out.finish()
}

impl Rules<'_> {
    fn load(&mut self, size: u16, offset: u32) {
        self.out.op(LD | size | IND, offset);
    }

    fn when(&mut self, value: impl Into<u32>, label: Label) {
        self.out.branch(JEQ, value.into(), label, NEXT);
    }

    fn unless(&mut self, value: impl Into<u32>, label: Label) {
        self.out.branch(JEQ, value.into(), NEXT, label);
    }

    /// Takes ARP and neighbour solicitations about `addresses`.
    fn questions(&mut self, addresses: &[IpAddr]) {
        let [arp, other] = self.out.labels();
        self.skip_tags();
        self.when(ether_type::ARP, arp);
        self.unless(ether_type::IPV6, other);
        self.load(BYTE, 6);
        self.unless(protocol::ICMPV6, other);
        self.load(BYTE, 40);
        self.unless(neighbour::SOLICITATION, other);
        self.among(addresses.iter().copied().filter(IpAddr::is_ipv6), 48, self.ours);
        self.out.goto(other);
        self.out.place(arp);
        self.among(addresses.iter().copied().filter(IpAddr::is_ipv4), 24, self.ours);
        self.out.place(other);
    }

    /// Jumps to `label` if the address at `offset` is one of `addresses`, all of one family.
    fn among(&mut self, addresses: impl IntoIterator<Item = IpAddr>, offset: u32, label: Label) {
        for (index, address) in addresses.into_iter().enumerate() {
            match address {
                IpAddr::V4(address) => {
                    if index == 0 {
                        self.load(WORD, offset);
                    }
                    self.when(address.to_bits(), label);
                }
                IpAddr::V6(address) => {
                    let [other] = self.out.labels();
                    // From the last word, which is the likeliest to differ.
                    for word in (0..4).rev() {
                        self.load(WORD, offset + 4 * word);
                        let same = if word == 0 { label } else { NEXT };
                        self.out.branch(
                            JEQ,
                            (address.to_bits() >> (96 - 32 * word)) as u32,
                            same,
                            other,
                        );
                    }
                    self.out.place(other);
                }
            }
        }
    }

    /// Leaves the EtherType behind up to two VLAN tags in the accumulator.
    fn skip_tags(&mut self) {
        let [untagged] = self.out.labels();
        for tags in 0..=2 {
            self.out.op(LDX | IMM, 14 + 4 * tags);
            self.out.op(LD | HALF | ABS, 12 + 4 * tags);
            if tags < 2 {
                let [tagged] = self.out.labels();
                self.when(ether_type::VLAN, tagged);
                self.unless(ether_type::SERVICE_VLAN, untagged);
                self.out.place(tagged);
            }
        }
        self.out.place(untagged);
    }

    fn ethernet(&mut self) {
        let [ipv4, ipv6, arp] = self.out.labels();
        self.skip_tags();
        self.when(ether_type::IPV4, ipv4);
        self.when(ether_type::IPV6, ipv6);
        self.when(ether_type::ARP, arp);
        // LACP, spanning tree and 802.1X keep the host's link alive (802.1Q table 8-1).
        self.out.op(LD | WORD | ABS, 0);
        self.unless(0x0180_c200u32, self.ours);
        self.out.op(LD | HALF | ABS, 4);
        self.out.branch(JGT, 0x0f, self.ours, self.chatter);

        self.out.place(arp);
        self.for_host(Family::V4, 24, self.to_host);
        self.out.op(LD | BYTE | ABS, 0);
        self.out.branch(JSET, 1, self.chatter, self.ours);

        self.out.place(ipv4);
        self.ip(Family::V4);
        self.out.place(ipv6);
        self.ip(Family::V6);
    }

    fn ip(&mut self, family: Family) {
        let [for_host, for_all] = self.out.labels();
        let spared =
            self.spared.clone().into_iter().filter(|own| own.is_ipv4() == (family == Family::V4));
        self.among(spared, if family == Family::V4 { 16 } else { 24 }, self.to_host);
        if family == Family::V4 {
            self.for_host(family, 16, for_host);
            self.load(WORD, 16);
            let subnets = self.host.broadcasts().into_iter().filter(|_| !self.host.is_crowded());
            for broadcast in subnets.chain([u32::MAX]).collect::<Vec<_>>() {
                self.when(broadcast, for_all);
            }
            self.out.op(ALU | AND, 0xffff_ff00);
            self.out.branch(JEQ, 0xe000_0000, for_all, self.ours);
        } else {
            self.for_host(family, 24, for_host);
            self.load(HALF, 24);
            self.out.branch(JEQ, 0xff02, for_all, self.ours);
        }
        for (label, otherwise) in [(for_host, self.to_host), (for_all, self.chatter)] {
            self.out.place(label);
            if !self.claims.is_empty() {
                self.claimed(family, otherwise);
            }
            self.out.goto(otherwise);
        }
    }

    /// Jumps to `label` if the address at `offset` is the host's.
    fn for_host(&mut self, family: Family, offset: u32, label: Label) {
        if self.host.is_crowded() {
            let ([a, b, c, d, e, f], [other]) = (self.mac.0, self.out.labels());
            self.out.op(LD | WORD | ABS, 0);
            self.unless(u32::from_be_bytes([a, b, c, d]), other);
            self.out.op(LD | HALF | ABS, 4);
            self.when(u16::from_be_bytes([e, f]), label);
            self.out.place(other);
        } else {
            self.among(self.host.of_family(family == Family::V6), offset, label);
        }
    }

    /// Takes what is claimed, and ICMP errors about what was sent from a claimed port.
    fn claimed(&mut self, family: Family, otherwise: Label) {
        let [later_fragment, error] = self.out.labels();
        self.skip_ip_header(family, later_fragment);
        self.match_claims(2);

        self.out.op(LD | MEM, PROTOCOL);
        self.unless(
            if family == Family::V4 { protocol::ICMP } else { protocol::ICMPV6 },
            otherwise,
        );
        self.load(BYTE, 0);
        if family == Family::V4 {
            [3u8, 11].into_iter().for_each(|kind| self.when(kind, error));
            self.unless(12u8, otherwise);
        } else {
            self.out.branch(JGE, 128, otherwise, NEXT); // RFC 4443 §2.1
        }
        self.out.place(error);
        self.out.op(LD | IMM, 8);
        self.advance();
        self.skip_ip_header(family, otherwise);
        self.match_claims(0);
        self.out.goto(otherwise);

        self.out.place(later_fragment);
        self.out.op(LD | MEM, PROTOCOL);
        for claim in self.claims {
            self.when(claim.protocol, if claim.ports.is_some() { self.both } else { self.ours });
        }
    }

    /// Notes the protocol and moves on to its header, which a later fragment does not have.
    fn skip_ip_header(&mut self, family: Family, later_fragment: Label) {
        self.load(BYTE, if family == Family::V4 { 9 } else { 6 });
        self.out.op(ST, PROTOCOL);
        if family == Family::V4 {
            self.load(HALF, 6);
            self.out.branch(JSET, 0x1fff, later_fragment, NEXT);
            self.load(BYTE, 0);
            self.out.op(ALU | AND, 0x0f);
            self.out.op(ALU | LSH, 2);
        } else {
            let [whole, sized] = self.out.labels();
            self.unless(protocol::IPV6_FRAGMENT, whole);
            self.load(BYTE, 40);
            self.out.op(ST, PROTOCOL);
            self.load(HALF, 42);
            self.out.branch(JSET, 0xfff8, later_fragment, NEXT);
            self.out.op(LD | IMM, 48);
            self.out.goto(sized);
            self.out.place(whole);
            self.out.op(LD | IMM, 40);
            self.out.place(sized);
        }
        self.advance();
    }

    /// Moves the index register on by the accumulator.
    fn advance(&mut self) {
        self.out.op(ALU | ADD | X, 0);
        self.out.op(MISC | TAX, 0);
    }

    fn match_claims(&mut self, port_offset: u32) {
        for claim in self.claims {
            let [other] = self.out.labels();
            self.out.op(LD | MEM, PROTOCOL);
            self.unless(claim.protocol, other);
            let is_echo = claim.protocol == protocol::ICMP && claim.ports.is_some();
            if is_echo {
                // A reply, or in an error the request.
                self.load(BYTE, 0);
                self.unless(if port_offset == 0 { 8u8 } else { 0 }, other);
            }
            if let Some(ports) = &claim.ports {
                self.load(HALF, if is_echo { 4 } else { port_offset });
                self.out.branch(JGE, (*ports.start()).into(), NEXT, other);
                self.out.branch(JGT, (*ports.end()).into(), other, NEXT);
            }
            self.out.goto(if is_echo { self.both } else { self.ours });
            self.out.place(other);
        }
    }
}
