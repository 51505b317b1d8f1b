//! The thread that finds a port's peer, and its way to the slices.

use super::Link;
use super::queue::{PeerQueue, Traits};
use crate::base::error::OrExplain;
use crate::port::{LinkState, Opened, PortSpec, Queues, SharedMemoryQueue, SliceResources};
use crate::sys::local::{self, Received, Socket};
use crate::sys::run_signals::RunSignals;
use crate::sys::waker::Waker;
use crate::{Error, Result};
use rustix::event::PollFlags;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long a peer may take over one message of a handshake.
const ANSWER_WAIT: Duration = Duration::from_secs(2);
/// Between tries to reach a peer that is not there: at first, and at most.
const RETRY: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(250));

type NewLinks<Role> = Vec<(Box<dyn Link>, Role)>;

/// Links on their way to one slice. `None` once the slice has closed the port.
pub struct Inbox<Role> {
    filled: AtomicBool,
    links: Mutex<Option<NewLinks<Role>>>,
}

impl<Role> Inbox<Role> {
    fn links(&self) -> MutexGuard<'_, Option<NewLinks<Role>>> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn is_filled(&self) -> bool {
        self.filled.load(Relaxed)
    }

    pub fn take(&self) -> NewLinks<Role> {
        let mut links = self.links();
        self.filled.store(false, Relaxed);
        links.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn close(&self) {
        self.links().take().into_iter().flatten().for_each(|(mut link, _)| link.shut());
    }
}

