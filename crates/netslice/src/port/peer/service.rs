//! The service thread of a port, which connects to the peer and hands new links to the slices.

use super::PeerLink;
use super::queue::{PeerQueue, QueueConfig};
use crate::base::error::OrExplain;
use crate::port::{LinkState, Opened, PortSpec, Queues, SharedMemoryQueue, SliceResources};
use crate::sys::local::{self, Received, Socket};
use crate::sys::run_signals::RunSignals;
use crate::sys::waker::Waker;
use crate::{Error, ErrorKind, Result};
use rustix::event::PollFlags;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long a peer may take over one message of a handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// The bounds of the exponential backoff between tries to reach an absent peer.
const MIN_BACKOFF: Duration = Duration::from_millis(2);
const MAX_BACKOFF: Duration = Duration::from_millis(250);

type NewLinks<LinkData> = Vec<(Box<dyn PeerLink>, LinkData)>;

/// New links on their way from the service thread to one slice.
pub struct PendingLinks<LinkData> {
    /// Lets the slice check for new links without taking the lock.
    filled: AtomicBool,
    /// This is `None` once the slice has closed the port.
    links: Mutex<Option<NewLinks<LinkData>>>,
}

impl<LinkData> PendingLinks<LinkData> {
    fn links(&self) -> MutexGuard<'_, Option<NewLinks<LinkData>>> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn is_filled(&self) -> bool {
        self.filled.load(Relaxed)
    }

    pub fn take(&self) -> NewLinks<LinkData> {
        let mut links = self.links();
        self.filled.store(false, Relaxed);
        links.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn close(&self) {
        let mut pending = self.links();
        for (mut link, _) in pending.take().unwrap_or_default() {
            link.close();
        }
    }
}

