//! A link that lends frames: the peer gets a descriptor, and works on the bytes where they are.

mod receive;
mod transmit;

use super::format::{ANNOUNCEMENT, LinkMemory, POOLS};
use super::loans::{Export, Import, REPORT_PERIOD};
use super::ring::{Reader, Writer};
use crate::Time;
use crate::base::account::PortCounts;
use crate::frame::{CountedPool, Frame, Offloads, PoolId, SMALL_FRAME};
use crate::port::peer::{EpollHandle, PeerLink, Peers, ProtocolError};
use crate::sys::local::{Received, Socket};
use crate::sys::run_signals::RunSignals;
use crate::sys::wakeup::{self, Notifier};
use netslice_wire::Offload;
use rustix::event::epoll::EventFlags;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

/// The most large frames that a side lends.
pub const LARGE_WINDOW: usize = 32;
/// Each access to a return ring moves cache lines between cores. Returns are therefore handled in
/// portions of the window, or after this long.
const RETURN_PERIOD: Duration = Duration::from_micros(20);
const PORTIONS: usize = 4;
/// A window that stays full for this long is taken for a loop through the pipe.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// How many buffers have crossed the link and not come back.
#[derive(Clone, Copy, Default)]
struct Outstanding {
    all: usize,
    large: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Up,
    /// The peer is gone, but its last frames are still in the ring.
    Draining,
    Down,
}

/// One end of a link of a pipe, or of a channel within one user.
pub struct ZeroCopyLink {
    shared: LinkMemory,
    /// Which half of the memory is ours to write.
    side: bool,
    state: State,
    socket: Option<Arc<Socket>>,
    epoll: Option<EpollHandle>,
    signals: Arc<RunSignals>,
    tx: Writer,
    rx: Reader,
    /// The ring on which we return borrowed buffers.
    our_returns: Writer,
    /// How many buffers its unpublished entries return.
    unpublished_returns: usize,
    /// The ring on which the peer returns lent buffers.
    their_returns: Reader,
    notifier: Notifier,
    /// The time of the last turn.
    turn: Time,
    /// When the return rings are next due, however few entries they have.
    next_returns: Time,
    /// The pools that we lend, by their number on the link. Number 0 is the slice's own pool.
    exports: Vec<Option<Export>>,
    /// The pool and number of the export that was used last.
    recent: Option<(PoolId, usize)>,
    /// The pools that we borrow, by their number on the link.
    imports: Vec<Option<Import>>,
    /// Announcements that were read from the socket before their `Open` entries.
    announced: VecDeque<([u8; ANNOUNCEMENT], Vec<OwnedFd>)>,
    next_offload: Offload,
    lent: Outstanding,
    borrowed: Outstanding,
    /// Whether stages keep frames, so that some have to be copied before the window is used up.
    holds_frames: bool,
    /// Since when the window has been full, with frames waiting.
    stuck_since: Option<Time>,
    /// Whether the window has ever been full for [`DEADLOCK_TIMEOUT`]. Borrowed frames are then
    /// copied whenever it is full.
    has_deadlocked: bool,
    counts: PortCounts,
    broken: bool,
    /// Whether the link has gone down since the leases were last read.
    must_recover: bool,
}

impl ZeroCopyLink {
    pub fn new(
        shared: LinkMemory,
        side: bool,
        socket: Arc<Socket>,
        holds_frames: bool,
        signals: &Arc<RunSignals>,
    ) -> Self {
        ZeroCopyLink {
            shared,
            side,
            state: State::Up,
            socket: Some(socket),
            epoll: None,
            signals: Arc::clone(signals),
            tx: Writer::default(),
            rx: Reader::default(),
            our_returns: Writer::default(),
            unpublished_returns: 0,
            their_returns: Reader::default(),
            notifier: Notifier::default(),
            turn: Time::default(),
            next_returns: Time::default(),
            exports: Vec::new(),
            recent: None,
            imports: Vec::new(),
            announced: VecDeque::new(),
            next_offload: Offload::NONE,
            lent: Outstanding::default(),
            borrowed: Outstanding::default(),
            holds_frames,
            stuck_since: None,
            has_deadlocked: false,
            counts: PortCounts::default(),
            broken: false,
            must_recover: false,
        }
    }

    /// Whether we have three quarters of what the peer may lend.
    #[inline]
    fn is_window_nearly_borrowed(&self) -> bool {
        4 * self.borrowed.all > 3 * self.shared.window || 4 * self.borrowed.large > 3 * LARGE_WINDOW
    }

    fn hang_up(&mut self, state: State) {
        if let Some(socket) = self.socket.take() {
            if let Some(epoll) = &self.epoll {
                epoll.remove(&socket);
            }
            socket.hang_up();
        }
        self.state = state;
        self.must_recover = true;
        if state == State::Down {
            self.announced.clear();
        }
    }

    /// Takes the link down if the peer has broken the protocol.
    #[inline]
    fn close_on_error(&mut self, outcome: Result<(), ProtocolError>) {
        if outcome.is_err() {
            self.broken = true;
            self.hang_up(State::Down);
        }
    }

    /// Reads wake-ups and announcements, and notices a hang-up.
    fn read_socket(&mut self) -> Result<(), ProtocolError> {
        let mut message = [0; ANNOUNCEMENT];
        for _ in 0..4 * POOLS {
            match self.socket.as_ref().map(|socket| socket.receive(&mut message)) {
                Some(Received::Message(1, _)) => {}
                Some(Received::Message(ANNOUNCEMENT, descriptors))
                    if self.announced.len() < POOLS =>
                {
                    self.announced.push_back((message, descriptors));
                }
                Some(Received::Message(..) | Received::Damaged) => return Err(ProtocolError),
                Some(Received::Closed) => self.hang_up(State::Draining),
                Some(Received::Nothing) | None => break,
            }
        }
        Ok(())
    }

