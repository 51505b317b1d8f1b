//! A router with NAPT44, as RFC 4787, 5382 and 5508 ask: endpoint-independent mapping, port
//! forwards, hairpinning, fragments and translated ICMP errors. IPv6 is only filtered.

mod batch;
mod commands;
mod forward;
mod ipv6;
mod lifetime;
mod offload;
mod packet;
mod rules;
mod service;
mod sessions;
mod settings;
mod snapshot;
mod translate;

pub use forward::Forward;
pub use ipv6::InboundRule;
pub use settings::{Filtering, Settings};

use crate::common::conntrack::{self, Tracker};
use crate::common::offload::{MIN_TIMEOUT, OffloadMode, Offloader, process};
use crate::common::reassembly::FragmentOwners;
use crate::common::routing::{Forwarder, Role, Routed, Routing};
use crate::common::tool::{Tool, require_routable_outputs};
use netslice::flow_offload::Report;
use netslice::port::{Claim, Intake};
use netslice::wire::header::Ipv4;
use netslice::{Batch, Context, Error, Needs, PortSpec, Result, Stage, Status, Time};
use packet::follow_first;
use rules::Rules;
use service::Restart;
use sessions::Sessions;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;
use translate::Translator;

/// The outside port. All others are inside.
const OUTSIDE: usize = 1;
/// The replicas together check each slot for expiry about this often.
const SWEEP_PERIOD: Duration = Duration::from_secs(4);
/// How many slots one sweep checks.
const SWEEP_STEP: usize = 2048;
/// The scratch lists have room for this many frames, so that they never grow.
const MAX_BATCH: usize = 8192;

/// For IPv4, the note is the header of the translated first fragment.
type Fragments = conntrack::Fragments<Option<Ipv4>>;

/// Translates between port 1, which is outside, and all its others. Clone it for each replica; the
/// clones share the sessions.
pub struct Nat {
    translator: Translator,
    filter: ipv6::Ipv6Filter,
    /// Whether the outside address is the host's too.
    shares_address: bool,
    /// The outside ports that sessions get.
    ports: RangeInclusive<u16>,
    rules: Arc<Rules>,
    /// `None` if sessions are not kept over a restart.
    restart: Option<Arc<Restart>>,
    routing: Routing,
    forwarder: Option<Forwarder>,
    offloader: Offloader,
    fragments: Fragments,
    fragment_owners: FragmentOwners,
    /// For each frame of a batch that takes the fast path: first its hash, and then its slot.
    looked_up: Vec<Option<u32>>,
    /// Frames that may leave by the outside port.
    translated: Batch,
    /// Frames that must not leave by the outside port if they are IPv4.
    inward: Batch,
    next_sweep: Time,
    next_tracker_sweep: Time,
}

impl Clone for Nat {
    fn clone(&self) -> Self {
        Nat {
            translator: self.translator.clone(),
            filter: self.filter.clone(),
            shares_address: self.shares_address,
            ports: self.ports.clone(),
            rules: Arc::clone(&self.rules),
            restart: self.restart.clone(),
            routing: self.routing.clone(),
            offloader: self.offloader.clone(),
            fragment_owners: self.fragment_owners.clone(),
            forwarder: None,
            fragments: Fragments::new(follow_first),
            looked_up: Vec::with_capacity(MAX_BATCH),
            translated: Batch::with_capacity(MAX_BATCH),
            inward: Batch::with_capacity(MAX_BATCH),
            next_sweep: Time::default(),
            next_tracker_sweep: Time::default(),
        }
    }
}

impl Nat {
    /// Checks the settings, and makes the table.
    pub fn new(settings: &Settings, routing: &Routing) -> Result<Self> {
        let addresses = settings.outside_addresses()?;
        let ports = settings.outside_ports()?;
        settings.check_limits()?;
        let shares_address = addresses.is_empty();
        let sessions = Arc::new(Sessions::new(settings, addresses.len().max(1), &ports)?);
        let tracker = Tracker::new(&settings.tracking())?;
        let rules = Arc::new(Rules::new(settings, shares_address, Arc::clone(&sessions))?);
        if shares_address {
            rules::check_not_ephemeral(ports.clone())?;
        }
        let routing = routing
            .clone()
            .using_host_addresses()
            .translating_to(addresses.iter().map(|&address| address.into()).collect())
            .in_role(Role::Nat { outside: OUTSIDE });
        let offloader = match settings.udp_timeout.min(settings.tcp_timeout) < MIN_TIMEOUT {
            true => Offloader::new(OffloadMode::Off),
            false => routing.offloader.clone(),
        };
        let translator = Translator {
            sessions,
            addresses,
            forwards: Arc::default(),
            newest_forwards: rules.forwards.reader(),
            peers: (settings.filtering == Filtering::AddressDependent).then(|| tracker.clone()),
            now: 0,
            next_ip_id: 0,
            ip_id_step: 1,
        };
        Ok(Nat {
            translator,
            filter: ipv6::Ipv6Filter { tracker, allowed: rules.inbound.reader() },
            shares_address,
            restart: Restart::new(settings, shares_address.then(|| ports.clone())).map(Arc::new),
            ports,
            rules,
            routing,
            offloader,
            fragment_owners: FragmentOwners::default(),
            forwarder: None,
            fragments: Fragments::new(follow_first),
            looked_up: Vec::with_capacity(MAX_BATCH),
            translated: Batch::with_capacity(MAX_BATCH),
            inward: Batch::with_capacity(MAX_BATCH),
            next_sweep: Time::default(),
            next_tracker_sweep: Time::default(),
        })
    }

