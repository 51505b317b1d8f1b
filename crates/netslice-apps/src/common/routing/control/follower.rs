//! Reading the host's policy, and compiling it for the data path whenever it changes.

use super::beside_nat::{Guard, widen_selectors};
use super::policy::{ForwardingState, Obstacle};
use crate::common::firewall::tracker::Settings;
use crate::common::firewall::{Compiler, DeviceInfo, Firewall};
use crate::common::routing::policy::{DeviceSettings, Devices, HostPolicy, Role, RoutingRules};
use netslice::kernel::nftables::Mirror;
use netslice::kernel::policy::{
    IpsecPolicy, Policy, PolicyEvent, PolicyMonitor, RoutingRule, Transit,
};
use netslice::kernel::{self, Device, conntrack, sysctl};
use netslice::{Result, Table};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// One of the stage's outputs.
pub struct Port {
    pub name: String,
    pub device: Option<u32>,
    pub can_hand_back: bool,
}

/// All that the data path needs of the host, but for nftables.
#[derive(Default, PartialEq)]
struct Surroundings {
    devices: Devices,
    routing_rules: Vec<RoutingRule>,
    ipsec: Vec<IpsecPolicy>,
    tracking: Settings,
}

pub struct Follower {
    /// A NAT's outside addresses, besides those of its device.
    pub nat_addresses: Vec<IpAddr>,
    role: Role,
    transit: Transit,
    ports: Vec<Port>,
    mirror: Mirror,
    compiler: Compiler,
    published: Table<HostPolicy>,
    forwarding: Arc<ForwardingState>,
    /// What the published policy was compiled with, or `None` if it has to be compiled again.
    surroundings: Option<Surroundings>,
    /// What the host's policy has outside the mirror that we cannot obey.
    obstacle: Option<Obstacle>,
    /// The first rule that is left to the kernel.
    kernels_rule: Option<String>,
    guard: Guard,
}

/// Whether the kernel would do the work of a stage in `role` for all of `transit`.
fn kernel_forwards(role: Role, transit: &Transit, devices: &[Device]) -> bool {
    let forwards = |device: &Device| {
        let is_routable =
            |address: &IpAddr| !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
        let mut addresses =
            device.addresses.iter().map(|(address, _)| *address).filter(is_routable);
        let forwards = |ipv6| kernel::forwards(&device.name, ipv6);
        (forwards(false) || forwards(true)) && addresses.all(|address| forwards(address.is_ipv6()))
    };
    let mut used = devices.iter().filter(|device| transit.devices.contains(&device.index));
    role == Role::Router && !transit.has_other_ports && used.all(forwards)
}

/// The part of `policy` that a stage in `role` can obey for no packet, if there is one.
pub fn find_obstacle(policy: &Policy, role: Role, transit: &Transit) -> Option<Obstacle> {
    let could_apply = |rule| format!("{rule} could apply to traffic between these ports");
    if let Some(device) = policy.unsuitable_device(transit) {
        return Some(Obstacle { reason: could_apply(device), kernel_forwards: false });
    }
    let routing = || policy.routing_policy(transit).filter(|_| matches!(role, Role::Tunnel { .. }));
    let rule = policy.firewall_rule(transit).or_else(routing)?;
    let kernel_forwards = kernel_forwards(role, transit, &policy.devices());
    Some(Obstacle { reason: could_apply(rule), kernel_forwards })
}

fn info_of(device: &Device) -> DeviceInfo {
    DeviceInfo {
        name: device.name.clone(),
        index: device.index,
        kind: device.kind.clone(),
        link_type: Some(device.link_type),
        group: Some(device.group),
        is_tunnel: false,
    }
}

