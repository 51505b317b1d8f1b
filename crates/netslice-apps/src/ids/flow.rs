//! One flow as the third stage sees it, and what it costs to lose that.

use super::STALE;
use super::eviction::Worth;
use super::ingress::{Ingress, Port};
use super::inspect::Facts;
use super::mark;
use super::rules::Action;
use super::stream::Stream;
use super::table::Entry;
use netslice::Time;
use netslice::wire::FlowKey;
use netslice::wire::header::Tcp;
use std::net::IpAddr;
use std::time::Duration;

#[derive(Default)]
pub struct Flow {
    pub facts: Facts,
    /// To the server, and to the client.
    pub streams: [Stream; 2],
    pub generation: u32,
    pub last: Time,
    /// Whether its key in the table goes to the client.
    pub is_reversed: bool,
    pub ingress: Ingress,
    /// The port from which a SYN has come since it got under way.
    pub reopened_from: Option<Port>,
    /// Whether the stage before has begun a new connection here, and has taken none of its bytes yet.
    /// Bytes that it has taken are not inspected when they are sent again.
    pub is_restarted: bool,
    is_tcp: bool,
    has_data: bool,
    /// These are for each of the streams.
    has_spoken: [bool; 2],
    has_ended: [bool; 2],
}

impl Flow {
    /// From its key in the table.
    pub fn to_server(&self, filed: FlowKey) -> FlowKey {
        if self.is_reversed { filed.reversed() } else { filed }
    }

    /// Makes it a new flow between the same ends, which are still behind the same ports.
    pub fn restart(&mut self) {
        *self = Flow { ingress: self.ingress, ..Flow::default() };
    }

    /// Follows its progress by the mark of a packet, which has these TCP flags and `new` bytes of the stream.
    #[inline]
    pub fn note(&mut self, state: u32, tcp_flags: Option<u8>, new: usize) {
        let direction = usize::from(state & mark::TO_CLIENT != 0);
        let is_reset = tcp_flags.is_some_and(|flags| flags & Tcp::RST != 0);
        self.is_tcp = tcp_flags.is_some();
        self.has_data |= new > 0;
        self.has_spoken[direction] |= state & mark::TRACKED != 0 && !is_reset;
        self.has_ended[direction] |= state & mark::ENDS_DIRECTION != 0;
    }

    /// Whether it is a TCP connection that has got under way, and may still send data.
    pub fn is_open(&self) -> bool {
        let may_go_on = (0..2).any(|it| self.has_spoken[it] && !self.has_ended[it]);
        self.is_tcp && (self.facts.is_established || self.has_data) && may_go_on
    }

    /// Whether both ends have sent, as far as the ports can prove that.
    pub fn is_answered(&self) -> bool {
        self.has_spoken == [true; 2] && !self.ingress.may_be_forged()
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.facts.fate == Some(Action::Drop)
    }

    /// Whether something could pass that should not, if its next packet began a new flow.
    pub fn must_not_resume(&self) -> bool {
        match self.facts.fate {
            None => self.is_open(),
            Some(fate) => fate == Action::Drop,
        }
    }

    /// What it has taken of the memory for streams.
    #[inline]
    pub fn memory(&self) -> usize {
        let bits = size_of::<u64>() * self.facts.bits.capacity();
        bits + self.streams[0].charged + self.streams[1].charged
    }
}

impl Entry for Box<Flow> {
    fn worth(&self, idle: Duration) -> Worth {
        let has_state = self.must_not_resume() || self.is_open() || !self.facts.bits.is_empty();
        if idle > STALE {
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
