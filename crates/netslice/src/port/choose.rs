//! From the name of a port to its open queues, by the best path that is allowed.

use super::classifier::{Classifier, Filter, PortFlows};
use super::cooked::Cooked;
use super::features::{ReceiveOffload, TurnedOff};
use super::hand_back::HandBack;
use super::intake::{Scope, Vlans};
use super::pcap::{FileStatus, PcapReader, PcapWriter};
use super::peer::{Channel, Hub, Memif, Pipe, Service};
use super::reservation::Reservation;
use super::router_flag::RouterFlag;
use super::simulated::Simulated;
use super::source::ThreadedSource;
use super::spec::Kind;
use super::{
    Backend, Device, Driver, Host, Intake, LinkState, MissedCounter, Opened, PortInfo, PortSpec,
};
use super::{Queues, Requirements, SliceResources, SoftwareFilter};
use super::{null::Null, packet::Packet, tap::TapDevice, udp::UdpPort, xdp::Xdp};
use crate::flow_offload::{PortSupport, Programs, Table};
use crate::frame::{PoolSize, SmallBuffers};
use crate::sys::netlink::{Netlink, xdp_features};
use crate::{Error, Result};
use netslice_wire::Mac;
use netslice_wire::capture::LinkType;
use std::net::IpAddr;
use std::sync::Arc;

/// All the ports of a run, by index. How one is opened can depend on the others.
pub struct RunPorts<'run> {
    pub specs: &'run [PortSpec],
    pub devices: &'run [Option<Device>],
    pub requirements: &'run [Requirements],
    pub host: &'run Host,
    /// The table of offloaded flows if a stage wants one, or why there is none.
    pub flows: Option<&'run Result<Arc<Table>, String>>,
}

