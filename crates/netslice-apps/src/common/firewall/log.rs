//! The `log` statement. A control thread writes the lines, so that the data path never waits.

use super::condition::DeviceInfo;
use super::packet::{Packet, Slot};
use netslice::wire::protocol;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

pub type LogSender = SyncSender<LogRecord>;

/// What a rule with `log` shares with its records.
pub struct LogFormat {
    pub prefix: String,
    pub devices: Arc<[DeviceInfo]>,
}

/// One logged packet.
pub struct LogRecord {
    format: Arc<LogFormat>,
    devices: [u64; 2],
    addresses: [IpAddr; 2],
    len: u64,
    ttl: u8,
    protocol: u8,
    ports: Option<[u16; 2]>,
    /// The first bytes of the transport header.
    type_and_code: Option<[u8; 2]>,
}

impl LogRecord {
    pub(super) fn new(format: &Arc<LogFormat>, packet: &Packet<'_>) -> Self {
        LogRecord {
            format: Arc::clone(format),
            devices: [packet[Slot::Input], packet[Slot::Output]],
            addresses: [packet.source(), packet.destination()],
            len: packet[Slot::Length],
            ttl: packet.ttl(),
            protocol: packet.protocol(),
            ports: packet.ports(),
            type_and_code: packet.transport.first_chunk().copied(),
        }
    }
}

/// Writes the fields under the names that the kernel's log has for them.
impl fmt::Display for LogRecord {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let LogRecord { format, addresses: [source, destination], len, ttl, .. } = self;
        let name = |number: u64| format.devices.get(number as usize).map_or("", |it| &it.name);
        let [input, output] = self.devices.map(name);
        write!(out, "{}IN={input} OUT={output} ", format.prefix.escape_debug())?;
        write!(out, "SRC={source} DST={destination} LEN={len} TTL={ttl} PROTO=")?;
        match self.protocol {
            protocol::TCP => write!(out, "TCP"),
            protocol::UDP => write!(out, "UDP"),
            protocol::ICMP => write!(out, "ICMP"),
            protocol::ICMPV6 => write!(out, "ICMPv6"),
            number => write!(out, "{number}"),
        }?;
        match (self.ports, self.type_and_code, self.protocol) {
            (Some([from, to]), ..) => write!(out, " SPT={from} DPT={to}"),
            (_, Some([kind, code]), protocol::ICMP | protocol::ICMPV6) => {
                write!(out, " TYPE={kind} CODE={code}")
            }
            _ => Ok(()),
        }
    }
}
