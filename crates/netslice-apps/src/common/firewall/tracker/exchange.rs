//! Connections that go from our table to the kernel's, or the other way.

use super::flow::Flow;
use super::table::Record;
use super::tcp::TcpState;
use super::{
    Arrival, BEGAN_AT_HIGHER_END, IS_EXPORTED, IS_KERNELS, IS_SEEN, STATUS, Tracker, Tracking,
    expiry, origin_flag,
};
use crate::common::firewall::packet::Packet;
use netslice::kernel::conntrack::Connection;
use netslice::kernel::conntrack::status::SEEN_REPLY;
use std::sync::atomic::Ordering::Relaxed;

impl Tracker {
    /// Leaves a packet's connection to the kernel from now on. If it has been ours so far, it is
    /// returned, and the kernel has to learn of it before it gets the packet.
    #[cold]
    pub fn leave_to_kernel(
        &self,
        tracking: Tracking,
        packet: &Packet<'_>,
        arrival: Arrival<'_>,
    ) -> Option<Connection> {
        match tracking {
            Tracking::New => _ = self.begin(packet, IS_KERNELS, arrival),
            Tracking::Known(number) => {
                let connection = self.connection(number, arrival.now);
                self.table.entry(number).flags.fetch_or(IS_KERNELS, Relaxed);
                self.stop_sharing(number);
                return connection;
            }
            _ => {}
        }
        None
    }

    /// The connection of an entry, unless it has ended or the kernel knows it better.
    fn connection(&self, number: usize, now: u32) -> Option<Connection> {
        let Record { expires, mark, flags, tcp } = self.table.record(number);
        let key = self.table.key(number);
        let original = Flow::of_key(key, flags & BEGAN_AT_HIGHER_END != 0);
        (flags & (IS_KERNELS | IS_SEEN) == IS_SEEN && expires > now && key.0[4] != 0).then_some(
            Connection {
                original,
                reply: original.reversed(),
                status: flags & STATUS,
                mark,
                timeout: expires.saturating_sub(now),
                tcp_state: tcp.state,
                is_special: false,
            },
        )
    }

    /// Calls `each` for our connections. With `only_new`, those of an earlier call are left out.
    pub fn export(&self, only_new: bool, now: u32, mut each: impl FnMut(&Connection)) {
        for number in self.table.numbers() {
            let was_exported =
                self.table.entry(number).flags.fetch_or(IS_EXPORTED, Relaxed) & IS_EXPORTED != 0;
            if only_new && was_exported {
                continue;
            }
            if let Some(connection) = self.connection(number, now) {
                each(&connection);
            }
        }
    }

    /// Takes over one of the kernel's connections, or notes that it stays the kernel's. An entry that
    /// exists is kept unless `replaces`.
    pub fn import(
        &self,
        connection: &Connection,
        stays_with_kernel: bool,
        replaces: bool,
        now: u32,
    ) {
        let insert = |flow: Flow| {
            let (key, is_from_higher) = flow.key();
            let owner = if stays_with_kernel { IS_KERNELS } else { 0 };
            let record = Record {
                expires: expiry(now, connection.timeout),
                mark: connection.mark,
                flags: connection.status & STATUS | origin_flag(is_from_higher) | owner,
                tcp: TcpState::unchecked(connection.tcp_state),
            };
            if let Some(number) = self.table.insert(&key, &record, replaces, now) {
                self.table.entry(number).flags.fetch_or(connection.status & SEEN_REPLY, Relaxed);
            }
        };
        insert(Flow::from(&connection.original));
        if connection.reply != connection.original.reversed() {
            insert(Flow::from(&connection.reply.reversed()));
        }
    }
}