impl RunPorts<'_> {
    fn device_index(&self, port: usize) -> Option<usize> {
        Some(self.devices.get(port)?.as_ref()?.link.index as usize)
    }

    /// Whether both sides of the device of `port` are open: the wire's, and the host's.
    fn has_both_sides(&self, port: usize) -> bool {
        let Some(device) = self.device_index(port) else { return false };
        let mut on_device =
            (0..self.specs.len()).filter(|&it| self.device_index(it) == Some(device));
        // A UDP socket is on neither side.
        let is_side = |port: usize| self.specs[port].kind != Kind::Udp;
        is_side(port) && on_device.any(|other| other != port && is_side(other))
    }

    /// The VLANs of `trunk` whose devices are ports too.
    fn vlan_ports_on(&self, trunk: &Device) -> impl Iterator<Item = u16> {
        let links = self.devices.iter().flatten().map(|device| &device.link);
        links.filter(|link| link.parent == Some(trunk.link.index)).filter_map(|link| link.vlan)
    }

    /// The NICs whose ring drops count as missed by `port`. A NIC that is under several ports counts
    /// for the one that is the NIC itself, or else for the first.
    fn nics_of(&self, port: usize) -> Vec<Device> {
        let nics = |port: usize| match &self.devices[port] {
            Some(device)
                if self.requirements[port].intake.receives()
                    && self.specs[port].takes_from_wire() =>
            {
                device.nics()
            }
            _ => Vec::new(),
        };
        let counts_here = |nic: &&Device| {
            let index = nic.link.index;
            let users = (0..self.specs.len())
                .filter(|&user| nics(user).iter().any(|it| it.link.index == index));
            users.min_by_key(|&user| self.device_index(user) != Some(index as usize)) == Some(port)
        };
        nics(port).into_iter().filter(counts_here).cloned().collect()
    }

    /// The MTU to which recorded super-frames are cut.
    fn smallest_mtu(&self) -> usize {
        let mtus = self.devices.iter().flatten().map(|device| device.link.mtu as usize);
        match mtus.min() {
            Some(mtu) => mtu,
            None if self.specs.iter().any(PortSpec::is_in_kernel) => 1500,
            None => LinkState::NO_LIMIT,
        }
    }

    /// The link type of the first port whose pace something outside the process sets, if there is one.
    fn live_link_type(&self) -> Option<LinkType> {
        let port = self.specs.iter().position(PortSpec::is_live)?;
        let spec = &self.specs[port];
        let cooked = Cooked::link_type(spec, self.devices[port].as_ref());
        Some(cooked.unwrap_or(LinkType::ETHERNET))
    }

    /// The intake that is required of a port, combined with the port's own options.
    fn intake(&self, port: usize) -> Result<Intake> {
        let spec = &self.specs[port];
        let required = self.requirements[port].intake.clone();
        let mut intake = required.renumbered(|other| self.device_index(other));
        let refuse = |cause: &str, fix: &str| Err(Error::new(spec, cause).fix(fix));
        if self.has_both_sides(port) {
            if intake.scope != Scope::Transit {
                return refuse(
                    "this tool does not stand between a wire and its host",
                    "leave out host:",
                );
            }
            intake.scope = Scope::Everything;
        } else if spec.kind == Kind::Host {
            return refuse(
                "its device is not one of the ports",
                "name that too, as the wire's side",
            );
        } else if spec.kind == Kind::Xdp && intake.scope == Scope::Copies {
            // XDP can neither copy a frame nor see one that leaves.
            intake.scope = Scope::Transit;
            intake.outgoing = false;
        }
        if spec.claim.is_some() && !intake.takes_frames() {
            return refuse("this tool takes nothing from the host", "leave out claim=");
        }
        intake.only_claims &= spec.filter.is_none();
        intake.addresses.extend(&spec.addresses);
        if let Some(own) = intake.addresses.iter().find(|&&address| self.host.has(address)) {
            return refuse(
                &format!("the host has {own} itself"),
                "use an address that it lacks, or take its traffic with claim=",
            );
        }
        if let Some(device) = self.devices[port].as_ref().filter(|_| spec.kind != Kind::Udp) {
            device.suits(spec, &intake)?;
            intake.outgoing &= !device.is_loopback();
            let compile = |text: &str| Filter::new(text)?.without_loops();
            if spec.map.is_none() && Cooked::link_type(spec, Some(device)).is_none() {
                intake.filter = spec.filter.as_deref().map(compile).transpose()?;
            }
            if let Vlans::Listed(ids) = &mut intake.host_vlans {
                ids.extend(self.vlan_ports_on(device));
            }
            intake.claim_filter = spec.claim.as_deref().map(compile).transpose()?;
        }
        Ok(intake)
    }

    /// The port's share in the offloaded flows, or why it has none although it is a device and a stage asks.
    fn flows_of(&self, port: usize, intake: &Intake) -> Option<Result<PortFlows, String>> {
        let spec = &self.specs[port];
        let device = self.devices[port].as_ref().filter(|_| spec.takes_from_wire());
        if (device.is_none() && spec.cable.is_none()) || intake.scope == Scope::Copies {
            return None;
        }
        Some(match self.flows? {
            _ if intake.scope == Scope::Everything => Err("the host's side is a port too".into()),
            _ if spec.hub().is_some() => Err("other programs share the port".into()),
            Err(reason) => Err(reason.clone()),
            Ok(table) => {
                let is_virtual = device.is_some_and(Device::is_virtual);
                Ok(PortFlows { table: Arc::clone(table), port, is_virtual })
            }
        })
    }

    /// The driver of a port that has no network device.
    fn deviceless_driver(&self, port: usize, intake: &Intake) -> Result<Box<dyn Driver>> {
        let spec = self.specs[port].clone();
        let receives = intake.receives();
        let holds_frames = self.requirements[port].holds_frames;
        if let Some(cable) = &spec.cable {
            let flows = self.flows_of(port, intake).and_then(Result::ok);
            let cables = self.specs.iter().map(|spec| spec.cable.as_ref().map(Arc::downgrade));
            let cable = Arc::clone(cable);
            return Ok(Box::new(Simulated { cable, flows, cables: cables.collect() }));
        }
        if let Some(function) = spec.source.clone() {
            return Ok(Box::new(ThreadedSource { spec, function }));
        }
        Ok(match spec.kind {
            Kind::Pcap if spec.file.write => {
                Box::new(PcapWriter::check(&spec, self.live_link_type())?)
            }
            Kind::Udp => Box::new(UdpPort { spec, device: 0, receives }),
            Kind::Best | Kind::Packet => Box::new(Cooked::new(spec, None, intake)?),
            Kind::Pcap => {
                let mtu = (intake.scope != Scope::Copies).then(|| self.smallest_mtu());
                Box::new(PcapReader::open(&spec, mtu)?)
            }
            Kind::Pipe => Box::new(Pipe { spec, receives, holds_frames }),
            Kind::Memif => Box::new(Memif { spec, receives }),
            Kind::Channel => Box::new(Channel { spec, receives, holds_frames }),
            Kind::Share => {
                let has_this_hub =
                    |port: &&PortSpec| port.hub().is_some_and(|hub| hub.name == spec.name);
                let lossless =
                    self.specs.iter().find(has_this_hub).is_some_and(|port| !port.is_live());
                Box::new(Hub { spec, lossless, holds_frames })
            }
            _ => {
                // Stale bytes of a buffer may reach a pipe's peer, which sees the whole pool anyway.
                let leaves_pool = |port: &PortSpec| port.is_live() && port.kind != Kind::Pipe;
                Box::new(Null::new(&spec, intake, self.specs.iter().any(leaves_pool))?)
            }
        })
    }
}

