//! Blocks forwarding while the host has a policy that we would bypass.

use netslice::kernel::Beacon;
use netslice::kernel::policy::{Policy, Transit};
use netslice::port::Networks;
use netslice::wire::Prefix;
use netslice::{Error, Result};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Whether the router may forward. The control threads set it, and each replica reads one atomic.
pub struct ForwardingState {
    /// The destinations that the classifier leaves to the kernel: all of them before the start and
    /// while forwarding is blocked, and otherwise none.
    pub left_to_host: Networks,
    is_blocked: AtomicBool,
    details: Mutex<Details>,
}

#[derive(Default)]
struct Details {
    is_running: bool,
    /// The firewall rule, policy rule, IPsec policy or VRF that blocks forwarding.
    policy: Option<String>,
    /// The route of the main table that blocks forwarding.
    route: Option<String>,
    beacon_name: Option<String>,
    beacon: Option<Beacon>,
}

impl Details {
    fn reason(&self) -> Option<&String> {
        self.policy.as_ref().or(self.route.as_ref())
    }
}

fn everywhere() -> Vec<Prefix> {
    let unspecified: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    unspecified.into_iter().filter_map(|address| Prefix::new(address, 0)).collect()
}

/// Why `transit` must not be forwarded now, if there is a reason. An unreadable policy counts.
pub fn find_conflict(transit: &Transit) -> Option<String> {
    match Policy::read() {
        Ok(policy) => policy.first_that_applies(transit).map(could_apply),
        Err(error) => Some(error.to_string()),
    }
}

fn could_apply(rule: String) -> String {
    format!("{rule} could apply to traffic between these ports")
}

/// The error of a start that `conflict` prevents.
pub fn refusal(conflict: &str) -> Error {
    Error::new("netslice would go around the host's policy", conflict)
        .fix("change that, or give --ignore-host-policy to forward regardless")
}

impl ForwardingState {
    pub fn new() -> Self {
        let left_to_host = Networks::new(&everywhere()).unwrap_or_default();
        ForwardingState {
            left_to_host,
            is_blocked: AtomicBool::new(false),
            details: Mutex::default(),
        }
    }

    fn details(&self) -> MutexGuard<'_, Details> {
        self.details.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.is_blocked.load(Relaxed)
    }

    pub fn block_reason(&self) -> Option<String> {
        self.details().reason().cloned()
    }

    /// Allows forwarding for the first time, unless a policy applies. The beacon device exists
    /// whenever forwarding is allowed.
    pub fn start(&self, beacon: Option<&str>) -> Result<()> {
        let mut details = self.details();
        if let Some(reason) = details.reason() {
            return Err(refusal(reason));
        }
        details.beacon_name = beacon.map(String::from);
        details.is_running = true;
        self.allow(&mut details)
    }

    /// Removes the beacon at once, since the control threads outlive the router for a moment.
    pub fn stop(&self) {
        let mut details = self.details();
        details.is_running = false;
        details.beacon = None;
    }

    pub fn set_policy(&self, conflict: Option<String>) {
        self.change(|details| details.policy = conflict);
    }

    /// `route` is a kernel route that matches on more than the destination.
    pub fn set_selective_route(&self, route: Option<&String>) {
        let conflict = route.map(|route| could_apply(format!("the route `{route}`")));
        self.change(|details| details.route = conflict);
    }

    fn change(&self, edit: impl FnOnce(&mut Details)) {
        let mut details = self.details();
        let before = details.reason().cloned();
        edit(&mut details);
        let reason = details.reason().cloned();
        if !details.is_running || reason == before {
            return;
        }
        let outcome = match &reason {
            Some(_) => self.block(&mut details),
            None => self.allow(&mut details),
        };
        match (outcome, reason) {
            (Err(error), _) => log::error!("{error}"),
            (Ok(()), Some(reason)) => log::error!("forwarding has stopped: {reason}"),
            (Ok(()), None) => log::warn!("forwarding has resumed: no rule of the host's applies"),
        }
    }

    fn block(&self, details: &mut Details) -> Result<()> {
        self.is_blocked.store(true, Relaxed);
        details.beacon = None;
        self.left_to_host.replace(&everywhere())
    }

    fn allow(&self, details: &mut Details) -> Result<()> {
        self.is_blocked.store(false, Relaxed);
        self.left_to_host.replace(&[])?;
        if details.beacon.is_none() {
            details.beacon = details.beacon_name.as_deref().map(Beacon::raise).transpose()?;
        }
        Ok(())
    }
}
