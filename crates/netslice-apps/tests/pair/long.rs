//! The two gateways with their accelerators, and an emulated link between them.

use super::{Side, tunnel};
use netslice::{Harness, Stage, Time};
use netslice_apps::gateway::*;
use netslice_apps::wan::{Settings, Wan};
use std::time::Duration;

pub const STEP: Duration = Duration::from_micros(125);

pub struct End {
    pub side: Side,
    pub accelerate: Harness<Accelerate>,
    /// The frames that came out of ESP, with their times.
    pub opened: Vec<(Time, Vec<u8>)>,
    /// The frames that went to the LAN, with their times.
    pub delivered: Vec<(Time, Vec<u8>)>,
    /// The bytes sent on the WAN, with the FCS.
    pub bytes_sent: usize,
}

fn pass(frames: Vec<Vec<u8>>, mark: u32, to: &mut Harness<impl Stage>, input: usize) {
    frames.iter().for_each(|frame| to.push_with(input, frame, |frame| frame.set_mark(mark)));
}

impl End {
    pub fn new(side: usize, tunnel: Tunnel) -> Self {
        let side = Side::new(side, tunnel, true);
        let accelerate = Harness::new(Accelerate::new(&side.gateway), 2);
        End { side, accelerate, opened: Vec::new(), delivered: Vec::new(), bytes_sent: 0 }
    }

    fn send(&mut self) -> Vec<Vec<u8>> {
        let mark = self.side.id.mark();
        pass(self.side.selectors.take(WAN), mark, &mut self.accelerate, LAN);
        pass(self.accelerate.take(WAN), mark, &mut self.side.protect, LAN);
        let frames = self.side.protect.take(WAN);
        self.bytes_sent += frames.iter().map(|frame| frame.len() + 4).sum::<usize>();
        frames
    }

    pub fn receive(&mut self, frames: &[Vec<u8>], now: Time) {
        frames.iter().for_each(|frame| self.side.protect.push(WAN, frame));
        let mark = self.side.id.mark();
        let opened = self.side.protect.take(LAN);
        self.opened.extend(opened.iter().map(|frame| (now, frame.clone())));
        pass(opened, mark, &mut self.accelerate, WAN);
        pass(self.accelerate.take(LAN), mark, &mut self.side.selectors, WAN);
        self.delivered.extend(self.side.selectors.take(LAN).into_iter().map(|frame| (now, frame)));
    }

    pub fn counter(&mut self, name: &str) -> u64 {
        self.accelerate.account().counters.get(name).copied().unwrap_or(0)
    }
}

pub fn features(adjust: impl FnOnce(&mut Features)) -> Features {
    let mut features = Features::default();
    adjust(&mut features);
    features
}

pub fn tunnel_with(side: usize, features: Features) -> Tunnel {
    let mut tunnel = tunnel(side, |_| {});
    tunnel.features = features;
    tunnel
}

pub struct LongPair {
    pub ends: [End; 2],
    pub link: Harness<Wan>,
    steps: u32,
}

impl LongPair {
    pub fn of([near, far]: [Tunnel; 2]) -> Self {
        let mut settings = Settings::default();
        settings.limit = 4096;
        let link = Harness::new(Wan::new(settings).unwrap(), 2);
        let mut pair = LongPair { ends: [End::new(0, near), End::new(1, far)], link, steps: 0 };
        pair.run(Duration::from_millis(500));
        pair
    }

    /// `link` is like `delay=50ms loss=1%`.
    pub fn joined(features: Features, link: &str) -> Self {
        let mut pair = Self::of([0, 1].map(|side| tunnel_with(side, features)));
        pair.set(link);
        pair
    }

    pub fn set(&mut self, link: &str) {
        for (key, value) in link.split(' ').filter_map(|setting| setting.split_once('=')) {
            self.link.command(&["set", key, value]).unwrap();
        }
    }

    /// Sends a frame from the LAN of side `from`, and puts the result on the link at once.
    pub fn send(&mut self, from: usize, frame: &[u8]) {
        self.ends[from].side.selectors.push(LAN, frame);
        self.ends[from].send().iter().for_each(|frame| self.link.push(from, frame));
    }

    pub fn step(&mut self) {
        self.link.advance(STEP);
        self.steps += 1;
        for (index, end) in self.ends.iter_mut().enumerate() {
            if self.steps % 400 == 1 {
                end.side.control.poll(self.link.now());
            }
            end.side.protect.advance(STEP);
            end.accelerate.advance(STEP);
            end.receive(&self.link.take(index), self.link.now());
            end.send().iter().for_each(|frame| self.link.push(index, frame));
        }
    }

    pub fn run(&mut self, time: Duration) {
        (0..time.as_nanos() / STEP.as_nanos()).for_each(|_| self.step());
    }
}
