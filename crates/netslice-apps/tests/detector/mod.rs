//! The detector's four stages in virtual time, and conversations to show it.
#![allow(dead_code, reason = "each test uses its own part")]

use netslice::wire::header::Tcp;
use netslice::wire::{Builder, Fragments};
use netslice::{Harness, Stage, TestPort};
use netslice_apps::ids::{Alerts, Decode, Detect, Ids, Log, Mode, Reassemble, Rules, Settings};
use std::net::SocketAddr;
use std::time::Duration;

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;

pub struct Detector {
    pub ids: Ids,
    pub alerts: Alerts,
    pub decode: Harness<Decode>,
    pub reassemble: Harness<Reassemble>,
    pub detect: Harness<Detect>,
    pub log: Harness<Log>,
}

pub fn read(text: &str) -> Rules {
    let mut rules = Rules::default();
    rules.add_rules("test.rules", text);
    rules
}

/// All of which must load.
#[track_caller]
pub fn rules(text: &str) -> Rules {
    let rules = read(text);
    assert_eq!(rules.skipped(), []);
    rules
}

/// The ports stand for edges between the stages, which have no MTU.
fn harness<S: Stage>(stage: S, ports: usize) -> Harness<S> {
    Harness::with_ports(stage, vec![TestPort::new().mtu(1 << 20); ports])
}

fn pass_on(from: &mut Harness<impl Stage>, output: usize, to: &mut Harness<impl Stage>) {
    for (mark, frame) in from.take_marked(output) {
        to.push_with(0, &frame, |frame| frame.set_mark(mark));
    }
}

impl Detector {
    pub fn with(rules: &Rules, change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::default();
        settings.max_flows = 2000;
        change(&mut settings);
        let (ids, alerts) = Ids::new(rules, settings).unwrap();
        Detector {
            decode: harness(Decode::new(&ids), 2),
            reassemble: harness(Reassemble::new(&ids), 1),
            detect: harness(Detect::new(&ids), 3),
            log: harness(Log::new(&ids), 1),
            ids,
            alerts,
        }
    }

    #[track_caller]
    pub fn new(text: &str) -> Self {
        Self::with(&rules(text), |_| {})
    }

    #[track_caller]
    pub fn inline(text: &str) -> Self {
        Self::with(&rules(text), |settings| settings.mode = Mode::Inline)
    }

    fn settle(&mut self) {
        pass_on(&mut self.decode, 0, &mut self.reassemble);
        pass_on(&mut self.decode, 1, &mut self.log);
        pass_on(&mut self.reassemble, 0, &mut self.detect);
        pass_on(&mut self.detect, 0, &mut self.log);
    }

    /// Returns the frames that have come out on the far side.
    pub fn push(&mut self, side: usize, frame: &[u8]) -> Vec<Vec<u8>> {
        self.decode.push(side, frame);
        self.settle();
        assert!(self.detect.take(2 - side).is_empty());
        self.detect.take(1 + side)
    }

    /// Returns how many have passed.
    pub fn push_all(&mut self, frames: impl IntoIterator<Item = Vec<u8>>) -> usize {
        frames.into_iter().map(|frame| self.push(0, &frame).len()).sum()
    }

    /// Makes the handshake, with each packet from its own side. Returns how many have passed.
    pub fn open(&mut self, connection: &Connection) -> usize {
        let frames = connection.open().into_iter().zip([CLIENT, SERVER, CLIENT]);
        frames.map(|(frame, side)| self.push(side, &frame).len()).sum()
    }

    pub fn advance(&mut self, duration: Duration) {
        self.decode.advance(duration);
        self.reassemble.advance(duration);
        self.detect.advance(duration);
        self.log.advance(duration);
        self.settle();
    }

    /// The alerts since the last call.
    pub fn lines(&mut self) -> Vec<String> {
        let mut text = Vec::new();
        for _ in 0..2 {
            self.advance(Duration::from_millis(60));
            while self.alerts.take(Duration::ZERO, |lines| text.extend(lines)).is_some() {}
        }
        String::from_utf8(text).unwrap().lines().map(String::from).collect()
    }

    /// Their signatures, sorted.
    pub fn sids(&mut self) -> Vec<u32> {
        let sid = |line: &String| line.split_once('[')?.1.split(':').nth(1)?.parse().ok();
        let mut sids: Vec<_> = self.lines().iter().map(|line| sid(line).expect(line)).collect();
        sids.sort();
        sids
    }

    pub fn sids_of(&mut self, frames: impl IntoIterator<Item = Vec<u8>>) -> Vec<u32> {
        self.push_all(frames);
        self.sids()
    }

