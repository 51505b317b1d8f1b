//! The API for a loop of the user's own, which drives a slice in the engine's place.

use super::epoll::Epoll;
use super::{IdlePolicy, Overflow, Plan, PortRequest, PortSet, SliceIo, SlicePlan, Spinning};
use crate::base::error::OrExplain;
use crate::base::time::Clock;
use crate::port::PortInfo;
use crate::sys::waker::Waker;
use crate::{Account, Batch, Context, Error, Needs, Offloads, Options, PortSpec, Result, Time};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

/// A set of open ports, divided into slices. This is the way in for a loop of your own.
///
/// ```
/// use netslice::{Batch, Needs, Offloads, Options, Ports};
///
/// let specs = ["null:".parse()?, "null:".parse()?];
/// let mut ports = Ports::open(&specs, &Options::default(), &Needs::new())?;
/// let mut slice = ports.slice(0)?;
/// let mut batch = Batch::default();
/// slice.receive(0, &mut batch)?;
/// slice.send(1, &mut batch);
/// assert_eq!(slice.close().sent, Options::default().batch as u64);
/// # Ok::<(), netslice::Error>(())
/// ```
pub struct Ports {
    slices: Vec<Option<Slice>>,
    port_set: Arc<PortSet>,
}

impl Ports {
    /// Opens every queue of `specs`, in the calling thread's network namespace. The ports stay open
    /// until this and all slices are dropped. `count` and `duration` are left to the caller.
    pub fn open(specs: &[PortSpec], options: &Options, needs: &Needs) -> Result<Self> {
        let request = PortRequest {
            specs,
            options,
            needs,
            origins: None,
            ring_buffers: 0,
            clock: Clock::System,
        };
        let (port_set, slices) = PortSet::open(&request)?;
        let spinning = Spinning::of_slice(options, needs);
        let slice = |(index, io)| Some(Slice::new(index, io, needs.offloads, spinning));
        Ok(Ports { slices: slices.into_iter().enumerate().map(slice).collect(), port_set })
    }

    /// How the machine is divided. Traffic of a slice that nobody takes is missed.
    pub fn plan(&self) -> &Plan {
        &self.port_set.plan
    }

    /// The path that each port got.
    pub fn info(&self) -> impl ExactSizeIterator<Item = &PortInfo> {
        self.port_set.ports.iter().map(|port| &port.info)
    }

    /// Takes slice `index`, which can be done once. Move it to the thread that will run it.
    pub fn slice(&mut self, index: usize) -> Result<Slice> {
        let count = self.slices.len();
        self.slices.get_mut(index).and_then(Option::take).ok_or_else(|| {
            Error::new(format!("slice {index}"), "it does not exist or was taken before")
                .fix(format!("take each of the {count} slices once"))
        })
    }
}

/// Ends a slice's [`wait`](Slice::wait), and makes its [descriptor](Slice::descriptor) readable.
#[derive(Clone, Debug)]
pub struct Alarm(Arc<Waker>);

impl Alarm {
    /// Wakes the slice. This may be called from any thread, and from a signal handler.
    pub fn ring(&self) {
        self.0.wake();
    }
}

/// Queue *i* of every port, with a pool and the CPUs to run on. See [`Ports`].
///
/// Dropping it sends what is waiting, as [`close`](Self::close) does.
pub struct Slice {
    index: usize,
    /// The offload state that the user's loop accepts.
    offloads: Offloads,
    /// Always empty between calls. Received frames pass through it to be adapted.
    scratch: Batch,
    /// Made on the first call of [`descriptor`](Self::descriptor).
    epoll: Option<Epoll>,
    idle: IdlePolicy,
    /// The port that [`receive_any`](Self::receive_any) tries first.
    next_port: usize,
    io: SliceIo,
}

impl Slice {
    fn new(index: usize, mut io: SliceIo, offloads: Offloads, spinning: Spinning) -> Self {
        io.cx.io.replica = index;
        io.cx.io.replicas = io.port_set.slices();
        let scratch = Batch::with_capacity(io.batch_size);
        Slice {
            index,
            offloads,
            scratch,
            epoll: None,
            idle: IdlePolicy::new(spinning),
            next_port: 0,
            io,
        }
    }

    /// The slice's k-peer and u-peer CPUs, and its NUMA node.
    pub fn plan(&self) -> &SlicePlan {
        &self.io.port_set.plan.slices[self.index]
    }

    /// The slice's buffers and counters: to create, discard and consume frames.
    pub fn context(&mut self) -> &mut Context {
        &mut self.io.cx
    }

    /// Appends the frames that are waiting on `port`, and returns how many. It never blocks.
    ///
    /// That is at most [`Options::batch`], unless super-frames were segmented. It fails once a
    /// device is gone.
    pub fn receive(&mut self, port: usize, batch: &mut Batch) -> Result<usize> {
        self.receive_from_first(port..=port, batch)
    }

    /// Like [`receive`](Self::receive), from the next port in turn that has frames.
    #[inline]
    pub fn receive_any(&mut self, batch: &mut Batch) -> Result<usize> {
        let ports = (self.next_port..self.io.port_set.named).chain(0..self.next_port);
        self.receive_from_first(ports, batch)
    }

