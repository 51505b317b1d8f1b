//! From the name of a port to its open queues, by the best path that is allowed.

use super::classifier::{Classifier, Filter};
use super::intake::Scope;
use super::pcap::{FileStatus, Reading, Writing};
use super::peer::{Channel, Hub, Memif, Pipe, Service};
use super::reservation::Reservation;
use super::router_flag::RouterFlag;
use super::source::Threaded;
use super::spec::Kind;
use super::{
    Backend, Device, Gauge, Host, Intake, LinkState, PortInfo, PortSpec, Queue, Screen, Seat,
};
use super::{null::Null, packet::Packet, tap::TapDevice, xdp::Xdp};
use crate::frame::PoolSize;
use crate::sys::netlink::Netlink;
use crate::{Error, Needs, Result};
use netslice_wire::Mac;
use std::net::IpAddr;
use std::sync::Arc;

const NO_STAMPS: &str = "this kernel does not let an XDP program stamp packets";

/// All the ports of a run, since some are opened differently in each other's company.
pub struct Company<'run> {
    pub specs: &'run [PortSpec],
    pub devices: &'run [Option<Device>],
    pub needs: &'run Needs,
    pub host: &'run Host,
}

impl Company<'_> {
    fn has_devices(&self) -> bool {
        self.specs.iter().any(PortSpec::is_in_kernel)
    }

    fn is_live(&self) -> bool {
        self.specs.iter().any(PortSpec::is_live)
    }

    /// The other port on the device of port `index`: its wire side, or its host side.
    fn twin(&self, index: usize) -> Option<usize> {
        let device = |port: usize| Some(self.devices[port].as_ref()?.link.index);
        (0..self.specs.len()).find(|&other| {
            other != index && device(other).is_some() && device(other) == device(index)
        })
    }

    /// The stage's wishes with the port's own options.
    fn intake(&self, index: usize) -> Result<Intake> {
        let device = |port: usize| Some(self.devices.get(port)?.as_ref()?.link.index as usize);
        let spec = &self.specs[index];
        let mut intake = self.needs.intake_of(index).clone().renumbered(device);
        let refuse = |cause: &str, fix: &str| Err(Error::new(spec, cause).fix(fix));
        match (spec.kind, self.twin(index)) {
            (Kind::Host, None) => {
                return refuse(
                    "its device is not one of the ports",
                    "name that too, as the wire's side",
                );
            }
            (_, Some(_)) if intake.scope == Scope::Transit => intake.scope = Scope::Everything,
            (_, Some(_)) => {
                return refuse(
                    "this tool does not stand between a wire and its host",
                    "leave out host:",
                );
            }
            (Kind::Xdp, _) if intake.scope == Scope::Copies => {
                intake.scope = Scope::Transit;
                intake.outgoing = false;
            }
            _ => {}
        }
        if spec.claim.is_some() && !matches!(intake.scope, Scope::Transit | Scope::Everything) {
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
        if let Some(device) = &self.devices[index] {
            device.suits(spec, &intake)?;
            intake.outgoing &= !device.is_loopback();
            let compile = |text: &Option<String>| {
                text.as_deref().map(|text| Filter::new(text)?.without_loops()).transpose()
            };
            (intake.filter, intake.claim_filter) = (compile(&spec.filter)?, compile(&spec.claim)?);
        }
        Ok(intake)
    }
}

/// A port whose back end is chosen, but whose queues are not open yet.
pub struct Candidate {
    spec: PortSpec,
    device: Option<Device>,
    intake: Intake,
    backend: Box<dyn Backend>,
    /// For a bare name that got AF_XDP: what to use should its sockets fail.
    fallback: Option<Box<dyn Backend>>,
    reservation: Reservation,
    notes: Vec<String>,
}

