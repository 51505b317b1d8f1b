//! Two replicas on one child SA, when blocks are lost, late or empty.

use super::*;
use netslice::graph::Mapping;
use netslice::wire::Offload;
use netslice::{Graph, Harness, Options, TestPort, Time};
use std::time::Duration;

/// An ordinary gateway, and one whose ESP stage has two replicas.
struct Replicated {
    near: Side,
    far: Harness,
    gateway: Gateway,
    control: Control,
    id: TunnelId,
    now: Time,
}

impl Replicated {
    /// The far end has had `changes` tunnels before this one.
    fn after(changes: u32) -> Self {
        let (gateway, mut control) = Gateway::new(DEFAULT_PORT, &ROUTING[1]);
        control.skip_marks(changes);
        let id = control.configure(&[ike_tunnel(1, |_| {})]).unwrap()[0];
        let for_stage = gateway.clone();
        let graph = Graph::new()
            .port("lan", PortSpec::null([]))
            .port("wan", PortSpec::null([]))
            .stage("esp", move |_| Protect::new(&for_stage))
            .link("lan <-> esp.0")
            .link("esp.1 <-> wan");
        let mut options = Options::default();
        options.slices = Some(2);
        let far = Harness::for_graph(graph, &options, &[("lan", TestPort::new().super_frames())])
            .unwrap();
        let near = Side::new(0, ike_tunnel(0, |_| {}), true);
        let mut both =
            Replicated { near, far, gateway, control, id, now: Time::from_nanos(1 << 60) };
        (0..10).for_each(|_| both.tick());
        both
    }

    fn new() -> Self {
        Self::after(0)
    }

    fn tick(&mut self) {
        self.now += TICK;
        self.near.control.poll(self.now);
        self.near.protect.advance(TICK);
        self.far.push_batch(WAN, &self.near.protect.take(WAN));
        self.control.poll(self.now);
        self.far.advance(TICK);
        self.far.take(WAN).iter().for_each(|frame| _ = self.near.open(frame));
    }

    /// Packets for the far end, of which each has its number as its payload.
    fn sealed(&mut self, count: u8) -> Vec<Vec<u8>> {
        (0..count).flat_map(|it| self.near.seal(&datagram(0).payload(&[it]).build())).collect()
    }

    /// The numbers of those that the far end has delivered.
    fn delivered(&mut self) -> Vec<u8> {
        self.far.take(LAN).iter().map(|frame| payload_of(frame)[0]).collect()
    }

    fn batches_shared(&mut self) -> u64 {
        self.far.account().counters.get("batches_shared").copied().unwrap_or(0)
    }

    /// Has the far end send a packet of each of `flows`, and returns how many packets leave at once.
    fn send(&mut self, flows: u8) -> usize {
        let mark = self.id.mark();
        for flow in 0..flows {
            let udp = Builder::udp(([198, 19, 0, flow], 1000).into(), HOSTS[0].parse().unwrap());
            self.far.push_with(LAN, &udp.build(), |frame| frame.set_mark(mark));
        }
        self.far.take(WAN).len()
    }

    /// Has each replica wait for batches that it has passed on to be decrypted, and that never come back.
    fn lose_received_batches(&mut self, count: usize) {
        for replica in self.far.replicas::<Protect>("esp") {
            (0..count).for_each(|_| _ = replica.open_tickets().issue(|| {}));
        }
    }

    fn tickets(&self) -> &protect::Tickets {
        &self.gateway.shared.send_tickets[self.id.mark() as usize % 2]
    }

    /// Takes tickets for blocks that never come.
    fn lose_blocks(&self, count: usize) {
        (0..count).for_each(|_| _ = self.tickets().issue(|| {}));
    }
}

#[test]
fn a_packet_that_one_replica_has_taken_is_a_replay_to_the_other() {
    let mut both = Replicated::new();
    let sealed = both.sealed(64);
    (0..4).for_each(|_| both.far.push_batch(WAN, &sealed));
    assert!(both.batches_shared() > 0);
    assert_eq!(both.delivered(), (0..64).collect::<Vec<_>>());
    assert_eq!(both.far.dropped("replayed"), 3 * 64);
}

#[test]
fn a_shared_batch_that_is_all_dropped_holds_up_nothing() {
    let mut both = Replicated::new();
    let mut sealed = both.sealed(65);
    let good = sealed.pop().unwrap();
    let damaged = |frame: &Vec<u8>| {
        let mut packet = payload_of(frame);
        packet[20] ^= 1;
        from_first_side(DEFAULT_PORT, DEFAULT_PORT, &packet)
    };
    let damaged: Vec<_> = sealed.iter().map(damaged).collect();
    (0..2).for_each(|_| both.far.push_batch(WAN, &damaged));
    both.far.push(WAN, &good);
    assert!(both.batches_shared() > 0);
    assert_eq!(both.delivered(), [64]);
    assert_eq!(both.far.account().total_dropped(), 2 * 64);
}

