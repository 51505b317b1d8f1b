//! A wire between two ports.

mod settings;

use crate::common::tool::{Tool, TwoPorts};
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Needs, Offloads, Result, Stage};

/// Sends what arrives on one port out of the other, in whatever offload state it came.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bridge {
    swaps_macs: bool,
}

impl Bridge {
    /// A bridge that leaves frames as they are.
    pub fn new() -> Self {
        Self::default()
    }

    /// Exchanges each frame's source and destination MAC, as testers expect of a loop.
    #[must_use]
    pub fn swap_macs(self, swaps_macs: bool) -> Self {
        Bridge { swaps_macs }
    }
}

impl Stage for Bridge {
    fn needs(&self) -> Needs {
        Needs::new().offloads(Offloads::SuperFrames).inputs(1..=2).outputs(1..=2)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if self.swaps_macs {
            for ethernet in batch.iter_mut().filter_map(|frame| Ethernet::view_mut(frame)) {
                ethernet.swap_addresses();
            }
        }
        cx.send_all(cx.opposite(), batch);
    }
}

impl Tool for Bridge {
    const NAME: &str = "bridge";
    const ABOUT: &str = "Forward frames between two ports";
    type Ports = TwoPorts;
    type Settings = settings::Settings;

    fn from_settings(settings: Self::Settings) -> Result<Self> {
        Ok(Bridge::new().swap_macs(settings.swap_macs))
    }
}
