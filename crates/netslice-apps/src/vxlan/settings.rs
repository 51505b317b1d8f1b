//! The flags and graph keys of the VXLAN endpoint.

use crate::common::tool::PortList;
use netslice::{Error, PortSpec, Result};
use std::net::IpAddr;

/// The ports of `netslice vxlan`.
#[derive(clap::Args)]
pub struct VxlanPorts {
    /// The port whose frames go through the tunnel
    #[arg(value_name = "LAN")]
    lan: PortSpec,

    /// The port that the tunnel's packets leave by
    #[arg(value_name = "WAN")]
    wan: PortSpec,
}

impl PortList for VxlanPorts {
    fn into_ports(self) -> Vec<PortSpec> {
        vec![self.lan, self.wan]
    }
}

/// The two ends of a tunnel.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct Settings {
    /// The VXLAN network identifier, up to 16,777,215
    #[arg(long, value_name = "ID", value_parser = clap::value_parser!(u32).range(..1 << 24))]
    pub vni: u32,

    /// This end's address. If the host lacks it, the WAN port answers for it
    #[arg(long, value_name = "IP")]
    pub local: IpAddr,

    /// The far end's address
    #[arg(long, value_name = "IP")]
    pub remote: IpAddr,

    /// The router that leads to the far end [default: it is on the WAN's link]
    #[arg(long, value_name = "IP")]
    pub via: Option<IpAddr>,

    /// The UDP port of both ends; Linux uses 8472 unless it is told otherwise
    #[arg(long, value_name = "PORT", default_value = "4789", value_parser = clap::value_parser!(u16).range(1..))]
    pub dst_port: u16,
}

impl Settings {
    pub(super) fn check(&self) -> Result<()> {
        for (key, address) in
            [("local", Some(self.local)), ("remote", Some(self.remote)), ("via", self.via)]
        {
            let Some(address) = address else { continue };
            let refuse = |cause: &str| Error::new(format!("{key} {address}"), cause);
            if address.is_multicast() || address.is_unspecified() {
                return Err(refuse("it is not the address of one host").fix("name one"));
            }
            if address.is_ipv4() != self.local.is_ipv4() {
                return Err(
                    refuse("it is of another family than local").fix("use IPv4 or IPv6 for all")
                );
            }
            if key != "local" && address == self.local {
                return Err(refuse("that is this end's own address"));
            }
        }
        Ok(())
    }
}
