//! Chooses the ports that a site file leaves open: the kind of WAN, and the host's own TAP.

use super::ROUTE_PROTOCOL;
use crate::gateway::settings::Site;
use crate::gateway::{SOURCE_PORTS, ike};
use netslice::kernel::{Editor, Hooks, OwnDatagrams, available_hooks};
use netslice::{PortSpec, Result};

const HOST_TAP_PREFIX: &str = "gw-";
/// `IFNAMSIZ`, without the terminator.
const LONGEST_NAME: usize = 15;

/// The end of a long name is kept, since that is where the names of two NICs differ.
fn host_tap_name(lan: &str) -> String {
    let room = LONGEST_NAME - HOST_TAP_PREFIX.len();
    let end = (lan.len().saturating_sub(room)..).find_map(|start| lan.get(start..));
    format!("{HOST_TAP_PREFIX}{}", end.unwrap_or_default())
}

/// Why only a UDP socket can serve on the device `wan`, if that is so.
fn reason_for_socket(wan: &str) -> Result<Option<&'static str>> {
    // Opening the port reports a device that does not exist.
    let Ok(index) = Editor::open(ROUTE_PROTOCOL)?.device(wan) else { return Ok(None) };
    let is_ethernet =
        netslice::kernel::devices()?.iter().any(|it| it.index == index && it.is_ethernet);
    Ok(if !is_ethernet {
        Some("the device does not carry Ethernet frames")
    } else if available_hooks() == Hooks::None {
        Some("netslice lacks CAP_BPF")
    } else {
        None
    })
}

impl Site {
    /// Settles what depends on the host, and logs each choice.
    pub fn choose_ports(&mut self) -> Result<()> {
        if self.wan.is_bare_name()
            && let Some(reason) = reason_for_socket(&self.wan.to_string())?
        {
            self.use_socket()?;
            log::info!("{}: using a UDP socket, since {reason}", self.wan);
        }
        if let Some(lan) = self.lan.device() {
            match std::fs::File::options().read(true).write(true).open("/dev/net/tun") {
                Ok(_) => self.host_tap = Some(host_tap_name(lan)),
                Err(error) => log::warn!(
                    "this host itself cannot use the tunnels, since /dev/net/tun is closed: {error}"
                ),
            }
        }
        Ok(())
    }

    /// The WAN's port, as the graph opens it.
    pub fn wan_port(&self) -> Result<PortSpec> {
        if !self.uses_socket {
            return Ok(self.wan.clone());
        }
        let port = match self.wan.is_udp_socket() {
            true => self.wan.clone(),
            false => format!("udp:{}", self.wan).parse()?,
        };
        let mut port = port.with("port", self.listen_port)?.with("more-ports", SOURCE_PORTS - 1)?;
        if let Some(ike_port) = self.ike_port() {
            port = port.with("second-port", ike_port)?;
        }
        match self.own_datagrams() {
            Some(own) => port.with("mark", own.mark),
            None => Ok(port),
        }
    }

    /// The port that a WAN which is a socket binds for IKE, if any tunnel needs that.
    pub(super) fn ike_port(&self) -> Option<u16> {
        self.has_ike().then_some(ike::PORT)
    }

    /// The port of the host's own TAP, if there is one.
    pub fn host_port(&self) -> Result<Option<PortSpec>> {
        self.host_tap.as_ref().map(|name| format!("tap:{name}").parse()).transpose()
    }

    /// What the WAN's socket sends, if our own routes and firewall rules have to let that pass.
    pub(super) fn own_datagrams(&self) -> Option<OwnDatagrams> {
        let ports = self.listen_port..=self.listen_port.saturating_add(SOURCE_PORTS - 1);
        let ports = self.ike_port().map(|port| port..=port).into_iter().chain([ports]).collect();
        let own = OwnDatagrams { mark: ROUTE_PROTOCOL.into(), ports };
        (self.uses_socket && self.involves_kernel()).then_some(own)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_name_keeps_its_end() {
        assert_eq!(super::host_tap_name("eth1"), "gw-eth1");
        assert_eq!(super::host_tap_name("enx0011223344ab"), "gw-0011223344ab");
    }
}
