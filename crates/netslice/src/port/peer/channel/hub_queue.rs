//! The data path of the holder: spreading a shared port's frames over the programs' links.

use super::RING;
use crate::base::account::reason;
use crate::frame::{CountedPool, Frame, Offloads, PoolSize};
use crate::port::peer::Peers;
use crate::port::peer::queue::PeerQueue;
use crate::port::{Arrival, Capabilities, Queue, QueueStats, RxState, SharedMemoryQueue};
use crate::{Filter, Time};
use std::sync::Arc;
use std::time::Duration;

/// The mark of a frame that a program has passed on to the holder's stages.
pub const PASSED_ON: u32 = 1;
/// The TX backlog of a program whose ring is full, unless the shared port is lossless.
const BACKLOG: PoolSize = PoolSize { small: 128, large: 4 };
/// A program that has taken no frame for this long gets no backlog.
const STALL_TIMEOUT: Duration = Duration::from_millis(100);

/// One user's programs with one filter.
pub struct FilterGroup {
    /// The order of registration. A frame goes to the matching group with the lowest rank.
    pub rank: u64,
    pub filter: Filter,
    pub round_robin: bool,
}

/// What the hub keeps with each link to a program.
pub struct Member {
    program: u64,
    /// This is `None` for a program that only sends.
    group: Option<Arc<FilterGroup>>,
    inner: bool,
    backlog: Vec<Frame>,
    /// Since when the backlog has not moved.
    stuck_since: Option<Time>,
}

impl Member {
    pub fn new(program: u64, group: Option<Arc<FilterGroup>>, inner: bool) -> Self {
        let backlog = Vec::with_capacity(4 * RING);
        Member { program, group, inner, backlog, stuck_since: None }
    }
}

/// The live links of one program in one slice, as indices into the queue's links.
struct ProgramLinks {
    program: u64,
    links: Vec<usize>,
}

/// The programs of one group that one slice can reach.
struct GroupLinks {
    group: Arc<FilterGroup>,
    programs: Vec<ProgramLinks>,
    /// Counts frames, for round-robin.
    turn: usize,
}

impl GroupLinks {
    /// The index of the link for `frame`. Flows are spread by rendezvous hashing, so few of them
    /// move when a program comes or goes.
    #[inline]
    fn pick(&mut self, frame: &mut Frame) -> usize {
        let (links, key) = match &self.programs[..] {
            [only] if only.links.len() == 1 => return only.links[0],
            all if self.group.round_robin => {
                self.turn = self.turn.wrapping_add(1);
                (&all[self.turn % all.len()].links, self.turn / all.len())
            }
            all => {
                let flow = u64::from(frame.flow_hash());
                let heaviest = all.iter().max_by_key(|candidate| weight(flow, candidate.program));
                (&heaviest.unwrap_or(&all[0]).links, flow as usize)
            }
        };
        links[key % links.len()]
    }
}

