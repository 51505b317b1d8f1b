//! The host's policy in the form that the data path reads: its firewall, its policy rules, and the
//! settings of the ports' devices. A change publishes a whole new one. Nothing here does I/O.

mod rules;

pub use rules::{Route, RouteRequest, RoutingRules};

use crate::common::firewall::tracker::{Settings, Tracker};
use crate::common::firewall::{DeviceInfo, Firewall};
use netslice::wire::Mac;
use std::sync::Arc;

/// What a stage does with the packets that it lets through, and so how it can obey the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It does what the kernel would, so the kernel can take over any packet.
    Router,
    /// It translates what leaves by the port `outside`, which the kernel would not.
    Nat { outside: usize },
    /// It encrypts what leaves by the port `wan`. The kernel must get none of its packets.
    Tunnel { wan: usize },
    /// It only filters, between two ports, and does not route.
    Wire,
}

impl Role {
    /// Whether the stage follows policy routing, and may hand packets back to the kernel.
    pub fn routes_like_the_kernel(self) -> bool {
        matches!(self, Role::Router | Role::Nat { .. })
    }
}

/// How the kernel treats the packets that arrive on a device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceSettings {
    /// For a macvlan, the port that it is on and its MAC address.
    pub macvlan: Option<(usize, Mac)>,
    /// The number of the VRF that it belongs to.
    pub master: Option<u64>,
    /// For a VRF, its routing table.
    pub vrf_table: Option<u32>,
    /// Whether the kernel forwards IPv4, and IPv6.
    pub forwards: [bool; 2],
    /// The value of `rp_filter`: off, strict or loose.
    pub reverse_path_filter: u32,
    /// The settings `accept_local` and `src_valid_mark`.
    pub accepts_local: bool,
    pub validates_by_mark: bool,
}

/// The devices that packets can have. The first is "no device", and the ports follow in their order.
/// Then come the macvlans on the ports, and the VRFs of all those.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Devices {
    pub infos: Vec<DeviceInfo>,
    pub settings: Vec<DeviceSettings>,
}

impl Devices {
    /// The number of a port's device.
    #[inline]
    pub fn of_port(port: usize) -> u64 {
        port as u64 + 1
    }

    /// The number of the device that gets a frame which came by `port`.
    #[inline]
    pub fn receiving(&self, port: usize, frame: &[u8]) -> u64 {
        let is_addressed = |device: &DeviceSettings| {
            device.macvlan.is_some_and(|(lower, mac)| lower == port && frame.starts_with(&mac.0))
        };
        self.settings.iter().position(is_addressed).map_or(Self::of_port(port), |it| it as u64)
    }

    #[inline]
    pub fn get(&self, number: u64) -> &DeviceSettings {
        static NONE: DeviceSettings = DeviceSettings {
            macvlan: None,
            master: None,
            vrf_table: None,
            forwards: [false; 2],
            reverse_path_filter: 0,
            accepts_local: false,
            validates_by_mark: false,
        };
        self.settings.get(number as usize).unwrap_or(&NONE)
    }

    /// The device by which a packet counts as having come when it is routed, which is its VRF if it has one.
    #[inline]
    pub fn routed_from(&self, number: u64) -> u64 {
        self.get(number).master.unwrap_or(number)
    }
}

#[derive(Default)]
pub struct HostPolicy {
    pub firewall: Firewall,
    /// For IPv4 and for IPv6.
    pub routing: [RoutingRules; 2],
    pub devices: Devices,
    /// It is there once any rule set has needed it.
    pub tracker: Option<Arc<Tracker>>,
    pub tracking: Settings,
}

impl HostPolicy {
    /// Whether packets need more than lookups in the main table.
    pub fn has_rules(&self, has_other_tables: bool) -> bool {
        self.firewall.tracks.contains(&true)
            || !self.firewall.programs.iter().all(|program| program.is_empty())
            || self.routing.iter().any(|rules| rules.matter(has_other_tables))
    }

    /// The tracker, if connections of this IP version are tracked.
    #[inline(always)]
    pub fn tracker_for(&self, is_ipv6: bool) -> Option<&Tracker> {
        self.tracker.as_deref().filter(|_| self.firewall.tracks[usize::from(is_ipv6)])
    }

    pub fn filters_reverse_paths(&self) -> bool {
        self.devices.settings.iter().any(|device| device.reverse_path_filter != 0)
    }

    pub fn has_macvlans(&self) -> bool {
        self.devices.settings.iter().any(|device| device.macvlan.is_some())
    }
}