    /// Receives from the first of `ports` that has frames.
    #[inline]
    fn receive_from_first(
        &mut self,
        mut ports: impl Iterator<Item = usize>,
        batch: &mut Batch,
    ) -> Result<usize> {
        let first = batch.len();
        let now = self.io.read_clock();
        let found = ports.find(|&port| self.io.receive(port, self.io.batch_size, batch) > 0);
        if let Some(port) = found {
            self.adapt_received(port, first, batch);
            // The port may have answered ARP, and the caller may sleep next.
            if !self.io.cx.io.outputs[port].frames.is_empty() {
                self.io.transmit();
            }
            self.next_port = port + 1;
            self.idle.on_work(now);
        } else {
            self.check()?;
            self.io.transmit();
        }
        self.before_return();
        // More may wait behind frames that were filtered out, and an edge-triggered caller has to hear of that.
        if found.is_some()
            && batch.len() == first
            && let Some(epoll) = &mut self.epoll
        {
            epoll.set_timer(Some(Duration::ZERO));
        }
        Ok(batch.len() - first)
    }

    /// Brings `batch[first..]` into an offload state that the user's loop accepts.
    #[inline]
    fn adapt_received(&mut self, port: usize, first: usize, batch: &mut Batch) {
        let is_accepted = self.offloads == Offloads::SuperFrames
            || self.io.rx_is_plain(port)
            || batch[first..].iter().all(|frame| frame.offload().is_none());
        if !is_accepted {
            self.scratch.0.extend(batch.0.drain(first..));
            self.io.cx.pool.adapt_all(&mut self.scratch, self.offloads, batch);
        }
    }

    /// Sends `batch` on `port`, along with anything sent through the [`context`](Self::context).
    /// It never blocks: a little waits for a full port, and the rest is dropped and counted.
    pub fn send(&mut self, port: usize, batch: &mut Batch) {
        self.io.read_clock();
        self.io.cx.send_all(port, batch);
        self.io.transmit();
        self.before_return();
    }

    /// Sends what was given to the [`context`](Self::context), and what waits for a full port. If some
    /// still waits, it returns how long to pause before the next try. A sender that pauses until
    /// this is `None`, after each batch, loses nothing for being fast.
    #[inline]
    pub fn push(&mut self) -> Option<Duration> {
        self.io.read_clock();
        self.io.transmit();
        self.before_return();
        let frames_wait = self.io.ports.iter().any(|port| {
            port.has_backlog() && (port.overflow == Overflow::Lossless || port.is_up())
        });
        frames_wait.then(|| self.io.retry_delay())
    }

    /// Sleeps until it is worth receiving again, or for `timeout`. While traffic is dense it returns
    /// at once, for some tens of microseconds. Returns whether a signal has cut it short.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let now = self.io.read_clock();
        self.io.transmit();
        let spins =
            timeout != Some(Duration::ZERO) && self.idle.sleep_until(now, Time::NEVER).is_none();
        let mut was_signalled = false;
        if !spins {
            was_signalled = self.io.sleep(timeout.map_or(Time::NEVER, |timeout| now + timeout));
        }
        self.before_return();
        self.check()?;
        Ok(was_signalled)
    }

    /// One descriptor for `poll` or `epoll`. When it is readable, call [`wait`](Self::wait) with a
    /// timeout of zero, and then [`receive`](Self::receive) from every port.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let epoll = match self.epoll.take() {
            Some(epoll) => epoll,
            None => Epoll::new(self.io.all_descriptors())
                .or_explain("netslice", "create an epoll descriptor")?,
        };
        let delay = self.arm_wakeups();
        let epoll = self.epoll.insert(epoll);
        epoll.set_timer(delay);
        Ok(epoll.descriptor.as_fd())
    }

    /// Goes on in a child of `fork`, whose parent uses the slice no more. Its ports must all be devices.
    #[doc(hidden)]
    pub fn continue_in_child(&mut self) -> Result<()> {
        self.io.port_set.restart_monitor()
    }

    /// A way to wake this slice from elsewhere.
    pub fn alarm(&self) -> Alarm {
        Alarm(Arc::clone(&self.io.waker))
    }

    /// Whether the time given to [`Context::wake_at`] has come. It says so once, and until then no
    /// [`wait`](Self::wait) goes past that time.
    #[inline]
    pub fn take_timer(&mut self) -> bool {
        let cx = &mut self.io.cx;
        let is_due = cx.io.timer <= cx.now;
        if is_due {
            cx.io.timer = Time::NEVER;
        }
        is_due
    }

    /// Whether there are files among the ports, and all have been received to their end.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.io.files_have_ended()
    }

    /// Fails once a port has, such as a device that is gone or a file that cannot be written.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.io.port_set.signals.failure.get() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// The account so far.
    pub fn account(&mut self) -> Account {
        self.io.counts().account
    }

    /// Sends what is waiting, closes the queues, and returns the final account.
    pub fn close(self) -> Account {
        self.close_checked().0
    }

    /// Like [`close`](Self::close), with a last [`check`](Self::check).
    pub fn close_checked(mut self) -> (Account, Result<()>) {
        self.io.linger();
        self.io.close();
        (self.account(), self.check())
    }

    /// Returns after how long the descriptor has to become readable by itself.
    fn arm_wakeups(&mut self) -> Option<Duration> {
        if self.has_ended() || self.io.port_set.signals.has_failed() {
            return Some(Duration::ZERO);
        }
        self.io.arm_wakeups()
    }

    /// The user's loop may sleep at any time after a call, so each call leaves the slice ready for that.
    #[inline]
    fn before_return(&mut self) {
        self.io.flush_peers();
        if self.epoll.is_some() {
            let delay = self.arm_wakeups();
            if let Some(epoll) = &mut self.epoll {
                epoll.set_timer(delay);
            }
        }
    }
}
