//! The README's first program, which drops UDP between two ports.
//!
//!     cargo run --release --example drop_udp -- eth0 eth1

use netslice::{Batch, Context, Stage, wire::protocol::UDP};

struct DropUdp;

impl Stage for DropUdp {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            match frame.packet() {
                Ok(packet) if packet.protocol() == UDP => cx.discard(frame, "udp"),
                _ => cx.send(cx.opposite(), frame),
            }
        }
    }
}

fn main() -> std::process::ExitCode {
    netslice::main(|_slice| DropUdp)
}

#[cfg(test)]
mod tests {
    use super::*;
    use netslice::Harness;
    use netslice::wire::{Builder, Fragments, header::Tcp};

    #[test]
    fn the_readme_shows_this_program() {
        let shown = include_str!("../README.md").split("```rust\n").nth(1).unwrap();
        assert!(include_str!("drop_udp.rs").contains(shown.split("```").next().unwrap()));
    }

    #[test]
    fn every_fragment_of_a_datagram_is_dropped() {
        let from = ([198, 18, 0, 1], 1).into();
        let to = ([198, 19, 0, 1], 2).into();
        let mut whole = Builder::udp(from, to).payload(&[0; 4000]).build();
        // Clears "don't fragment".
        whole[20] = 0;
        let fragments = Fragments::new(&whole, 1500).unwrap();
        let mut harness = Harness::new(DropUdp, 2);
        for index in 0..3 {
            let mut fragment = vec![0; fragments.len_of(index)];
            fragments.write(index, &mut fragment);
            harness.push(0, &fragment);
        }
        harness.push(0, &Builder::tcp(from, to, Tcp::SYN).build());
        assert_eq!((harness.dropped("udp"), harness.take(1).len()), (3, 1));
    }
}
