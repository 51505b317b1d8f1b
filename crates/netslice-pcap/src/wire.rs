//! An open port, which one thread may read while others send.

use crate::inject::MAX_FRAMES;
use netslice::port::{Intake, PortInfo};
use netslice::slice::Alarm;
use netslice::{
    Account, Batch, Error, Needs, Offloads, Options, PortSpec, Ports, Result, Slice, guest,
};
use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, RwLock, TryLockError};
use std::time::{Duration, Instant};

pub const MAX_OPEN: usize = 64;
/// An Ethernet header and one VLAN tag, which is what the kernel allows beyond the MTU.
const BEYOND_MTU: usize = 18;

static WIRES: [Wire; MAX_OPEN] = [const { Wire::closed() }; MAX_OPEN];
/// Who has each of those.
static USES: Mutex<[Option<Use>; MAX_OPEN]> = Mutex::new([const { None }; MAX_OPEN]);

struct Use {
    name: String,
    /// The kernel gives each `packet:` its own copies, but only one can have `xdp:` or a pipe's end.
    is_shared: bool,
    handles: usize,

    info: PortInfo,
    opened: Instant,
}

thread_local! {
    /// Set while this thread has a lock, which its signal handlers must then not wait for.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// `None` in a signal handler that has interrupted such a call, and after a panic.
#[inline]
fn inside<T>(work: impl FnOnce() -> T) -> Option<T> {
    if INSIDE.replace(true) {
        return None;
    }
    let result = guest::contain(work);
    INSIDE.set(false);
    result.ok()
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[repr(align(128))]
pub struct Wire {
    slice: Mutex<Option<Slice>>,
    alarm: RwLock<Option<Alarm>>,
    /// Until a second thread comes, a reader sleeps with the lock, which spares the kernel an epoll set.
    is_contended: AtomicBool,
    /// A child of `fork` has none of the port's threads, and must not close its parent's links.
    is_inherited: AtomicBool,
    pub only_sends: AtomicBool,
    /// The address of the one handle that reads it, or zero.
    pub reader: AtomicUsize,
    longest: AtomicUsize,
}

pub enum Purpose {
    Capture { promiscuous: bool },
    Send,
}

fn open_port(name: &str, purpose: &Purpose) -> Result<(Slice, PortInfo)> {
    let mut spec: PortSpec = name.parse()?;
    let needs = match *purpose {
        Purpose::Send => Needs::new().intake(Intake::nothing()),
        // What libpcap itself would give.
        _ if spec.is_packet_socket() => Needs::new()
            .intake(Intake::copies().direction(None))
            .offloads(Offloads::SuperFrames)
            .timestamps(),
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

/// This runs after the program's own `atexit` handlers, which may still send.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = close_all;

extern "C" fn disown_all() {
    let open = WIRES.iter().filter(|wire| wire.longest() > 0);
    open.for_each(|wire| wire.is_inherited.store(true, Relaxed));
}

extern "C" fn close_all() {
    WIRES.iter().for_each(|wire| wire.give_up(usize::MAX));
}

impl Wire {
    const fn closed() -> Self {
        Wire {
            slice: Mutex::new(None),
            alarm: RwLock::new(None),
            is_contended: AtomicBool::new(false),
            is_inherited: AtomicBool::new(false),
            only_sends: AtomicBool::new(false),
            reader: AtomicUsize::new(0),
            longest: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub fn at(index: usize) -> Option<&'static Wire> {
        WIRES.get(index)
    }

    /// Returns its index.
    pub fn open(name: &str, purpose: Purpose) -> Result<usize> {
        static AT_FORK: Once = Once::new();
        // SAFETY: a preloaded library is never unloaded.
        AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(disown_all)) });
        let open = || {
            let mut uses = lock(&USES);
            let captures = matches!(purpose, Purpose::Capture { .. });
            // tcpreplay opens a handle beside its socket, which must not become the pipe's other end.
            let may_join = |it: &Use| it.is_shared || captures && it.info.backend == "pipe";
            for (index, known) in uses.iter_mut().enumerate() {
                if let Some(known) = known
                    .as_mut()
                    .filter(|it| may_join(it) && it.name == name && WIRES[index].is_usable())
                {
                    known.handles += 1;
                    return Ok(index);
                }
            }
            let index = uses.iter().position(Option::is_none);
            let index =
                index.ok_or_else(|| Error::new(name, format!("{MAX_OPEN} ports are open")))?;
            let (mut slice, info) = open_port(name, &purpose)?;
            let wire = &WIRES[index];
            *wire.alarm.write().unwrap_or_else(PoisonError::into_inner) = Some(slice.alarm());
            wire.is_contended.store(false, SeqCst);
            wire.only_sends.store(!captures, Relaxed);
            wire.note_mtu(&mut slice);
            *lock(&wire.slice) = Some(slice);
            let is_shared = captures && !["packet", "pcap", "null"].contains(&&*info.backend);
            uses[index] = Some(Use {
                name: name.into(),
                is_shared,
                handles: 1,
                info,
                opened: Instant::now(),
            });
            Ok(index)
        };
        inside(open).unwrap_or_else(|| Err(Error::new(name, "it cannot be opened now")))
    }

    pub fn close(&self) {
        self.give_up(1);
    }

    #[inline]
    fn is_usable(&self) -> bool {
        self.longest() > 0 && !self.is_inherited.load(Relaxed)
    }

    fn give_up(&self, handles: usize) {
        if !self.is_usable() {
            return;
        }
        inside(|| {
            let mut uses = lock(&USES);
            let (_, known) =
                WIRES.iter().zip(&mut *uses).find(|(wire, _)| std::ptr::eq(*wire, self))?;
            let known = known.take_if(|known| {
                known.handles = known.handles.saturating_sub(handles);
                known.handles == 0
            })?;
            let slice = self.lock().take()?;
            let seconds = known.opened.elapsed().as_secs_f64();
            let (account, outcome) = slice.close_checked();
            self.longest.store(0, Relaxed);
            // Closing has no other way to fail.
            if let Err(error) = outcome {
                crate::messages::complain(error);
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

    /// `None` if it is closed, or this is a signal handler that came in the middle of another call.
    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut Slice) -> T) -> Option<T> {
        self.is_usable().then(|| inside(|| self.lock().as_mut().map(work)))??
    }

    /// Safe in a signal handler.
    pub fn wake(&self) {
        self.alarm.try_read().iter().flat_map(|alarm| alarm.as_ref()).for_each(Alarm::ring);
    }

    /// The longest frame that can be sent, or zero if it is closed.
    #[inline]
    pub fn longest(&self) -> usize {
        self.longest.load(Relaxed)
    }

    #[inline]
    pub fn note_mtu(&self, slice: &mut Slice) {
        let longest = slice.context().mtu(0).saturating_add(BEYOND_MTU);
        self.longest.store(longest.min(netslice::Frame::MAX_LEN), Relaxed);
    }

    /// Ends the frames in `batch`, and receives the next. Returns whether a file has ended.
    #[inline]
    pub fn refill(&self, batch: &mut Batch) -> Result<bool> {
        self.try_with(|slice| {
            slice.context().consume_all(batch);
            Ok(slice.receive(0, batch)? == 0 && slice.has_ended())
        })
    }

    /// Returns when it is worth receiving again, or sooner. It does not begin if `gives_up`.
    pub fn wait(&self, timeout: Option<Duration>, gives_up: impl Fn() -> bool) -> Result<()> {
        let descriptor = self.try_with(|slice| {
            if !self.is_contended.load(SeqCst) {
                return if gives_up() { Ok(None) } else { slice.wait(timeout).map(|_| None) };
            }
            Ok(Some(slice.descriptor()?.as_raw_fd()))
        })?;
        if let Some(fd) = descriptor.filter(|_| !gives_up()) {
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
                "it is closed, of the parent process, or in the middle of another call",
            ))
        })
    }
}

pub fn is_readable(fd: c_int, timeout: Option<Duration>) -> bool {
    let milliseconds = timeout.map_or(-1, |time| time.as_micros().div_ceil(1000) as c_int);
    // SAFETY: there is one entry.
    unsafe {
        libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, milliseconds) > 0
    }
}

/// For `netslice exec --summary`.
fn summarise(info: &PortInfo, seconds: f64, account: &Account) {
    if std::env::var_os("NETSLICE_SUMMARY").is_some()
        && let (Ok(serde_json::Value::Object(mut all)), Ok(serde_json::Value::Object(counts))) =
            (serde_json::to_value(info), serde_json::to_value(account))
    {
        all.extend(counts.into_iter().chain([("seconds".into(), seconds.into())]));
        crate::messages::summary(serde_json::Value::from(all));
    }
}
