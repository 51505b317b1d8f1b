//! Sends every UDP datagram back where it came from.
//!
//!     cargo run --release --example reflect -- eth0

use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame, Stage};

struct Reflect;

impl Stage for Reflect {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for mut frame in batch.drain() {
            match turn_around(&mut frame) {
                Some(()) => cx.send(cx.input(), frame),
                None => cx.discard(frame, "not_udp"),
            }
        }
    }
}

fn turn_around(frame: &mut Frame) -> Option<()> {
    let mut packet = frame.packet_mut().ok().filter(|packet| packet.udp().is_some())?;
    let from = packet.flow().source();
    let to = packet.flow().destination();
    packet.set_source(to.ip()).and(packet.set_destination(from.ip())).ok()?;
    packet.set_source_port(to.port());
    packet.set_destination_port(from.port());
    Ethernet::view_mut(frame).map(Ethernet::swap_addresses)
}

fn main() -> std::process::ExitCode {
    netslice::main(|_slice| Reflect)
}

#[test]
fn a_datagram_comes_back_and_the_rest_is_dropped() {
    use netslice::wire::{Builder, Mac};
    let client = "198.18.0.1:5000".parse().unwrap();
    let server = "198.19.0.1:7".parse().unwrap();
    let mut harness = netslice::Harness::new(Reflect, 1);
    harness.push(0, &Builder::udp(client, server).macs(Mac([2; 6]), Mac([4; 6])).build());
    harness.push(0, &Builder::tcp(client, server, 0).build());
    assert_eq!(
        harness.take(0),
        [Builder::udp(server, client).macs(Mac([4; 6]), Mac([2; 6])).build()]
    );
    assert_eq!(harness.dropped("not_udp"), 1);
}
