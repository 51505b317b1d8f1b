//! Records the ports on which the two directions of a flow arrive.
//!
//! A sender can forge its peer's address, but inline it cannot make a packet arrive on its peer's
//! port.

use super::mark;
use netslice::wire::header::Tcp;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// One of the two ports of an inline detector.
#[derive(Clone, Copy, PartialEq)]
pub enum BridgePort {
    Left,
    Right,
}

impl BridgePort {
    /// Reads the port from a frame's mark.
    #[inline]
    pub fn of(marks: u32) -> Self {
        if marks & mark::FROM_RIGHT == 0 { BridgePort::Left } else { BridgePort::Right }
    }
}

/// Which ports of an inline detector have received anything. Until both have, as when a capture is
/// filtered into a file, the port says nothing about the sender.
#[derive(Default)]
pub struct ActivePorts([AtomicBool; 2]);

impl ActivePorts {
    #[inline]
    pub fn note(&self, port: BridgePort) {
        let is_active = &self.0[port as usize];
        // A store for each batch would take the cache line from the other replicas.
        if !is_active.load(Relaxed) {
            is_active.store(true, Relaxed);
        }
    }

    #[inline]
    pub fn are_both(&self) -> bool {
        self.0.iter().all(|is_active| is_active.load(Relaxed))
    }
}

/// The port of each direction of one flow. Half 0 is the direction of the flow's table key.
#[derive(Clone, Copy, Default)]
pub struct Ingress {
    ports: [Option<BridgePort>; 2],
    /// Whether both ports were active at the flow's latest packet.
    is_bridged: bool,
}

impl Ingress {
    /// Learns from a packet of `half`. Once the halves are on different ports, the ports no longer
    /// change.
    #[inline]
    pub fn note(
        &mut self,
        half: usize,
        port: BridgePort,
        tcp_flags: Option<u8>,
        active: &ActivePorts,
    ) {
        self.is_bridged = active.are_both();
        // A forged FIN or RST must not vouch for its own port.
        if tcp_flags.is_some_and(|flags| flags & (Tcp::FIN | Tcp::RST) != 0) {
            return;
        }
        // A forged answer may come before the real one.
        if self.ports[half].is_none() || self.is_on_one_port() {
            self.ports[half] = Some(port);
        }
    }

    /// Whether both halves have been seen, and only on the same port.
    #[inline]
    pub fn is_on_one_port(&self) -> bool {
        self.ports[0].is_some() && self.ports[0] == self.ports[1]
    }

    /// Whether one sender could have made both halves.
    pub fn may_be_forged(&self) -> bool {
        let is_on_both_ports = matches!(self.ports, [Some(one), Some(other)] if one != other);
        self.is_bridged && !is_on_both_ports
    }

    /// Whether a packet of `half` came from the port that belongs to the other half.
    #[inline]
    pub fn is_wrong_port(&self, half: usize, port: BridgePort) -> bool {
        self.is_bridged && self.ports[half ^ 1] == Some(port) && self.ports[half] != Some(port)
    }
}