fn settings_of(device: &Device, role: Role) -> DeviceSettings {
    if !role.routes_like_the_kernel() {
        return DeviceSettings::default();
    }
    // The kernel takes the higher of the device's value and that for all devices.
    let ipv4 = |setting: &str| {
        let values = ["all", &device.name].map(|it| sysctl(&format!("ipv4/conf/{it}/{setting}")));
        values.into_iter().flatten().max().unwrap_or(0)
    };
    DeviceSettings {
        vrf_table: device.vrf_table,
        forwards: [false, true].map(|ipv6| kernel::forwards(&device.name, ipv6)),
        reverse_path_filter: ipv4("rp_filter"),
        accepts_local: ipv4("accept_local") != 0,
        validates_by_mark: ipv4("src_valid_mark") != 0,
        ..DeviceSettings::default()
    }
}

/// Lists the devices that packets between `ports` can have, out of `all` that the host has.
pub fn list_devices(ports: &[Port], role: Role, all: &[Device]) -> Devices {
    let with_index = |index: Option<u32>| all.iter().find(|device| Some(device.index) == index);
    let mut listed: Vec<Option<&Device>> = vec![None];
    listed.extend(ports.iter().map(|port| with_index(port.device)));
    let lower_port = |device: &Device| {
        ports.iter().position(|it| it.device.is_some_and(|it| device.is_macvlan_on(it)))
    };
    let vrf_of =
        |device: &Device| with_index(device.master).filter(|master| master.vrf_table.is_some());
    if role != Role::Wire {
        listed.extend(all.iter().filter(|device| lower_port(device).is_some()).map(Some));
    }
    for number in 0..listed.len() {
        let vrf = listed[number].and_then(vrf_of).filter(|_| role.routes_like_the_kernel());
        if vrf.is_some() && !listed.contains(&vrf) {
            listed.push(vrf);
        }
    }

    let mut devices = Devices::default();
    for (number, device) in listed.iter().enumerate() {
        let port = number.checked_sub(1).filter(|&port| port < ports.len());
        let mut info = device.map(info_of).unwrap_or_default();
        let mut settings = device.map(|device| settings_of(device, role)).unwrap_or_default();
        match (port, device) {
            (Some(port), None) => info.name.clone_from(&ports[port].name),
            (None, Some(device)) => {
                settings.macvlan = lower_port(device).map(|port| (port, device.mac))
            }
            _ => {}
        }
        info.is_tunnel = port.is_some_and(|port| role == Role::Tunnel { wan: port });
        let vrf = device.and_then(vrf_of);
        settings.master =
            listed.iter().position(|it| vrf.is_some() && *it == vrf).map(|it| it as u64);
        devices.infos.push(info);
        devices.settings.push(settings);
    }
    devices
}

impl Follower {
    pub fn new(
        role: Role,
        transit: Transit,
        ports: Vec<Port>,
        compiler: Compiler,
        published: Table<HostPolicy>,
        forwarding: Arc<ForwardingState>,
    ) -> Result<Self> {
        Ok(Follower {
            nat_addresses: Vec::new(),
            role,
            transit,
            ports,
            mirror: Mirror::open()?,
            compiler,
            published,
            forwarding,
            surroundings: None,
            obstacle: None,
            kernels_rule: None,
            guard: Guard::default(),
        })
    }

    /// Follows the host until the monitor's guard is dropped.
    pub fn run(mut self, mut monitor: PolicyMonitor) {
        loop {
            match monitor.wait_with(&self.mirror, self.surroundings.is_none()) {
                PolicyEvent::Closed => return,
                event => self.update(event == PolicyEvent::Changed),
            }
        }
    }

    /// Publishes the policy as it is now, or blocks forwarding. Unless `reads_all`, only nftables is read.
    pub fn update(&mut self, reads_all: bool) {
        let obstacle = match self.publish(reads_all) {
            Ok(()) => self.obstacle.clone().or_else(|| self.lacking_way_back()),
            Err(error) => {
                self.surroundings = None;
                let devices = Policy::read_unmirrored().map(|policy| policy.devices());
                let kernel_forwards =
                    devices.is_ok_and(|all| kernel_forwards(self.role, &self.transit, &all));
                Some(Obstacle { kernel_forwards, ..error.into() })
            }
        };
        self.forwarding.set_obstacle(obstacle);
    }

