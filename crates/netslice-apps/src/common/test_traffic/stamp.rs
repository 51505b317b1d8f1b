//! What the generator writes at the start of a UDP payload for the sink: 14 bytes, which is what
//! a 64-byte frame with a VLAN tag has room for. `docs/traffic.md` gives the layout.

use netslice::Time;
use netslice::port::Intake;
use netslice::wire::header::{Tcp, Udp};
use netslice::wire::protocol;
use std::ops::RangeInclusive;

/// Names this layout. Another layout needs another number.
const MAGIC: u16 = 0x9e51;
/// Time counts in steps of 16 ns, so that 32 bits span more than a minute.
const TICK_SHIFT: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The run in the top byte, so that a restarted generator is not taken for duplicates, and
    /// the flow in the rest.
    pub stream: u32,
    pub sequence: u32,
    pub ticks: u32,
}

impl Stamp {
    pub const LEN: usize = 14;
    /// In TCP two zeros follow, by which a port tells it from other data.
    pub const LEN_IN_TCP: usize = Self::LEN + 2;
    /// The offset of the sequence number.
    pub const SEQUENCE: usize = 6;
    pub const MAX_FLOWS: u32 = 1 << 24;

    #[inline]
    pub fn new(run: u8, flow: u32, sequence: u32, sent: Time) -> Self {
        Stamp { stream: u32::from(run) << 24 | flow, sequence, ticks: ticks(sent) }
    }

    #[inline]
    pub fn run(self) -> u8 {
        (self.stream >> 24) as u8
    }

    #[inline]
    pub fn flow(self) -> u32 {
        self.stream % Self::MAX_FLOWS
    }

    #[inline]
    pub fn read(payload: &[u8]) -> Option<Self> {
        let (magic, words) = payload.first_chunk::<{ Self::LEN }>()?.split_first_chunk()?;
        let [stream, sequence, ticks] = *words.as_chunks().0 else { return None };
        let [stream, sequence, ticks] = [stream, sequence, ticks].map(u32::from_be_bytes);
        (u16::from_be_bytes(*magic) == MAGIC).then_some(Stamp { stream, sequence, ticks })
    }

    #[inline]
    pub fn write(self, out: &mut [u8; Self::LEN]) {
        out[..2].copy_from_slice(&MAGIC.to_be_bytes());
        out[2..6].copy_from_slice(&self.stream.to_be_bytes());
        out[6..10].copy_from_slice(&self.sequence.to_be_bytes());
        out[10..].copy_from_slice(&self.ticks.to_be_bytes());
    }

    /// Has `intake` take stamped datagrams that are to `ports` and not for the host.
    pub fn take_in_transit(intake: Intake, ports: RangeInclusive<u16>) -> Intake {
        const PORT_AT: u16 = 2;
        const LENGTH_AT: u16 = 4;
        let port = (PORT_AT, ports);
        let magic = (Udp::LEN as u16, MAGIC..=MAGIC);
        let end = (Udp::LEN + Self::LEN) as u16;
        // The magic number alone would match one in 65,536 encrypted datagrams. So either the
        // datagram ends with the stamp, or zeros follow.
        intake
            .transit_with(protocol::UDP, &[port.clone(), (LENGTH_AT, end..=end + 1), magic.clone()])
            .transit_with(
                protocol::UDP,
                &[port, (LENGTH_AT, end + 2..=u16::MAX), magic, (end, 0..=0)],
            )
    }

    /// Has `intake` take stamped TCP segments that are not for the host. They have no options.
    pub fn take_tcp_in_transit(intake: Intake) -> Intake {
        let no_options = (12, 0x5000..=0x5fff);
        let magic = (Tcp::LEN as u16, MAGIC..=MAGIC);
        let zeros = ((Tcp::LEN + Self::LEN) as u16, 0..=0);
        intake.transit_with(protocol::TCP, &[no_options, magic, zeros])
    }

    /// What the written stamp adds to the UDP checksum, before folding.
    #[inline]
    pub fn sum(self) -> u64 {
        u64::from(MAGIC) + u64::from(self.stream) + u64::from(self.sequence) + u64::from(self.ticks)
    }

    /// Nanoseconds from sending until `arrival`; negative if the clocks disagree.
    #[inline]
    pub fn age(self, arrival: Time) -> i64 {
        i64::from(ticks(arrival).wrapping_sub(self.ticks) as i32) << TICK_SHIFT
    }
}

#[inline]
fn ticks(time: Time) -> u32 {
    (time.as_nanos() >> TICK_SHIFT) as u32
}
