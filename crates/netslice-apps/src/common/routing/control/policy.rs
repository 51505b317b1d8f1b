//! Whether the router forwards or leaves all traffic to the kernel, and the changes between the two.

use super::connections::Connections;
use netslice::flow_offload::OffloadedFlows;
use netslice::kernel::Beacon;
use netslice::port::Networks;
use netslice::wire::Prefix;
use netslice::{Error, Result};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Duration;

/// How often connections that have timed out are freed.
const SWEEP_PERIOD: Duration = Duration::from_secs(5);

/// A part of the host's policy that we cannot obey for any packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub reason: String,
    /// Whether the kernel does the stage's work meanwhile.
    pub kernel_forwards: bool,
}

impl Obstacle {
    /// The error of a start that it prevents.
    pub fn refusal(&self) -> Error {
        Error::new("netslice would go around the host's policy", &self.reason)
            .fix("change that, or give --ignore-host-policy to forward regardless")
    }

    /// Fails unless a stage may start beside it.
    pub fn check(&self) -> Result<()> {
        if self.kernel_forwards { Ok(()) } else { Err(self.refusal()) }
    }
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        Obstacle { reason: error.to_string(), kernel_forwards: false }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let effect = if self.kernel_forwards {
            "all traffic is left to the kernel"
        } else {
            "forwarding has stopped"
        };
        write!(out, "{effect}: {}", self.reason)
    }
}

/// What takes too long for a slice's thread.
enum Request {
    FinishImport,
    /// The sender is dropped when it is done.
    HandOver(Option<Sender<()>>),
}

/// Whether the router may forward. The control threads set it, and each replica reads one atomic.
pub struct ForwardingState {
    /// The destinations that the classifier leaves to the kernel: all of them before the start, while
    /// forwarding is blocked and at the end, and otherwise none.
    pub left_to_host: Networks,
    pub connections: Connections,
    /// Set at the start, if flows can be offloaded.
    pub offloaded: OnceLock<OffloadedFlows>,
    is_blocked: AtomicBool,
    /// It has its own lock, so that `ctl health` need not wait for connections to be copied.
    obstacle: Mutex<Option<Obstacle>>,
    details: Mutex<Details>,
    /// Leads to the thread for connections, if there is one.
    requests: OnceLock<Sender<Request>>,
    is_handing_over: AtomicBool,
    has_handed_over: AtomicBool,
}

#[derive(Default)]
struct Details {
    is_running: bool,
    /// Whether the ports take the traffic.
    has_traffic: bool,
    /// Whether the kernel can do the stage's work once that has ended.
    kernel_carries_on: bool,
    beacon_name: Option<String>,
    beacon: Option<Beacon>,
}

