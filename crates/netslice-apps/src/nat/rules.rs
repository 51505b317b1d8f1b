//! The rules that can change while the NAT runs: its port forwards, and the IPv6 that it lets in.

use super::sessions::Sessions;
use super::settings::{Protocol, check_forwards, check_inbound_rules};
use super::{Forward, InboundRule, Settings};
use netslice::port::PortNumbers;
use netslice::{Error, Result, Table};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The writer's side of the rules. Replicas read the two tables.
pub struct Rules {
    pub forwards: Table<Arc<[Forward]>>,
    pub inbound: Table<Vec<InboundRule>>,
    /// The forwarded TCP and UDP ports, which the classifier takes from a shared address.
    pub claimed: [PortNumbers; 2],
    shares_address: bool,
    sessions: Arc<Sessions>,
    /// Held for the whole of a change, since `ctl` and a reload run on different threads.
    lists: Mutex<Lists>,
}

#[derive(Default)]
struct Lists {
    in_force: Vec<Forward>,
    /// Those of the settings, which a reload compares its own with.
    configured: Vec<Forward>,
}

impl Lists {
    /// The forwards after a reload. What `ctl` has added or deleted stays so.
    fn reconfigured(&self, configured: &[Forward]) -> Vec<Forward> {
        let mut forwards = self.in_force.clone();
        forwards.retain(|it| configured.contains(it) || !self.configured.contains(it));
        for forward in configured {
            if !self.configured.contains(forward) && !self.in_force.contains(forward) {
                forwards.push(*forward);
            }
        }
        forwards
    }
}

/// Refuses ports of a shared address that the host could choose for a connection of its own.
pub fn check_not_ephemeral(ports: RangeInclusive<u16>) -> Result<()> {
    let Some(port) = netslice::kernel::first_ephemeral_port(ports) else { return Ok(()) };
    Err(Error::new(format!("port {port}"), "the host may use it for its own connections")
        .fix("choose other ports, or add them to net.ipv4.ip_local_reserved_ports"))
}

impl Rules {
    pub fn new(settings: &Settings, shares_address: bool, sessions: Arc<Sessions>) -> Result<Self> {
        let rules = Rules {
            forwards: Table::new(Arc::default()),
            inbound: Table::new(Vec::new()),
            claimed: Default::default(),
            shares_address,
            sessions,
            lists: Mutex::default(),
        };
        rules.configure(settings)?;
        Ok(rules)
    }

    fn lists(&self) -> MutexGuard<'_, Lists> {
        self.lists.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn list_forwards(&self) -> Vec<Forward> {
        self.lists().in_force.clone()
    }

    /// Refuses what [`configure`](Self::configure) would, and changes nothing.
    pub fn check(&self, settings: &Settings) -> Result<()> {
        check_inbound_rules(&settings.allow_inbound)?;
        check_forwards(&settings.forwards)?;
        let forwards = self.lists().reconfigured(&settings.forwards);
        self.check_forwards(&forwards)
    }

    /// Takes the rules of `settings`.
    pub fn configure(&self, settings: &Settings) -> Result<()> {
        self.check(settings)?;
        let mut lists = self.lists();
        let forwards = lists.reconfigured(&settings.forwards);
        self.replace_forwards(&mut lists, forwards)?;
        lists.configured.clone_from(&settings.forwards);
        if *self.inbound.reader().current() != settings.allow_inbound {
            self.sessions.change_rules(|| self.inbound.publish(settings.allow_inbound.clone()));
        }
        Ok(())
    }

    /// Adding a forward that is already there changes nothing.
    pub fn add_forward(&self, forward: Forward) -> Result<()> {
        let mut lists = self.lists();
        if lists.in_force.contains(&forward) {
            return Ok(());
        }
        let forwards = [&lists.in_force[..], &[forward]].concat();
        self.replace_forwards(&mut lists, forwards)
    }

    /// `name` is a whole forward, or its outside part.
    pub fn delete_forward(&self, name: &str) -> Result<()> {
        let mut lists = self.lists();
        let mut forwards = lists.in_force.clone();
        forwards.retain(|forward| !forward.is_called(name));
        if forwards.len() == lists.in_force.len() {
            return Err(Error::new(format!("`{name}`"), "there is no such forward")
                .fix("name one that `netslice ctl forwards` lists, like tcp:8080"));
        }
        self.replace_forwards(&mut lists, forwards)
    }

    fn check_forwards(&self, forwards: &[Forward]) -> Result<()> {
        check_forwards(forwards)?;
        if !self.shares_address {
            return Ok(());
        }
        // A single forwarded port is allowed, since the host would seldom pick just that one.
        let ranges = forwards.iter().map(Forward::outside_ports);
        ranges.filter(|ports| ports.len() > 1).try_for_each(check_not_ephemeral)
    }

    fn replace_forwards(&self, lists: &mut Lists, forwards: Vec<Forward>) -> Result<()> {
        self.check_forwards(&forwards)?;
        if let Err(error) = self.claim(&forwards) {
            let _ = self.claim(&lists.in_force);
            return Err(error);
        }
        if forwards != lists.in_force {
            self.sessions.change_rules(|| self.forwards.publish(forwards[..].into()));
        }
        // This follows the publishing, so a session that it misses is one whose replica has yet to
        // look at the forwards again.
        for gone in lists.in_force.iter().filter(|it| !forwards.contains(it)) {
            self.sessions.release(gone);
        }
        for new in forwards.iter().filter(|it| !lists.in_force.contains(it)) {
            self.sessions.reserve(new);
        }
        lists.in_force = forwards;
        Ok(())
    }

    fn claim(&self, forwards: &[Forward]) -> Result<()> {
        for (set, protocol) in self.claimed.iter().zip([Protocol::Tcp, Protocol::Udp]) {
            let own = forwards.iter().filter(|forward| forward.protocol == protocol);
            set.replace(&own.map(Forward::outside_ports).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}