/// A port whose driver is chosen, but whose queues are not open yet.
pub struct Candidate {
    spec: PortSpec,
    device: Option<Device>,
    intake: Intake,
    driver: Box<dyn Driver>,
    /// For a bare device name that got AF_XDP: the driver to use if its sockets fail.
    fallback: Option<Box<dyn Driver>>,
    nics: Vec<Device>,
    turned_off: Vec<TurnedOff>,
    reservation: Reservation,
    flows: Option<Result<PortFlows, String>>,
    notes: Vec<String>,
}

impl Candidate {
    pub fn choose(port: usize, run: &RunPorts<'_>) -> Result<Self> {
        let mut spec = run.specs[port].clone();
        let required = &run.requirements[port];
        let intake = run.intake(port)?;
        let mut device = run.devices[port].clone();
        let mut notes = Vec::new();
        let mut fallback: Option<Box<dyn Driver>> = None;
        let flows = run.flows_of(port, &intake);
        let packet = |device: &Device| Packet {
            flows: flows.clone().and_then(Result::ok).filter(|_| intake.takes_frames()),
            spec: spec.clone(),
            device: device.clone(),
            intake: intake.clone(),
            unhurried: required.unhurried,
            may_block_ring: super::packet::may_block_ring(device),
        };
        let reservation = match &device {
            Some(device) if spec.takes_from_wire() => Reservation::make(&spec, device, &intake)?,
            _ => Reservation::default(),
        };
        let mut turned_off = Vec::new();
        if let Some(device) = &device
            && spec.takes_from_wire()
            && intake.takes_frames()
            && !intake.only_claims
        {
            // Where LRO stays on, its frames are cut to the MTU instead.
            let without_lro = |nic| TurnedOff::on(nic, ReceiveOffload::LRO).ok().flatten();
            turned_off.extend(device.nics().into_iter().filter_map(without_lro));
        }
        let driver: Box<dyn Driver> = match (spec.kind, &device) {
            (Kind::Tap | Kind::Host, wire) => {
                let tap = TapDevice::create(&spec, &intake, wire.as_ref())?;
                if spec.namespace.is_none() {
                    device.get_or_insert_with(|| tap.device.clone());
                }
                Box::new(tap)
            }
            (_, None) => run.deviceless_driver(port, &intake)?,
            (Kind::Udp, Some(device)) => Box::new(UdpPort {
                spec: spec.clone(),
                device: device.link.index,
                receives: intake.receives(),
            }),
            (_, Some(device)) if Cooked::link_type(&spec, Some(device)).is_some() => {
                Box::new(Cooked::new(spec.clone(), Some(device), &intake)?)
            }
            (Kind::Packet, Some(device)) => Box::new(packet(device)),
            (Kind::Xdp, Some(device)) => {
                if required.intake.scope == Scope::Copies {
                    notes.push("AF_XDP sees only what arrives and is not for the host".into());
                }
                Box::new(Xdp::attach(packet(device), required.timestamps, run.host)?)
            }
            (_, Some(device)) => match try_xdp(packet(device), required, run.host) {
                Ok(xdp) => {
                    fallback = Some(Box::new(packet(device)));
                    Box::new(xdp)
                }
                Err(reason) => {
                    notes.push(passed_over(&reason));
                    Box::new(packet(device))
                }
            },
        };
        spec.addresses.clone_from(&intake.addresses);
        let nics = run.nics_of(port);
        Ok(Candidate {
            spec,
            device,
            intake,
            driver,
            fallback,
            nics,
            turned_off,
            reservation,
            flows,
            notes,
        })
    }

    pub fn buffers(&self, slice: usize, slices: usize) -> PoolSize {
        self.driver.buffers(slice, slices)
    }