/// The rendezvous hash of a flow and a program.
#[inline]
fn weight(flow: u64, program: u64) -> u64 {
    let mixed = ((flow << 32) ^ program).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

/// The hub's queue in one slice.
pub struct HubQueue {
    queue: PeerQueue<Member>,
    lossless: bool,
    groups: Vec<GroupLinks>,
    /// The queue's count of changes when the groups were made.
    grouped_at: u64,
    now: Time,
    /// Scratch space for the frames that no filter matches.
    unmatched: Vec<Frame>,
}

impl HubQueue {
    pub fn new(queue: PeerQueue<Member>, lossless: bool) -> Self {
        HubQueue {
            queue,
            lossless,
            groups: Vec::new(),
            grouped_at: 0,
            now: Time::default(),
            unmatched: Vec::with_capacity(1024),
        }
    }

    /// Whether a link has come, gone or lost its peer since the groups were made.
    #[inline]
    fn groups_are_stale(&self) -> bool {
        let programs = self.groups.iter().flat_map(|entry| &entry.programs);
        let mut links = programs.flat_map(|program| &program.links);
        self.grouped_at != self.queue.changes
            || links.any(|&index| !self.queue.links[index].link.is_up())
    }

    /// Moves each frame that a filter matches to the backlog of a program.
    fn distribute(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) {
        self.queue.take_new_links();
        if self.groups_are_stale() {
            self.regroup();
        }
        for mut frame in frames.drain(..) {
            match self.groups.iter_mut().find(|entry| entry.group.filter.accepts(&frame)) {
                None => self.unmatched.push(frame),
                Some(entry) => {
                    let attached = &mut self.queue.links[entry.pick(&mut frame)];
                    // Programs that keep what they are lent must not take the holder's last
                    // buffers.
                    if !self.lossless && pool.buffers.is_low() && attached.link.counts().1.lent > 0
                    {
                        pool.discard(frame, reason::CHANNEL_FULL);
                    } else {
                        pool.adapt(frame, attached.link.offloads(), &mut attached.data.backlog);
                    }
                }
            }
        }
        frames.append(&mut self.unmatched);
    }

    /// Offers each backlog to its link, tail-drops, and returns how many frames still wait.
    fn flush_tx(&mut self, pool: &mut CountedPool) -> usize {
        let mut waiting = 0;
        for attached in &mut self.queue.links {
            if attached.data.backlog.is_empty() {
                continue;
            }
            let Member { backlog, stuck_since, .. } = &mut attached.data;
            let before = backlog.len();
            if attached.link.is_up() {
                attached.link.send(backlog, pool);
            }
            *stuck_since = (backlog.len() == before).then(|| stuck_since.unwrap_or(self.now));
            let stalled = stuck_since.is_some_and(|since| self.now.since(since) > STALL_TIMEOUT);
            if !attached.link.is_up() {
                pool.discard_all(backlog.drain(..), reason::LINK_DOWN);
            } else if !self.lossless {
                let kept = if stalled { 0 } else { BACKLOG.fitting(backlog) };
                pool.discard_all(backlog.drain(kept..), reason::CHANNEL_FULL);
            }
            waiting += backlog.len();
        }
        waiting
    }

    #[cold]
    fn regroup(&mut self) {
        self.grouped_at = self.queue.changes;
        self.groups.clear();
        for (index, attached) in self.queue.links.iter().enumerate() {
            if !attached.link.is_up() {
                continue;
            }
            let Some(group) = &attached.data.group else { continue };
            let at = match self.groups.binary_search_by_key(&group.rank, |entry| entry.group.rank) {
                Ok(at) => at,
                Err(at) => {
                    let entry =
                        GroupLinks { group: Arc::clone(group), programs: Vec::new(), turn: 0 };
                    self.groups.insert(at, entry);
                    at
                }
            };
            let program = attached.data.program;
            let programs = &mut self.groups[at].programs;
            match programs.last_mut() {
                Some(last) if last.program == program => last.links.push(index),
                _ => programs.push(ProgramLinks { program, links: vec![index] }),
            }
        }
    }
}

impl Queue for HubQueue {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        self.queue.receive_with(limit, out, pool, |member, frames| {
            for frame in frames {
                frame.set_origin(arrival.port, arrival.time);
                frame.set_mark(if member.inner { PASSED_ON } else { 0 });
            }
        });
    }

    /// Takes the frames that a program's filter matches, and leaves the rest.
    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        self.distribute(frames, pool);
        self.flush_tx(pool)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::new(Offloads::SuperFrames)
    }

    fn arm_wakeup(&mut self, wants_frames: bool) -> Option<Duration> {
        self.queue.arm_wakeup(wants_frames)
    }

    fn rx_state(&self) -> RxState<'_> {
        self.queue.rx_state()
    }

    fn stats(&mut self) -> QueueStats {
        self.queue.stats()
    }
}

impl SharedMemoryQueue for HubQueue {
    fn poll(&mut self, now: Time, pool: &mut CountedPool) {
        self.now = now;
        self.queue.poll_links(now, pool, |member, pool| {
            pool.discard_all(member.backlog.drain(..), reason::LINK_DOWN)
        });
    }

    fn flush(&mut self, pool: &mut CountedPool) {
        self.queue.flush(pool);
    }

    fn disarm_wakeup(&mut self, pool: &mut CountedPool) {
        self.queue.disarm_wakeup(pool);
    }

    fn peers(&self) -> Peers {
        self.queue.peers()
    }

    fn hang_up(&mut self, pool: &mut CountedPool) {
        self.queue.hang_up(pool);
        self.flush_tx(pool);
    }
}
