//! From the name of a port to its open queues, by the best path that is allowed.

use super::classifier::Classifier;
use super::intake::Scope;
use super::spec::Kind;
use super::{Backend, Device, Host, Intake, LinkState, PortInfo, PortSpec, Queue, Seat};
use super::{null::Null, packet::Packet, xdp::Xdp};
use crate::frame::PoolSize;
use crate::sys::netlink::Netlink;
use crate::{Needs, Result};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A port whose back end is chosen, but whose queues are not open yet.
pub struct Candidate {
    spec: PortSpec,
    device: Option<Device>,
    intake: Intake,
    backend: Box<dyn Backend>,
    /// For a bare name that got AF_XDP: what to use should its sockets fail.
    fallback: Option<Box<dyn Backend>>,
    notes: Vec<String>,
}

impl Candidate {
    /// `among_devices` says whether any port of the run is a device.
    pub fn choose(
        spec: &PortSpec,
        device: Option<Device>,
        (needs, intake): (&Needs, &Intake),
        among_devices: bool,
        host: &Host,
    ) -> Result<Self> {
        let (mut notes, mut fallback) = (Vec::new(), None);
        let packet = |device| Box::new(Packet::new(spec, device, intake)) as Box<dyn Backend>;
        let backend = match (&device, spec.kind) {
            (None, _) => Box::new(Null::new(spec, intake, among_devices)?),
            (Some(device), Kind::Packet) => packet(device),
            (Some(device), Kind::Xdp) => Box::new(Xdp::attach(spec, device, intake, host)?),
            (Some(device), _) => {
                let xdp = match reason_against_xdp(device, needs, intake) {
                    Some(reason) => Err(reason.to_owned()),
                    None => Xdp::attach(spec, device, intake, host).map_err(|no| no.explanation()),
                };
                match xdp {
                    Ok(xdp) => {
                        fallback = Some(packet(device));
                        Box::new(xdp)
                    }
                    Err(reason) => {
                        notes.push(passed_over(&reason));
                        packet(device)
                    }
                }
            }
        };
        Ok(Candidate {
            spec: spec.clone(),
            device,
            intake: intake.clone(),
            backend,
            fallback,
            notes,
        })
    }

    pub fn buffers(&self, slice: usize, slices: usize) -> PoolSize {
        self.backend.buffers(slice, slices)
    }

    /// Returns the port, and its queues for each slice.
    #[expect(clippy::type_complexity)]
    pub fn open(
        mut self,
        seats: &mut [Seat<'_>],
        host: &Host,
    ) -> Result<(Port, Vec<Vec<Box<dyn Queue>>>)> {
        let opened = match (self.backend.open(seats, host), self.fallback) {
            (Err(error), Some(fallback)) => {
                self.notes.push(passed_over(&error.explanation()));
                fallback.open(seats, host)?
            }
            (opened, _) => opened?,
        };
        self.notes.extend(opened.notes);
        let state = LinkState::unlimited();
        if let Some(Device { link, .. }) = &self.device {
            state.follow(link);
            self.notes.extend(host.note().filter(|_| self.intake.scope == Scope::Transit));
            if !link.up {
                self.notes.push(format!("the link is down; run `ip link set {} up`", link.name));
            } else if !link.running {
                self.notes.push("waiting for carrier".into());
            }
        }
        let link = self.device.as_ref().map(|device| &device.link);
        let info = PortInfo {
            port: self.spec.to_string(),
            backend: opened.backend.into(),
            mode: opened.mode.into(),
            queues: opened.queue_count,
            notes: self.notes,
            claims: self.intake.claims.iter().map(ToString::to_string).collect(),
            mac: link.map(|link| link.mac),
            addresses: link.map(|link| host.addresses_of(link.index)).unwrap_or_default(),
        };
        let classifier = Mutex::new(opened.classifier);
        let (device, receives) = (self.device, self.intake.receives());
        Ok((Port { info, device, state: Arc::new(state), receives, classifier }, opened.queues))
    }
}

fn passed_over(reason: &str) -> String {
    format!("AF_XDP passed over: {reason}")
}

fn reason_against_xdp(device: &Device, needs: &Needs, intake: &Intake) -> Option<&'static str> {
    if intake.scope == Scope::Copies {
        Some("it would take frames away from the host")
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
#[derive(Debug)]
pub struct Port {
    pub info: PortInfo,
    pub device: Option<Device>,
    pub state: Arc<LinkState>,
    pub receives: bool,
    classifier: Mutex<Option<Classifier>>,
}

impl Port {
    pub(super) fn classifier(&self) -> MutexGuard<'_, Option<Classifier>> {
        self.classifier.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Frames that went on to the host, where a program of ours counts them.
    pub fn passed(&self) -> Option<u64> {
        self.classifier().as_ref()?.passed()
    }

    /// Frames that the NIC itself has dropped since the port was opened.
    pub fn missed_by_device(&self, netlink: &mut Netlink) -> u64 {
        let before = self.device.as_ref().filter(|_| self.receives).map(|device| &device.link);
        let now = before.and_then(|before| netlink.link(before.index).ok());
        now.zip(before).map_or(0, |(now, before)| now.missed.saturating_sub(before.missed))
    }
}
