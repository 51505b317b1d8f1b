//! An open port, which one thread may read while others send.

mod claim;
mod fork;

use crate::aliases;
use crate::inject::MAX_FRAMES;
use fork::AfterFork;
use netslice::port::Backend;
use netslice::port::{Intake, PortInfo};
use netslice::slice::Alarm;
use netslice::{
    Account, Batch, Error, Needs, Offloads, Options, PortSpec, Ports, Result, Slice, Time, guest,
};
use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, TryLockError};
use std::time::{Duration, Instant};

pub const MAX_OPEN: usize = 64;
/// An Ethernet header and one VLAN tag, which is what the kernel allows beyond the MTU.
const BEYOND_MTU: usize = 18;

static PORTS: [OpenPort; MAX_OPEN] = [const { OpenPort::closed() }; MAX_OPEN];
/// The users of each entry of [`PORTS`].
static USERS: Mutex<[Option<PortUsers>; MAX_OPEN]> = Mutex::new([const { None }; MAX_OPEN]);

struct PortUsers {
    name: String,
    /// Whether further handles with this name share the port. Each `packet:` port gets its own
    /// copies from the kernel, but only one port can have `xdp:` or a pipe's end.
    is_shared: bool,
    handles: usize,
    purpose: Purpose,
    info: PortInfo,
    opened: Instant,
    /// The account from before it was closed for a fork.
    earlier: Account,
}