/// The handle of a service thread. Dropping it stops the thread.
pub struct Service {
    quit: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Service {
    fn drop(&mut self) {
        self.quit.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// Why a handshake failed.
pub enum HandshakeError {
    /// The peer went away, or was never there.
    Gone,
    /// Trying again would not help.
    Refused(Error),
}

impl From<std::io::Error> for HandshakeError {
    fn from(_: std::io::Error) -> Self {
        HandshakeError::Gone
    }
}

/// The state of a service thread.
pub struct Connector<LinkData> {
    pub spec: PortSpec,
    pub signals: Arc<RunSignals>,
    /// The user who opened the port. The program may have given up root since.
    pub user: u32,
    pending_by_slice: Vec<Arc<PendingLinks<LinkData>>>,
    state: Arc<LinkState>,
    quit: Arc<Waker>,
    /// The way to [`open`], which waits for the outcome of the first try.
    opener: Option<Sender<Result<()>>>,
    backoff: Duration,
    /// The last warning and its time, so that warnings are neither repeated nor too frequent.
    last_warning: Option<(Error, Instant)>,
}

impl<LinkData> Connector<LinkData> {
    pub fn slices(&self) -> usize {
        self.pending_by_slice.len()
    }

    pub fn refuse<T>(
        &self,
        kind: ErrorKind,
        cause: impl std::fmt::Display,
        fix: &str,
    ) -> Result<T, HandshakeError> {
        Err(HandshakeError::Refused(Error::new(&self.spec, cause).with_kind(kind).fix(fix)))
    }

    /// Gives link *n* to slice *n* mod *slices*, and turns the port's carrier on.
    pub fn attach(&mut self, links: impl IntoIterator<Item = (Box<dyn PeerLink>, LinkData)>) {
        for ((mut link, data), pending) in
            links.into_iter().zip(self.pending_by_slice.iter().cycle())
        {
            match &mut *pending.links() {
                Some(links) => {
                    links.push((link, data));
                    pending.filled.store(true, Relaxed);
                }
                None => link.close(),
            }
        }
        self.backoff = MIN_BACKOFF;
        self.set_running(true);
    }

    pub fn set_running(&self, running: bool) {
        self.state.set_running(running);
        self.signals.wake_all();
    }

    /// Reports the outcome of a handshake. A refusal fails [`open`] if that is still waiting, and
    /// is logged as a warning otherwise.
    pub fn report(&mut self, outcome: Result<(), HandshakeError>) {
        let outcome = match outcome {
            Err(HandshakeError::Refused(error)) => Err(error),
            _ => Ok(()),
        };
        let undelivered = match self.opener.take() {
            Some(opener) => opener.send(outcome).err().map(|unsent| unsent.0),
            None => Some(outcome),
        };
        let Some(Err(error)) = undelivered else { return };
        let is_news = match &self.last_warning {
            Some((last, at)) => *last != error && at.elapsed() >= Duration::from_secs(1),
            None => true,
        };
        if is_news {
            log::warn!("{error}");
            self.last_warning = Some((error, Instant::now()));
        }
    }

    /// Waits for one of `descriptors`, and returns its index, or `None` if the port has closed.
    /// After `timeout` the index is one past the last.
    pub fn wait(
        &self,
        descriptors: &[(BorrowedFd<'_>, PollFlags)],
        timeout: Option<Duration>,
    ) -> Option<usize> {
        let all: Vec<_> =
            [(self.quit.as_fd(), PollFlags::IN)].iter().chain(descriptors).copied().collect();
        local::wait(&all, timeout).unwrap_or(all.len()).checked_sub(1)
    }

    /// Waits before the next try, and returns false if the port has closed.
    pub fn back_off(&mut self) -> bool {
        self.backoff = (2 * self.backoff).min(MAX_BACKOFF);
        self.wait(&[], Some(self.backoff / 2)).is_some()
    }

    /// Waits for the next message of a handshake, which may have up to `most` bytes.
    pub fn receive_message(
        &self,
        socket: &Socket,
        most: usize,
    ) -> Result<(Vec<u8>, Vec<OwnedFd>), HandshakeError> {
        let mut message = vec![0; most];
        self.wait(&[(socket.as_fd(), PollFlags::IN)], Some(HANDSHAKE_TIMEOUT))
            .ok_or(HandshakeError::Gone)?;
        let Received::Message(len, descriptors) = socket.receive(&mut message) else {
            return Err(HandshakeError::Gone);
        };
        message.truncate(len);
        Ok((message, descriptors))
    }
}

/// Starts `serve` on a service thread, and returns the port's queues once that has reported.
pub fn open<LinkData: Send + 'static, Wrapped: SharedMemoryQueue + 'static>(
    opened: Opened,
    spec: &PortSpec,
    config: QueueConfig,
    resources: &[SliceResources],
    wrap: impl Fn(PeerQueue<LinkData>) -> Wrapped,
    serve: impl FnOnce(&mut Connector<LinkData>) + Send + 'static,
) -> Result<Opened> {
    let pending = |_| {
        Arc::new(PendingLinks {
            filled: AtomicBool::new(false),
            links: Mutex::new(Some(Vec::new())),
        })
    };
    let pending_by_slice: Vec<_> = resources.iter().map(pending).collect();
    let state = Arc::new(LinkState::unlimited());
    let queues = pending_by_slice
        .iter()
        .map(|pending| PeerQueue::new(Arc::clone(pending), config).map(&wrap));
    let queues =
        queues.collect::<Result<Vec<_>, _>>().or_explain(spec, "create an epoll descriptor")?;
    let quit = Arc::new(Waker::new().or_explain(spec, "create an eventfd")?);
    let (opener, first_try) = mpsc::channel();
    state.set_running(false);
    let mut connector = Connector {
        spec: spec.clone(),
        user: rustix::process::geteuid().as_raw(),
        signals: Arc::clone(&resources[0].signals),
        pending_by_slice,
        state: Arc::clone(&state),
        quit: Arc::clone(&quit),
        opener: Some(opener),
        backoff: MIN_BACKOFF,
        last_warning: None,
    };
    let thread = std::thread::Builder::new()
        .name(opened.backend.to_string())
        .spawn(move || serve(&mut connector));
    let service = Some(Service { quit, thread: Some(thread.or_explain(spec, "start a thread")?) });
    first_try.recv_timeout(2 * HANDSHAKE_TIMEOUT).unwrap_or(Ok(()))?;
    let mut notes = Vec::new();
    if !state.running() {
        notes.push("waiting for its peer".to_owned());
    }
    let queues = queues.into_iter().map(|queue| Queues::SharedMemory(Box::new(queue)));
    Ok(Opened { service, state: Some(state), notes, ..opened.with_queues(queues) })
}

/// The sockets of one connection. When one is hung up, or this is dropped, they all are.
#[derive(Default)]
pub struct Connection {
    pub sockets: Vec<Arc<Socket>>,
}

impl Connection {
    pub fn descriptors(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.sockets.iter().map(|socket| (socket.as_fd(), PollFlags::RDHUP))
    }

    pub fn is_up(&self) -> bool {
        !self.sockets.is_empty() && !self.sockets.iter().any(|socket| socket.is_hung_up())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        for socket in &self.sockets {
            socket.hang_up();
        }
    }
}

impl<LinkData> Connector<LinkData> {
    /// Connects with `try_once`, and again after each disconnection, until the port closes.
    pub fn run_client(
        &mut self,
        mut try_once: impl FnMut(&mut Self) -> Result<Connection, HandshakeError>,
    ) {
        while self.connect_once(&mut try_once) {}
    }

    /// One round of [`run_client`](Self::run_client). Returns false if the port has closed.
    pub fn connect_once(
        &mut self,
        try_once: impl FnOnce(&mut Self) -> Result<Connection, HandshakeError>,
    ) -> bool {
        match try_once(self) {
            Ok(connection) => {
                self.report(Ok(()));
                self.wait(&connection.descriptors().collect::<Vec<_>>(), None);
                self.set_running(false);
            }
            Err(failure) => self.report(Err(failure)),
        }
        self.back_off()
    }

    /// Serves one client at a time until the port closes. The last argument of `handshake` says
    /// whether a client is connected already.
    pub fn run_server(
        &mut self,
        listener: &local::Listener,
        mut handshake: impl FnMut(&mut Self, Socket, bool) -> Result<Connection, HandshakeError>,
    ) {
        self.report(Ok(()));
        let mut connection = Connection::default();
        loop {
            let all: Vec<_> =
                connection.descriptors().chain([(listener.as_fd(), PollFlags::IN)]).collect();
            if self.wait(&all, None).is_none() {
                return;
            }
            if !connection.sockets.is_empty() && !connection.is_up() {
                connection = Connection::default();
                self.set_running(false);
            }
            let Some(client) = listener.accept() else { continue };
            match handshake(self, client, !connection.sockets.is_empty()) {
                Ok(new) => connection = new,
                Err(failure) => self.report(Err(failure)),
            }
        }
    }
}
