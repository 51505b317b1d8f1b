//! The checks that send a packet of an offloaded flow to the stage after all.

use super::assembler::Operand::{Constant, Register};
use super::assembler::Operation::{Add, And, Or, ShiftLeft, ShiftRight, Subtract, Xor};
use super::assembler::Test::*;
use super::find::in_network_order;
use super::*;
use crate::flow_offload::layout::{flag, window};
use netslice_wire::header::{Ipv4, Tcp};
use netslice_wire::protocol;

pub const ROUTED: i32 = flag::ROUTED as i32;
pub const UDP: assembler::Operand = Constant(protocol::UDP as i32);
pub const TCP_CHECKSUM: i16 = 16;
pub const UDP_CHECKSUM: i16 = 6;

const ECE: u8 = 0x40;
const CHUNK_LEN: i32 = 128;
/// The verifier follows a loop only for the privileged, so the code that sums is unrolled. A longer
/// packet whose checksum has to be verified goes to the stage.
const CHUNKS: i32 = 12;
const SEQUENCE: Place = TRANSPORT.part(4, 4);
const SEGMENT_SIZE: Place = Place::new(CONTEXT, GSO_SIZE, 4);

impl Writer<'_> {
    /// Goes to `lacks_it` unless the flow's rule has `flag`.
    pub(super) fn unless_flag(&mut self, flag: u8, lacks_it: Label) {
        self.out.load(R0, FLAGS);
        self.out.apply(R0, And, Constant(flag.into()));
        self.out.when(R0, Equal, Constant(0), lacks_it);
    }

    fn require_equal(&mut self, one: Place, other: Place, otherwise: Label) {
        self.out.load(R1, other);
        self.out.when_at(one, NotEqual, Register(R1), otherwise);
    }

    /// Sets `FRAME_LEN`, `UNPADDED_LEN` and `SEGMENT_LEN`.
    pub(super) fn read_lengths(&mut self, family: Family) {
        if self.is_xdp() {
            self.out.set(R1, Register(CONTEXT));
            self.out.call(XDP_LENGTH);
        } else {
            self.out.load(R0, Place::new(CONTEXT, 0, 4));
        }
        self.out.store(FRAME_LEN, Register(R0));
        if family == Family::V4 {
            self.out.load_number(SEGMENT_LEN, IP.part(2, 2));
            self.out.apply(SEGMENT_LEN, Subtract, Constant(family.header_len()));
        } else {
            self.out.load_number(SEGMENT_LEN, IP.part(4, 2));
        }
        self.out.set(R0, Register(SEGMENT_LEN));
        self.out.apply(R0, Add, Constant(family.transport_offset()));
        self.out.store(UNPADDED_LEN, Register(R0));
    }

    fn tcp_header_len(&mut self, register: u8) {
        self.out.load(register, TRANSPORT.part(12, 1));
        self.out.apply(register, ShiftRight, Constant(4));
        self.out.apply(register, ShiftLeft, Constant(2));
    }

    /// What every action needs: the flow's MAC addresses and DSCP, sound headers, and no SYN, FIN or RST.
    pub(super) fn check_headers(&mut self, family: Family, fails: Label) {
        for offset in (0..12).step_by(2) {
            let expected = rule(offset_of!(Rule, macs), 2).part(offset, 2);
            self.require_equal(ETHERNET.part(offset, 2), expected, fails);
        }
        // The version is above the DSCP in both headers, and IPv4 has its header length between them.
        self.out.load(R1, rule(offset_of!(Rule, dscp), 1));
        self.out.load_number(R0, IP.part(0, 2));
        let (shift, above_dscp) = if family == Family::V4 { (2, 0x45) } else { (6, 6) };
        self.out.apply(R0, ShiftRight, Constant(shift));
        self.out.apply(R1, Or, Constant(above_dscp << 6));
        self.out.when(R0, NotEqual, Register(R1), fails);
        if family == Family::V4 {
            self.out.set(R1, Constant(0));
            self.add_words(R1, IP, 20);
            self.out.fold(R1);
            self.out.when(R1, NotEqual, Constant(0xffff), fails);
        }
        self.read_lengths(family);
        self.out.when(SEGMENT_LEN, SignedBelow, Constant(8), fails);
        self.out.load(R1, FRAME_LEN);
        self.out.when_at(UNPADDED_LEN, Above, Register(R1), fails);

        let [is_udp, done] = self.out.labels();
        self.out.when_at(family.protocol(), Equal, UDP, is_udp);
        let rest = Constant(family.transport_offset() + 8);
        self.read_frame(TRANSPORT.part(8, 4), rest, Constant(Tcp::LEN as i32 - 8), fails);
        self.out.load(R0, TRANSPORT.part(13, 1));
        self.out.apply(R0, And, Constant((!(Tcp::PSH | ECE | Tcp::CWR)).into()));
        self.out.when(R0, NotEqual, Constant(Tcp::ACK.into()), fails);
        self.tcp_header_len(R0);
        self.out.when(R0, Below, Constant(Tcp::LEN as i32), fails);
        self.out.when(R0, Above, Register(SEGMENT_LEN), fails);
        self.out.goto(done);

        self.out.place(is_udp);
        // This gives both protocols the same stack, so that the verifier need not tell them apart.
        for offset in [8, 12, 16] {
            self.out.store(TRANSPORT.part(offset, 4), Constant(0));
        }
        self.out.load_number(R0, TRANSPORT.part(4, 2));
        self.out.when(R0, NotEqual, Register(SEGMENT_LEN), fails);
        self.out.place(done);
    }

    /// Adds `len` bytes of the stack to a one's complement sum.
    fn add_words(&mut self, sum: u8, from: Place, len: i32) {
        for offset in (0..len as i16).step_by(4) {
            self.out.load(R0, from.part(offset, 4));
            self.out.apply(sum, Add, Register(R0));
        }
    }

    pub(super) fn check_forwarding(&mut self, family: Family, fails: Label) {
        let [is_bridged, may_fragment] = self.out.labels();
        self.unless_flag(flag::ROUTED, is_bridged);
        self.out.when_at(family.ttl(), Below, Constant(2), fails);
        self.out.place(is_bridged);
        if family == Family::V4 {
            self.unless_flag(flag::NEEDS_DF, may_fragment);
            self.out.when_at(IP.part(6, 2), NotEqual, in_network_order(Ipv4::DONT_FRAGMENT), fails);
            self.out.place(may_fragment);
        }
        self.check_mtu(family, fails);
        self.check_checksum(family, fails);
        self.check_window(family, fails);
    }

    fn check_mtu(&mut self, family: Family, fails: Label) {
        let [compare] = self.out.labels();
        self.out.load(R2, FRAME_LEN);
        self.out.apply(R2, Subtract, Constant(14));
        if !self.is_xdp() {
            self.out.when_at(SEGMENT_SIZE, Equal, Constant(0), compare);
            // A UDP super-frame may be a tunnel's, whose inner headers count too.
            self.out.when_at(family.protocol(), Equal, UDP, fails);
            self.tcp_header_len(R2);
            self.out.load(R0, SEGMENT_SIZE);
            self.out.apply(R2, Add, Register(R0));
            self.out.apply(R2, Add, Constant(family.header_len()));
        }
        self.out.place(compare);
        self.out.when_at(rule(offset_of!(Rule, mtu), 2), Below, Register(R2), fails);
    }

    /// Leaves the sum of the pseudo-header in `register`. An unfinished checksum has just that.
    pub(super) fn sum_pseudo_header(&mut self, register: u8) {
        self.out.set(register, Register(SEGMENT_LEN));
        self.out.swap_bytes(register, 2);
        self.out.load(R0, rule(offset_of!(Rule, pseudo_sum), 2));
        self.out.apply(register, Add, Register(R0));
        self.out.fold(register);
    }

    fn check_checksum(&mut self, family: Family, fails: Label) {
        let [is_udp, has_field, is_summed, passes] = self.out.labels();
        if !self.is_xdp() {
            // The checksum of a super-frame has been verified, or is still to be made.
            self.out.when_at(SEGMENT_SIZE, NotEqual, Constant(0), passes);
        }
        self.out.when_at(family.protocol(), Equal, UDP, is_udp);
        self.out.load(R2, TRANSPORT.part(TCP_CHECKSUM, 2));
        self.out.goto(has_field);
        self.out.place(is_udp);
        self.out.load(R2, TRANSPORT.part(UDP_CHECKSUM, 2));
        self.out.when(R2, Equal, Constant(0), if family == Family::V4 { passes } else { fails });
        self.out.place(has_field);
        self.sum_pseudo_header(KEPT);
        if self.flows.is_virtual {
            // XDP would send an unfinished checksum on as if it were finished.
            self.out.when(R2, Equal, Register(KEPT), if self.is_xdp() { fails } else { passes });
        }
        self.unless_flag(flag::VERIFIES_CHECKSUM, passes);
        for chunk in 0..CHUNKS {
            self.add_chunk(family, chunk * CHUNK_LEN, is_summed, fails);
        }
        self.out.when(SEGMENT_LEN, Above, Constant(CHUNKS * CHUNK_LEN), fails);
        self.out.place(is_summed);
        self.out.fold(KEPT);
        self.out.when(KEPT, NotEqual, Constant(0xffff), fails);
        self.out.place(passes);
    }

    /// Adds the chunk at `offset` in the segment to the sum in `KEPT`, or goes to `has_ended`.
    fn add_chunk(&mut self, family: Family, offset: i32, has_ended: Label, fails: Label) {
        let [has_len] = self.out.labels();
        self.out.set(R4, Register(SEGMENT_LEN));
        self.out.apply(R4, Subtract, Constant(offset));
        self.out.when(R4, SignedBelow, Constant(1), has_ended);
        for offset in (0..CHUNK_LEN as i16).step_by(8) {
            self.out.store(CHUNK.part(offset, 8), Constant(0));
        }
        self.out.when(R4, SignedBelow, Constant(CHUNK_LEN), has_len);
        self.out.set(R4, Constant(CHUNK_LEN));
        self.out.place(has_len);
        self.read_frame(CHUNK, Constant(family.transport_offset() + offset), Register(R4), fails);
        self.add_words(KEPT, CHUNK, CHUNK_LEN);
    }

    /// Goes to `to` if the sequence number in R1 is after the one in `other`.
    fn when_after(&mut self, other: u8, to: Label) {
        self.out.apply(R1, Subtract, Register(other));
        self.out.when(R1, SignedAbove32, Constant(0), to);
    }

    /// Raises a word of the window in R0 to the sequence number in R1.
    fn raise(&mut self, field: usize) {
        let [done] = self.out.labels();
        self.out.set(R3, Register(R1));
        self.out.load(R2, word(R0, field));
        self.out.apply(R3, Subtract, Register(R2));
        self.out.when(R3, SignedBelow32, Constant(1), done);
        self.out.store(word(R0, field), Register(R1));
        self.out.place(done);
    }

    /// Passes only segments that Linux's connection tracker would accept, and moves the sender's window on as it would.
    fn check_window(&mut self, family: Family, fails: Label) {
        const ACKNOWLEDGMENT: Place = TRANSPORT.part(8, 4);
        const WINDOW: Place = rule(offset_of!(Rule, window), 4);
        // Two NOPs and the start of a timestamp (RFC 7323 appendix A). Any other option may be a SACK.
        const ONLY_TIMESTAMP: i32 = i32::from_ne_bytes([1, 1, 8, 10]);
        let [has_no_sack, is_outside, passes] = self.out.labels();
        self.unless_flag(flag::CHECKS_WINDOW, passes);
        self.tcp_header_len(KEPT);
        self.out.when(KEPT, Equal, Constant(Tcp::LEN as i32), has_no_sack);
        self.out.when(KEPT, NotEqual, Constant(Tcp::LEN as i32 + 12), fails);
        let options = Constant(family.transport_offset() + Tcp::LEN as i32);
        self.read_frame(CHUNK, options, Constant(4), fails);
        self.out.when_at(CHUNK, NotEqual, Constant(ONLY_TIMESTAMP), fails);
        self.out.place(has_no_sack);

        self.out.load_number(R1, SEQUENCE);
        self.out.apply(R1, Add, Register(SEGMENT_LEN));
        self.out.apply(R1, Subtract, Register(KEPT));
        self.out.store(CHUNK.part(0, 8), Register(R1));
        self.out.load(R0, WINDOW);
        self.out.apply(R0, Xor, Constant(1));
        self.element(self.maps.windows, Register(R0), fails);
        self.out.set(KEPT, Register(R0));
        self.out.load(R0, WINDOW);
        self.element(self.maps.windows, Register(R0), fails);
        self.out.load(R1, word(R0, window::IS_CLOSED));
        self.out.when(R1, NotEqual, Constant(0), fails);
        self.out.load(R4, CHUNK.part(0, 8));
        self.out.load_number(R5, ACKNOWLEDGMENT);
        self.compare_acknowledgment(is_outside);
        self.compare_sequence(is_outside, fails);
        self.move_window();
        self.out.goto(passes);
        self.out.place(is_outside);
        self.unless_flag(flag::IS_LIBERAL, fails);
        self.out.place(passes);
    }

    /// R0 is the sender's window, and `KEPT` the receiver's. R4 is the segment's end, and R5 what it acknowledges.
    fn compare_acknowledgment(&mut self, is_outside: Label) {
        let [has_lag] = self.out.labels();
        self.out.set(R1, Register(R5));
        self.out.load(R2, word(KEPT, window::END));
        self.when_after(R2, is_outside);
        self.out.load(R2, word(R0, window::LARGEST));
        self.out.when(R2, AtLeast, Constant(window::MIN_ACK_LAG as i32), has_lag);
        self.out.set(R2, Constant(window::MIN_ACK_LAG as i32));
        self.out.place(has_lag);
        self.out.load(R1, word(KEPT, window::END));
        self.out.apply(R1, Subtract, Register(R2));
        self.when_after(R5, is_outside);
    }

    /// A segment that goes a little over the window moves it in ways that are left to the tracker.
    fn compare_sequence(&mut self, is_outside: Label, is_a_little_over: Label) {
        let [is_over, is_within] = self.out.labels();
        self.out.load(R3, word(KEPT, window::LARGEST));
        self.out.load(R1, word(R0, window::END));
        self.out.apply(R1, Subtract, Register(R3));
        self.when_after(R4, is_outside);
        self.out.load(R2, word(KEPT, window::LIMIT));
        self.out.set(R1, Register(R4));
        self.when_after(R2, is_over);
        self.out.goto(is_within);

        self.out.place(is_over);
        self.out.apply(R2, Add, Register(R3));
        self.out.load_number(R1, SEQUENCE);
        self.when_after(R2, is_outside);
        self.out.goto(is_a_little_over);
        self.out.place(is_within);
    }

    /// The registers are as for [`compare_acknowledgment`](Self::compare_acknowledgment).
    fn move_window(&mut self) {
        let [is_open] = self.out.labels();
        self.out.store(word(KEPT, window::LAST), Constant(0));
        self.out.set(R1, Constant(1));
        self.out.apply(R1, ShiftLeft, Constant(window::IS_LAST.ilog2() as i32));
        self.out.apply(R1, Or, Register(R4));
        self.out.store(word(R0, window::LAST), Register(R1));
        self.out.set(R1, Register(R4));
        self.raise(window::END);
        self.out.set(R1, Register(R5));
        self.raise(window::ACKNOWLEDGED);
        self.out.load_number(R1, TRANSPORT.part(14, 2));
        self.out.load(R2, rule(offset_of!(Rule, window_scale), 1));
        self.out.apply(R1, ShiftLeft, Register(R2));
        self.raise(window::LARGEST);
        // A closed window may still be probed with one byte.
        self.out.when(R1, NotEqual, Constant(0), is_open);
        self.out.set(R1, Constant(1));
        self.out.place(is_open);
        self.out.apply(R1, Add, Register(R5));
        self.raise(window::LIMIT);
    }
}
