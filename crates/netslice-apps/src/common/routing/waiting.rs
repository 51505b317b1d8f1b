//! Packets whose next hop is being looked for.

use netslice::{Frame, Time};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

pub const MAX_FRAMES: usize = 512;
pub const MAX_LARGE: usize = 8;
/// The kernel's table has about a thousand places, for all namespaces together.
const MAX_NEIGHBOURS: usize = 128;
/// Enough for the fragments of the longest datagram.
const MAX_EACH: usize = 64;
/// As long as the kernel tries.
const PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_SMALL: usize = 1792;

pub type Neighbour = (usize, IpAddr);

pub struct Held {
    pub frame: Frame,
    pub neighbour: Neighbour,
    pub mtu: usize,
    pub forwarded: bool,
}

pub struct Waiting {
    frames: VecDeque<Held>,
    large: usize,
    /// Since when each has been looked for, and how many frames it has.
    sought: Vec<(Neighbour, Time, usize)>,
}

impl Waiting {
    pub fn new() -> Self {
        Waiting {
            frames: VecDeque::with_capacity(MAX_FRAMES),
            large: 0,
            sought: Vec::with_capacity(2 * MAX_NEIGHBOURS),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sought.is_empty()
    }

    /// Returns whether its neighbour is new. A scan of absent hosts cannot crowd out a gateway, nor
    /// take more than half of the places after each host's first.
    pub fn hold(&mut self, held: Held, is_gateway: bool, now: Time) -> Result<bool, Frame> {
        let known = self.sought.iter().position(|(sought, ..)| *sought == held.neighbour);
        let large = held.frame.len() > LONGEST_SMALL;
        let fits = match known {
            Some(index) => {
                self.sought[index].2 < MAX_EACH
                    && self.frames.len() < MAX_FRAMES / 2 * (1 + usize::from(is_gateway))
            }
            None => {
                self.sought.len() < MAX_NEIGHBOURS * (1 + usize::from(is_gateway))
                    && self.frames.len() < MAX_FRAMES
            }
        };
        if !fits || large && self.large == MAX_LARGE {
            return Err(held.frame);
        }
        match known {
            Some(index) => self.sought[index].2 += 1,
            None => self.sought.push((held.neighbour, now, 1)),
        }
        self.large += usize::from(large);
        self.frames.push_back(held);
        Ok(known.is_none())
    }

    /// Takes out the frames whose neighbour `is_found`, or has been given up. Returns when to look again.
    pub fn release(
        &mut self,
        now: Time,
        is_found: impl Fn(&Neighbour) -> bool,
        out: &mut Vec<Held>,
    ) -> Option<Time> {
        let before = self.sought.len();
        self.sought
            .retain(|(neighbour, since, _)| !is_found(neighbour) && now.since(*since) < PATIENCE);
        for _ in (0..self.frames.len()).take_while(|_| self.sought.len() < before) {
            let Some(held) = self.frames.pop_front() else { break };
            if self.sought.iter().any(|(sought, ..)| *sought == held.neighbour) {
                self.frames.push_back(held);
            } else {
                self.large -= usize::from(held.frame.len() > LONGEST_SMALL);
                out.push(held);
            }
        }
        // An answer comes soon or not at all.
        let (_, youngest, _) = self.sought.last()?;
        Some(
            now + (now.since(*youngest) / 4)
                .clamp(Duration::from_micros(100), Duration::from_millis(50)),
        )
    }
}