fn everywhere() -> Vec<Prefix> {
    let unspecified: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    unspecified.into_iter().filter_map(|address| Prefix::new(address, 0)).collect()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ForwardingState {
    pub fn new() -> Self {
        ForwardingState {
            left_to_host: Networks::new(&everywhere()).unwrap_or_default(),
            connections: Connections::default(),
            offloaded: OnceLock::new(),
            is_blocked: AtomicBool::new(false),
            obstacle: Mutex::default(),
            details: Mutex::default(),
            requests: OnceLock::new(),
            is_handing_over: AtomicBool::new(false),
            has_handed_over: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.is_blocked.load(Relaxed)
    }

    /// Takes all offloaded flows back, and then runs `change`.
    pub fn change_policy(&self, change: impl FnOnce()) {
        match self.offloaded.get() {
            Some(flows) => flows.change(|_, _| true, change),
            None => change(),
        }
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        lock(&self.obstacle).clone()
    }

    /// Returns the work of the thread for connections, which ends with this value.
    pub fn connections_thread(self: &Arc<Self>) -> impl FnOnce() + use<> {
        let (sender, requests) = mpsc::channel();
        self.requests.get_or_init(|| sender);
        let state = Arc::downgrade(self);
        move || serve(&state, &requests)
    }

    /// Returns false if there is no thread for it.
    fn request(&self, request: Request) -> bool {
        self.requests.get().is_some_and(|requests| requests.send(request).is_ok())
    }

    /// Allows forwarding for the first time, unless there is an obstacle. The beacon device exists
    /// whenever traffic is forwarded.
    pub fn start(&self, beacon: Option<&str>, kernel_carries_on: bool) -> Result<()> {
        let mut details = lock(&self.details);
        let obstacle = self.obstacle();
        if let Some(obstacle) = &obstacle {
            obstacle.check()?;
            log::warn!("{obstacle}");
        }
        details.beacon_name = beacon.map(String::from);
        details.is_running = true;
        details.kernel_carries_on = kernel_carries_on;
        self.apply(obstacle.as_ref(), &mut details)
    }

    pub fn set_obstacle(&self, obstacle: Option<Obstacle>) {
        let mut details = lock(&self.details);
        let before = std::mem::replace(&mut *lock(&self.obstacle), obstacle.clone());
        if !details.is_running || obstacle == before {
            return;
        }
        match (self.apply(obstacle.as_ref(), &mut details), obstacle) {
            (Err(error), _) => log::error!("{error}"),
            (Ok(()), Some(obstacle)) => log::error!("{obstacle}"),
            (Ok(()), None) => {
                log::warn!("forwarding has resumed: netslice can obey the host's policy")
            }
        }
    }

    fn apply(&self, obstacle: Option<&Obstacle>, details: &mut Details) -> Result<()> {
        let is_forwarded = obstacle.is_none_or(|obstacle| obstacle.kernel_forwards);
        if obstacle.is_some() {
            // Removing a device takes tens of milliseconds, so the traffic is stopped first.
            self.change_policy(|| self.is_blocked.store(true, Relaxed));
            let left = self.left_to_host.replace(&everywhere());
            details.beacon.take_if(|_| !is_forwarded);
            left?;
            if std::mem::take(&mut details.has_traffic) {
                self.connections.export(false);
            }
        } else if !std::mem::replace(&mut details.has_traffic, true) {
            self.connections.begin_import();
            self.is_blocked.store(false, Relaxed);
            self.left_to_host.replace(&[])?;
            self.request(Request::FinishImport);
        }
        if is_forwarded && details.beacon.is_none() {
            details.beacon = details.beacon_name.as_deref().map(Beacon::raise).transpose()?;
        }
        Ok(())
    }

    /// Begins to give the connections and then the traffic to the kernel. Returns whether that is done.
    pub fn hand_over(&self) -> bool {
        if !self.is_handing_over.swap(true, Relaxed) && !self.request(Request::HandOver(None)) {
            self.hand_over_now();
        }
        self.has_handed_over.load(Relaxed)
    }

    fn hand_over_now(&self) {
        let mut details = lock(&self.details);
        details.is_running = false;
        details.beacon = None;
        if std::mem::take(&mut details.has_traffic) {
            self.connections.export(false);
            if details.kernel_carries_on
                && let Err(error) = self.left_to_host.replace(&everywhere())
            {
                log::error!("{error}");
            }
            // Some connections have begun while the others were being copied.
            self.connections.export(true);
        }
        self.has_handed_over.store(true, Relaxed);
    }

    /// Like [`hand_over`](Self::hand_over), and waits for it.
    pub fn stop(&self) {
        let (sender, done) = mpsc::channel();
        // The caller may be in another network namespace than that thread.
        if self.request(Request::HandOver(Some(sender))) {
            let _ = done.recv();
        } else {
            self.hand_over_now();
        }
    }
}

fn serve(state: &Weak<ForwardingState>, requests: &Receiver<Request>) {
    loop {
        let request = requests.recv_timeout(SWEEP_PERIOD);
        let Some(state) = state.upgrade() else { return };
        match request {
            Ok(Request::FinishImport) => state.connections.finish_import(),
            Ok(Request::HandOver(_done)) => state.hand_over_now(),
            Err(RecvTimeoutError::Timeout) => state.connections.sweep(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
