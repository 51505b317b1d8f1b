//! Loss repair, by resending (ARQ) and by forward error correction (FEC).
//!
//! The FEC is layered interleaving (Balakrishnan et al., "Maelstrom", NSDI 2008). A repair is the
//! XOR of a group of packets, and recovers any one of them. Each layer groups packets at another
//! stride, so that the wider layers recover bursts of loss.

mod decoder;
mod encoder;
mod history;
mod plan;
mod store;

pub use decoder::{Decoder, DecoderCounters, PacketSink, Verdict};
pub use encoder::{Code, Encoder};
pub use plan::{PathFacts, Planner, RepairPlan, SharedPlan};

use std::time::Duration;

/// How many sequence numbers each end keeps track of, in one sequence space.
pub const WINDOW: u64 = 1 << 15;
/// No repair covers a packet this far before its last one.
const MAX_REACH: u64 = 2048;
/// The `hold` of a tunnel that has none of its own, while nothing is resent.
pub const USUAL_HOLD: Duration = Duration::from_millis(100);
/// The longest `hold`.
pub const MAX_HOLD: Duration = Duration::from_secs(2);
/// The most layers that a code has.
pub const MAX_LAYERS: usize = 4;

/// The packets that one repair covers: `count` sequence numbers, `stride` apart, ending at `last`.
#[derive(Clone, Copy, PartialEq)]
pub struct RepairGroup {
    pub last: u64,
    pub stride: u8,
    pub count: u8,
}

impl RepairGroup {
    #[inline]
    fn numbers(self) -> impl Iterator<Item = u64> + Clone {
        (0..self.count).map(move |step| self.last - u64::from(step) * u64::from(self.stride))
    }

    fn contains(self, number: u64) -> bool {
        (self.first()..=self.last).contains(&number)
            && (self.last - number).is_multiple_of(self.stride.into())
    }

    fn first(self) -> u64 {
        self.last - u64::from(self.count - 1) * u64::from(self.stride)
    }
}

/// XORs `packets` into `sum`, up to the length of `sum`. Packets are taken four at a time, to save
/// passes over `sum`.
#[inline]
fn xor_into<'a>(sum: &mut [u8], packets: impl Iterator<Item = &'a [u8]>) {
    let add = |sum: &mut [u8], packet: &[u8]| {
        sum.iter_mut().zip(packet).for_each(|(sum, byte)| *sum ^= byte)
    };
    let mut group: [&[u8]; 4] = Default::default();
    let mut count = 0;
    for packet in packets {
        group[count] = packet;
        count = (count + 1) % group.len();
        if count == 0 {
            let common = group.iter().fold(sum.len(), |least, packet| least.min(packet.len()));
            let (head, tail) = sum.split_at_mut(common);
            let [a, b, c, d] = group.map(|it| &it[..common]);
            for at in 0..common {
                head[at] ^= a[at] ^ b[at] ^ c[at] ^ d[at];
            }
            group.iter().for_each(|packet| add(tail, &packet[common..]));
        }
    }
    group[..count].iter().for_each(|packet| add(sum, packet));
}