    /// How many sessions there are.
    pub fn sessions(&self) -> usize {
        self.translator.sessions.len()
    }

    fn try_to_start(&mut self, cx: &mut Context) -> Result<()> {
        if self.shares_address
            && let Some(port) = cx.port(OUTSIDE)
            && port.device.is_some()
            && !port.exclusive
        {
            let cause = "the host would see the NAT's traffic too, and reset its connections";
            return Err(Error::new(&port.port, cause)
                .fix("name the port xdp:DEVICE, or give the NAT an address of its own"));
        }
        let forwarder = self.forwarder.insert(Forwarder::start(&self.routing, cx)?);
        Self::refresh(&mut self.translator, self.shares_address, forwarder, cx);
        if let Some(restart) = &self.restart {
            restart.start(&self.translator, &self.filter.tracker, cx)?;
        }
        self.offloader.start(cx);
        if let Some(flows) = cx.offloaded_flows() {
            self.translator.sessions.offloaded.get_or_init(|| flows.clone());
        }
        // Sessions that were taken up must expire even if no frame comes.
        self.conclude(cx);
        Ok(())
    }

    /// Gives the translator the time, the forwards, and the outside device's address if that is shared.
    #[inline]
    fn refresh(
        translator: &mut Translator,
        shares_address: bool,
        forwarder: &mut Forwarder,
        cx: &Context,
    ) {
        translator.now = (cx.now().as_nanos() / 1_000_000_000) as u32;
        translator.follow_forwards();
        if !shares_address {
            return;
        }
        translator.addresses.clear();
        let Some(outside) = forwarder.interfaces().get(OUTSIDE) else { return };
        for (address, _) in &outside.addresses {
            if let IpAddr::V4(address) = address {
                return translator.addresses.push(*address);
            }
        }
    }

    /// Adds the ports of a shared address that belong to the NAT and not to the host.
    fn with_claims(&self, intake: Intake) -> Intake {
        if !self.shares_address {
            return intake;
        }
        let [forwarded_tcp, forwarded_udp] = &self.rules.claimed;
        let claims = [
            Claim::tcp(self.ports.clone()),
            Claim::udp(self.ports.clone()),
            Claim::echo_replies(self.ports.clone()),
            Claim::tcp_set(forwarded_tcp),
            Claim::udp_set(forwarded_udp),
        ];
        claims.into_iter().map(|claim| claim.to_address_of(OUTSIDE)).fold(intake, Intake::claim)
    }
}

impl Stage for Nat {
    fn needs(&self) -> Needs {
        // Inside, the claims are for hairpinning.
        let inside = self.with_claims(self.routing.intake());
        // Outside, the host's forwarding would let strangers in. So it gets no transit traffic but
        // that of its VLAN devices, which are other interfaces.
        let mut outside = self.with_claims(Intake::transit().untagged().as_router());
        if !self.shares_address {
            for &address in &self.translator.addresses {
                outside = outside.answer_for(address.into());
            }
        }
        let needs = self
            .offloader
            .mode()
            .add_to(Forwarder::needs())
            .holds(Forwarder::MAX_WAITING + Fragments::MAX_WAITING)
            .holds_large(Forwarder::MAX_LARGE + Fragments::MAX_LARGE)
            .handoff()
            .follows_remaps()
            .intake(inside)
            .intake_on(OUTSIDE, outside)
            .outputs(2..=usize::MAX);
        Forwarder::with_commands(needs)
            .shared_command("sessions [HOST]", "list the sessions, or those of one inside host")
            .shared_command("connections", "list the tracked connections, such as those of IPv6")
            .shared_command("forwards", "list the port forwards")
            .shared_command("forward ACTION RULE", "add or delete a port forward, until a restart")
    }

