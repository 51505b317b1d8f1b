//! Stops forwarding while the host has a policy that we would go around.

use netslice::kernel::Beacon;
use netslice::kernel::policy::{Policy, Transit};
use netslice::port::Networks;
use netslice::wire::Prefix;
use netslice::{Error, Result};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Shared by a router's replicas and its control threads.
pub struct Gate {
    /// All destinations until the router has started and while the gate is closed, and else none.
    pub left_to_host: Networks,
    is_closed: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_running: bool,
    /// Why the firewalls, policy rules, IPsec policies or VRFs close it.
    policy: Option<String>,
    /// Why the main routing table does.
    route: Option<String>,
    beacon_name: Option<String>,
    beacon: Option<Beacon>,
}

impl State {
    fn reason(&self) -> Option<&String> {
        self.policy.as_ref().or(self.route.as_ref())
    }
}

fn everywhere() -> Vec<Prefix> {
    let unspecified: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    unspecified.into_iter().filter_map(|address| Prefix::new(address, 0)).collect()
}

/// Why `transit` must not be forwarded now, if there is a reason. An unreadable policy is one.
pub fn objection(transit: &Transit) -> Option<String> {
    match Policy::read() {
        Ok(policy) => policy.first_that_applies(transit).map(could_apply),
        Err(error) => Some(error.to_string()),
    }
}

fn could_apply(rule: String) -> String {
    format!("{rule} could apply to traffic between these ports")
}

/// The error of a start that `objection` prevents.
pub fn refusal(objection: &str) -> Error {
    Error::new("netslice would go around the host's policy", objection)
        .fix("change that, or give --ignore-host-policy to forward regardless")
}

impl Gate {
    pub fn new() -> Self {
        let left_to_host = Networks::new(&everywhere()).unwrap_or_default();
        Gate { left_to_host, is_closed: AtomicBool::new(false), state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Why it is closed.
    pub fn reason(&self) -> Option<String> {
        self.state().reason().cloned()
    }

    /// Opens it for the first time, or refuses to. The beacon exists whenever it is open.
    pub fn start(&self, beacon: Option<&str>) -> Result<()> {
        let mut state = self.state();
        if let Some(reason) = state.reason() {
            return Err(refusal(reason));
        }
        state.beacon_name = beacon.map(String::from);
        state.is_running = true;
        self.open(&mut state)
    }

    /// The control threads outlive the router for a moment, and the beacon must not.
    pub fn stop(&self) {
        let mut state = self.state();
        state.is_running = false;
        state.beacon = None;
    }

    pub fn set_policy(&self, objection: Option<String>) {
        self.change(|state| state.policy = objection);
    }

    /// `route` goes by more than the destination.
    pub fn set_selective_route(&self, route: Option<&String>) {
        let objection = route.map(|route| could_apply(format!("the route `{route}`")));
        self.change(|state| state.route = objection);
    }

    fn change(&self, edit: impl FnOnce(&mut State)) {
        let mut state = self.state();
        let before = state.reason().cloned();
        edit(&mut state);
        let reason = state.reason().cloned();
        if !state.is_running || reason == before {
            return;
        }
        let outcome = match &reason {
            Some(_) => self.close(&mut state),
            None => self.open(&mut state),
        };
        match (outcome, reason) {
            (Err(error), _) => log::error!("{error}"),
            (Ok(()), Some(reason)) => log::error!("forwarding has stopped: {reason}"),
            (Ok(()), None) => log::warn!("forwarding has resumed: no rule of the host's applies"),
        }
    }

    fn close(&self, state: &mut State) -> Result<()> {
        self.is_closed.store(true, Relaxed);
        state.beacon = None;
        self.left_to_host.replace(&everywhere())
    }

    fn open(&self, state: &mut State) -> Result<()> {
        self.is_closed.store(false, Relaxed);
        self.left_to_host.replace(&[])?;
        if state.beacon.is_none() {
            state.beacon = state.beacon_name.as_deref().map(Beacon::raise).transpose()?;
        }
        Ok(())
    }
}