    pub fn small_buffers(&self) -> SmallBuffers {
        self.driver.small_buffers()
    }

    pub fn longest_frame(&self) -> usize {
        self.driver.longest_frame()
    }

    /// What has to be done in user space to the frames that the port receives, if anything.
    fn software_filter(&self) -> Result<Option<SoftwareFilter>> {
        let Candidate { spec, device, intake, .. } = self;
        let has_no_classifier = spec.map.is_some()
            || matches!(
                spec.kind,
                Kind::Null | Kind::Tap | Kind::Udp | Kind::Pipe | Kind::Memif | Kind::Simulated
            );
        let expression = if has_no_classifier { spec.filter.as_deref() } else { None };
        let filter = expression.map(Filter::new).transpose()?;
        if filter.is_none() && spec.addresses.is_empty() {
            return Ok(None);
        }
        let mut mac = match device {
            Some(device) => device.link.mac,
            None => deviceless_mac(spec).unwrap_or_default(),
        };
        if device.is_some() && spec.kind == Kind::Tap {
            // The device's own address is the host's end of the link.
            mac.0[5] ^= 1;
        }
        Ok(Some(SoftwareFilter {
            filter,
            addresses: spec.addresses.clone(),
            mac,
            is_router: intake.is_router,
            shows_requests: intake.scope == Scope::Copies,
        }))
    }

    /// Returns the port, and its queues for each slice.
    pub fn open(
        mut self,
        resources: &mut [SliceResources],
        host: &Host,
    ) -> Result<(Port, Vec<Queues>)> {
        let software_filter = self.software_filter()?;
        let mut opened = match (self.driver.open(resources, host), self.fallback) {
            (Err(error), Some(fallback)) => {
                self.notes.push(passed_over(&error.explanation()));
                fallback.open(resources, host)?
            }
            (opened, _) => opened?,
        };
        self.notes.append(&mut opened.notes);
        self.turned_off.append(&mut opened.turned_off);
        self.notes.extend(self.turned_off.iter().map(TurnedOff::note));
        let state = opened.state.take().unwrap_or_else(|| Arc::new(LinkState::unlimited()));
        let mut router_flag = None;
        if let Some(Device { link, .. }) = &self.device {
            state.follow(link);
            if self.intake.is_router && opened.tap.is_none() && self.spec.kind != Kind::Udp {
                match RouterFlag::set_on(&self.spec, link) {
                    Ok(flag) => router_flag = Some(flag),
                    Err(error) => self.notes.push(error.explanation()),
                }
            }
            if !link.up {
                self.notes.push(format!("the link is down; run `ip link set {} up`", link.name));
            } else if !link.running {
                self.notes.push("waiting for carrier".into());
            }
        }

        if let Some(device) = self.device.as_ref().filter(|_| opened.backend == Backend::Xdp) {
            self.reservation.announce_xdp(device, &self.intake);
        }
        let spec = &self.spec;
        let receives = self.intake.receives() && !spec.file.write && !spec.peer.inner;
        let mut info = describe(spec, &opened, self.notes);
        info.time_source = receives.then(|| opened.time_source.into());
        if let Some(Device { link, .. }) = self.device.as_ref().filter(|_| spec.kind != Kind::Udp) {
            info.mac = Some(link.mac);
            info.addresses = host.addresses_of(link.index);
            info.claims = describe_claims(spec, &self.intake);
            info.exclusive = opened.tap.is_some()
                || spec.map.is_some()
                || opened.classifiers.iter().any(|classifier| classifier.passed().is_some());
            if !matches!(spec.kind, Kind::Tap | Kind::Host) {
                info.device = Some(link.index);
            }
        }
        if let Some(flows) = &self.flows {
            let driver = self.device.as_ref().map_or("", |device| device.driver.as_str());
            announce_offload(flows, &opened, (&state, driver), &mut info);
        }
        let mut hand_back = None;
        if let Some(device) = self.device.as_ref().filter(|_| info.device.is_some())
            && self.intake.hands_back
            && info.exclusive
            // Generic XDP would take the frames a second time.
            && info.mode != "generic"
        {
            hand_back =
                HandBack::open(spec, device, host).inspect_err(|it| log::debug!("{it}")).ok();
        }
        let is_wire = match &spec.cable {
            Some(cable) => !cable.settings.lossless,
            None => spec.is_in_kernel() || spec.kind == Kind::Memif,
        };
        // Some drivers clear their counters when a program is attached, so they are read only now.
        let with_missed = |nic: Device| {
            let missed = Netlink::open().map_or(0, |mut netlink| nic.missed(&mut netlink));
            (nic, missed)
        };
        let port = Port {
            info,
            state,
            receives,
            is_wire: receives && is_wire,
            is_peer: receives && matches!(spec.kind, Kind::Pipe | Kind::Channel),
            device: self.device,
            _service: opened.service,
            _gro_socket: opened.gro_socket,
            hand_back: hand_back.map(Arc::new),
            software_filter,
            file: opened.file,
            tap: opened.tap,
            missed_elsewhere: opened.missed_elsewhere,
            missed_counters: opened.missed_counters,
            nics: self.nics.into_iter().map(with_missed).collect(),
            classifiers: opened.classifiers,
            turned_off: self.turned_off,
            _router_flag: router_flag,
            watches_transit: opened.backend == Backend::Packet && self.intake.watches_transit(),
            reservation: self.reservation,
        };
        match port.hidden_by_xdp() {
            Some(error) if self.intake.requires_transit && spec.filter.is_none() => {
                return Err(error);
            }
            Some(error) => log::warn!("{error}"),
            None => {}
        }
        Ok((port, opened.queues))
    }
}