#[test]
fn only_a_large_batch_of_one_sa_is_shared_and_only_while_marks_fit_in_a_tag() {
    type Batch = fn(&mut Replicated) -> Vec<Vec<u8>>;
    let with_a_stray: Batch = |it| {
        let stray = from_first_side(DEFAULT_PORT, DEFAULT_PORT, &[1; 64]);
        [it.sealed(10), vec![stray], it.sealed(30)].concat()
    };
    let cases: [(u32, Batch, bool); 4] = [
        (65_534, |it| it.sealed(40), true),
        (65_535, |it| it.sealed(40), false),
        (0, |it| it.sealed(31), false),
        (0, with_a_stray, false),
    ];
    for (index, (changes, batch, is_shared)) in cases.into_iter().enumerate() {
        let mut both = Replicated::after(changes);
        for _ in 0..4 {
            let batch = batch(&mut both);
            both.far.push_batch(WAN, &batch);
        }
        assert_eq!(both.batches_shared() > 0, is_shared, "{index}");
        let delivered = both.far.take_marked(LAN);
        assert!(delivered.len() >= 4 * 31 && delivered.iter().all(|it| it.0 == both.id.mark()));
    }
}

#[test]
fn a_lost_block_holds_up_those_behind_it_for_at_most_200_ms() {
    let mut both = Replicated::new();
    assert_eq!(both.send(8), 8);
    both.lose_blocks(1);
    assert_eq!(both.send(8), 0);
    both.far.advance(Duration::from_millis(99));
    assert!(both.far.take(WAN).is_empty());
    both.far.advance(Duration::from_millis(102));
    assert_eq!(both.far.take(WAN).len(), 8);
    assert_eq!(both.send(8), 8);

    let sealed = both.sealed(2);
    both.lose_received_batches(1);
    both.far.push_batch(WAN, &sealed);
    both.far.advance(Duration::from_millis(99));
    assert!(both.delivered().is_empty());
    both.far.advance(Duration::from_millis(102));
    assert_eq!(both.delivered(), [0, 1]);
}

#[test]
fn a_block_that_is_larger_than_a_ring_arrives_whole() {
    let mut both = Replicated::new();
    let mark = both.id.mark();
    for flow in 0..8 {
        let udp = Builder::udp(([198, 19, 0, flow], 1000).into(), HOSTS[0].parse().unwrap());
        both.far.push_with(LAN, &udp.payload(&[0; 30_000]).build(), |frame| {
            frame.set_mark(mark);
            frame.set_offload(Offload::unfinished(34, 6).with_segment_size(10));
        });
    }
    both.far.advance(Duration::from_millis(10));
    assert_eq!(both.far.take(WAN).len(), 8 * 3000, "{}", both.far.account());
}

#[test]
fn a_slice_that_is_far_ahead_stops_receiving_until_the_others_have_caught_up() {
    let mut both = Replicated::new();
    both.lose_blocks(12);
    for _ in 0..3 {
        both.send(1);
        both.far.advance(Duration::from_millis(20));
    }
    assert_eq!(both.tickets().outstanding(), 12 + 1);
    assert!(both.far.take(WAN).is_empty());
    both.far.advance(Duration::from_millis(150));
    assert_eq!(both.far.take(WAN).len(), 3);
}

#[test]
fn with_too_many_blocks_under_way_packets_are_dropped_as_backlog() {
    let mut both = Replicated::new();
    both.lose_blocks(256);
    assert_eq!(both.send(1), 0);
    assert_eq!(both.far.dropped("backlog"), 1);

    let mut both = Replicated::new();
    let sealed = both.sealed(1);
    both.lose_received_batches(256);
    both.far.push_batch(WAN, &sealed);
    assert_eq!(both.far.dropped("backlog"), 1);
}

#[test]
fn what_waits_for_a_lost_block_is_counted_when_its_replica_leaves_or_the_run_ends() {
    for is_remap in [true, false] {
        let mut both = Replicated::new();
        both.lose_blocks(1);
        both.send(4);
        let sealed = both.sealed(2);
        both.lose_received_batches(1);
        both.far.push_batch(WAN, &sealed);
        if is_remap {
            both.far.remap("esp", Mapping::new().replicas(1)).unwrap();
            both.far.remap("esp", Mapping::new().replicas(2)).unwrap();
            assert_eq!(both.send(4), 4);
        } else {
            both.far.finish();
        }
        let sent_late = both.far.take(WAN).len() + both.delivered().len();
        assert_eq!(both.far.dropped("backlog") + sent_late as u64, 4 + 2, "{is_remap}");
    }
}

#[test]
fn a_late_packet_does_not_move_the_peer_whichever_replica_gets_it() {
    let mut both = Replicated::new();
    let sealed = both.sealed(18);
    both.far.push(WAN, &sealed[16]);
    let mut port_after = |port: u16, frame: &[u8]| {
        both.far.push(WAN, &from_first_side(port, DEFAULT_PORT, &payload_of(frame)));
        both.tick();
        both.control.paths().next().unwrap().1.remote.port()
    };
    for (port, late) in (6000..).zip(&sealed[..16]) {
        assert_eq!(port_after(port, late), DEFAULT_PORT);
    }
    assert_eq!(port_after(7000, &sealed[17]), 7000);
}
