//! Two gateways with a tunnel of IKE, and a link between them that delays, loses and repeats.

use super::{Pair, Side, datagram};
use netslice::Time;
use netslice::wire::Packet;
use netslice_apps::gateway::*;
use std::time::Duration;

pub const TICK: Duration = Control::TICK;

pub fn ike_tunnel(side: usize, adjust: impl FnOnce(&mut Ike)) -> Tunnel {
    let mut ike = Ike::new(b"only for a test".to_vec().into()).unwrap();
    adjust(&mut ike);
    let mut tunnel = super::tunnel(side, |_| {});
    tunnel.keying = Keying::Ike(ike);
    tunnel
}

/// The IKE message in a frame.
pub fn ike_message(frame: &[u8]) -> Option<Vec<u8>> {
    let packet = Packet::parse(frame).ok()?;
    let payload = packet.payload();
    let message = if packet.ports()?.1 == 500 { payload } else { payload.strip_prefix(&[0; 4])? };
    Some(message.to_vec())
}

/// For the number and the sender of an IKE datagram, after how many more ticks each copy arrives.
pub type Fault = Box<dyn FnMut(usize, usize) -> Vec<u32>>;

pub struct Link {
    pub pair: Pair,
    pub fault: Fault,
    /// The ticks that any packet takes.
    pub latency: u32,
    /// Whether each side sends a packet of data in each tick.
    pub has_load: bool,
    /// The IKE datagrams so far, each with its sender.
    pub log: Vec<(usize, Vec<u8>)>,
    pub offered: usize,
    pub delivered: usize,
    in_flight: Vec<(Time, usize, Vec<u8>)>,
}

impl Link {
    /// Only the first side calls.
    pub fn of(tunnels: [Tunnel; 2]) -> Self {
        Link {
            pair: Pair::of(tunnels),
            fault: Box::new(|_, _| vec![0]),
            latency: 1,
            has_load: false,
            log: Vec::new(),
            offered: 0,
            delivered: 0,
            in_flight: Vec::new(),
        }
    }

    pub fn new(adjust: impl Fn(usize, &mut Ike)) -> Self {
        Self::of([0, 1].map(|side| ike_tunnel(side, |ike| adjust(side, ike))))
    }

    pub fn restart(&mut self, side: usize, tunnel: Tunnel, calls: bool) {
        self.pair.sides[side] = Side::new(side, tunnel, calls);
    }

    pub fn tick(&mut self) {
        self.pair.now += TICK;
        let now = self.pair.now;
        for (_, to, frame) in self.in_flight.extract_if(.., |it| it.0 <= now) {
            self.delivered += self.pair.sides[to].open(&frame).len();
        }
        for (from, side) in self.pair.sides.iter_mut().enumerate() {
            side.control.poll(now);
            side.protect.advance(TICK);
            let mut frames = side.protect.take(WAN);
            if self.has_load {
                self.offered += 1;
                frames.extend(side.seal(&datagram(from).build()));
            }
            for frame in frames {
                let mut delays = vec![0];
                if ike_message(&frame).is_some() {
                    delays = (self.fault)(self.log.len(), from);
                    self.log.push((from, frame.clone()));
                }
                let arrival =
                    |delay| (now + TICK * (self.latency + delay), 1 - from, frame.clone());
                self.in_flight.extend(delays.into_iter().map(arrival));
            }
        }
    }

    pub fn run(&mut self, seconds: u32) {
        (0..10 * seconds).for_each(|_| self.tick());
    }

    pub fn status(&self, side: usize) -> TunnelStatus {
        self.pair.sides[side].control.statuses().next().unwrap()
    }

    /// Returns how long it took.
    #[track_caller]
    pub fn run_until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) -> Duration {
        let started = self.pair.now;
        while !condition(self) {
            self.tick();
            let is_late = self.pair.now.since(started) > Duration::from_secs(3600);
            assert!(!is_late, "{what}: {:?} {:?}", self.status(0), self.status(1));
        }
        self.pair.now.since(started)
    }

    #[track_caller]
    pub fn connect(&mut self) -> Duration {
        self.run_until("both up", |link| (0..2).all(|side| link.status(side).state == "up"))
    }

    /// Ends the load, and returns how many of its packets were lost.
    pub fn lost(&mut self) -> usize {
        self.has_load = false;
        (0..=self.latency).for_each(|_| self.tick());
        self.offered - self.delivered
    }
}
