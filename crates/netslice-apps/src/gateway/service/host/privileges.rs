//! The privilege checks of `--check`. A real start learns the same by opening the ports.

use crate::gateway::settings::Site;
use netslice::kernel::{Hooks, available_hooks};
use netslice::{Error, Result};
use rustix::thread::{CapabilitySet, capabilities};

impl Site {
    /// Refuses a process that could not open the devices, or could not keep the WAN's clear-text
    /// packets from the host.
    pub fn check_privileges(&self) -> Result<()> {
        let lacks_raw =
            capabilities(None).is_ok_and(|it| !it.effective.contains(CapabilitySet::NET_RAW));
        for port in [&self.lan].into_iter().chain((!self.uses_socket).then_some(&self.wan)) {
            if port.device().is_some() && lacks_raw {
                return Err(
                    Error::new(port, "it cannot be opened").fix("give netslice CAP_NET_RAW")
                );
            }
        }
        if self.wan.device().is_none() || self.uses_socket {
            return Ok(());
        }
        let fix = match available_hooks() {
            Hooks::None => "name the port udp:DEVICE, or give netslice CAP_BPF and CAP_NET_ADMIN",
            Hooks::Xdp if self.wan.is_packet_socket() => {
                "name the port udp:DEVICE or xdp:DEVICE, or use Linux 6.6 or later"
            }
            Hooks::Xdp | Hooks::XdpAndTcx => return Ok(()),
        };
        let cause = "the host would get the tunnels' packets too, and forged ones in the clear";
        Err(Error::new(&self.wan, cause).fix(fix))
    }
}
