//! A wire between two ports.

use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Needs, Offloads, Stage};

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
            let headers = batch.iter_mut().filter_map(|frame| Ethernet::view_mut(frame));
            headers.for_each(Ethernet::swap_addresses);
        }
        cx.send_all(cx.opposite(), batch);
    }
}
