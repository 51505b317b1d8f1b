//! Turning off the receive offloads of a NIC that would spoil a port's frames, while it is open.

use super::Device;
use crate::base::error::describe;
use crate::sys::ethtool::{self, Features};
use std::io;

#[derive(Clone, Copy, Debug)]
pub struct ReceiveOffload {
    /// Its name for `ethtool -K`.
    pub name: &'static str,
    /// The kernel's names of the features that make it up.
    features: &'static [&'static str],
    /// What it does to us.
    harm: &'static str,
}

impl ReceiveOffload {
    pub const VLAN_STRIPPING: Self = ReceiveOffload {
        name: "rxvlan",
        features: &["rx-vlan-hw-parse", "rx-vlan-stag-hw-parse"],
        harm: "XDP loses VLAN tags",
    };
    /// The kernel turns it off too, on a device that it forwards from.
    pub const LRO: Self = ReceiveOffload {
        name: "lro",
        features: &["rx-lro"],
        harm: "joined TCP segments cannot be cut as they were",
    };
    pub const GRO: Self = ReceiveOffload {
        name: "gro",
        features: &["rx-gro", "rx-gro-hw"],
        harm: "frames are too long for AF_XDP before Linux 6.6",
    };
}

/// An offload that is off until this is dropped.
#[derive(Debug)]
pub struct TurnedOff {
    device: String,
    offload: ReceiveOffload,
    features: Features,
}

impl TurnedOff {
    /// Returns `None` if the offload is off already.
    pub fn on(device: &Device, offload: ReceiveOffload) -> io::Result<Option<Self>> {
        let device = device.link.name.clone();
        let features = ethtool::active_features(&device, offload.features)?;
        if features.is_empty() {
            return Ok(None);
        }
        let outcome = ethtool::set_features(&device, features, false);
        if outcome.is_err() {
            // The driver may have changed some of them, or remember the wish.
            let _ = ethtool::set_features(&device, features, true);
        }
        outcome.map(|()| Some(TurnedOff { device, offload, features }))
    }

    /// The note names the old value, for putting that back by hand after `kill -9`.
    pub fn note(&self) -> String {
        let ReceiveOffload { name, harm, .. } = self.offload;
        format!("tuned {name} of {} from on to off, without which {harm}", self.device)
    }
}

impl Drop for TurnedOff {
    fn drop(&mut self) {
        let TurnedOff { device, offload, features } = self;
        if let Err(error) = ethtool::set_features(device, *features, true) {
            let name = offload.name;
            let cause = describe(&error);
            log::warn!(
                "{name} of {device} stays off: {cause}; run `ethtool -K {device} {name} on`"
            );
        }
    }
}
