//! A router's surroundings, without a kernel.
#![allow(dead_code, reason = "each test uses its own part")]

use netslice::wire::{Builder, Mac, Packet};
use netslice_apps::router::{Interface, Routes, Routing};

/// The address that [`Builder`] sends to.
pub const OWN: Mac = Mac([2, 0, 0, 0, 0, 2]);

/// Each port has a gateway, behind which the rest of its network is.
const SIDES: &str = "
    address 198.18.0.1/24 dev left
    address 198.19.0.1/24 dev right
    address 2001:db8::1/64 dev left
    address 2001:db8:1::1/64 dev right
    neighbour 198.18.0.2 lladdr 02:00:00:00:00:0a
    neighbour 198.19.0.2 lladdr 02:00:00:00:00:0b
    neighbour 2001:db8::2 lladdr 02:00:00:00:00:0a
    neighbour 2001:db8:1::2 lladdr 02:00:00:00:00:0b
    198.18.0.0/16 via 198.18.0.2
    198.19.0.0/16 via 198.19.0.2
    2001:db8:1::/48 via 2001:db8:1::2
";

pub fn empty_table() -> Routes {
    Routes::new(["left", "right"].map(|name| Interface::new(name, Some(OWN), 1500)).into()).unwrap()
}

pub fn routing(more: &str) -> Routing {
    let mut routes = empty_table();
    routes.load("routes", &format!("{SIDES}{more}")).unwrap();
    Routing::with_routes(routes)
}

pub fn udp(from: &str, to: &str) -> Builder {
    Builder::udp(from.parse().unwrap(), to.parse().unwrap())
}

/// A frame's packet, whose checksums must be right.
#[track_caller]
pub fn sound(frame: &[u8]) -> Packet<&[u8]> {
    let packet = Packet::parse(frame).unwrap();
    assert!(packet.checksums_are_valid(), "{frame:02x?}");
    packet
}

/// Writes `bytes` at `at` in an IPv4 frame, and puts the header's checksum right.
pub fn patched(mut frame: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    frame[at..at + bytes.len()].copy_from_slice(bytes);
    frame[24..26].fill(0);
    let header = &frame[14..frame.len().min(14 + usize::from(frame[14] & 15) * 4)];
    let checksum = !netslice::wire::checksum::sum(header);
    frame[24..26].copy_from_slice(&checksum.to_be_bytes());
    frame
}

/// The same numbers in every run.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (((self.0 >> 32) * bound as u64) >> 32) as usize
    }

    /// A few bytes changed, and perhaps the end cut off.
    pub fn damage(&mut self, mut frame: Vec<u8>) -> Vec<u8> {
        for _ in 0..self.below(4) {
            let at = 12 + self.below(frame.len().min(80) - 12);
            let byte = [self.below(256) as u8];
            match frame[12] {
                8 => frame = patched(frame, at, &byte),
                _ => frame[at] = byte[0],
            }
        }
        if self.below(4) == 0 {
            frame.truncate(self.below(frame.len()));
            if frame.len() >= 34 && frame[12] == 8 {
                let len = (frame.len() as u16 - 14).to_be_bytes();
                frame = patched(frame, 16, &len);
            }
        }
        frame
    }
}