/// Tells the table of offloaded flows what an open port can do, and the user what it cannot.
fn announce_offload(
    flows: &Result<PortFlows, String>,
    opened: &Opened,
    (link, driver): (&LinkState, &str),
    info: &mut PortInfo,
) {
    let loaded = opened.classifiers.first().and_then(Classifier::flows);
    let reason = match (flows, loaded) {
        (Err(reason), _) => Some(reason.as_str()),
        (_, loaded) => loaded.and_then(Result::err),
    };
    info.notes.extend(reason.map(|reason| format!("flow offload is off: {reason}")));
    let Ok(PortFlows { table, port, .. }) = flows else { return };
    let (programs, device) = match (opened.backend, loaded) {
        (Backend::Simulated, _) => (Some(Programs::Model), Some(*port as u32)),
        (Backend::Xdp, Some(Ok(_))) => (Some(Programs::Xdp), info.device),
        (Backend::Packet, Some(Ok(_))) => (Some(Programs::Tcx), info.device),
        _ => (None, info.device),
    };
    info.flow_offload = programs.is_some();
    let mut support = PortSupport::new(programs, device, (link.running(), link.mtu()));
    support.takes_xdp &= super::drivers::survives_redirect(driver);
    if programs == Some(Programs::Xdp) && !support.takes_xdp {
        info.notes.push("flow offload is off for what leaves here: XDP cannot send by it".into());
    }
    table.set_port(*port, support);
}

/// The description of a port, without what only a network device has.
fn describe(spec: &PortSpec, opened: &Opened, notes: Vec<String>) -> PortInfo {
    let queues = opened.queues.iter().flat_map(Queues::iter);
    let mut info = PortInfo {
        port: spec.to_string(),
        backend: opened.backend,
        mode: opened.mode.into(),
        queues: opened.queue_count,
        notes,
        mac: deviceless_mac(spec),
        exclusive: true,
        offloads: queues.map(|queue| queue.capabilities().tx_offloads).min().unwrap_or_default(),
        ..PortInfo::default()
    };
    if let Some(cable) = &spec.cable {
        info.addresses.clone_from(&cable.settings.addresses);
    }
    info
}

fn describe_claims(spec: &PortSpec, intake: &Intake) -> Vec<String> {
    let expanded = intake.claims.iter().flat_map(|claim| claim.expanded());
    let mut claims: Vec<_> = expanded.map(|claim| claim.to_string()).collect();
    claims.extend(spec.claim.clone());
    claims.extend(spec.addresses.iter().map(|own| format!("neighbour requests for {own}")));
    claims
}

/// The address of `mac=`. A port that answers for `addr=` without one gets a MAC made of that address.
fn deviceless_mac(spec: &PortSpec) -> Option<Mac> {
    let [a, b, c, d] = match spec.addresses.first() {
        Some(IpAddr::V4(address)) => address.octets(),
        Some(IpAddr::V6(address)) => (address.to_bits() as u32).to_be_bytes(),
        None => return spec.mac,
    };
    Some(spec.mac.unwrap_or(Mac([2, 0x6e, a, b, c, d])))
}

