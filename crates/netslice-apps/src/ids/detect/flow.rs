//! One flow's detection state, and what evicting it would cost.

use super::header_filter::{CommonSets, FlowHeader, SetBits};
use super::offload::Offloaded;
use super::packet_tests::icmp_header;
use super::state::FlowState;
use super::stream::Stream;
use crate::ids::STALE_AGE;
use crate::ids::ingress::{BridgePort, Ingress};
use crate::ids::mark;
use crate::ids::network::Layers;
use crate::ids::rules::Action;
use crate::ids::table::Entry;
use crate::ids::table::eviction::Worth;
use netslice::Time;
use netslice::wire::FlowKey;
use netslice::wire::header::Tcp;
use std::net::IpAddr;
use std::time::Duration;

#[derive(Default)]
pub struct Flow {
    pub state: FlowState,
    /// The stream to the server, and the stream to the client.
    pub streams: [Stream; 2],
    /// The generation of the rule set that the streams' candidates refer to.
    pub generation: u32,
    /// That rule set's common sets that have the lower of the two addresses, and those that have the higher.
    pub address_sets: Option<[SetBits; 2]>,
    /// The time of the latest packet.
    pub last: Time,
    /// Whether the flow's table key goes to the client.
    pub is_reversed: bool,
    pub ingress: Ingress,
    pub offloaded: Offloaded,
    /// The port from which a midstream SYN has come.
    pub reopened_from: Option<BridgePort>,
    /// Whether the reassembly stage has begun a new connection here, and has taken none of its
    /// bytes yet. Bytes that it has taken are not inspected when they are retransmitted.
    pub is_restarted: bool,
    /// Whether its connection has closed. A passive detector keeps it for the last packets.
    pub is_closed: bool,
    /// The type and the code of its first packet, if it is ICMP.
    pub icmp: Option<[u8; 2]>,
    is_tcp: bool,
    has_data: bool,
    /// Whether each direction has sent a packet, indexed like `streams`.
    has_sent: [bool; 2],
    has_ended: [bool; 2],
}

impl Flow {
    /// Turns the flow's table key into the key that goes to the server.
    pub fn to_server(&self, table_key: FlowKey) -> FlowKey {
        if self.is_reversed { table_key.reversed() } else { table_key }
    }

    /// Describes the direction that has `key`.
    #[inline]
    pub fn header(&mut self, key: &FlowKey, to_client: bool, common: &CommonSets) -> FlowHeader {
        let is_descending = key.source().ip() > key.destination().ip();
        let ordered = |[first, second]: [SetBits; 2]| {
            if is_descending { [second, first] } else { [first, second] }
        };
        let sets = *self.address_sets.get_or_insert_with(|| ordered(common.containing(key)));
        let ports = [key.source().port(), key.destination().port()];
        FlowHeader { ports, sets: ordered(sets), protocol: key.protocol(), to_client }
    }

    /// Resets the state for a new connection between the same ends, which are still behind the same
    /// ports.
    pub fn restart(&mut self) {
        *self = Flow { ingress: self.ingress, ..Flow::default() };
    }

    /// Updates the flow from a packet's mark and TCP flags. The packet adds `new` bytes to the
    /// stream.
    #[inline]
    pub fn note(&mut self, marks: u32, tcp_flags: Option<u8>, new: usize) {
        let direction = usize::from(marks & mark::TO_CLIENT != 0);
        let is_reset = tcp_flags.is_some_and(|flags| flags & Tcp::RST != 0);
        self.is_tcp = tcp_flags.is_some();
        self.has_data |= new > 0;
        self.has_sent[direction] |= marks & mark::TRACKED != 0 && !is_reset;
        self.has_ended[direction] |= marks & mark::ENDS_DIRECTION != 0;
    }

    /// Counts a packet, which adds `new` bytes to its stream.
    #[inline]
    pub fn count(&mut self, marks: u32, packet: &Layers<'_>, new: usize) {
        let direction = usize::from(marks & mark::TO_CLIENT != 0);
        self.state.sizes[direction] += new as u64;
        let traffic = &mut self.state.traffic;
        if traffic.packets == [0; 2] {
            traffic.start = self.last;
            self.icmp = icmp_header(packet).and_then(|it| it.first_chunk().copied());
        }
        // The copy of an early segment was counted when it came.
        if marks & (mark::TRACKED | mark::STREAM_ONLY) == mark::TRACKED {
            traffic.packets[direction] += 1;
            traffic.bytes[direction] += packet.frame.len() as u64;
        }
    }

    /// Whether this is a TCP connection that is past its handshake or has data, and may still send
    /// more.
    pub fn is_open(&self) -> bool {
        let may_go_on = (0..2).any(|it| self.has_sent[it] && !self.has_ended[it]);
        self.is_tcp && (self.state.phase.is_established || self.has_data) && may_go_on
    }

    /// Whether both ends have sent, as far as the ports can prove that.
    pub fn is_answered(&self) -> bool {
        self.has_sent == [true; 2] && !self.ingress.may_be_forged()
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.state.action == Some(Action::Drop)
    }

    /// Whether treating the next packet as a new flow could let something pass that should be
    /// dropped.
    pub fn must_not_resume(&self) -> bool {
        match self.state.action {
            None => self.is_open(),
            Some(action) => action == Action::Drop,
        }
    }

    /// The bytes that the flow has taken from the stream memcap.
    #[inline]
    pub fn memory(&self) -> usize {
        self.state.memory() + self.streams[0].charged + self.streams[1].charged
    }
}

impl Entry for Box<Flow> {
    fn worth(&self, idle: Duration) -> Worth {
        let has_state = self.must_not_resume() || self.is_open() || self.state.has_variables();
        if idle > STALE_AGE || (self.is_closed && !self.is_blocked()) {
            Worth::Stale
        } else if !has_state {
            Worth::Replaceable
        } else if self.is_answered() {
            Worth::Confirmed
        } else {
            Worth::Unconfirmed
        }
    }

    fn owner(&self, key: &FlowKey) -> IpAddr {
        self.to_server(*key).source().ip()
    }

    fn weight(&self) -> usize {
        self.memory()
    }
}
