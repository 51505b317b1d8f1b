//! The threads that relay the bytes of established connections, each with an epoll loop.

use super::connection::{Leg, POLL_INTERVAL, Progress, STALL_TIMEOUT, relay};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// The most bytes that are relayed in one system call.
const CHUNK: usize = 128 << 10;
/// The epoll token of the inbox. A leg's is twice its connection's ID, plus its index.
const INBOX: u64 = u64::MAX;

/// The sending end of a channel whose receiver waits in epoll.
#[derive(Clone)]
struct Sender<T>(mpsc::Sender<T>, Arc<OwnedFd>);
/// The receiving end, which is readable while messages wait.
pub struct Inbox<T>(mpsc::Receiver<T>, Arc<OwnedFd>);

fn channel<T>() -> io::Result<(Sender<T>, Inbox<T>)> {
    let event = Arc::new(eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?);
    let (sender, receiver) = mpsc::channel();
    Ok((Sender(sender, Arc::clone(&event)), Inbox(receiver, event)))
}

impl<T> Sender<T> {
    fn send(&self, message: T) {
        let _ = self.0.send(message);
        let _ = rustix::io::write(&self.1, &1u64.to_ne_bytes());
    }
}

impl<T> Inbox<T> {
    pub fn take_all(&self) -> Vec<T> {
        let _ = rustix::io::read(&self.1, &mut [0; 8]);
        self.0.try_iter().collect()
    }
}

impl<T> AsFd for Inbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }
}

/// Waits for events on `epoll`, without a limit if there is no `timeout`.
pub fn wait(epoll: &OwnedFd, events: &mut Vec<epoll::Event>, timeout: Option<Duration>) {
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    let _ = epoll::wait(epoll, rustix::buffer::spare_capacity(events), timeout.as_ref());
}

/// A connection's ID, with its legs towards the client and the server.
type Established = (u64, [Leg; 2]);

/// The handle of all relaying threads.
pub struct Relays {
    /// Each thread's inbox, and how many connections it has.
    threads: Vec<(Sender<Established>, usize)>,
    /// The IDs of the connections that have ended.
    pub closed: Inbox<u64>,
}

impl Relays {
    pub fn start(count: usize) -> io::Result<Self> {
        let (closed_sender, closed) = channel()?;
        let mut threads = Vec::new();
        for index in 0..count.max(1) {
            let (sender, inbox) = channel()?;
            let relay = Relay {
                epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
                inbox,
                closed: closed_sender.clone(),
                connections: HashMap::new(),
                busy: HashSet::new(),
                draining: HashMap::new(),
                buffer: vec![0; CHUNK],
            };
            epoll::add(&relay.epoll, &relay.inbox, EventData::new_u64(INBOX), EventFlags::IN)?;
            std::thread::Builder::new().name(format!("split {index}")).spawn(|| relay.run())?;
            threads.push((sender, 0));
        }
        Ok(Relays { threads, closed })
    }

    /// Gives a connection to the thread that has the fewest, and returns that thread's index.
    pub fn add(&mut self, id: u64, legs: [Leg; 2]) -> usize {
        let index = (0..self.threads.len()).min_by_key(|&index| self.threads[index].1).unwrap_or(0);
        let (sender, count) = &mut self.threads[index];
        sender.send((id, legs));
        *count += 1;
        index
    }

    /// Notes that a connection of this thread has ended.
    pub fn release(&mut self, thread: usize) {
        self.threads[thread].1 -= 1;
    }
}

/// The time limit of a connection whose last bytes are being delivered.
struct Drain {
    deadline: Instant,
    /// The bytes that were in flight when the limit was set.
    in_flight: usize,
}

/// One thread's state.
struct Relay {
    epoll: OwnedFd,
    inbox: Inbox<Established>,
    closed: Sender<u64>,
    connections: HashMap<u64, [Leg; 2]>,
    /// The connections to serve in the next round.
    busy: HashSet<u64>,
    draining: HashMap<u64, Drain>,
    buffer: Vec<u8>,
}

impl Relay {
    fn run(mut self) {
        let mut events = Vec::with_capacity(256);
        let mut last_poll = Instant::now();
        loop {
            let timeout = match self.busy.is_empty() {
                true => (!self.draining.is_empty()).then_some(POLL_INTERVAL),
                false => Some(Duration::ZERO),
            };
            wait(&self.epoll, &mut events, timeout);
            for event in events.drain(..) {
                let token = event.data.u64();
                if token == INBOX {
                    self.inbox.take_all().into_iter().for_each(|new| self.adopt(new));
                } else if let Some(legs) = self.connections.get_mut(&(token / 2)) {
                    legs[token as usize % 2].set_readiness(event.flags);
                    self.busy.insert(token / 2);
                }
            }
            if last_poll.elapsed() >= POLL_INTERVAL {
                last_poll = Instant::now();
                self.busy.extend(self.draining.keys());
            }
            for id in std::mem::take(&mut self.busy) {
                self.serve(id);
            }
        }
    }

    fn adopt(&mut self, (id, legs): Established) {
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        let is_watched = (2 * id..).zip(&legs).all(|(token, leg)| {
            epoll::add(&self.epoll, &leg.socket, EventData::new_u64(token), events).is_ok()
        });
        self.connections.insert(id, legs);
        if !is_watched {
            self.remove(id);
        }
    }

    /// Relays a connection's bytes, and removes it once it has closed or stalled.
    fn serve(&mut self, id: u64) {
        let Some([client, server]) = self.connections.get_mut(&id) else { return };
        let drain = self.draining.get(&id);
        match relay(client, server, &mut self.buffer) {
            Progress::Closed => self.remove(id),
            Progress::Busy => {
                self.busy.insert(id);
                self.draining.remove(&id);
            }
            // Any progress in draining restarts the time limit.
            Progress::Draining(in_flight) if drain.is_none_or(|old| in_flight < old.in_flight) => {
                let deadline = Instant::now() + STALL_TIMEOUT;
                self.draining.insert(id, Drain { deadline, in_flight });
            }
            Progress::Draining(_) | Progress::Idle => {
                if drain.is_some_and(|drain| Instant::now() >= drain.deadline) {
                    self.remove(id);
                }
            }
        }
    }

    /// Closes both sockets, which resets any leg that is still open.
    fn remove(&mut self, id: u64) {
        self.connections.remove(&id);
        self.draining.remove(&id);
        self.closed.send(id);
    }
}
