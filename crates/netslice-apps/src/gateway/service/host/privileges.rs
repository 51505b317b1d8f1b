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
        for port in [&self.lan, &self.wan] {
            if port.device().is_some() && lacks_raw {
                return Err(
                    Error::new(port, "it cannot be opened").fix("give netslice CAP_NET_RAW")
                );
            }
        }
        if self.wan.device().is_none() {
            return Ok(());
        }
        let is_af_packet = self.wan.to_string().trim_start().to_lowercase().starts_with("packet:");
        let fix = match available_hooks() {
            Hooks::None => "give netslice CAP_BPF and CAP_NET_ADMIN",
            Hooks::Xdp if is_af_packet => "name the port xdp:DEVICE, or use Linux 6.6 or later",
            Hooks::Xdp | Hooks::XdpAndTcx => return Ok(()),
        };
        let cause = "the host would get the tunnels' packets too, and forged ones in the clear";
        Err(Error::new(&self.wan, cause).fix(fix))
    }
}
