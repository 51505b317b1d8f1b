//! The tunnels' status, as `ctl tunnels`, `ctl health`, the metrics and the summary show it.

use netslice::Status;
use serde::Serialize;
use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};

/// A snapshot of one tunnel.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TunnelStatus {
    /// The tunnel's name.
    pub name: String,
    /// `waiting`, `connecting`, `up`, `silent` or `broken`.
    pub state: &'static str,
    /// The name of the cipher.
    pub cipher: String,
    /// Our outer address.
    pub local: Option<IpAddr>,
    /// The peer's outer address and port.
    pub remote: Option<SocketAddr>,
    /// `udp` or `esp`, once the tunnel has SAs.
    pub encapsulation: Option<&'static str>,
    /// The number of outbound SAs in use.
    pub outbound_sas: usize,
    /// The number of inbound SAs in use.
    pub inbound_sas: usize,
    /// How many handshakes have succeeded.
    pub handshakes: u64,
    /// The bytes of ESP payload sent.
    pub sent_bytes: u64,
    /// The bytes of ESP payload received.
    pub received_bytes: u64,
    /// The FEC code in use, such as `8,3`, or `idle`.
    pub fec: Option<String>,
    /// For how long a lost packet is resent, if it is.
    pub resend_seconds: Option<f64>,
    /// The rate that congestion control has limited the tunnel to.
    pub backed_off_bits_per_second: Option<f64>,
    /// The age of the peer's last authentic packet.
    pub heard_seconds_ago: Option<u64>,
    /// What is wrong with the tunnel.
    pub trouble: Option<&'static str>,
    /// A fault of the last ten minutes that the two ends have worked around.
    pub note: Option<&'static str>,
    /// What the two ends have offered, if `trouble` is that they do not agree.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// What only a tunnel of IKE has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ike: Option<IkeStatus>,
}

/// The part of a [`TunnelStatus`] for IKE.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct IkeStatus {
    /// How many IKE SAs have been made.
    pub ike_sas: u64,
    /// The selectors of each child SA that has less than the tunnel's.
    pub narrowed: Vec<String>,
}

impl TunnelStatus {
    pub(super) fn is_up(&self) -> bool {
        self.state == "up"
    }

    fn add_gauges(&self, status: &mut Status) {
        let labels = [("tunnel", self.name.as_str())];
        let help = "1 for a tunnel that is up, and 0 for any other state.";
        status.gauge("tunnel_up", help, &labels, u8::from(self.is_up()).into());
        let help = "1 for the state that a tunnel is in.";
        status.gauge("tunnel_state", help, &[labels[0], ("state", self.state)], 1.0);
        if let Some(seconds) = self.heard_seconds_ago {
            let help = "Seconds since the peer's last authentic packet.";
            status.gauge("tunnel_heard_seconds", help, &labels, seconds as f64);
        }
    }
}

impl Display for TunnelStatus {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {} {}", self.name, self.state, self.cipher)?;
        if let (Some(local), Some(remote)) = (self.local, self.remote) {
            write!(out, " local {local} remote {remote}")?;
        }
        if let Some(encapsulation) = self.encapsulation {
            write!(out, " {encapsulation} sas {}+{}", self.outbound_sas, self.inbound_sas)?;
        }
        write!(out, " handshakes {}", self.handshakes)?;
        if let Some(ike) = &self.ike {
            write!(out, " ike-sas {}", ike.ike_sas)?;
        }
        write!(out, " sent {} received {}", self.sent_bytes, self.received_bytes)?;
        if let Some(code) = &self.fec {
            write!(out, " fec {code}")?;
        }
        if let Some(seconds) = self.resend_seconds {
            write!(out, " resend {:.0}ms", seconds * 1e3)?;
        }
        if let Some(rate) = self.backed_off_bits_per_second {
            write!(out, " backed-off {:.1}Mbit", rate / 1e6)?;
        }
        if let Some(seconds) = self.heard_seconds_ago {
            write!(out, " heard {seconds}s")?;
        }
        self.trouble.iter().chain(&self.note).try_for_each(|text| write!(out, " ({text})"))
    }
}

#[derive(Serialize)]
pub(super) struct TunnelRow {
    #[serde(flatten)]
    pub status: TunnelStatus,
    /// The longest inner packet that needs no fragmentation.
    pub mtu: usize,
    /// The library that does the cipher.
    pub cipher_library: &'static str,
    /// `udp-gso` if packets go to the WAN's port in super-frames, and otherwise `none`.
    pub wan_offload: &'static str,
}

/// The answer to `ctl tunnels`.
#[derive(Serialize)]
pub(super) struct Tunnels {
    pub tunnels: Vec<TunnelRow>,
}

impl Tunnels {
    /// The gateway has failed if no tunnel is up, and is degraded while any has trouble.
    pub fn report(&self, status: &mut Status) {
        let is_any_up = self.tunnels.iter().any(|row| row.status.is_up());
        for TunnelRow { status: tunnel, .. } in &self.tunnels {
            tunnel.add_gauges(status);
            let reason = match tunnel.trouble {
                Some(trouble) => format!("tunnel {} is {}: {trouble}", tunnel.name, tunnel.state),
                None if tunnel.is_up() => continue,
                None => format!("tunnel {} is {}", tunnel.name, tunnel.state),
            };
            if is_any_up { status.degraded(reason) } else { status.failed(reason) }
        }
    }
}

impl Display for Tunnels {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for TunnelRow { status, mtu, cipher_library, wan_offload } in &self.tunnels {
            writeln!(out, "{status} library {cipher_library} offload {wan_offload} mtu {mtu}")?;
            if let Some(detail) = &status.detail {
                writeln!(out, "  {detail}")?;
            }
            for selectors in status.ike.iter().flat_map(|ike| &ike.narrowed) {
                writeln!(out, "  child SA {selectors}")?;
            }
        }
        Ok(())
    }
}

/// The answer to `ctl connections`.
#[derive(Serialize)]
pub(super) struct Connections {
    pub connections: usize,
}

impl Display for Connections {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", self.connections)
    }
}

/// The state of each tunnel when a gateway stopped, for the summary.
#[derive(Default, Serialize)]
pub struct Report {
    pub(super) tunnels: Vec<TunnelReport>,
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tunnels.iter().try_for_each(|tunnel| writeln!(out, "{tunnel}"))
    }
}

/// One tunnel's line in the summary and in the log.
#[derive(Serialize)]
pub(super) struct TunnelReport {
    pub name: String,
    pub state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<&'static str>,
}

impl Display for TunnelReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} is {}", self.name, self.state)?;
        if let Some(trouble) = self.trouble {
            write!(out, ": {trouble}")?;
        }
        Ok(())
    }
}
