//! The interfaces and packet comments of the files being read, on their way to the files being
//! written.
//!
//! A frame has room only for a 16-bit number. Low numbers name an interface. The others name a
//! packet's options with its interface, and are reused in a cycle. The table belongs to the
//! process, because a program may read frames from one set of ports and write them to another.

use crate::Time;
use crate::frame::ANNOTATIONS;
use netslice_wire::capture::Interface;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

/// The number of a frame about which nothing is known.
pub const NONE: u16 = 0;
const FIRST_PACKET: u16 = 4096;
/// This is several times the number of frames in flight between a reader and a writer.
const MAX_PACKETS: usize = (ANNOTATIONS - FIRST_PACKET) as usize;
const MAX_INTERFACE_BYTES: usize = 16 << 20;
const MAX_PACKET_BYTES: usize = 64 << 20;

/// An interface, with the number of the one before it in its section.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ListedInterface {
    pub interface: Arc<Interface>,
    pub previous: u16,
}

/// The pcapng options of one packet.
#[derive(Default)]
pub struct PacketOptions {
    pub interface: u16,
    pub fcs_len: u8,
    pub options: Vec<u8>,
    /// Tells the packet from an earlier one that had the same number.
    time: Time,
}

#[derive(Default)]
pub struct Annotations {
    /// Interface `n` is at `n - 1`.
    interfaces: Vec<ListedInterface>,
    numbers: HashMap<ListedInterface, u16>,
    interface_bytes: usize,
    /// The oldest first.
    packets: VecDeque<PacketOptions>,
    /// The number of the oldest, less [`FIRST_PACKET`].
    oldest_packet: usize,
    packet_bytes: usize,
}

pub fn lock() -> MutexGuard<'static, Annotations> {
    static TABLE: LazyLock<Mutex<Annotations>> = LazyLock::new(Mutex::default);
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes the lock when a frame first needs it, and keeps it for the rest of the batch.
#[derive(Default)]
pub struct LazyGuard(Option<MutexGuard<'static, Annotations>>);

impl LazyGuard {
    pub fn get(&mut self) -> &mut Annotations {
        self.0.get_or_insert_with(lock)
    }
}

#[inline]
pub fn names_packet(number: u16) -> bool {
    number >= FIRST_PACKET
}

impl Annotations {
    /// Returns the interface's number, which is the same whenever it is read again, or `None` if
    /// there is no room for it.
    pub fn add_interface(&mut self, interface: Interface, previous: u16) -> Option<u16> {
        let bytes = interface.options_len();
        let listed = ListedInterface { interface: interface.into(), previous };
        if let Some(&number) = self.numbers.get(&listed) {
            return Some(number);
        }
        let number = self.interfaces.len() as u16 + 1;
        if number == FIRST_PACKET || self.interface_bytes + bytes > MAX_INTERFACE_BYTES {
            return None;
        }
        self.interface_bytes += bytes;
        self.interfaces.push(listed.clone());
        self.numbers.insert(listed, number);
        Some(number)
    }

    pub fn interface(&self, number: u16) -> Option<&ListedInterface> {
        self.interfaces.get(usize::from(number.checked_sub(1)?))
    }

    /// Returns the packet's number.
    pub fn add_packet(&mut self, time: Time, interface: u16, fcs_len: u8, options: &[u8]) -> u16 {
        let mut buffer = Vec::new();
        while self.packets.len() == MAX_PACKETS || self.packet_bytes > MAX_PACKET_BYTES {
            let Some(oldest) = self.packets.pop_front() else { break };
            self.oldest_packet = (self.oldest_packet + 1) % MAX_PACKETS;
            self.packet_bytes -= oldest.options.capacity();
            buffer = oldest.options;
        }
        buffer.clear();
        buffer.extend_from_slice(options);
        self.packet_bytes += buffer.capacity();
        let number = (self.oldest_packet + self.packets.len()) % MAX_PACKETS;
        self.packets.push_back(PacketOptions { interface, fcs_len, options: buffer, time });
        FIRST_PACKET + number as u16
    }

    /// `None` if the number has gone to a later packet, or a stage has changed the frame's time.
    pub fn packet(&self, number: u16, time: Time) -> Option<&PacketOptions> {
        let number = usize::from(number.checked_sub(FIRST_PACKET)?);
        let packet = self.packets.get((number + MAX_PACKETS - self.oldest_packet) % MAX_PACKETS)?;
        (packet.time == time).then_some(packet)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_that_was_used_again_does_not_give_another_packets_comment() {
        let mut table = Annotations::default();
        let numbers: Vec<_> = (0..20_000u64)
            .map(|n| table.add_packet(Time::from_nanos(n), NONE, 0, &n.to_le_bytes()))
            .collect();
        for (n, number) in (0..).zip(numbers) {
            let found = table.packet(number, Time::from_nanos(n)).map(|it| it.options.clone());
            let is_recent = n >= 20_000 - MAX_PACKETS as u64;
            assert_eq!(found, is_recent.then(|| n.to_le_bytes().to_vec()));
        }
    }
}
