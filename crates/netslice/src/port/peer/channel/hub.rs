//! The holder's end of channels: `share=` on one of its ports.
//!
//! It is a port of its own, out of the stages' sight. Whatever the shared port receives is offered
//! to it first, and it takes the frames that a program's filter matches.

use super::super::access::Access;
use super::super::pipe::{LARGE_WINDOW, Lender, Shared};
use super::super::queue::{PeerQueue, Traits};
use super::super::service::{self, Agent, Connection, Failure};
use super::super::{Link, Peers};
use super::{MAX_REQUEST, RING, Reply, Request, Ring, VERSION, copier};
use crate::base::account::reason;
use crate::base::error::OrExplain;
use crate::frame::{CountedPool, Offloads};
use crate::frame::{Frame, PoolSize};
use crate::port::{Arrival, Driver, Host, Opened, PortSpec, Queue, RxState, SliceResources};
use crate::port::{Backend, Capabilities, QueueStats, SharedMemoryQueue};
use crate::sys::local::{self, Listener, Received, Socket};
use crate::sys::memory::Region;
use crate::{Filter, Result, Time};
use rustix::event::PollFlags;
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// The mark of a frame that a program has passed on to the holder's stages.
pub const PASSED_ON: u32 = 1;
const DEFAULT_MODE: u32 = 0o600;
const MAX_PROGRAMS: usize = 64;
/// Each link of another user's takes 2 MB of the holder's memory.
const MAX_OF_ANOTHER_USER: usize = 16;
/// A program with more slices than this, and than the holder, has some that get nothing.
const MAX_LINKS: usize = 8;
/// What may wait for a program whose ring is full, if a wire feeds it.
const BACKLOG: PoolSize = PoolSize { small: 128, large: 4 };
/// Nothing waits for one that has taken no frame for this long.
const STALLED: Duration = Duration::from_millis(100);

/// One user's programs with one filter.
struct Group {
    /// Earlier groups get their pick first.
    rank: u64,
    filter: Filter,
    in_turn: bool,
}

struct Member {
    program: u64,
    group: Option<Arc<Group>>,
    inner: bool,
    backlog: Vec<Frame>,
    /// Since when frames have waited without any being taken.
    stuck_since: Option<Time>,
}

/// A program that is attached.
struct Program {
    sockets: Connection,
    group: Option<Arc<Group>>,
    user: Option<u32>,
}

pub struct Hub {
    pub spec: PortSpec,
    /// Whether the shared port waits when a program is slow.
    pub lossless: bool,
    pub holds: bool,
}

impl Driver for Hub {
    fn buffers(&self, _: usize, _: usize) -> PoolSize {
        PoolSize { small: 8 * RING, large: 2 * LARGE_WINDOW }
    }

    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let spec = self.spec.clone();
        let lossless = self.lossless;
        let listener = Listener::bind(
            Path::new(&spec.name),
            spec.peer.share_mode.unwrap_or(DEFAULT_MODE),
            spec.peer.share_group,
        );
        let listener = listener.or_explain(&spec, "listen there")?;
        local::refuse_descriptors(&listener);
        let traits =
            Traits { offloads: Offloads::SuperFrames, receives: true, waits: false, ring: RING };
        let wrap = |queue| HubQueue {
            queue,
            lossless,
            groups: Vec::new(),
            seen: 0,
            now: Time::default(),
            others: Vec::with_capacity(1024),
        };
        let opened = Opened::new(Backend::Share, "channels", "batch");
        service::open((opened, &spec), traits, resources, wrap, move |agent| {
            self.serve(agent, &listener)
        })
    }
}

