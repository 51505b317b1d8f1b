//! The messages between the slices and the control plane, and those that gateways exchange in ESP
//! dummy packets.

use super::Path;
use super::handshake::Message;
use super::ike::Endpoints;
use netslice::Time;

/// The payload of a NAT keepalive (RFC 3948 §2.3).
pub const NAT_KEEPALIVE: u8 = 0xff;

/// What a slice tells the control plane. The first field is the tunnel's mark.
#[expect(clippy::large_enum_variant, reason = "slices do not allocate")]
pub enum Event {
    /// A handshake message has passed the tunnel's authenticator.
    Handshake(u32, Path, Message),
    /// An authentic packet came in this session for the first time, or by a new path.
    AuthenticPacket { tunnel: u32, spi: u32, path: Option<Path> },
    /// An authentic initiation came by this path with this timestamp, which is too low.
    StaleStamp(u32, Path, u64),
    /// An SA has passed its soft byte limit.
    SoftLimit(u32),
    /// There is work that belongs to no one tunnel, such as IKE messages.
    Wake,
}

impl Event {
    /// The mark of the event's tunnel.
    pub fn tunnel(&self) -> Option<u32> {
        match *self {
            Event::Handshake(tunnel, ..)
            | Event::AuthenticPacket { tunnel, .. }
            | Event::StaleStamp(tunnel, ..)
            | Event::SoftLimit(tunnel) => Some(tunnel),
            Event::Wake => None,
        }
    }

    /// The quota that the event counts against. Handshakes have their own, which data packets
    /// cannot use up.
    pub fn class(&self) -> usize {
        usize::from(matches!(self, Event::Handshake(..)))
    }
}

/// What the control plane asks a slice to send.
pub enum Outgoing {
    /// A UDP payload outside ESP: a handshake message or a NAT keepalive.
    Datagram(Path, Vec<u8>),
    /// The UDP payload for an IKE message.
    Ike(Endpoints, Vec<u8>),
    /// A dummy packet in the tunnel with this mark.
    Notification(u32, Notification),
    /// A bare header for `fec` and `dedup` in the tunnel with this mark, from which an older peer
    /// sees that the versions differ.
    HeaderVersion(u32),
}

/// The inputs and outputs of one [`Control::poll`](super::Control::poll).
pub struct PollContext<'control> {
    pub now: Time,
    /// The UDP port that the gateway listens on.
    pub port: u16,
    /// How many slices send, each of which gets its own SA.
    pub slices: usize,
    pub new_spi: &'control mut dyn FnMut() -> u32,
    /// The messages to send afterwards.
    pub outgoing: Vec<Outgoing>,
    /// Whether the slices need a new view.
    pub changed: bool,
}

/// The payload of an ESP dummy packet, for dead peer detection, PMTUD and resynchronisation.
#[derive(Clone, Copy, Default)]
pub struct Notification {
    pub flags: u8,
    /// The longest outer fragment that has arrived from the addressee, or zero.
    pub mtu: u16,
    /// With [`STALE_SEQUENCE`](Self::STALE_SEQUENCE), the highest sequence number that has arrived
    /// from the addressee.
    pub received: u64,
}

impl Notification {
    /// The sender wants a reply.
    pub const ACK_REQUEST: u8 = 1;
    /// The packet is a PMTU probe, padded to the tunnel's MTU.
    pub const PROBE: u8 = 2;
    /// A probe has arrived.
    pub const PROBE_ACK: u8 = 4;
    /// The addressee is sending sequence numbers that it has used before.
    pub const STALE_SEQUENCE: u8 = 8;

    /// Ends a notification with that flag, since other implementations may fill dummy packets with
    /// anything.
    pub const STALE_MAGIC: &[u8; 8] = b"netslice";
    const LONGEST: usize = 19;

    pub fn len(self) -> usize {
        if self.flags & Self::STALE_SEQUENCE == 0 { 3 } else { Self::LONGEST }
    }

    /// `out` must have at least [`len`](Self::len) bytes.
    pub fn write(self, out: &mut [u8]) {
        out[0] = self.flags;
        out[1..3].copy_from_slice(&self.mtu.to_be_bytes());
        if self.flags & Self::STALE_SEQUENCE != 0 {
            out[3..11].copy_from_slice(&self.received.to_be_bytes());
            out[11..Self::LONGEST].copy_from_slice(Self::STALE_MAGIC);
        }
    }

    pub fn read(dummy: &[u8]) -> Option<Self> {
        let (&[flags, high, low], rest) = dummy.split_first_chunk()?;
        let received = rest.first_chunk().copied().map_or(0, u64::from_be_bytes);
        Some(Notification { flags, mtu: u16::from_be_bytes([high, low]), received })
    }
}
