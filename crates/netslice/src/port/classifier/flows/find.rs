//! Finding the entry of a packet's flow.

use super::assembler::Operand::{Constant, Register};
use super::assembler::Operation::{Add, And, ShiftLeft};
use super::assembler::Test::{Below, Equal, HasBits, NotEqual};
use super::*;
use crate::flow_offload::layout::Key;
use netslice_wire::header::Ipv4;
use netslice_wire::{ether_type, protocol};

/// The hop-by-hop, routing and destination options headers of IPv6.
const OPTION_HEADERS: [i32; 3] = [0, 43, 60];
const KEY_PROTOCOL: Place = KEY.part(offset_of!(Key, protocol) as i16, 1);

/// A 16-bit constant, for comparing with two bytes of a header.
pub fn in_network_order(value: u16) -> assembler::Operand {
    Constant(value.to_be().into())
}

impl Writer<'_> {
    /// Copies the Ethernet header and the first 28 bytes after it, and goes on if they are IPv4.
    /// Each call of a helper costs as much as all checks, so this takes the ports along.
    pub(super) fn read_ethernet(&mut self, ipv6: Label, other: Label) {
        self.read_frame(ETHERNET, Constant(0), Constant(Family::V4.transport_offset() + 8), other);
        self.out.when_at(ETHERNET.part(12, 2), Equal, in_network_order(ether_type::IPV6), ipv6);
        self.out.when(R0, NotEqual, in_network_order(ether_type::IPV4), other);
    }

    /// Copies the rest of the IP header, after [`read_ethernet`](Self::read_ethernet).
    pub(super) fn read_ip(&mut self, family: Family, too_short: Label) {
        if family == Family::V6 {
            self.read_frame(IP.part(28, 4), Constant(42), Constant(12), too_short);
        }
    }

    /// Copies the first 8 bytes of the transport header, whose offset is in `KEPT`.
    pub(super) fn read_ports(&mut self, family: Family, too_short: Label) {
        let [is_further_on, done] = self.out.labels();
        if family == Family::V4 {
            self.out.when(KEPT, NotEqual, Constant(family.transport_offset()), is_further_on);
            self.out.copy(TRANSPORT, IP.part(20, 4), 8);
            self.out.goto(done);
        }
        self.out.place(is_further_on);
        self.read_frame(TRANSPORT, Register(KEPT), Constant(8), too_short);
        self.out.place(done);
    }

    /// Goes on with `ENTRY` set if the packet belongs to an active flow, and has no more than the plain headers.
    pub(super) fn find_flow(&mut self, family: Family, exits: Exits) {
        for offset in (0..size_of::<Key>() as i16).step_by(8) {
            self.out.store(KEY.part(offset, 8), Constant(0));
        }
        self.out.store(HOW_TO_WAIT, Constant(verdict::WAIT.into()));
        self.read_ip(family, exits.unknown);
        self.out.copy(KEY_PROTOCOL, family.protocol(), 1);
        match family {
            Family::V4 => self.skip_ipv4_header(exits.unknown),
            Family::V6 => self.skip_ipv6_header(exits.unknown),
        }
        let [has_ports] = self.out.labels();
        self.out.when_at(KEY_PROTOCOL, Equal, Constant(protocol::TCP.into()), has_ports);
        self.out.when(R0, NotEqual, Constant(protocol::UDP.into()), exits.unknown);
        self.out.place(has_ports);
        self.read_ports(family, exits.unknown);

        let field = |offset: usize, len| KEY.part(offset as i16, len);
        let (addresses, len) = family.addresses();
        self.out.store(field(offset_of!(Key, port), 2), Constant(self.flows.port as i32));
        self.out.store(field(offset_of!(Key, is_ipv6), 1), Constant((family == Family::V6).into()));
        self.out.copy(field(offset_of!(Key, ports), 4), TRANSPORT, 4);
        self.out.copy(field(offset_of!(Key, addresses), 4), addresses, len);
        self.out.look_up(self.maps.slots, KEY, exits.unknown);
        self.out.load(R0, Place::new(R0, 0, 4));
        self.out.store(SLOT, Register(R0));
        self.element(self.maps.entries, Register(R0), exits.unknown);
        self.out.set(ENTRY, Register(R0));
        self.out.when_at(word(ENTRY, entry::IS_ACTIVE), Equal, Constant(0), exits.unknown);
        self.out.when(KEPT, NotEqual, Constant(family.transport_offset()), exits.to_stage);
        self.out.when_at(HOW_TO_WAIT, NotEqual, Constant(verdict::WAIT.into()), exits.to_stage);
    }

    /// The later fragments have no ports, so a first fragment makes its flow wait for what follows them.
    fn note_first_fragment(&mut self) {
        self.out.store(HOW_TO_WAIT, Constant(verdict::WAIT_FOR_NEXT.into()));
    }

    /// Leaves the offset of the transport header in `KEPT`.
    fn skip_ipv4_header(&mut self, unknown: Label) {
        const OFFSET: u16 = 0x1fff;
        let [is_fragment, done] = self.out.labels();
        self.out.load(KEPT, IP.part(0, 1));
        self.out.apply(KEPT, And, Constant(0x0f));
        self.out.when(KEPT, Below, Constant(5), unknown);
        self.out.apply(KEPT, ShiftLeft, Constant(2));
        self.out.apply(KEPT, Add, Constant(14));
        self.out.when_at(IP.part(6, 2), HasBits, in_network_order(OFFSET), unknown);
        self.out.when(R0, HasBits, in_network_order(Ipv4::MORE_FRAGMENTS), is_fragment);
        self.out.goto(done);
        self.out.place(is_fragment);
        self.note_first_fragment();
        self.out.place(done);
    }

    /// Like [`skip_ipv4_header`](Self::skip_ipv4_header), past at most one extension header.
    fn skip_ipv6_header(&mut self, unknown: Label) {
        const OFFSET: u16 = 0xfff8;
        let [has_options, has_extension, done] = self.out.labels();
        let fragment = Constant(protocol::IPV6_FRAGMENT.into());
        self.out.set(KEPT, Constant(Family::V6.transport_offset()));
        self.out.when_at(KEY_PROTOCOL, Equal, fragment, has_extension);
        for header in OPTION_HEADERS {
            self.out.when(R0, Equal, Constant(header), has_extension);
        }
        self.out.goto(done);

        self.out.place(has_extension);
        self.read_frame(TRANSPORT, Register(KEPT), Constant(4), unknown);
        self.out.apply(KEPT, Add, Constant(8));
        self.out.copy(KEY_PROTOCOL, TRANSPORT.part(0, 1), 1);
        self.out.when_at(Family::V6.protocol(), NotEqual, fragment, has_options);
        self.out.when_at(TRANSPORT.part(2, 2), HasBits, in_network_order(OFFSET), unknown);
        self.note_first_fragment();
        self.out.goto(done);

        self.out.place(has_options);
        self.out.load(R0, TRANSPORT.part(1, 1));
        self.out.apply(R0, ShiftLeft, Constant(3));
        self.out.apply(KEPT, Add, Register(R0));
        self.out.place(done);
    }
}
