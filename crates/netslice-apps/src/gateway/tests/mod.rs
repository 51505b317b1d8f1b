//! The tests of IKE tunnels that have to reach into the state that the slices share.

mod ike_service;
#[path = "../../../tests/pair/mod.rs"]
pub mod pair;
mod replicas;
mod shared_sa;

use super::sa::Session;
use super::*;
use netslice::wire::{Builder, Packet};
use pair::ike::*;
use pair::*;

/// The child SA that a gateway sends with.
fn child(gateway: &Gateway) -> Arc<Session> {
    let mut reader = gateway.shared.view.reader();
    reader.current().tunnels.values().find_map(|it| it.sending.clone()).unwrap()
}

fn connected() -> Link {
    let mut link = Link::new(|_, _| {});
    link.connect();
    link
}

/// A datagram from the first side's outer address and port `from`, to port `to` of the second side.
fn from_first_side(from: u16, to: u16, payload: &[u8]) -> Vec<u8> {
    let udp = Builder::udp((path(0).local, from).into(), (path(1).local, to).into());
    udp.payload(payload).build()
}

fn payload_of(frame: &[u8]) -> Vec<u8> {
    Packet::parse(frame).unwrap().payload().into()
}