impl Hub {
    /// Callers are served when they speak, so that a silent one holds nobody up.
    fn serve(&self, agent: &mut Agent<Member>, listener: &Listener) {
        agent.set_running(true);
        agent.report(Ok(()));
        let mut programs: Vec<Program> = Vec::new();
        let mut callers: VecDeque<Socket> = VecDeque::new();
        for serial in 0.. {
            let speaking = callers
                .iter()
                .map(AsFd::as_fd)
                .chain([listener.as_fd()])
                .map(|fd| (fd, PollFlags::IN));
            let all: Vec<_> = speaking
                .chain(programs.iter().flat_map(|program| program.sockets.descriptors()))
                .collect();
            let Some(ready) = agent.wait(&all, None) else { return };
            programs.retain(|program| program.sockets.is_up());
            if let Some(caller) = callers.remove(ready) {
                let admitted = self.admit(&caller, &programs, serial);
                if let Err(refusal) = &admitted {
                    let reply = Reply { refusal: Some(refusal.clone()), ..Reply::default() };
                    let _ = caller.send(&serde_json::to_vec(&reply).unwrap_or_default(), &[]);
                }
                let connected = admitted.ok().and_then(|(request, group)| {
                    let sockets = self.connect(agent, &caller, &request, &group, serial).ok()?;
                    Some(Program { sockets, group, user: caller.peer_user().ok() })
                });
                programs.extend(connected);
            }
            callers.extend(listener.accept());
            callers.drain(..callers.len().saturating_sub(MAX_PROGRAMS));
        }
    }

    fn admit(
        &self,
        caller: &Socket,
        programs: &[Program],
        rank: u64,
    ) -> Result<(Request, Option<Arc<Group>>), String> {
        let options = &self.spec.peer;
        let access = Access {
            path: Path::new(&self.spec.name),
            owner: rustix::process::geteuid().as_raw(),
            users: &options.share_users,
            mode: options.share_mode.unwrap_or(DEFAULT_MODE),
            group: options.share_group,
        };
        let user = access.admit(caller)?;
        let mut message = vec![0; MAX_REQUEST];
        let Received::Message(len, _) = caller.receive(&mut message) else {
            return Err("the request is too long".into());
        };
        let request: Request = serde_json::from_slice(&message[..len]).unwrap_or_default();
        if request.version != VERSION {
            return Err(format!(
                "it speaks version {VERSION} of the layout, not {}",
                request.version
            ));
        }
        if programs.len() >= MAX_PROGRAMS {
            return Err(format!("it has {MAX_PROGRAMS} programs already"));
        }
        let theirs = programs.iter().filter(|program| program.user == Some(user)).count();
        if theirs >= MAX_OF_ANOTHER_USER && user != access.owner {
            return Err(format!("user {user} has {theirs} programs already"));
        }
        let Some(instructions) = &request.filter else { return Ok((request, None)) };
        let filter = Filter::from_instructions(instructions)
            .ok_or("the filter is too long, or has a loop")?;
        let group = match programs
            .iter()
            .filter(|program| program.user == Some(user))
            .filter_map(|program| program.group.as_ref())
            .find(|group| group.filter == filter)
        {
            Some(group) if group.in_turn != request.in_turn => {
                return Err("programs with that filter use the other spread".into());
            }
            Some(group) => Arc::clone(group),
            None => Arc::new(Group { rank, filter, in_turn: request.in_turn }),
        };
        Ok((request, Some(group)))
    }

    fn connect(
        &self,
        agent: &mut Agent<Member>,
        caller: &Socket,
        request: &Request,
        group: &Option<Arc<Group>>,
        program: u64,
    ) -> Result<Connection, Failure> {
        let lends = caller.peer_user()? == rustix::process::geteuid().as_raw();
        let count = request.slices.min(MAX_LINKS).max(agent.slices());
        caller.send(
            &serde_json::to_vec(&Reply { refusal: None, links: count, lends }).unwrap_or_default(),
            &[],
        )?;
        let mut connection = Connection::default();
        let mut links = Vec::new();
        for _ in 0..count {
            let (ours, theirs) = Socket::pair()?;
            let ours = Arc::new(ours);
            connection.0.push(Arc::clone(&ours));
            let (memory, link): (_, Box<dyn Link>) = if lends {
                let shared = Shared::create(RING)?;
                (
                    shared.region().file().try_clone_to_owned()?,
                    Box::new(Lender::new(shared, false, ours, self.holds, &agent.signals)),
                )
            } else {
                local::refuse_descriptors(&ours);
                let region = Region::small(2 * Ring::bytes(RING))?;
                (
                    region.file().try_clone_to_owned()?,
                    copier(region, true, ours).ok_or(Failure::Gone)?,
                )
            };
            caller.send(&[0], &[theirs.as_fd(), memory.as_fd()])?;
            links.push((
                link,
                Member {
                    program,
                    group: group.clone(),
                    inner: request.inner,
                    backlog: Vec::with_capacity(4 * RING),
                    stuck_since: None,
                },
            ));
        }
        agent.attach(links);
        Ok(connection)
    }
}

