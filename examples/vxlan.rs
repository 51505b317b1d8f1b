//! A VXLAN endpoint (RFC 7348) between a LAN and one far end. `docs/endpoint.md` builds it step by step.
//!
//!     cargo run --release --example vxlan -- eth0 eth1

use netslice::port::{Claim, Intake};
use netslice::wire::Packet;
use netslice::{Batch, Context, Frame, Needs, Neighbour, Offloads, Replication, Stage};
use std::net::{IpAddr, Ipv4Addr};

const LAN: usize = 0;
const WAN: usize = 1;
const LOCAL: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 19, 0, 1));
const REMOTE: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 19, 0, 2));
const PORT: u16 = 4789;
/// The flag for a valid VNI, and the VNI 42.
const HEADER: [u8; 8] = [0x08, 0, 0, 0, 0, 0, 42, 0];

struct Endpoint {
    remote: Neighbour,
    ready: Batch,
}

/// The hash of the flow that a frame carries, or else of its own.
fn inner_hash(frame: &mut Frame) -> u32 {
    let Ok(outer) = frame.packet() else { return 0 };
    let inner = outer.payload().strip_prefix(&HEADER).and_then(|inner| Packet::parse(inner).ok());
    inner.map_or(outer.flow(), |inner| inner.flow()).hosts().symmetric_hash()
}

fn read_header(packet: &Packet<&[u8]>) -> Result<usize, &'static str> {
    let is_ours = packet.source() == REMOTE && packet.payload().starts_with(&HEADER);
    if is_ours { Ok(HEADER.len()) } else { Err("other_tunnel") }
}

impl Stage for Endpoint {
    fn needs(&self) -> Needs {
        let tunnel = Claim::udp(PORT..=PORT).to(&[LOCAL.into()]);
        let wan = Intake::only_claims().claim(tunnel).answer_for(LOCAL).and_nothing_else();
        Needs::new()
            .intake_on(WAN, wan.with_neighbour_messages().sending_tunnels())
            .offloads(Offloads::SuperFrames)
            .segments_super_frames()
            .holds(Neighbour::MAX_WAITING)
            .holds_large(Neighbour::MAX_LARGE)
            .replication(Replication::ByFlow(inner_hash))
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if cx.input() == LAN {
            for mut frame in batch.drain() {
                let source = (LOCAL, 0xc000 | inner_hash(&mut frame) as u16).into();
                cx.push_udp(frame, (source, (REMOTE, PORT).into()), &HEADER, &mut self.ready);
            }
            self.remote.send(&mut self.ready, cx);
        } else {
            self.remote.learn(batch, cx);
            batch.drain().for_each(|frame| cx.pop_udp(frame, &mut self.ready, read_header));
            self.ready.drain().for_each(|frame| cx.send(LAN, frame));
        }
    }

    fn timer(&mut self, cx: &mut Context) {
        self.remote.timer(cx);
    }

    fn finish(&mut self, cx: &mut Context) {
        self.remote.finish(cx);
    }
}

/// What makes each replica. They all share what is known of the far end.
fn replicas() -> impl FnMut(usize) -> Endpoint {
    let remote = Neighbour::new(WAN, LOCAL, REMOTE);
    move |_| Endpoint { remote: remote.clone(), ready: Batch::with_capacity(4096) }
}

fn main() -> std::process::ExitCode {
    netslice::main(replicas())
}

#[cfg(test)]
mod tests {
    use super::*;
    use netslice::wire::neighbour::Question;
    use netslice::wire::{Builder, Mac};
    use netslice::{Graph, Harness, Options, Result, graph::Mapping};
    use std::time::Duration;

    const FAR_MAC: Mac = Mac([2, 0, 0, 0, 0, 0x99]);

    fn harness() -> Result<Harness> {
        let graph = Graph::new().port("lan", "eth0".parse()?).port("wan", "eth1".parse()?);
        let graph = graph.stage("vxlan", replicas()).link("lan <-> vxlan <-> wan");
        Harness::for_graph(graph.map("vxlan", Mapping::new().replicas(3)), &Options::default(), &[])
    }

    fn inner(host: u8) -> Vec<u8> {
        Builder::udp(([198, 18, 0, host], 5).into(), ([198, 18, 1, 1], 6).into()).build()
    }

    fn from(peer: IpAddr, inner: &[u8]) -> Vec<u8> {
        Builder::udp((peer, 9).into(), (LOCAL, PORT).into())
            .payload(&[&HEADER, inner].concat())
            .build()
    }

    #[test]
    fn frames_wait_for_the_far_end_s_address_and_leave_wrapped() -> Result<()> {
        let mut harness = harness()?;
        (1..=20).for_each(|host| harness.push(LAN, &inner(host)));
        let requests = harness.take(WAN);
        assert!(
            requests
                .iter()
                .all(|frame| Question::read(frame).is_some_and(|it| it.target() == REMOTE))
        );

        let question = Question::read(&requests[0]).unwrap();
        let mut answer = vec![0; question.answer_len()];
        question.write_answer(FAR_MAC, &mut answer);
        harness.push(WAN, &answer);
        harness.advance(Duration::from_millis(1));
        let mut carried = Vec::new();
        for frame in harness.take(WAN) {
            let outer = Packet::parse(&frame[..]).unwrap();
            assert!(outer.checksums_are_valid() && frame.starts_with(&FAR_MAC.0));
            assert_eq!(outer.flow().destination(), (REMOTE, PORT).into());
            carried.push(outer.payload().strip_prefix(&HEADER).unwrap().to_vec());
        }
        carried.sort_by_key(|frame| frame[29]);
        assert_eq!(carried, (1..=20).map(inner).collect::<Vec<_>>());
        Ok(())
    }

    #[test]
    fn a_silent_far_end_is_asked_three_times() -> Result<()> {
        let mut harness = harness()?;
        harness.push(LAN, &inner(1));
        harness.advance(Duration::from_secs(10));
        assert_eq!(harness.take(WAN).len(), 3);
        assert_eq!(harness.dropped("no_neighbour"), 1);
        Ok(())
    }

    #[test]
    fn only_the_far_end_s_frames_are_unwrapped() -> Result<()> {
        let mut harness = harness()?;
        harness
            .push_batch(WAN, &[from(REMOTE, &inner(1)), from([198, 19, 0, 3].into(), &inner(2))]);
        assert_eq!(harness.take(LAN), [inner(1)]);
        assert_eq!(harness.dropped("other_tunnel"), 1);
        Ok(())
    }

    #[test]
    fn the_tutorial_quotes_this_file() {
        let squeeze = |text: &str| text.split_whitespace().collect::<String>();
        let source = squeeze(include_str!("vxlan.rs"));
        let blocks = include_str!("../docs/endpoint.md").split("```rust").skip(1);
        let quoted = |block: &str| source.contains(&squeeze(block.split("```").next().unwrap()));
        assert_eq!(blocks.map(quoted).collect::<Vec<_>>(), [true; 5]);
    }
}