impl Candidate {
    pub fn choose(index: usize, company: &Company<'_>) -> Result<Self> {
        let Company { needs, host, .. } = company;
        let spec = &company.specs[index];
        let intake = company.intake(index)?;
        let mut device = company.devices[index].clone();
        let mut notes = Vec::new();
        let mut fallback = None;
        let receives = intake.receives();
        let holds = needs.held.frames() > 0;
        let packet = |device: &Device| Packet {
            spec: spec.clone(),
            device: device.clone(),
            intake: intake.clone(),
            unhurried: needs.unhurried,
            may_block_ring: super::packet::may_block_ring(device),
        };
        let reservation = match &device {
            Some(device) if spec.kind != Kind::Host => Reservation::make(spec, device, &intake)?,
            _ => Reservation::default(),
        };
        let backend: Box<dyn Backend> = match (spec.kind, &device) {
            (Kind::Pcap, _) if spec.file.write => {
                Box::new(Writing::check(spec, company.is_live())?)
            }
            (Kind::Pcap, _) => {
                let mtus = company.devices.iter().flatten().map(|device| device.link.mtu as usize);
                let mtu = mtus.min().unwrap_or(if company.has_devices() {
                    1500
                } else {
                    LinkState::NO_LIMIT
                });
                Box::new(Reading::open(spec, (intake.scope != Scope::Copies).then_some(mtu))?)
            }
            (Kind::Tap | Kind::Host, wire) => {
                let tap = TapDevice::create(spec, &intake, wire.as_ref())?;
                if spec.namespace.is_none() {
                    device.get_or_insert_with(|| tap.device.clone());
                }
                Box::new(tap)
            }
            (Kind::Pipe, _) => Box::new(Pipe { spec: spec.clone(), receives, holds }),
            (Kind::Memif, _) => Box::new(Memif { spec: spec.clone(), receives }),
            (Kind::Channel, _) => Box::new(Channel { spec: spec.clone(), receives, holds }),
            (Kind::Share, _) => {
                let shares = |port: &&PortSpec| port.hub().is_some_and(|hub| hub.name == spec.name);
                let patient = company.specs.iter().find(shares).is_some_and(|port| !port.is_live());
                Box::new(Hub { spec: spec.clone(), patient, holds })
            }
            (_, None) => match &spec.source {
                Some(body) => Box::new(Threaded(spec.clone(), Arc::clone(body))),
                // Stale bytes stay within a pipe's peer, which sees the whole pool anyway.
                None => Box::new(Null::new(
                    spec,
                    &intake,
                    company.specs.iter().any(|port| port.is_live() && port.kind != Kind::Pipe),
                )?),
            },
            (Kind::Packet, Some(device)) => Box::new(packet(device)),
            (Kind::Xdp, Some(device)) => {
                if needs.intake_of(index).scope == Scope::Copies {
                    notes.push("AF_XDP sees only what arrives and is not for the host".into());
                }
                Box::new(Xdp::attach(packet(device), needs.timestamps, host)?)
            }
            (_, Some(device)) => {
                let xdp = match reason_against_xdp(device, needs, &intake) {
                    Some(reason) => Err(reason.to_owned()),
                    None => Xdp::attach(packet(device), needs.timestamps, host)
                        .map_err(|no| no.explanation()),
                };
                // On a virtual device the little that AF_XDP gains is not worth coarser times.
                let precise = |xdp: &Xdp| xdp.stamps() || !needs.timestamps || !device.is_virtual();
                let xdp = xdp.and_then(|xdp| Some(xdp).filter(precise).ok_or(NO_STAMPS.into()));
                match xdp {
                    Ok(xdp) => {
                        fallback = Some(Box::new(packet(device)) as Box<dyn Backend>);
                        Box::new(xdp)
                    }
                    Err(reason) => {
                        notes.push(passed_over(&reason));
                        Box::new(packet(device))
                    }
                }
            }
        };
        let mut spec = spec.clone();
        spec.addresses.clone_from(&intake.addresses);
        Ok(Candidate { spec, device, intake, backend, fallback, reservation, notes })
    }

    pub fn buffers(&self, slice: usize, slices: usize) -> PoolSize {
        self.backend.buffers(slice, slices)
    }

    pub fn longest_frame(&self) -> usize {
        self.backend.longest_frame()
    }

    fn screen(&self) -> Result<Option<Screen>> {
        let Candidate { spec, device, intake, .. } = self;
        let filter = spec
            .filter
            .as_deref()
            .filter(|_| matches!(spec.kind, Kind::Null | Kind::Tap | Kind::Pipe | Kind::Memif));
        let filter = filter.map(Filter::new).transpose()?;
        let mut mac = device.as_ref().map(|device| device.link.mac).unwrap_or_default();
        if device.is_none() {
            mac = mac_of(spec).unwrap_or_default();
        } else if spec.kind == Kind::Tap {
            // The device's own address is the host's end of the link.
            mac.0[5] ^= 1;
        }
        let screen = Screen {
            filter,
            addresses: spec.addresses.clone(),
            mac,
            is_router: intake.is_router,
            shows_questions: intake.scope == Scope::Copies,
        };
        Ok(Some(screen).filter(|screen| screen.filter.is_some() || !screen.addresses.is_empty()))
    }