/// A group as one slice has it: for each program, the indices of its links.
struct Team {
    group: Arc<Group>,
    programs: Vec<(u64, Vec<usize>)>,
    turn: usize,
}

impl Team {
    /// By flow, the program with the highest hash wins, so one that comes or goes moves few flows.
    #[inline]
    fn pick(&mut self, frame: &mut Frame) -> usize {
        let (links, key) = match &self.programs[..] {
            [(_, links)] if links.len() == 1 => return links[0],
            all if self.group.in_turn => {
                self.turn = self.turn.wrapping_add(1);
                (&all[self.turn % all.len()].1, self.turn / all.len())
            }
            all => {
                let flow = u64::from(frame.flow_hash());
                let weight = |(program, _): &&(u64, _)| {
                    let mixed = (flow << 32 ^ program).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                    (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
                };
                (&all.iter().max_by_key(weight).unwrap_or(&all[0]).1, flow as usize)
            }
        };
        links[key % links.len()]
    }
}

struct HubQueue {
    queue: PeerQueue<Member>,
    lossless: bool,
    groups: Vec<Team>,
    /// The queue's count of changes when the groups were made.
    seen: u64,
    now: Time,
    others: Vec<Frame>,
}

impl HubQueue {
    /// Moves each frame that a filter matches to the backlog of a program.
    fn distribute(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) {
        self.queue.take_new_links();
        let mut members =
            self.groups.iter().flat_map(|team| &team.programs).flat_map(|(_, links)| links);
        if self.seen != self.queue.changes
            || members.any(|&index| !self.queue.links[index].link.is_up())
        {
            self.regroup();
        }
        for mut frame in frames.drain(..) {
            match self.groups.iter_mut().find(|team| team.group.filter.accepts(&frame)) {
                None => self.others.push(frame),
                Some(team) => {
                    let one = &mut self.queue.links[team.pick(&mut frame)];
                    // Programs that keep what they are lent must not take the holder's last buffers.
                    if !self.lossless && pool.buffers.is_low() && one.link.counts().1.lent > 0 {
                        pool.discard(frame, reason::CHANNEL_FULL);
                    } else {
                        pool.adapt(frame, one.link.offloads(), &mut one.role.backlog);
                    }
                }
            }
        }
        frames.append(&mut self.others);
    }

    fn flush_tx(&mut self, pool: &mut CountedPool) -> usize {
        let mut waiting = 0;
        for one in self.queue.links.iter_mut().filter(|one| !one.role.backlog.is_empty()) {
            let Member { backlog, stuck_since, .. } = &mut one.role;
            let before = backlog.len();
            if one.link.is_up() {
                one.link.send(backlog, pool);
            }
            *stuck_since = (backlog.len() == before).then(|| stuck_since.unwrap_or(self.now));
            let stalled = stuck_since.is_some_and(|since| self.now.since(since) > STALLED);
            if !one.link.is_up() {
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
        self.seen = self.queue.changes;
        self.groups.clear();
        for (index, one) in self.queue.links.iter().enumerate().filter(|(_, one)| one.link.is_up())
        {
            let Some(group) = &one.role.group else { continue };
            let at = self
                .groups
                .binary_search_by_key(&group.rank, |team| team.group.rank)
                .unwrap_or_else(|at| {
                    self.groups.insert(
                        at,
                        Team { group: Arc::clone(group), programs: Vec::new(), turn: 0 },
                    );
                    at
                });
            match self.groups[at]
                .programs
                .last_mut()
                .filter(|(program, _)| *program == one.role.program)
            {
                Some((_, links)) => links.push(index),
                None => self.groups[at].programs.push((one.role.program, vec![index])),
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