    fn check(&self, outputs: &[Option<&PortSpec>]) -> Result<()> {
        self.restart.as_deref().map_or(Ok(()), Restart::check)?;
        self.routing.check_outputs(outputs)
    }

    fn start(&mut self, cx: &mut Context) {
        // A shared address is pushed in `refresh`, which must not allocate.
        self.translator.addresses.reserve(1);
        self.remapped(cx);
        if let Err(error) = self.try_to_start(cx) {
            cx.fail(error);
        }
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        process(self, batch, cx);
    }

    fn remapped(&mut self, cx: &mut Context) {
        self.fragment_owners.follow(cx);
        let step = cx.replicas().next_power_of_two() as u16;
        // This goes on from the IDs that the replica has used.
        let next_round = self.translator.next_ip_id.wrapping_add(step - 1) & !(step - 1);
        self.translator.next_ip_id = next_round.wrapping_add(cx.replica() as u16);
        self.translator.ip_id_step = step;
    }

    fn offloaded(&mut self, report: &Report, cx: &mut Context) {
        self.follow_report(report, cx);
    }

    fn handed(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.pass_admitted(batch, true, cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        let Some(forwarder) = &mut self.forwarder else { return };
        Self::refresh(&mut self.translator, self.shares_address, forwarder, cx);
        forwarder.timer(cx);
        self.fragments.expire(cx.now(), cx);
        if cx.now() >= self.next_sweep {
            let sessions = &self.translator.sessions;
            sessions.sweep(SWEEP_STEP, self.translator.now);
            let steps = sessions.slots().div_ceil(SWEEP_STEP) as u32;
            self.next_sweep = cx.now() + SWEEP_PERIOD * cx.replicas() as u32 / steps;
        }
        if cx.now() >= self.next_tracker_sweep {
            self.next_tracker_sweep = self.filter.tracker.sweep(cx.now(), cx.replicas());
        }
        self.conclude(cx);
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        let Some(forwarder) = &mut self.forwarder else { return Ok(String::new()) };
        Self::refresh(&mut self.translator, self.shares_address, forwarder, cx);
        match words {
            ["sessions"] => self.list_sessions(None, cx),
            ["sessions", host] => self.list_sessions(Some(host), cx),
            ["connections"] => self.list_connections(cx),
            ["forwards"] => self.list_forwards(cx),
            ["forward", change @ ..] => self.change_forwards(change),
            _ => forwarder.command(words, cx),
        }
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        let Some(forwarder) = &mut self.forwarder else { return };
        Self::refresh(&mut self.translator, self.shares_address, forwarder, cx);
        forwarder.status(status);
        self.report(status, cx);
    }

    fn stopping(&mut self, _: &mut Context) -> bool {
        self.forwarder.as_mut().is_none_or(Forwarder::stopping)
    }

    fn finish(&mut self, cx: &mut Context) {
        let after_all_timeouts = cx.now() + Duration::from_secs(3600);
        self.fragments.expire(after_all_timeouts, cx);
        if let Some(forwarder) = &mut self.forwarder {
            Self::refresh(&mut self.translator, self.shares_address, forwarder, cx);
            forwarder.finish(cx);
        }
        if let Some(restart) = &self.restart
            && let Err(error) = restart.finish(&self.translator, &self.filter.tracker, cx)
        {
            cx.fail(error);
        }
    }
}

impl Tool for Nat {
    const NAME: &str = "nat";
    const ABOUT: &str = "Route, and translate IPv4 addresses and ports";
    type Ports = settings::Sides;
    type Settings = Routed<Settings>;

    fn from_settings(settings: Self::Settings) -> Result<Self> {
        Nat::new(&settings.own, &settings.routing.routing())
    }

    fn join_graph(&mut self, section: &mut netslice::graph::Settings) -> Result<()> {
        let rules = Arc::clone(&self.rules);
        section.on_reload(&["forward", "allow_inbound"], move |section| {
            let settings: Settings = section.parse()?;
            // An error is shown at the key that was read last.
            section.list::<String>("forward")?;
            rules.check(&settings)?;
            let rules = Arc::clone(&rules);
            Ok(move || rules.configure(&settings))
        });
        require_routable_outputs(section)
    }

    fn results(replicas: &[Self]) -> impl serde::Serialize + fmt::Display {
        Results { sessions: replicas.first().map_or(0, Nat::sessions) }
    }
}

/// What the NAT adds to the summary.
#[derive(serde::Serialize)]
struct Results {
    sessions: usize,
}

impl fmt::Display for Results {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "sessions {}", self.sessions)
    }
}