    /// A counter or a reason for drops, of all stages.
    pub fn count(&mut self, name: &str) -> u64 {
        let all = [
            self.decode.account(),
            self.reassemble.account(),
            self.detect.account(),
            self.log.account(),
        ];
        assert!(all.iter().all(|account| account.balanced()));
        all.iter().flat_map(|it| [it.counters.get(name), it.dropped.get(name)]).flatten().sum()
    }

    /// Ends all flows, after which no frame may be kept.
    pub fn finish(&mut self) {
        self.decode.finish();
        self.settle();
        self.reassemble.finish();
        self.settle();
        self.detect.finish();
        self.settle();
        assert_eq!(self.decode.account().held + self.reassemble.account().held, 0);
    }
}

/// A TCP connection, whose numbers wrap soon.
#[derive(Clone)]
pub struct Connection {
    pub ends: [SocketAddr; 2],
    pub next: [u32; 2],
}

impl Connection {
    pub fn between(client: &str, server: &str) -> Self {
        Connection {
            ends: [client, server].map(|end| end.parse().unwrap()),
            next: [u32::MAX - 20, 7000],
        }
    }

    pub fn new(port: u16) -> Self {
        Self::between(&format!("198.18.0.1:{}", 1024 + port), "198.19.0.1:80")
    }

    pub fn builder(&self, side: usize, flags: u8, ahead: isize) -> Builder {
        Builder::tcp(self.ends[side], self.ends[1 - side], flags)
            .sequence(self.next[side].wrapping_add(ahead as u32), self.next[1 - side])
    }

    pub fn open(&self) -> Vec<Vec<u8>> {
        let steps =
            [(CLIENT, Tcp::SYN, -1), (SERVER, Tcp::SYN | Tcp::ACK, -1), (CLIENT, Tcp::ACK, 0)];
        steps.map(|(side, flags, ahead)| self.builder(side, flags, ahead).build()).into()
    }

    /// A segment that starts `ahead` of what has been said.
    pub fn at(&self, side: usize, ahead: isize, bytes: impl AsRef<[u8]>) -> Vec<u8> {
        self.builder(side, Tcp::ACK, ahead).payload(bytes.as_ref()).build()
    }

    pub fn skip(&mut self, side: usize, len: usize) {
        self.next[side] = self.next[side].wrapping_add(len as u32);
    }

    pub fn say(&mut self, side: usize, bytes: impl AsRef<[u8]>) -> Vec<u8> {
        let frame = self.at(side, 0, &bytes);
        self.skip(side, bytes.as_ref().len());
        frame
    }

    pub fn close(&mut self) -> Vec<Vec<u8>> {
        let end = |side| {
            let frame = self.builder(side, Tcp::FIN | Tcp::ACK, 0).build();
            self.skip(side, 1);
            frame
        };
        [CLIENT, SERVER].map(end).into()
    }

    /// A whole connection, in which the sides take turns in segments of `each`.
    pub fn all(mut self, messages: &[impl AsRef<[u8]>], each: usize) -> Vec<Vec<u8>> {
        let mut frames = self.open();
        for (turn, message) in messages.iter().enumerate() {
            frames.extend(message.as_ref().chunks(each).map(|piece| self.say(turn % 2, piece)));
        }
        [frames, self.close()].concat()
    }
}

pub fn datagram(port: u16, payload: impl AsRef<[u8]>) -> Vec<u8> {
    Builder::udp(([198, 18, 0, 1], 5000).into(), ([198, 19, 0, 1], port).into())
        .payload(payload.as_ref())
        .build()
}

/// Pieces of `each` bytes, which is a multiple of 8.
pub fn fragments(frame: &[u8], each: usize) -> Vec<Vec<u8>> {
    if let Ok(all) = Fragments::new(frame, 20 + each) {
        let piece = |index| {
            let mut piece = vec![0; all.len_of(index)];
            all.write(index, &mut piece);
            piece
        };
        return (0..all.count()).map(piece).collect();
    }
    let (head, body) = frame.split_at(54);
    let piece = |(index, data): (usize, &[u8])| {
        let place = (index * each) as u16 | u16::from((index + 1) * each < body.len());
        let mut piece = [head, &[head[20], 0], &place.to_be_bytes(), &[0, 0, 0, 9], data].concat();
        piece[18..20].copy_from_slice(&(8 + data.len() as u16).to_be_bytes());
        piece[20] = 44;
        piece
    };
    body.chunks(each).enumerate().map(piece).collect()
}