    fn wake_peer(&self) {
        // A socket that is full will wake the peer too.
        if let Some(socket) = &self.socket {
            let _ = socket.send(&[0], &[]);
        }
    }

    #[inline]
    fn try_poll(&mut self, now: Time, pool: &mut CountedPool) -> Result<(), ProtocolError> {
        if self.borrowed.all > 0 {
            self.return_buffers(pool)?;
        }
        if std::mem::replace(&mut self.turn, now) == now {
            return Ok(());
        }
        if self.notifier.turn_ended(self.shared.side(!self.side).asleep) {
            self.wake_peer();
        }
        for slot in &mut self.imports {
            let Some(import) = slot else { continue };
            if import.is_open() && self.state != State::Down {
                continue;
            }
            import.close(now + REPORT_PERIOD);
            if import.report_held(now) {
                self.signals.wake_all();
            }
            slot.take_if(|import| import.pool.out() == 0);
        }
        if self.state == State::Up {
            if now >= self.next_returns {
                self.next_returns = now + RETURN_PERIOD;
                self.reap(pool)?;
                if self.borrowed.all > 0 {
                    self.return_buffers(pool)?;
                }
                self.publish_returns();
            }
            self.retire_exports()?;
        }
        Ok(())
    }
}

/// A copy in the slice's own pool, with the frame's metadata.
fn copy_of(frame: &Frame, pool: &mut CountedPool) -> Option<Frame> {
    // A peer knows only ordinary and large buffers, so a wide one would not do for a long frame.
    let mut copy = match frame.len() {
        len @ ..=SMALL_FRAME => pool.buffers.alloc(len)?,
        len => pool.buffers.alloc_large(len)?,
    };
    copy.copy_from_slice(frame);
    copy.inherit(frame);
    Some(copy)
}

impl PeerLink for ZeroCopyLink {
    fn register(&mut self, epoll: EpollHandle) {
        if self.socket.as_ref().is_some_and(|socket| epoll.add(socket, EventFlags::IN).is_err()) {
            self.hang_up(State::Down);
        }
        self.epoll = Some(epoll);
    }

    fn receive(&mut self, limit: usize, out: &mut Vec<Frame>, pool: &mut CountedPool) {
        if self.state == State::Down {
            return;
        }
        let first = out.len();
        let outcome = self.try_receive(limit, out);
        self.close_on_error(outcome);
        if self.holds_frames && self.is_window_nearly_borrowed() {
            for frame in &mut out[first..] {
                let Some(copy) = copy_of(frame, pool) else { break };
                pool.counters.copied += 1;
                pool.buffers.free(std::mem::replace(frame, copy));
            }
        }
    }

    fn send(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) {
        let outcome = self.try_send(frames, pool);
        self.close_on_error(outcome);
    }

    fn offloads(&self) -> Offloads {
        Offloads::SuperFrames
    }

    fn poll(&mut self, now: Time, pool: &mut CountedPool) {
        let outcome = self.try_poll(now, pool);
        self.close_on_error(outcome);
        if std::mem::take(&mut self.must_recover) {
            self.handle_events(pool);
        }
    }

    fn flush(&mut self, pool: &mut CountedPool) {
        for _ in 0..2 {
            // Resetting both times makes all periodic work due.
            self.turn = Time::default();
            self.next_returns = Time::default();
            self.poll(Time::now(), pool);
        }
    }

    fn handle_events(&mut self, pool: &mut CountedPool) {
        let outcome = self.read_socket();
        self.close_on_error(outcome);
        let Some(epoll) = &self.epoll else { return };
        for slot in &mut self.exports {
            let Some(export) = slot else { continue };
            export.read_leases(epoll);
            if self.state != State::Up {
                export.recover(&mut pool.buffers);
                slot.take_if(|export| export.lent.count() == 0);
            }
        }
    }

    fn arm_wakeup(&mut self, wants_frames: bool) -> Option<Duration> {
        if wants_frames && self.state != State::Down {
            wakeup::arm(self.shared.side(self.side).asleep);
            if self.state == State::Draining
                || self.rx.available(self.shared.side(!self.side).frames, 1) != Ok(0)
            {
                return Some(Duration::ZERO);
            }
        }
        let must_retire = |export: &Export| self.state == State::Up && export.memory.is_retired();
        let closing = |import: &Import| !import.is_open() || self.state == State::Down;
        let unsettled = self.exports.iter().flatten().any(must_retire)
            || self.imports.iter().flatten().any(closing);
        (self.borrowed.all > 0 || unsettled).then_some(REPORT_PERIOD / 4)
    }

    fn disarm_wakeup(&mut self) {
        wakeup::disarm(self.shared.side(self.side).asleep);
    }

    fn starved(&self) -> bool {
        self.state == State::Up
            && (2 * self.borrowed.all >= self.shared.window
                || 2 * self.borrowed.large >= LARGE_WINDOW)
    }

    fn is_up(&self) -> bool {
        self.state == State::Up
    }

    fn is_finished(&self) -> bool {
        self.state == State::Down
            && self.imports.iter().all(Option::is_none)
            && self.exports.iter().flatten().all(|export| export.lent.count() == 0)
    }

    fn counts(&self) -> (PortCounts, Peers) {
        let lent = self.exports.iter().flatten().map(|export| export.lent.count() as u64).sum();
        let links = self.is_up().into();
        let broken = self.broken.into();
        (self.counts, Peers { links, lent, borrowed: self.borrowed.all as u64, broken })
    }

    fn close(&mut self) {
        self.hang_up(State::Down);
        self.exports.clear();
    }
}