fn passed_over(reason: &str) -> String {
    format!("AF_XDP passed over: {reason}")
}

/// AF_XDP for a bare device name, or the reason why AF_PACKET is to be used.
fn try_xdp(packet: Packet, required: &Requirements, host: &Host) -> Result<Xdp, String> {
    if let Some(reason) = reason_against_xdp(&packet.device, required, &packet.intake) {
        return Err(reason.into());
    }
    let is_virtual = packet.device.is_virtual();
    let xdp =
        Xdp::attach(packet, required.timestamps, host).map_err(|error| error.explanation())?;
    // On a virtual device the little that AF_XDP gains is not worth coarser timestamps.
    if required.timestamps && is_virtual && !xdp.stamps() {
        return Err("this kernel does not let an XDP program stamp packets".into());
    }
    Ok(xdp)
}

fn has_zero_copy(device: &Device) -> bool {
    xdp_features(device.link.index).is_some_and(|features| features.zero_copy)
}

fn reason_against_xdp(
    device: &Device,
    required: &Requirements,
    intake: &Intake,
) -> Option<&'static str> {
    if intake.scope == Scope::Copies {
        Some("it would take frames away from the host")
    } else if !intake.claims.is_empty() && crate::sys::kernel_version() < (6, 6) {
        // Without TCX, the host would get what AF_PACKET claims too, and answer it.
        None
    } else if device.is_virtual() && !required.small_packets {
        Some(
            "on a virtual device AF_PACKET keeps TCP in super-frames, which is several times \
             faster; name the port xdp:DEVICE for the highest rate of small packets",
        )
    } else if device.is_virtual() && device.driver != "veth" {
        Some("it is no faster on this kind of virtual device")
    } else if intake.gro_port.is_some() && !has_zero_copy(device) {
        Some("the driver has no zero-copy, and AF_PACKET keeps UDP in super-frames")
    } else {
        None
    }
}

/// An open port, without its queues, which the slices have.
pub struct Port {
    pub info: PortInfo,
    pub device: Option<Device>,
    pub state: Arc<LinkState>,
    pub receives: bool,
    /// Whether it receives from a sender that cannot be back-pressured.
    pub is_wire: bool,
    /// Whether it receives from another process that can be back-pressured.
    pub is_peer: bool,
    _service: Option<Service>,
    _gro_socket: Option<crate::sys::udp::Socket>,
    pub hand_back: Option<Arc<HandBack>>,
    pub software_filter: Option<SoftwareFilter>,
    pub file: Option<Arc<FileStatus>>,
    pub(super) tap: Option<Device>,
    missed_elsewhere: Option<MissedCounter>,
    pub(super) missed_counters: Vec<MissedCounter>,
    /// The NICs whose ring drops count here, each with the number that it had at the start.
    nics: Vec<(Device, u64)>,
    pub(super) classifiers: Vec<Classifier>,
    /// The run takes these over, since two ports may be on one NIC.
    pub turned_off: Vec<TurnedOff>,
    _router_flag: Option<RouterFlag>,
    /// Whether it is a packet socket that wants transit traffic which another run may take.
    watches_transit: bool,
    /// This is dropped after the classifiers, so that the next run finds their hooks free.
    pub(super) reservation: Reservation,
}

impl Port {
    /// Why the port sees none of the transit traffic that it watches, if that is so at present.
    pub fn hidden_by_xdp(&self) -> Option<Error> {
        let device = self.device.as_ref().filter(|_| self.watches_transit)?;
        Reservation::hidden_by_xdp(&self.info.port, device)
    }

    /// How many frames were left to the host, if a BPF program of ours counts them.
    pub fn passed(&self) -> Option<u64> {
        self.classifiers.first()?.passed()
    }

    /// Frames that the NIC, or the TAP on their way to us, has dropped since the port was opened.
    pub fn missed_by_device(&self, netlink: &mut Netlink) -> u64 {
        if let Some(missed) = &self.missed_elsewhere {
            return missed();
        }
        // What the host transmits on a TAP is what we receive.
        if let Some(Device { link, .. }) = &self.tap
            && self.receives
        {
            let now = netlink.link(link.index).unwrap_or_default().statistics;
            return now.transmit_dropped.saturating_sub(link.statistics.transmit_dropped);
        }
        self.nics.iter().map(|(nic, at_start)| nic.missed(netlink).saturating_sub(*at_start)).sum()
    }
}