    /// Returns the port, and its queues for each slice.
    #[expect(clippy::type_complexity)]
    pub fn open(
        mut self,
        seats: &mut [Seat<'_>],
        host: &Host,
    ) -> Result<(Port, Vec<Vec<Box<dyn Queue>>>)> {
        let screen = self.screen()?;
        let opened = match (self.backend.open(seats, host), self.fallback) {
            (Err(error), Some(fallback)) => {
                self.notes.push(passed_over(&error.explanation()));
                fallback.open(seats, host)?
            }
            (opened, _) => opened?,
        };
        self.notes.extend(opened.notes);
        let state = opened.state.unwrap_or_else(|| Arc::new(LinkState::unlimited()));
        let mut router_flag = None;
        if let Some(Device { link, .. }) = &self.device {
            state.follow(link);
            if self.intake.is_router && opened.tap.is_none() {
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
        let link = self.device.as_ref().map(|device| &device.link);
        let claims =
            self.intake.claims.iter().map(ToString::to_string).chain(self.spec.claim.clone());
        let claims = claims
            .chain(self.spec.addresses.iter().map(|own| format!("neighbour requests for {own}")));
        let receives = self.intake.receives() && !self.spec.file.write && !self.spec.peer.inner;
        let is_wire = receives
            && (self.device.is_some() || matches!(self.spec.kind, Kind::Memif | Kind::Tap));
        let info = PortInfo {
            port: self.spec.to_string(),
            backend: opened.backend.into(),
            mode: opened.mode.into(),
            queues: opened.queue_count,
            time_source: receives.then(|| opened.time_source.into()),
            notes: self.notes,
            claims: claims.filter(|_| link.is_some()).collect(),
            mac: link.map(|link| link.mac).or_else(|| mac_of(&self.spec)),
            device: link
                .map(|link| link.index)
                .filter(|_| !matches!(self.spec.kind, Kind::Tap | Kind::Host)),
            exclusive: link.is_none()
                || opened.tap.is_some()
                || opened.classifiers.iter().any(|one| one.passed().is_some()),
            offloads: opened
                .queues
                .iter()
                .flatten()
                .map(|it| it.offloads())
                .min()
                .unwrap_or_default(),
            addresses: link.map(|link| host.addresses_of(link.index)).unwrap_or_default(),
        };
        let port = Port {
            info,
            device: self.device,
            state,
            receives,
            is_wire,
            is_peer: receives && matches!(self.spec.kind, Kind::Pipe | Kind::Channel),
            _service: opened.service,
            screen,
            file: opened.file,
            tap: opened.tap,
            missed_elsewhere: opened.missed_elsewhere,
            gauges: opened.gauges,
            classifiers: opened.classifiers,
            _router_flag: router_flag,
            reservation: self.reservation,
        };
        Ok((port, opened.queues))
    }
}

/// For a port without a device: the address of `mac=`, or if it answers for `addr=`, one made of that.
fn mac_of(spec: &PortSpec) -> Option<Mac> {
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

fn reason_against_xdp(device: &Device, needs: &Needs, intake: &Intake) -> Option<&'static str> {
    if intake.scope == Scope::Copies {
        Some("it would take frames away from the host")
    } else if !intake.claims.is_empty() && crate::sys::kernel_version() < (6, 6) {
        // Without TCX, the host would get what AF_PACKET claims too, and answer it.
        None
    } else if device.is_virtual() && !needs.small_packets {
        Some(
            "on a virtual device AF_PACKET keeps TCP in super-frames, which is several times \
             faster; name the port xdp:DEVICE for the highest rate of small packets",
        )
    } else if device.is_virtual() && device.driver != "veth" {
        Some("it is no faster on this kind of virtual device")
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
    /// Whether frames come from it that will not wait.
    pub is_wire: bool,
    /// Whether frames come from another process that can wait.
    pub is_peer: bool,
    _service: Option<Service>,
    pub screen: Option<Screen>,
    pub file: Option<Arc<FileStatus>>,
    pub(super) tap: Option<Device>,
    missed_elsewhere: Option<Gauge>,
    pub(super) gauges: Vec<Gauge>,
    pub(super) classifiers: Vec<Classifier>,
    _router_flag: Option<RouterFlag>,
    /// After the classifiers, so that the next run finds their hooks free.
    pub(super) reservation: Reservation,
}

impl Port {
    /// Frames that went their usual way, where a program of ours counts them.
    pub fn passed(&self) -> Option<u64> {
        self.classifiers.first()?.passed()
    }

    /// Frames that the NIC, or the TAP on their way to us, has dropped since the port was opened.
    pub fn missed_by_device(&self, netlink: &mut Netlink) -> u64 {
        let Some(before) = self.tap.as_ref().or(self.device.as_ref()).filter(|_| self.receives)
        else {
            return self.missed_elsewhere.as_ref().map_or(0, |gauge| gauge());
        };
        let (before, now) = (
            before.link.statistics,
            netlink.link(before.link.index).unwrap_or_default().statistics,
        );
        match self.tap {
            Some(_) => now.transmit_dropped.saturating_sub(before.transmit_dropped),
            None => now.missed.saturating_sub(before.missed),
        }
    }
}
