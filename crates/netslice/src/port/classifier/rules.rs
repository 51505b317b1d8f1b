//! What the classifier decides.
//!
//! | Frame | Goes to |
//! |---|---|
//! | Tagged for a VLAN that is left to the host | the host, unless `claim=` matches |
//! | ARP or a neighbour solicitation for an address of `addr=`, or a match for `claim=` | us |
//! | No match for `filter=` | the host |
//! | Claimed, and addressed to the host or to all on the link | us |
//! | The same, but a DHCP answer or neighbour discovery that is claimed only for its source | as below |
//! | IP to one of the host's addresses, and ARP about one | the host |
//! | Link-local control traffic: broadcast ARP and IP, 224.0.0.0/24, ff02::/16, 01:80:c2:00:00:0x | both |
//! | A DHCP answer that is sent to its client's Ethernet address | both |
//! | IP to a network that is left to the host | the host |
//! | Everything else | us, or the host if we take only claims and no UDP pattern matches |
//!
//! Throughout, the index register holds the offset of the header being read.

use super::program::code::*;
use super::program::{Assembler, Label, NEXT, Program, Verdict};
use super::tables::{TableId, value};
use crate::port::intake::{Claim, Destination, Intake, Scope, Vlans};
use netslice_wire::{ether_type, neighbour, protocol};

/// The scratch word that holds the protocol while the index register moves on.
const PROTOCOL: u32 = 0;
/// The scratch word that holds the owner of the destination address.
const OWNER: u32 = 1;
/// The scratch words that hold the Ethernet address of a DHCP client.
const CLIENT: [u32; 2] = [2, 3];
/// An untagged frame with only the fixed part of a DHCP message.
const DHCP_MIN_FRAME: u32 = 14 + 20 + 8 + 236;
const DHCP_SERVER_PORT: u16 = 67;
const DHCP_CLIENT_PORT: u16 = 68;
/// Where `chaddr` is, from the start of the UDP header (RFC 2131 §2).
const DHCP_CLIENT_ADDRESS: u32 = 8 + 28;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    V4,
    V6,
}

impl Family {
    /// The offsets of the source and the destination in the IP header.
    fn addresses(self) -> (u32, u32) {
        if self == Family::V4 { (12, 16) } else { (8, 24) }
    }
}

/// Writes the program for one intake. The labels are where each class of frame goes.
struct Rules<'a> {
    out: Assembler,
    intake: &'a Intake,
    to_host: Label,
    ours: Label,
    both: Label,
    link_control: Label,
    /// Where a frame goes that is neither the host's nor claimed.
    transit: Label,
}

/// The program that decides for `intake`.
pub fn write(intake: &Intake) -> Program {
    let mut out = Assembler::default();
    let [to_host, ours, both] = out.labels();
    let link_control = if intake.without_link_control { to_host } else { both };
    let transit = if intake.only_claims { to_host } else { ours };
    let mut rules = Rules { out, intake, to_host, ours, both, link_control, transit };
    if intake.scope == Scope::Transit {
        rules.vlans_left_to_host();
    }
    if intake.scope == Scope::Transit || !intake.addresses.is_empty() {
        rules.neighbour_requests();
    }
    if intake.scope == Scope::Transit && intake.wants_neighbour_messages {
        rules.neighbour_messages();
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
        if let Some(claim) = &intake.claim_filter
            && verdict != Verdict::Ours
        {
            let [unclaimed] = rules.out.labels();
            rules.out.embed(&claim.program, ours, unclaimed);
            rules.out.place(unclaimed);
        }
        let is_copied = verdict == Verdict::Host && intake.copies_the_rest;
        rules.out.end(if is_copied { Verdict::Both } else { verdict });
    }
    rules.out.finish()
}

