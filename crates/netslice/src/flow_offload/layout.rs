//! The memory that the kernel's programs share with us. `port/classifier/flows/` writes those programs.
//!
//! A hash map leads from a flow's [`Key`] to a slot in an array of entries. The arrays are mapped, so
//! taking a flow back and reading its counts need no system call. Their elements are 64-bit words, whose
//! positions the modules here name.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Addresses and ports are in network order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    pub port: u16,
    pub protocol: u8,
    pub is_ipv6: u8,
    pub ports: [u8; 4],
    pub addresses: [u8; 32],
}

/// The part of an entry that never changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rule {
    /// One of [`verdict`].
    pub verdict: u8,
    /// Bits of [`flag`].
    pub flags: u8,
    pub dscp: u8,
    pub window_scale: u8,
    /// The index of the [`tally`] that counts the packets.
    pub tally: u16,
    pub mtu: u16,
    /// The ifindex to forward by. In the model it is the port.
    pub device: u32,
    /// The index of the sender's [`window`]. The receiver's differs in the lowest bit.
    pub window: u32,
    pub macs: [u8; 12],
    pub new_macs: [u8; 12],
    pub new_addresses: [u8; 32],
    pub new_ports: [u8; 4],
    /// These three are one's complement sums, in network order.
    pub address_change: u16,
    pub port_change: u16,
    /// That of the pseudo-header without its length.
    pub pseudo_sum: u16,
    pub unused: [u8; 6],
}

pub mod verdict {
    pub const DROP: u8 = 1;
    pub const HOST: u8 = 2;
    pub const FORWARD: u8 = 3;
    /// These two are only in a [`decision`](super::decision): the packet has gone to the stage, and
    /// the flow waits for it, or also for the flow's next packet.
    pub const WAIT: u8 = 4;
    pub const WAIT_FOR_NEXT: u8 = 5;
}

pub mod flag {
    pub const ROUTED: u8 = 1;
    pub const TRANSLATES: u8 = 2;
    pub const NEEDS_DF: u8 = 4;
    pub const VERIFIES_CHECKSUM: u8 = 8;
    pub const CHECKS_WINDOW: u8 = 16;
    /// A segment outside the windows passes, and does not move them.
    pub const IS_LIBERAL: u8 = 32;
}

/// One flow.
pub mod entry {
    pub const WORDS: usize = 16;
    /// 1 until the flow is taken back.
    pub const IS_ACTIVE: usize = 0;
    /// The [`ring`](super::ring) that has had the flow's last packet for the stage. It is zero once
    /// that packet has left, and [`NEXT_PACKET`] while the flow's next packet has to go there too.
    pub const AWAITED_RING: usize = 1;
    /// That packet's position in its ring.
    pub const AWAITED_POSITION: usize = 2;
    pub const PACKETS: usize = 3;
    pub const BYTES: usize = 4;
    /// The [`Rule`](super::Rule) fills the rest.
    pub const RULE: usize = 5;

    pub const NEXT_PACKET: u64 = 0x7fff_ffff;
}

/// One RX ring. The kernel writes the first cache line, and we write the second.
pub mod ring {
    pub const WORDS: usize = 16;
    pub const COUNT: usize = 2048;
    /// How many frames the kernel has tried to put on it.
    pub const OFFERED: usize = 0;
    /// The last position that a flow has waited for.
    pub const AWAITED: usize = 1;
    /// How many of the offered frames are through the graph, or were lost.
    pub const DONE: usize = 8;
    /// 1 while frames are being lost for want of room.
    pub const OVERFLOWS: usize = 9;

    /// Ring 0 is no ring, and has this word: the monotonic time at which all flows lapse. We keep putting
    /// that off, so that a frozen process forwards nothing.
    pub const LEASE_END: usize = 0;
    pub const LEASE_NANOS: u64 = 4_000_000_000;
}

/// The packets that came by one port and met one fate. Each CPU has a copy.
pub mod tally {
    pub const WORDS: usize = 3;
    pub const COUNT: usize = 2048;
    pub const PACKETS: usize = 0;
    pub const RECEIVED_BYTES: usize = 1;
    pub const SENT_BYTES: usize = 2;
}

/// What a port's socket filter tells its TCX program, which sees the same packet next on the same CPU.
pub mod decision {
    pub const WORDS: usize = 3;
    /// A [`verdict`](super::verdict), or zero for a packet of no offloaded flow.
    pub const VERDICT: usize = 0;
    pub const SLOT: usize = 1;
    pub const RING: usize = 2;
}

/// One end of a TCP connection. See [`Window`](crate::flow_offload::Window).
pub mod window {
    pub const WORDS: usize = 7;
    pub const END: usize = 0;
    pub const LIMIT: usize = 1;
    pub const ACKNOWLEDGED: usize = 2;
    pub const LARGEST: usize = 3;
    /// In a connection's first element: how many flows use it.
    pub const USERS: usize = 4;
    /// The end of the connection's last segment with [`IS_LAST`], if the kernel has had that from this end.
    pub const LAST: usize = 5;
    pub const IS_LAST: u64 = 1 << 32;
    /// Not zero once the connection has left its established state. All segments then go to the stage.
    pub const IS_CLOSED: usize = 6;

    /// An acknowledgment may always lag behind by this much, as in Linux.
    pub const MIN_ACK_LAG: u32 = 66_000;
}

const _: () = assert!(8 * entry::RULE + size_of::<Rule>() == 8 * entry::WORDS);