/// Stops when dropped.
pub struct Service {
    quit: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Service {
    fn drop(&mut self) {
        self.quit.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Why a handshake came to nothing.
pub enum Failure {
    /// The peer went away, or was never there.
    Gone,
    /// Trying again would not help.
    Refused(Error),
}

impl From<std::io::Error> for Failure {
    fn from(_: std::io::Error) -> Self {
        Failure::Gone
    }
}

/// What the thread has to work with.
pub struct Agent<Role> {
    pub spec: PortSpec,
    pub signals: Arc<RunSignals>,
    /// Who opened the port. A program may have given up root since.
    pub user: u32,
    inboxes: Vec<Arc<Inbox<Role>>>,
    state: Arc<LinkState>,
    quit: Arc<Waker>,
    /// Opening the port waits for the outcome of the first try.
    opener: Option<Sender<Result<()>>>,
    retry: Duration,
    complaint: Option<(Error, Instant)>,
}

impl<Role> Agent<Role> {
    pub fn slices(&self) -> usize {
        self.inboxes.len()
    }

    pub fn refuse<T>(&self, cause: impl std::fmt::Display, fix: &str) -> Result<T, Failure> {
        Err(Failure::Refused(Error::new(&self.spec, cause).fix(fix)))
    }

    /// Gives link *n* to slice *n*, counting round.
    pub fn attach(&mut self, links: impl IntoIterator<Item = (Box<dyn Link>, Role)>) {
        for ((mut link, role), inbox) in links.into_iter().zip(self.inboxes.iter().cycle()) {
            match &mut *inbox.links() {
                Some(links) => {
                    links.push((link, role));
                    inbox.filled.store(true, Relaxed);
                }
                None => link.shut(),
            }
        }
        self.retry = RETRY.0;
        self.set_running(true);
    }

    pub fn set_running(&self, running: bool) {
        self.state.set_running(running);
        self.signals.wake_all();
    }

    /// Lets the opening of the port go on. A refusal makes it fail, or is a warning if it comes later.
    pub fn report(&mut self, outcome: Result<(), Failure>) {
        let outcome = match outcome {
            Err(Failure::Refused(error)) => Err(error),
            _ => Ok(()),
        };
        let unheard = match self.opener.take() {
            Some(opener) => opener.send(outcome).err().map(|unsent| unsent.0),
            None => Some(outcome),
        };
        if let Some(Err(error)) = unheard
            && self
                .complaint
                .as_ref()
                .is_none_or(|(last, at)| *last != error && at.elapsed().as_secs() > 0)
        {
            log::warn!("{error}");
            self.complaint = Some((error, Instant::now()));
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
    pub fn pause(&mut self) -> bool {
        self.retry = (2 * self.retry).min(RETRY.1);
        self.wait(&[], Some(self.retry / 2)).is_some()
    }

    /// The next message of a handshake.
    pub fn expect(&self, socket: &Socket, most: usize) -> Result<(Vec<u8>, Vec<OwnedFd>), Failure> {
        let mut message = vec![0; most];
        self.wait(&[(socket.as_fd(), PollFlags::IN)], Some(ANSWER_WAIT)).ok_or(Failure::Gone)?;
        let Received::Message(len, descriptors) = socket.receive(&mut message) else {
            return Err(Failure::Gone);
        };
        message.truncate(len);
        Ok((message, descriptors))
    }
}

/// Starts `serve` on a thread, and makes the port's queues once it has reported.
pub fn open<Role: Send + 'static, Wrapped: SharedMemoryQueue + 'static>(
    (opened, spec): (Opened, &PortSpec),
    traits: Traits,
    resources: &[SliceResources],
    wrap: impl Fn(PeerQueue<Role>) -> Wrapped,
    serve: impl FnOnce(&mut Agent<Role>) + Send + 'static,
) -> Result<Opened> {
    let inbox =
        |_| Arc::new(Inbox { filled: AtomicBool::new(false), links: Mutex::new(Some(Vec::new())) });
    let inboxes: Vec<_> = resources.iter().map(inbox).collect();
    let state = Arc::new(LinkState::unlimited());
    let queues = inboxes.iter().map(|inbox| PeerQueue::new(Arc::clone(inbox), traits).map(&wrap));
    let queues =
        queues.collect::<Result<Vec<_>, _>>().or_explain(spec, "create an epoll descriptor")?;
    let quit = Arc::new(Waker::new().or_explain(spec, "create an eventfd")?);
    let (opener, first_try) = mpsc::channel();
    state.set_running(false);
    let mut agent = Agent {
        spec: spec.clone(),
        user: rustix::process::geteuid().as_raw(),
        signals: Arc::clone(&resources[0].signals),
        inboxes,
        state: Arc::clone(&state),
        quit: Arc::clone(&quit),
        opener: Some(opener),
        retry: RETRY.0,
        complaint: None,
    };
    let thread = std::thread::Builder::new()
        .name(opened.backend.to_string())
        .spawn(move || serve(&mut agent));
    let service = Some(Service { quit, thread: Some(thread.or_explain(spec, "start a thread")?) });
    first_try.recv_timeout(2 * ANSWER_WAIT).unwrap_or(Ok(()))?;
    let notes = (!state.running()).then(|| "waiting for its peer".to_owned()).into_iter().collect();
    let queues = queues.into_iter().map(|queue| Queues::SharedMemory(Box::new(queue)));
    Ok(Opened { service, state: Some(state), notes, ..opened.with_queues(queues) })
}

/// The sockets of one connection. When one is hung up, or this is dropped, they all are.
#[derive(Default)]
pub struct Connection(pub Vec<Arc<Socket>>);

impl Connection {
    pub fn descriptors(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.0.iter().map(|socket| (socket.as_fd(), PollFlags::RDHUP))
    }

    pub fn is_up(&self) -> bool {
        !self.0.is_empty() && !self.0.iter().any(|socket| socket.is_hung_up())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.iter().for_each(|socket| socket.hang_up());
    }
}

impl<Role> Agent<Role> {
    /// Connects with `try_once`, waits until that ends, and so on until the port closes.
    pub fn keep_calling(
        &mut self,
        mut try_once: impl FnMut(&mut Self) -> Result<Connection, Failure>,
    ) {
        while self.call(&mut try_once) {}
    }

    /// One round of [`keep_calling`](Self::keep_calling). Returns false if the port has closed.
    pub fn call(
        &mut self,
        try_once: impl FnOnce(&mut Self) -> Result<Connection, Failure>,
    ) -> bool {
        match try_once(self) {
            Ok(connection) => {
                self.report(Ok(()));
                self.wait(&connection.descriptors().collect::<Vec<_>>(), None);
                self.set_running(false);
            }
            Err(failure) => self.report(Err(failure)),
        }
        self.pause()
    }

    /// Serves one caller at a time until the port closes. `greet` is told if there is one already.
    pub fn keep_answering(
        &mut self,
        listener: &local::Listener,
        mut greet: impl FnMut(&mut Self, Socket, bool) -> Result<Connection, Failure>,
    ) {
        self.report(Ok(()));
        let mut connection = Connection::default();
        loop {
            let all: Vec<_> =
                connection.descriptors().chain([(listener.as_fd(), PollFlags::IN)]).collect();
            if self.wait(&all, None).is_none() {
                return;
            }
            if !connection.0.is_empty() && !connection.is_up() {
                connection = Connection::default();
                self.set_running(false);
            }
            match listener.accept().map(|caller| greet(self, caller, !connection.0.is_empty())) {
                Some(Ok(new)) => connection = new,
                Some(Err(failure)) => self.report(Err(failure)),
                None => {}
            }
        }
    }
}