    fn publish(&mut self, reads_all: bool) -> Result<()> {
        let mut has_changed = self.mirror.update()?;
        let surroundings = match self.surroundings.take() {
            Some(known) if !reads_all => known,
            known => {
                let new = self.read_surroundings()?;
                has_changed |= known.as_ref() != Some(&new);
                new
            }
        };
        if has_changed {
            let Surroundings { devices, routing_rules, ipsec, tracking } = &surroundings;
            let firewall = self.compiler.compile(self.mirror.ruleset(), ipsec, &devices.infos);
            self.note_kernels_rule(&firewall);
            let connections = &self.forwarding.connections;
            connections.kernel_translates.store(firewall.translates_sources, Relaxed);
            let policy = HostPolicy {
                routing: [false, true]
                    .map(|is_ipv6| RoutingRules::new(routing_rules, is_ipv6, devices)),
                devices: devices.clone(),
                tracker: self.forwarding.connections.tracker(firewall.tracks.contains(&true))?,
                tracking: tracking.clone(),
                firewall,
            };
            self.forwarding.change_policy(|| self.published.publish(policy));
        }
        self.surroundings = Some(surroundings);
        Ok(())
    }

    fn read_surroundings(&mut self) -> Result<Surroundings> {
        let mut policy = Policy::read_unmirrored()?;
        self.obstacle = find_obstacle(&policy, self.role, &self.transit);
        let all = policy.devices();
        let takes_all = kernel_forwards(self.role, &self.transit, &all)
            && self.ports.iter().all(|port| port.can_hand_back);
        self.forwarding.connections.kernel_takes_all.store(takes_all, Relaxed);
        let mut surroundings = Surroundings {
            devices: list_devices(&self.ports, self.role, &all),
            tracking: Settings::new(conntrack::setting),
            ..Surroundings::default()
        };
        if self.role.routes_like_the_kernel() {
            surroundings.ipsec = policy.ipsec_for(&self.transit).cloned().collect();
            surroundings.routing_rules = std::mem::take(&mut policy.routing_rules);
        }
        if let Role::Nat { outside } = self.role {
            self.guard.update(&mut surroundings.devices, outside);
            let index = self.ports.get(outside).and_then(|port| port.device);
            let device = all.iter().filter(|device| Some(device.index) == index);
            let mut addresses = self.nat_addresses.clone();
            addresses.extend(device.flat_map(|it| &it.addresses).map(|it| it.0));
            widen_selectors(&mut surroundings.ipsec, &addresses);
        }
        Ok(surroundings)
    }

    fn note_kernels_rule(&mut self, firewall: &Firewall) {
        let first = firewall
            .rules
            .iter()
            .find_map(|line| Some((line.name(), line.left_to_kernel.as_ref()?)));
        let rule = first.map(|(name, cause)| format!("`{name}` ({})", cause.escape_debug()));
        if let Some(rule) = rule.as_ref().filter(|_| rule != self.kernels_rule) {
            log::info!(
                "packets that reach {rule} need the kernel; `netslice ctl rules` lists all such rules"
            );
        }
        self.kernels_rule = rule;
    }

    /// Where single packets cannot go back to a kernel that forwards, all of them stay with it.
    fn lacking_way_back(&self) -> Option<Obstacle> {
        let rule = self.kernels_rule.as_ref().filter(|_| self.role == Role::Router)?;
        let devices = &self.surroundings.as_ref()?.devices;
        let forwards = |port: usize| devices.get(Devices::of_port(port)).forwards.contains(&true);
        let port = self.ports.iter().find(|port| !port.can_hand_back)?;
        (0..self.ports.len()).all(forwards).then(|| Obstacle {
            reason: format!(
                "{rule} needs it, and {} cannot hand packets back without TCX or in generic mode",
                port.name
            ),
            kernel_forwards: true,
        })
    }
}
