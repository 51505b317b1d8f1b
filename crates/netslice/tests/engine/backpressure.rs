//! What happens to frames that cannot go on.

use crate::support::*;

#[test]
fn a_full_port_keeps_512_frames_from_a_wire_and_drops_the_rest() -> Test {
    let mut harness = Harness::for_graph(line("wire", |_| Wire), &options(1), &[])?;
    harness.set_stalled(OUT, true);
    harness.push_batch(IN, &traffic(0..2000, 64));
    let account = harness.account();
    assert!(account.balanced() && account.held == 512, "{account}");
    assert_eq!(harness.dropped("tx_full"), 2000 - 512);
    harness.set_stalled(OUT, false);
    assert!(numbers(harness.take(OUT)).into_iter().eq(0..512));
    Ok(())
}

#[test]
fn a_source_that_can_wait_is_not_read_while_an_output_is_full() -> Test {
    for mapping in [
        Mapping::new(),
        Mapping::new().replicas(1),
        Mapping::new().replicas(3).spread(Spread::Ordered),
    ] {
        let mut harness = start_lossless(line("wire", |_| Wire).map("wire", mapping.clone()), 1)?;
        harness.set_stalled(OUT, true);
        harness.push_batch(IN, &traffic(0..20_000, 64));
        let account = harness.account();
        assert!(
            account.balanced() && (1..2000).contains(&account.received),
            "{mapping}: {account}"
        );
        harness.set_stalled(OUT, false);
        assert!(numbers(harness.take(OUT)).into_iter().eq(0..20_000), "{mapping}");
    }
    Ok(())
}

#[test]
fn a_link_that_is_down_drops_for_a_wire_and_holds_back_a_file() -> Test {
    for (port, sent) in [(TestPort::new(), 0), (TestPort::new().lossless(), 1000)] {
        let mut harness = Harness::for_graph(line("wire", |_| Wire), &options(1), &[("in", port)])?;
        harness.set_carrier(OUT, false);
        harness.push_batch(IN, &traffic(0..1000, 64));
        assert_has(harness.status().failures.first().unwrap(), "eth1: it has no carrier");
        harness.set_carrier(OUT, true);
        assert_eq!(harness.take(OUT).len(), sent);
        assert_eq!(harness.dropped("link_down"), 1000 - sent as u64);
    }
    Ok(())
}

#[test]
fn a_dead_output_does_not_hold_up_the_other_direction() {
    let mut harness = Harness::new(Wire, 2);
    harness.set_stalled(1, true);
    harness.push_batch(0, &traffic(0..10_000, 64));
    harness.push_batch(1, &traffic(0..10_000, 64));
    assert_eq!(harness.take(0).len(), 10_000);
}

/// Sends each frame 24 times, which is more than a ring takes in one turn.
struct Amplifier;

impl Stage for Amplifier {
    fn needs(&self) -> Needs {
        Needs::new().holds(8192)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            for _ in 1..24 {
                let copy = cx.duplicate(&frame).unwrap();
                cx.send(0, copy);
            }
            cx.send(0, frame);
        }
    }
}

#[test]
fn a_full_ring_drops_what_a_wire_sends_and_keeps_what_a_file_does() -> Test {
    for (port, is_lossy) in [(TestPort::new(), true), (TestPort::new().lossless(), false)] {
        let graph = Graph::new()
            .port("in", "eth0".parse()?)
            .stage("amplifier", |_| Amplifier)
            .stage("all", |_| Recorder::default())
            .link("in -> amplifier -> all")
            .map("all", Mapping::new().replicas(1));
        let mut harness = Harness::for_graph(graph, &options(1), &[("in", port)])?;
        harness.push_batch(IN, &traffic(0..1000, 64));
        let account = harness.account();
        assert!(account.balanced() && account.held == 0, "{account}");
        assert_eq!(account.consumed + harness.dropped("edge_full"), 24_000);
        assert_eq!(account.total_dropped() > 0, is_lossy, "{account}");
    }
    Ok(())
}

/// Hands `copies` of each frame to the next replica, and asks that they be kept for a full ring.
struct Burst {
    copies: usize,
}

impl Stage for Burst {
    fn needs(&self) -> Needs {
        Needs::new().handoff().holds(self.copies)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.keep_handoffs_until(cx.now() + Duration::from_secs(1));
        let next = (cx.replica() + 1) % cx.replicas();
        for frame in batch.iter() {
            for _ in 0..self.copies {
                let copy = cx.duplicate(frame).unwrap();
                cx.hand_to(next, copy);
            }
        }
        cx.consume_all(batch);
    }

    fn handed(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.send_all(0, batch);
    }
}

#[test]
fn a_full_ring_keeps_16384_handed_frames_for_a_stage_that_asks() -> Test {
    for (copies, is_lossy) in [(16_384, false), (24_000, true)] {
        let graph = line("burst", move |_| Burst { copies });
        let mut harness = Harness::for_graph(graph, &options(2), &[])?;
        harness.push(IN, &numbered(0, 0));
        let sent = harness.take(OUT).len();
        assert!(sent >= 16_384, "{}", harness.account());
        assert_eq!(sent < copies, is_lossy);
        assert_eq!(harness.dropped("edge_full"), (copies - sent) as u64);
    }
    Ok(())
}

#[test]
fn a_generator_gets_no_room_while_its_output_is_full() -> Test {
    let graph = Graph::new()
        .stage("gen", |_| Generator::new(10_000))
        .stage("wire", |_| Wire)
        .port("out", "eth1".parse()?)
        .link("gen -> wire -> out")
        .map("wire", Mapping::new().replicas(1));
    let mut harness = Harness::for_graph(graph, &options(1), &[])?;
    harness.set_stalled(harness.port("out"), true);
    harness.advance(Duration::from_secs(1));
    assert_eq!(harness.account().created, 128);
    harness.set_stalled(harness.port("out"), false);
    harness.advance(Duration::from_secs(1));
    assert!(
        harness.has_ended() && numbers(harness.take(harness.port("out"))).into_iter().eq(0..10_000)
    );
    Ok(())
}