thread_local! {
    /// Set while this thread holds a lock, so that its signal handlers do not wait for that lock.
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, which takes locks. Returns `None` after a panic, and in a signal handler that has
/// interrupted another such call.
#[inline]
fn non_reentrant<T>(work: impl FnOnce() -> T) -> Option<T> {
    if IS_IN_CALL.replace(true) {
        return None;
    }
    let result = guest::contain(work);
    IS_IN_CALL.set(false);
    result.ok()
}

/// Whether this thread is in one of our calls, so that what it asks of the C library is netslice's own doing.
pub fn is_in_call() -> bool {
    IS_IN_CALL.get()
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A slot for an open port.
#[repr(align(128))]
pub struct OpenPort {
    slice: Mutex<Option<Slice>>,
    alarm: RwLock<Option<Alarm>>,
    /// Whether a second thread has wanted the lock. Until then a reader sleeps with the lock held,
    /// which spares the kernel an epoll set.
    is_contended: AtomicBool,
    /// Whether a process has forked since the port's last use, so that `after_fork` has to be looked at.
    has_forked: AtomicBool,
    after_fork: Mutex<AfterFork>,
    has_been_used: AtomicBool,
    /// Frames that had arrived when the port was closed for a fork.
    kept: Mutex<VecDeque<(Time, Vec<u8>)>>,
    has_kept: AtomicBool,
    pub only_sends: AtomicBool,
    /// The address of the one handle that reads the port, or zero.
    pub reader: AtomicUsize,
    max_frame_len: AtomicUsize,
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Capture { promiscuous: bool },
    Send,
}

fn open_port(name: &str, purpose: &Purpose) -> Result<(Slice, PortInfo)> {
    let alias = aliases::find(name);
    let mut spec: PortSpec = alias.map_or(name, |alias| &alias.port).parse()?;
    let needs = match *purpose {
        Purpose::Send => Needs::new().intake(Intake::nothing()),
        // A packet socket delivers what libpcap itself would.
        _ if spec.is_packet_socket() => Needs::new()
            .intake(Intake::copies().direction(None))
            .offloads(Offloads::SuperFrames)
            .timestamps(),
        // Under the device's own name, a program expects to see the host's traffic too.
        _ if alias.is_some_and(|alias| alias.is_same_device) => Needs::new()
            .intake(Intake::transit().with_copies_of_the_rest())
            .offloads(Offloads::SuperFrames),
        _ => Needs::new(),
    };
    if spec.is_packet_socket() && !matches!(purpose, Purpose::Capture { promiscuous: true }) {
        spec = spec.with("promisc", "off")?;
    }
    crate::messages::start_log();
    let mut options = Options::default();
    options.slices = Some(1);
    options.batch = MAX_FRAMES;
    let mut ports = guest::without_signals(|| Ports::open(&[spec], &options, &needs))?;
    let info = ports.info().next().cloned().unwrap_or_default();
    Ok((ports.slice(0)?, info))
}

/// Closes all ports after the program's own `atexit` handlers, which may still send.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = close_all;

extern "C" fn close_all() {
    for port in &PORTS {
        port.release(usize::MAX);
    }
}

impl OpenPort {
    const fn closed() -> Self {
        OpenPort {
            slice: Mutex::new(None),
            alarm: RwLock::new(None),
            is_contended: AtomicBool::new(false),
            has_forked: AtomicBool::new(false),
            after_fork: Mutex::new(AfterFork::Own),
            has_been_used: AtomicBool::new(false),
            kept: Mutex::new(VecDeque::new()),
            has_kept: AtomicBool::new(false),
            only_sends: AtomicBool::new(false),
            reader: AtomicUsize::new(0),
            max_frame_len: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub fn at(index: usize) -> Option<&'static OpenPort> {
        PORTS.get(index)
    }

    /// Opens the port `name`, or joins one that is open, and returns its index.
    pub fn open(name: &str, purpose: Purpose) -> Result<usize> {
        fork::watch();
        let open = || {
            let mut users = lock(&USERS);
            let captures = matches!(purpose, Purpose::Capture { .. });
            // tcpreplay opens a handle beside its socket, which must not become the pipe's other end.
            let may_join =
                |it: &PortUsers| it.is_shared || (captures && it.info.backend == Backend::Pipe);
            for (index, known) in users.iter_mut().enumerate() {
                if let Some(known) = known
                    && may_join(known)
                    && known.name == name
                    && PORTS[index].is_ours(known)
                {
                    known.handles += 1;
                    return Ok(index);
                }
            }
            let index = users.iter().position(Option::is_none);
            let index =
                index.ok_or_else(|| Error::new(name, format!("{MAX_OPEN} ports are open")))?;
            let (slice, info) = open_port(name, &purpose)?;
            let port = &PORTS[index];
            port.only_sends.store(!captures, Relaxed);
            port.install(slice);
            let is_shared = captures
                && !matches!(info.backend, Backend::Packet | Backend::Pcap | Backend::Null);
            users[index] = Some(PortUsers {
                name: name.into(),
                is_shared,
                handles: 1,
                purpose,
                info,
                opened: Instant::now(),
                earlier: Account::default(),
            });
            Ok(index)
        };
        non_reentrant(open).unwrap_or_else(|| Err(Error::new(name, "it cannot be opened now")))
    }

    /// Opens a port for a later handle to join. If that fails, the handle's own attempt will say why.
    pub fn open_ahead(name: &str) {
        let Ok(index) = Self::open(name, Purpose::Capture { promiscuous: false }) else { return };
        non_reentrant(|| lock(&USERS)[index].as_mut().map(|users| users.handles -= 1));
    }

    /// Whether it was opened by `name`.
    pub fn has_name(&self, name: &str) -> bool {
        non_reentrant(|| lock(&USERS)[self.index()].as_ref().is_some_and(|it| it.name == name))
            .unwrap_or(false)
    }

    /// How many packets it had missed when a fork closed it.
    pub fn missed_before_fork(&self) -> u64 {
        non_reentrant(|| lock(&USERS)[self.index()].as_ref().map_or(0, |it| it.earlier.missed))
            .unwrap_or(0)
    }

    pub fn close(&self) {
        self.release(1);
    }

    fn install(&self, mut slice: Slice) {
        *self.alarm.write().unwrap_or_else(PoisonError::into_inner) = Some(slice.alarm());
        self.is_contended.store(false, SeqCst);
        self.has_been_used.store(false, Relaxed);
        self.note_mtu(&mut slice);
        *lock(&self.slice) = Some(slice);
    }

    fn index(&self) -> usize {
        ((&raw const *self).addr() - PORTS.as_ptr().addr()) / size_of::<Self>()
    }

    /// Releases that many handles, and closes the port when none is left.
    fn release(&self, handles: usize) {
        if self.max_frame_len() == 0 {
            return;
        }
        non_reentrant(|| {
            let mut users = lock(&USERS);
            let known = users[self.index()].take_if(|known| {
                known.handles = known.handles.saturating_sub(handles);
                known.handles == 0 && self.may_close()
            })?;
            let slice = self.lock().take();
            self.max_frame_len.store(0, Relaxed);
            let seconds = known.opened.elapsed().as_secs_f64();
            let (mut account, outcome) =
                slice.map_or((Account::default(), Ok(())), Slice::close_checked);
            account += &known.earlier;
            // `pcap_close` cannot return an error.
            if let Err(error) = outcome {
                crate::messages::warn(error);
            }
            summarise(&known.info, seconds, &account);
            Some(())
        });
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, Option<Slice>> {
        match self.slice.try_lock() {
            Ok(slice) => slice,
            Err(TryLockError::Poisoned(slice)) => slice.into_inner(),
            Err(TryLockError::WouldBlock) => {
                if !self.is_contended.swap(true, SeqCst) {
                    self.wake();
                }
                lock(&self.slice)
            }
        }
    }

    /// Runs `work` on the slice. Returns `None` if the port is closed, or in a signal handler that
    /// has interrupted another call.
    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut Slice) -> T) -> Option<T> {
        if self.max_frame_len() == 0 || (self.has_forked.load(Relaxed) && !self.resume()) {
            return None;
        }
        self.has_been_used.store(true, Relaxed);
        non_reentrant(|| self.lock().as_mut().map(work))?
    }

    /// Wakes a waiting reader. This is safe in a signal handler.
    pub fn wake(&self) {
        if let Ok(alarm) = self.alarm.try_read()
            && let Some(alarm) = &*alarm
        {
            alarm.ring();
        }
    }

    /// The longest frame that can be sent, or zero if the port is closed.
    #[inline]
    pub fn max_frame_len(&self) -> usize {
        self.max_frame_len.load(Relaxed)
    }

    #[inline]
    pub fn note_mtu(&self, slice: &mut Slice) {
        let max_frame_len = slice.context().mtu(0).saturating_add(BEYOND_MTU);
        self.max_frame_len.store(max_frame_len.min(netslice::Frame::MAX_LEN), Relaxed);
    }

    /// Frees the frames in `batch`, and receives the next batch. Returns whether a file has ended.
    #[inline]
    pub fn refill(&self, batch: &mut Batch) -> Result<bool> {
        self.try_with(|slice| {
            slice.context().consume_all(batch);
            if self.has_kept.load(Relaxed) {
                self.deliver_kept(slice, batch);
                return Ok(false);
            }
            Ok(slice.receive(0, batch)? == 0 && slice.has_ended())
        })
    }

    /// Waits until frames may have arrived, and may return early. Does not wait if `gives_up`
    /// holds.
    pub fn wait(&self, timeout: Option<Duration>, gives_up: impl Fn() -> bool) -> Result<()> {
        let descriptor = self.try_with(|slice| {
            if !self.is_contended.load(SeqCst) {
                return if gives_up() { Ok(None) } else { slice.wait(timeout).map(|_| None) };
            }
            Ok(Some(slice.descriptor()?.as_raw_fd()))
        })?;
        if let Some(fd) = descriptor
            && !gives_up()
        {
            is_readable(fd, timeout);
            self.try_with(|slice| slice.wait(Some(Duration::ZERO)))?;
        }
        Ok(())
    }

    pub fn descriptor(&self) -> Option<c_int> {
        self.try_with(|slice| Ok(slice.descriptor()?.as_raw_fd())).ok()
    }

    #[inline]
    pub fn try_with<T>(&self, work: impl FnOnce(&mut Slice) -> Result<T>) -> Result<T> {
        self.with(work).unwrap_or_else(|| {
            Err(Error::new(
                "the port",
                "it is closed, in use by another process, or in the middle of another call",
            ))
        })
    }
}

pub fn is_readable(fd: c_int, timeout: Option<Duration>) -> bool {
    let timeout = timeout.map(|time| libc::timespec {
        tv_sec: time.as_secs() as _,
        tv_nsec: time.subsec_nanos().into(),
    });
    let timeout = timeout.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry, and no signal mask. Unlike `poll`, this is no point at which a thread is cancelled.
    unsafe {
        libc::syscall(libc::SYS_ppoll, &raw mut entry, 1_usize, timeout, 0_usize, 0_usize) > 0
    }
}

/// Wakes the readers of all ports.
pub fn wake_all() {
    PORTS.iter().for_each(OpenPort::wake);
}

/// Prints a closed port's account, for `netslice exec --summary`.
fn summarise(info: &PortInfo, seconds: f64, account: &Account) {
    if std::env::var_os("NETSLICE_SUMMARY").is_some()
        && let (Ok(serde_json::Value::Object(mut all)), Ok(serde_json::Value::Object(counts))) =
            (serde_json::to_value(info), serde_json::to_value(account))
    {
        all.extend(counts.into_iter().chain([("seconds".into(), seconds.into())]));
        crate::messages::summary(serde_json::Value::from(all));
    }
}
