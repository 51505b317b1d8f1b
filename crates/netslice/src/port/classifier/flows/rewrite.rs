//! Changing a packet's headers, and sending it out of another device.

use super::assembler::Operand::{Constant, Register};
use super::assembler::Operation::{Add, Subtract, Xor};
use super::assembler::Test::{AtLeast, Equal, NotEqual};
use super::checks::{TCP_CHECKSUM, UDP, UDP_CHECKSUM};
use super::find::in_network_order;
use super::*;
use crate::flow_offload::layout::flag;

// Flags of the helpers for a socket buffer.
/// Keeps the sum of the whole packet, which some NICs give, in step with a change.
const RECOMPUTE_SUM: i32 = 1;
const IN_PSEUDO_HEADER: i32 = 1 << 4;
const ZERO_IS_NO_CHECKSUM: i32 = 1 << 5;

const ADDRESS_CHANGE: Place = rule(offset_of!(Rule, address_change), 2);
const PORT_CHANGE: Place = rule(offset_of!(Rule, port_change), 2);
const NEW_PORTS: Place = rule(offset_of!(Rule, new_ports), 4);

impl Writer<'_> {
    /// The socket filter has checked the packet, but its copy of the headers is gone.
    pub(super) fn forward_by_tcx(&mut self) {
        let [ipv6, fails] = self.out.labels();
        self.read_ethernet(ipv6, fails);
        for family in [Family::V4, Family::V6] {
            if family == Family::V6 {
                self.out.place(ipv6);
            }
            self.read_ip(family, fails);
            self.read_lengths(family);
            self.out.set(KEPT, Constant(family.transport_offset()));
            self.read_ports(family, fails);
            self.forward(family);
        }
        self.out.place(fails);
        self.out.exit_with(TCX_DROP);
    }

    /// Ends the program.
    pub(super) fn forward(&mut self, family: Family) {
        let [is_bridged, has_ports, fails] = self.out.labels();
        self.unless_flag(flag::TRANSLATES, has_ports);
        self.translate(family, fails);
        self.out.place(has_ports);

        self.unless_flag(flag::ROUTED, is_bridged);
        self.strip_padding(fails);
        self.out.load(R0, family.ttl());
        self.out.apply(R0, Subtract, Constant(1));
        self.out.store(family.ttl(), Register(R0));
        if family == Family::V4 {
            self.out.set(R1, in_network_order(!0x0100));
            self.adjust_checksum(IP.part(10, 2));
        }
        self.out.place(is_bridged);

        let new_macs = rule(offset_of!(Rule, new_macs), 2);
        if family == Family::V4 {
            // A valid IPv4 header always has the same sum, so both headers can go in one call.
            self.out.copy(ETHERNET, new_macs, 12);
            self.write_frame(0, ETHERNET, family.transport_offset(), 0, fails);
        } else {
            self.write_frame(14, IP, family.header_len(), RECOMPUTE_SUM, fails);
            self.write_frame(0, new_macs, 12, 0, fails);
        }
        self.out.load(R1, rule(offset_of!(Rule, device), 4));
        self.out.set(R2, Constant(0));
        self.out.call(REDIRECT);
        self.out.exit();

        self.out.place(fails);
        self.out.exit_with(if self.is_xdp() { XDP_DROP } else { TCX_DROP });
    }

    fn write_frame(&mut self, offset: i32, from: Place, len: i32, flags: i32, fails: Label) {
        self.out.set(R1, Register(CONTEXT));
        self.out.set(R2, Constant(offset));
        self.out.address_of(R3, from);
        self.out.set(R4, Constant(len));
        self.out.set(R5, Constant(flags));
        self.out.call(if self.is_xdp() { XDP_STORE_BYTES } else { STORE_BYTES });
        self.out.when(R0, NotEqual, Constant(0), fails);
    }

    fn strip_padding(&mut self, fails: Label) {
        let [done] = self.out.labels();
        self.out.load(R2, UNPADDED_LEN);
        self.out.load(R3, FRAME_LEN);
        self.out.when(R2, AtLeast, Register(R3), done);
        if self.is_xdp() {
            self.out.apply(R2, Subtract, Register(R3));
        }
        self.out.set(R1, Register(CONTEXT));
        self.out.set(R3, Constant(0));
        self.out.call(if self.is_xdp() { XDP_ADJUST_TAIL } else { CHANGE_TAIL });
        self.out.when(R0, NotEqual, Constant(0), fails);
        self.out.place(done);
    }

    /// Adds the change in R1 to a checksum on the stack (RFC 1624, equation 3), and leaves that in R0.
    fn adjust_checksum(&mut self, checksum: Place) {
        self.out.load(R0, checksum);
        self.out.apply(R0, Xor, Constant(0xffff));
        self.out.apply(R0, Add, Register(R1));
        self.out.fold(R0);
        self.out.apply(R0, Xor, Constant(0xffff));
        self.out.store(checksum, Register(R0));
    }

    /// Changes the addresses on the stack, and the ports and the transport checksum in the frame.
    fn translate(&mut self, family: Family, fails: Label) {
        let (addresses, len) = family.addresses();
        self.out.copy(addresses, rule(offset_of!(Rule, new_addresses), 4), len);
        if family == Family::V4 {
            self.out.load(R1, ADDRESS_CHANGE);
            self.adjust_checksum(IP.part(10, 2));
        }
        self.out.copy(TRANSPORT, NEW_PORTS, 4);

        let [is_udp, may_be_unfinished, has_checksum, done] = self.out.labels();
        let offset = family.transport_offset();
        self.out.when_at(family.protocol(), Equal, UDP, is_udp);
        if self.is_xdp() {
            self.adjust_transport_checksum(TCP_CHECKSUM);
            self.write_frame(offset, TRANSPORT, 20, 0, fails);
        } else {
            self.ask_kernel_to_translate(offset, TCP_CHECKSUM, 0, fails);
        }
        self.out.goto(done);

        self.out.place(is_udp);
        let checksum = TRANSPORT.part(UDP_CHECKSUM, 2);
        self.out.when_at(checksum, Equal, Constant(0), has_checksum);
        if !self.is_xdp() {
            // In a tunnel's packet the inner checksum may be the unfinished one, which the kernel's
            // helper would take for this. So it gets only those that look unfinished themselves.
            self.sum_pseudo_header(R1);
            self.out.when_at(checksum, Equal, Register(R1), may_be_unfinished);
        }
        self.adjust_transport_checksum(UDP_CHECKSUM);
        self.out.when(R0, NotEqual, Constant(0), has_checksum);
        self.out.store(checksum, Constant(0xffff));
        self.out.place(has_checksum);
        self.write_frame(offset, TRANSPORT, 8, RECOMPUTE_SUM, fails);
        if !self.is_xdp() {
            self.out.goto(done);
            self.out.place(may_be_unfinished);
            self.ask_kernel_to_translate(offset, UDP_CHECKSUM, ZERO_IS_NO_CHECKSUM, fails);
        }
        self.out.place(done);
    }

    fn adjust_transport_checksum(&mut self, checksum: i16) {
        self.out.load(R1, ADDRESS_CHANGE);
        self.out.load(R0, PORT_CHANGE);
        self.out.apply(R1, Add, Register(R0));
        self.adjust_checksum(TRANSPORT.part(checksum, 2));
    }

    /// Only the kernel knows whether a socket buffer's checksum is unfinished, and so lacks the ports.
    fn ask_kernel_to_translate(&mut self, offset: i32, checksum: i16, flags: i32, fails: Label) {
        for (change, flags) in [(ADDRESS_CHANGE, flags | IN_PSEUDO_HEADER), (PORT_CHANGE, flags)] {
            self.out.set(R1, Register(CONTEXT));
            self.out.set(R2, Constant(offset + i32::from(checksum)));
            self.out.set(R3, Constant(0));
            self.out.load(R4, change);
            self.out.set(R5, Constant(flags));
            self.out.call(REPLACE_L4_CHECKSUM);
            self.out.when(R0, NotEqual, Constant(0), fails);
        }
        self.write_frame(offset, TRANSPORT, 4, 0, fails);
    }
}