/// Leaves the EtherType behind up to two VLAN tags in the accumulator, and the offset of what follows
/// it in the index register.
pub(super) fn skip_tags(out: &mut Assembler) {
    let [untagged] = out.labels();
    for tags in 0..=2 {
        out.op(LDX | IMM, 14 + 4 * tags);
        out.op(LD | HALF | ABS, 12 + 4 * tags);
        if tags < 2 {
            let [tagged] = out.labels();
            out.branch(JEQ, ether_type::VLAN.into(), tagged, NEXT);
            out.branch(JEQ, ether_type::SERVICE_VLAN.into(), NEXT, untagged);
            out.place(tagged);
        }
    }
    out.place(untagged);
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

    fn lookup(&mut self, table: TableId, family: Family, offset: u32) {
        self.out.lookup(table, family == Family::V6, offset);
    }

    /// XDP and TCX run before the kernel hands a tagged frame to its VLAN device, which would get
    /// nothing of what we take here. A tag with VLAN 0 only carries a priority (802.1Q table 9-2).
    fn vlans_left_to_host(&mut self) {
        const VLAN_ID: u32 = 0x0fff;
        if self.intake.host_vlans == Vlans::default() {
            return;
        }
        let [in_frame, tagged, other] = self.out.labels();
        self.out.stripped_tag();
        self.unless(0u32, tagged);
        self.out.op(LD | HALF | ABS, 12);
        self.when(ether_type::VLAN, in_frame);
        self.unless(ether_type::SERVICE_VLAN, other);
        self.out.place(in_frame);
        self.out.op(LD | HALF | ABS, 14);

        self.out.place(tagged);
        self.out.op(ALU | AND, VLAN_ID);
        match &self.intake.host_vlans {
            Vlans::All => self.unless(0u32, self.to_host),
            Vlans::Listed(ids) => ids.iter().for_each(|&id| self.when(id, self.to_host)),
        }
        self.out.place(other);
    }

    /// Takes ARP and neighbour solicitations about the addresses that we answer for.
    fn neighbour_requests(&mut self) {
        let [arp, other] = self.out.labels();
        skip_tags(&mut self.out);
        self.when(ether_type::ARP, arp);
        self.unless(ether_type::IPV6, other);
        self.load(BYTE, 6);
        self.unless(protocol::ICMPV6, other);
        self.load(BYTE, 40);
        self.unless(neighbour::SOLICITATION, other);
        self.lookup(TableId::ANSWERED, Family::V6, 48);
        self.out.branch(JEQ, value::NONE, other, self.ours);
        self.out.place(arp);
        self.lookup(TableId::ANSWERED, Family::V4, 24);
        self.unless(value::NONE, self.ours);
        self.out.place(other);
    }

    /// Copies ARP and neighbour advertisements. Those to an address that we answer for are ours alone.
    fn neighbour_messages(&mut self) {
        let [other] = self.out.labels();
        skip_tags(&mut self.out);
        self.when(ether_type::ARP, self.both);
        self.unless(ether_type::IPV6, other);
        self.load(BYTE, 6);
        self.unless(protocol::ICMPV6, other);
        self.load(BYTE, 40);
        self.unless(neighbour::ADVERTISEMENT, other);
        self.lookup(TableId::ANSWERED, Family::V6, 24);
        self.out.branch(JEQ, value::NONE, self.both, self.ours);
        self.out.place(other);
    }

    fn ethernet(&mut self) {
        let [ipv4, ipv6, arp] = self.out.labels();
        skip_tags(&mut self.out);
        self.when(ether_type::IPV4, ipv4);
        self.when(ether_type::IPV6, ipv6);
        self.when(ether_type::ARP, arp);
        // LACP, spanning tree and 802.1X keep the host's link alive (802.1Q table 8-1).
        self.out.op(LD | WORD | ABS, 0);
        self.unless(0x0180_c200u32, self.transit);
        self.out.op(LD | HALF | ABS, 4);
        self.out.branch(JGT, 0x0f, self.transit, self.link_control);

        self.out.place(arp);
        self.lookup(TableId::DESTINATIONS, Family::V4, 24);
        self.when(value::HOST, self.to_host);
        self.out.op(LD | BYTE | ABS, 0);
        self.out.branch(JSET, 1, self.link_control, self.transit);

        self.out.place(ipv4);
        self.ip(Family::V4);
        self.out.place(ipv6);
        self.ip(Family::V6);
    }

    fn ip(&mut self, family: Family) {
        let [addressed, for_all] = self.out.labels();
        let (_, destination) = family.addresses();
        if family == Family::V4 {
            self.load(WORD, destination);
            self.when(u32::MAX, for_all);
            self.out.op(ALU | AND, 0xffff_ff00);
            self.when(0xe000_0000u32, for_all);
        } else {
            self.load(HALF, destination);
            self.when(0xff02u16, for_all);
        }
        self.lookup(TableId::DESTINATIONS, family, destination);
        self.out.op(ST, OWNER);
        self.when(value::ANSWERED, self.ours);
        if !self.intake.only_claims {
            self.when(value::HOST, addressed);
            self.when(value::BROADCAST, addressed);
            self.when(value::LEFT, self.to_host);
            if family == Family::V4 {
                self.dhcp_answer();
            }
            self.out.goto(self.ours);
        }

        self.out.place(addressed);
        self.claims(family, false);
        self.patterns(family);
        self.out.op(LD | MEM, OWNER);
        self.out.branch(JEQ, value::BROADCAST, self.link_control, self.to_host);

        self.out.place(for_all);
        self.out.op(LD | IMM, value::BROADCAST);
        self.out.op(ST, OWNER);
        self.claims(family, true);
        self.patterns(family);
        self.out.goto(self.link_control);
    }

    /// A DHCP offer is sent to an address that its client does not have yet (RFC 2131 §4.1). One
    /// that is only to be routed is sent to another Ethernet address than the client's.
    fn dhcp_answer(&mut self) {
        let [other] = self.out.labels();
        self.unless(value::OFFERABLE, other);
        self.load(BYTE, 9);
        self.unless(protocol::UDP, other);
        // The length comes first, since a load past the end would give the frame to the host.
        self.out.op(LD | LEN, 0);
        self.out.branch(JGE, DHCP_MIN_FRAME, NEXT, other);
        self.skip_ip_header(Family::V4, other);
        self.load(HALF, 2);
        self.unless(DHCP_CLIENT_PORT, other);
        let parts = [(WORD, 0, CLIENT[0]), (HALF, 4, CLIENT[1])];
        for (size, offset, scratch) in parts {
            self.load(size, DHCP_CLIENT_ADDRESS + offset);
            self.out.op(ST, scratch);
        }
        for (size, offset, scratch) in parts {
            self.out.op(LDX | MEM, scratch);
            self.out.op(LD | size | ABS, offset);
            self.out.branch(JEQ | X, 0, NEXT, other);
        }
        self.out.goto(self.link_control);
        self.out.place(other);
    }

    /// Takes the transit traffic that matches a pattern. All else falls through.
    fn patterns(&mut self, family: Family) {
        if !self.intake.only_claims || self.intake.patterns.is_empty() {
            return;
        }
        let [unmatched] = self.out.labels();
        self.out.op(LD | MEM, OWNER);
        self.when(value::HOST, unmatched);
        self.when(value::LEFT, unmatched);
        skip_tags(&mut self.out);
        self.skip_ip_header(family, unmatched);
        for (protocol, words) in &self.intake.patterns {
            let [other] = self.out.labels();
            self.out.op(LD | MEM, PROTOCOL);
            self.unless(*protocol, other);
            for (offset, values) in words {
                self.load(HALF, (*offset).into());
                self.out.branch(JGE, (*values.start()).into(), NEXT, other);
                self.out.branch(JGT, (*values.end()).into(), other, NEXT);
            }
            self.out.goto(self.ours);
            self.out.place(other);
        }
        self.out.place(unmatched);
    }

    /// Takes what is claimed. All else falls through. `is_for_all` is set for a broadcast or
    /// link-local multicast destination.
    fn claims(&mut self, family: Family, is_for_all: bool) {
        let mut index = 0;
        for claims in self.intake.claims.chunk_by(|a, b| (&a.to, &a.from) == (&b.to, &b.from)) {
            self.claim_group(index, claims, family, is_for_all);
            index += claims.len();
        }
    }

    /// `claims` are for the same addresses, and `index` is that of the first.
    fn claim_group(&mut self, index: usize, claims: &[Claim], family: Family, is_for_all: bool) {
        let Claim { to, from, .. } = &claims[0];
        if matches!(to, Destination::AddressOf(_)) && (is_for_all || family == Family::V6) {
            return;
        }
        let (source, destination) = family.addresses();
        let [unclaimed] = self.out.labels();
        // An earlier group has moved the index register on.
        skip_tags(&mut self.out);
        if *to == Destination::Host {
            self.out.op(LD | MEM, OWNER);
            self.unless(value::HOST, unclaimed);
        } else if *to != Destination::Anywhere {
            self.lookup(TableId::claimed_to(index), family, destination);
            if is_for_all {
                self.unless(value::GROUP, unclaimed)
            } else {
                self.when(value::NONE, unclaimed)
            }
        }
        if from.is_some() {
            self.lookup(TableId::claimed_from(index), family, source);
            self.when(value::NONE, unclaimed);
        }
        match claims.iter().any(|claim| claim.protocol.is_none()) {
            true if from.is_some() => self.all_but_dhcp_and_nd(family, unclaimed),
            true => self.out.goto(self.ours),
            false => self.claimed(index, claims, family, unclaimed),
        }
        self.out.place(unclaimed);
    }

    /// Takes all but what the host needs to stay on its link, whatever address the sender has: DHCP
    /// answers, and neighbour discovery that no router has forwarded (RFC 4861 §7.1).
    fn all_but_dhcp_and_nd(&mut self, family: Family, excepted: Label) {
        if family == Family::V4 {
            self.load(BYTE, 9);
            self.unless(protocol::UDP, self.ours);
            self.skip_ip_header(family, self.ours);
            self.load(HALF, 0);
            self.unless(DHCP_SERVER_PORT, self.ours);
            self.load(HALF, 2);
            self.when(DHCP_CLIENT_PORT, excepted);
        } else {
            self.load(BYTE, 6);
            self.unless(protocol::ICMPV6, self.ours);
            self.load(BYTE, 7);
            self.unless(u8::MAX, self.ours);
            self.load(BYTE, 40);
            self.when(neighbour::SOLICITATION, excepted);
            self.when(neighbour::ADVERTISEMENT, excepted);
        }
        self.out.goto(self.ours);
    }

    /// Takes what is claimed, and ICMP errors about what was sent from a claimed port.
    fn claimed(&mut self, index: usize, claims: &[Claim], family: Family, otherwise: Label) {
        let [later_fragment, error] = self.out.labels();
        self.skip_ip_header(family, later_fragment);
        self.match_claims(index, claims, 2);

        self.out.op(LD | MEM, PROTOCOL);
        self.unless(
            if family == Family::V4 { protocol::ICMP } else { protocol::ICMPV6 },
            otherwise,
        );
        self.load(BYTE, 0);
        if family == Family::V4 {
            // These are Destination Unreachable, Time Exceeded and Parameter Problem.
            self.when(3u8, error);
            self.when(11u8, error);
            self.unless(12u8, otherwise);
        } else {
            self.out.branch(JGE, 128, otherwise, NEXT); // RFC 4443 §2.1
        }
        self.out.place(error);
        self.out.op(LD | IMM, 8);
        self.advance();
        self.skip_ip_header(family, otherwise);
        self.match_claims(index, claims, 0);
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

    /// Stores the protocol and advances to its header, which a non-initial fragment does not have.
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

    fn match_claims(&mut self, first_index: usize, claims: &[Claim], port_offset: u32) {
        for (index, claim) in (first_index..).zip(claims) {
            let [other] = self.out.labels();
            self.out.op(LD | MEM, PROTOCOL);
            self.unless(claim.protocol.unwrap_or(0), other);
            let is_echo = claim.protocol == Some(protocol::ICMP) && claim.ports.is_some();
            if is_echo {
                // A reply, or in an error the request.
                let [query] = self.out.labels();
                let [echo, timestamp] = if port_offset == 0 { [8u8, 13] } else { [0, 14] };
                self.load(BYTE, 0);
                self.when(echo, query);
                self.unless(timestamp, other);
                self.out.place(query);
            }
            if claim.port_set.is_some() {
                self.lookup(TableId::claimed_ports(index), Family::V4, port_offset);
                self.when(value::NONE, other);
            } else if let Some(ports) = &claim.ports {
                self.load(HALF, if is_echo { 4 } else { port_offset });
                self.out.branch(JGE, (*ports.start()).into(), NEXT, other);
                self.out.branch(JGT, (*ports.end()).into(), other, NEXT);
            }
            self.out.goto(if is_echo { self.both } else { self.ours });
            self.out.place(other);
        }
    }
}
