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
use crate::port::intake::{Claim, Intake, Place, Scope};
use netslice_wire::{Mac, Prefix, ether_type, neighbour, protocol};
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
    host: &'a Host,
    mac: Mac,
    to_host: Label,
    ours: Label,
    both: Label,
    chatter: Label,
}

pub fn write(intake: &Intake, host: &Host, mac: Mac) -> Program {
    let mut out = Writer::default();
    let [to_host, ours, both] = out.labels();
    let chatter = if intake.without_chatter { to_host } else { both };
    let mut rules = Rules { out, claims: &intake.claims, host, mac, to_host, ours, both, chatter };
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
        for (label, otherwise, is_unicast) in
            [(for_host, self.to_host, true), (for_all, self.chatter, false)]
        {
            self.out.place(label);
            for claims in self.claims.chunk_by(|a, b| (&a.to, &a.from) == (&b.to, &b.from)) {
                self.claim_group(claims, family, is_unicast);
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

    /// Jumps to `label` if the address at `offset` is in `net`.
    fn within(&mut self, net: Prefix, offset: u32, label: Label) {
        let ([other], bits) = (self.out.labels(), u32::from(net.bits()));
        let network = match net.network() {
            IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
            IpAddr::V6(address) => address.to_bits(),
        };
        for word in 0..bits.div_ceil(32) {
            self.load(WORD, offset + 4 * word);
            self.out.op(ALU | AND, u32::MAX << (32 * word + 32).saturating_sub(bits));
            self.unless((network >> (96 - 32 * word)) as u32, other);
        }
        self.out.goto(label);
        self.out.place(other);
    }

    /// `claims` are for the same addresses. It goes on behind them if none matches.
    fn claim_group(&mut self, claims: &[Claim], family: Family, is_unicast: bool) {
        let (ipv6, Claim { to, from, .. }) = (family == Family::V6, &claims[0]);
        let fits = |address: &IpAddr| address.is_ipv6() == ipv6;
        let destinations: Option<Vec<_>> = match to {
            Place::Anywhere => None,
            Place::AddressOf(device) => {
                let own = self.host.addresses_of(*device as u32).into_iter().find(IpAddr::is_ipv4);
                Some(own.into_iter().filter(|own| is_unicast && fits(own)).collect())
            }
            Place::Within(nets) if is_unicast => {
                let own = self.host.of_family(ipv6).into_iter();
                Some(own.filter(|&own| nets.iter().any(|net| net.contains(own))).collect())
            }
            Place::Within(nets) => {
                let groups = nets.iter().map(|net| net.network()).filter(IpAddr::is_multicast);
                Some(groups.filter(fits).collect())
            }
        };
        let sources: Vec<_> = from.iter().filter(|net| fits(&net.network())).collect();
        if destinations.as_ref().is_some_and(Vec::is_empty) || sources.is_empty() != from.is_empty()
        {
            return;
        }
        let [to_it, from_it, unclaimed] = self.out.labels();
        // An earlier group has moved the index register on.
        self.skip_tags();
        if let Some(destinations) = destinations {
            self.among(destinations, if ipv6 { 24 } else { 16 }, to_it);
            self.out.goto(unclaimed);
        }
        self.out.place(to_it);
        if !sources.is_empty() {
            sources.iter().for_each(|&&net| self.within(net, if ipv6 { 8 } else { 12 }, from_it));
            self.out.goto(unclaimed);
        }
        self.out.place(from_it);
        match claims.iter().any(|claim| claim.protocol.is_none()) {
            true => self.out.goto(self.ours),
            false => self.claimed(claims, family, unclaimed),
        }
        self.out.place(unclaimed);
    }

    /// Takes what is claimed, and ICMP errors about what was sent from a claimed port.
    fn claimed(&mut self, claims: &[Claim], family: Family, otherwise: Label) {
        let [later_fragment, error] = self.out.labels();
        self.skip_ip_header(family, later_fragment);
        self.match_claims(claims, 2);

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
        self.match_claims(claims, 0);
        self.out.goto(otherwise);

        self.out.place(later_fragment);
        self.out.op(LD | MEM, PROTOCOL);
        for claim in claims {
            self.when(
                claim.protocol.unwrap_or(0),
                if claim.ports.is_some() { self.both } else { self.ours },
            );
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

    fn match_claims(&mut self, claims: &[Claim], port_offset: u32) {
        for claim in claims {
            let [other] = self.out.labels();
            self.out.op(LD | MEM, PROTOCOL);
            self.unless(claim.protocol.unwrap_or(0), other);
            let is_echo = claim.protocol == Some(protocol::ICMP) && claim.ports.is_some();
            if is_echo {
                // A reply, or in an error the request.
                let ([query], [echo, timestamp]) =
                    (self.out.labels(), if port_offset == 0 { [8u8, 13] } else { [0, 14] });
                self.load(BYTE, 0);
                self.when(echo, query);
                self.unless(timestamp, other);
                self.out.place(query);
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
