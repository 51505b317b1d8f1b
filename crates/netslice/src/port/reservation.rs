//! Keeps two runs from taking the same traffic of a device.
//!
//! AF_PACKET gives a frame to every socket that wants it, so two bridges would both forward it.
//! Each run therefore announces what it takes, in the names of abstract Unix sockets. It also
//! announces when it takes that by XDP, which comes before every packet socket.

use super::intake::{Claim, Destination, Intake};
use super::{Device, PortSpec};
use crate::sys::abstract_name::{AbstractName, CAP_NET_RAW, bind_unique};
use crate::{Error, ErrorKind, Result};
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

/// How long to wait for a run that is ending to release its traffic.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);
const ALL_PORTS: (u16, u16) = (0, u16::MAX);

/// One kind of traffic. It is written as `KIND/FIRST/LAST/NARROWED`.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Traffic {
    /// `transit`, `expression`, `networks` or the number of a protocol.
    kind: String,
    ports: (u16, u16),
    /// A digest of what narrows it further. Traffic with another digest counts as different.
    narrowed: Option<u64>,
}

impl Traffic {
    fn all_of(intake: &Intake) -> Vec<Traffic> {
        let filter = intake.filter.as_ref().map(|filter| filter.instructions());
        let whole =
            |kind: &str, narrowed| Traffic { kind: kind.into(), ports: ALL_PORTS, narrowed };
        let mut all = Vec::new();
        if !intake.takes_frames() {
            return all;
        }
        if !intake.only_claims {
            all.push(whole("transit", filter.as_ref().map(digest)));
        }
        if let Some(claim) = &intake.claim_filter {
            all.push(whole("expression", Some(digest(claim.instructions()))));
        }
        let claims: Vec<_> = intake.claims.iter().flat_map(Claim::expanded).collect();
        for Claim { protocol, ports, to, from, .. } in &claims {
            let to = match to {
                Destination::Within(networks) => Some(networks.prefixes()),
                Destination::Anywhere | Destination::Host | Destination::AddressOf(_) => None,
            };
            let from = from.as_ref().map(|networks| networks.prefixes());
            let is_narrowed = filter.is_some() || to.is_some() || from.is_some();
            all.push(Traffic {
                kind: protocol.map_or("networks".into(), |number| number.to_string()),
                ports: ports.clone().map_or(ALL_PORTS, |ports| ports.into_inner()),
                narrowed: is_narrowed.then(|| digest((&filter, to, from))),
            });
        }
        all
    }

    fn name(&self) -> String {
        let (first, last) = self.ports;
        let narrowed = self.narrowed.map_or("all".into(), |digest| digest.to_string());
        format!("{}/{first}/{last}/{narrowed}", self.kind)
    }

    fn from_name(name: &str) -> Option<Self> {
        let mut parts = name.split('/');
        Some(Traffic {
            kind: parts.next()?.into(),
            ports: (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?),
            narrowed: parts.next()?.parse().ok(),
        })
    }

    fn overlaps(&self, other: &Traffic) -> bool {
        let (first, last) = self.ports;
        let (other_first, other_last) = other.ports;
        let shares_ports = first <= other_last && other_first <= last;
        let is_told_apart = self.narrowed.zip(other.narrowed).is_some_and(|(a, b)| a != b);
        self.kind == other.kind && shares_ports && !is_told_apart
    }
}

fn xdp_folder(device: &Device) -> String {
    format!("netslice/xdp/{}/", device.link.index)
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The traffic is ours until this is dropped. The monitor accepts the sockets' connections.
#[derive(Debug, Default)]
pub struct Reservation {
    pub sockets: Vec<UnixListener>,
}

impl Reservation {
    pub fn make(spec: &PortSpec, device: &Device, intake: &Intake) -> Result<Self> {
        let folder = format!("netslice/takes/{}/", device.link.index);
        let wanted = Traffic::all_of(intake);
        let started = Instant::now();
        loop {
            match Self::attempt(&folder, &wanted) {
                Ok(reservation) => return Ok(reservation),
                Err(_) if started.elapsed() < RELEASE_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err(process) => {
                    let name = &device.link.name;
                    let cause = format!("process {process} already takes this traffic of {name}");
                    let fix =
                        "stop it, or give each a filter= that the other's traffic does not match";
                    return Err(Error::new(spec, cause).with_kind(ErrorKind::Busy).fix(fix));
                }
            }
        }
    }

    /// Announces that no packet socket sees the transit traffic of `device`, if an XDP port with
    /// `intake` brings that about.
    pub fn announce_xdp(&mut self, device: &Device, intake: &Intake) {
        if intake.takes_frames() && !intake.only_claims && intake.filter.is_none() {
            self.sockets.extend(bind_unique(&format!("{}transit", xdp_folder(device))));
        }
    }

    /// The error for a packet socket that wants the transit traffic of `device`, if another run has
    /// [announced](Self::announce_xdp) that it takes it first.
    pub fn hidden_by_xdp(port: impl Display, device: &Device) -> Option<Error> {
        let names = AbstractName::list(&xdp_folder(device));
        let process = names.iter().find_map(|name| name.privileged_holder(CAP_NET_RAW))?;
        let name = &device.link.name;
        let cause = format!(
            "process {process} takes the transit traffic of {name} by XDP, so only the host's is seen here"
        );
        let fix = format!("give that process packet:{name}, or run both as one graph");
        Some(Error::new(port, cause).with_kind(ErrorKind::Busy).fix(fix))
    }

    /// Binds before it checks, so that at least one of two runs that start together sees the other.
    /// The error is the ID of the other process.
    fn attempt(folder: &str, wanted: &[Traffic]) -> Result<Self, i32> {
        if wanted.is_empty() {
            return Ok(Reservation::default());
        }
        let bind = |traffic: &Traffic| bind_unique(&format!("{folder}{}", traffic.name())).ok();
        let sockets: Vec<_> = wanted.iter().filter_map(bind).collect();
        for other in AbstractName::list(folder) {
            let Some(taken) = other.subject(folder).and_then(Traffic::from_name) else { continue };
            if !sockets.iter().any(|own| other.is_of(own))
                && wanted.iter().any(|traffic| traffic.overlaps(&taken))
                && let Some(process) = other.privileged_holder(CAP_NET_RAW)
            {
                return Err(process);
            }
        }
        Ok(Reservation { sockets })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collide(a: &Intake, b: &Intake) -> bool {
        let published = |traffic: &Traffic| Traffic::from_name(&traffic.name()).unwrap();
        let others: Vec<_> = Traffic::all_of(b).iter().map(published).collect();
        Traffic::all_of(a).iter().any(|ours| others.iter().any(|other| ours.overlaps(other)))
    }

    #[test]
    fn only_takers_of_the_same_traffic_collide() {
        let udp = |ports| Intake::only_claims().claim(Claim::udp(ports));
        let udp_to = |address: &str| {
            Intake::only_claims().claim(Claim::udp(9..=9).to(&[address.parse().unwrap()]))
        };
        assert!(collide(&Intake::transit(), &Intake::transit()));
        assert!(!collide(&Intake::transit(), &Intake::copies()));
        assert!(!collide(&Intake::transit(), &udp(9..=9)));
        assert!(collide(&udp(5..=9), &udp(9..=20)));
        assert!(!collide(&udp(5..=8), &udp(9..=20)));
        assert!(collide(&udp(9..=9), &udp_to("198.18.0.1")));
        assert!(!collide(&udp_to("198.18.0.2"), &udp_to("198.18.0.1")));
    }
}
