//! The timeouts and switches of connection tracking.

use netslice::wire::protocol;

/// The kernel's `net.netfilter.nf_conntrack_*` settings. Timeouts are in seconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// By TCP state.
    tcp: [u32; 10],
    pub(super) tcp_unacknowledged: u32,
    pub(super) udp: u32,
    pub(super) udp_stream: u32,
    icmp: [u32; 2],
    other: u32,
    pub(super) picks_up_tcp: bool,
    pub(super) is_liberal: bool,
    pub verifies_checksums: bool,
}

impl Settings {
    /// `setting` gives a value by the rest of its name. Where it has none, Linux's default applies.
    pub fn new(setting: impl Fn(&str) -> Option<u32>) -> Self {
        let get = |name: &str, default| setting(name).unwrap_or(default);
        let tcp = |state: &str, default| get(&format!("tcp_timeout_{state}"), default);
        let opening = tcp("syn_sent", 120);
        Settings {
            tcp: [
                opening,
                opening,
                tcp("syn_recv", 60),
                tcp("established", 432_000),
                tcp("fin_wait", 120),
                tcp("close_wait", 60),
                tcp("last_ack", 30),
                tcp("time_wait", 120),
                tcp("close", 10),
                opening,
            ],
            tcp_unacknowledged: tcp("unacknowledged", 300),
            udp: get("udp_timeout", 30),
            udp_stream: get("udp_timeout_stream", 120),
            icmp: [get("icmp_timeout", 30), get("icmpv6_timeout", 30)],
            other: get("generic_timeout", 600),
            picks_up_tcp: get("tcp_loose", 1) != 0,
            is_liberal: get("tcp_be_liberal", 0) != 0,
            verifies_checksums: get("checksum", 1) != 0,
        }
    }

    pub(super) fn tcp_timeout(&self, state: u8) -> u32 {
        self.tcp.get(usize::from(state)).copied().unwrap_or(0)
    }

    /// The timeout of a connection other than TCP, unless it is a UDP stream.
    #[inline(always)]
    pub(super) fn datagram_timeout(&self, protocol: u8) -> u32 {
        match protocol {
            protocol::UDP => self.udp,
            protocol::ICMP => self.icmp[0],
            protocol::ICMPV6 => self.icmp[1],
            _ => self.other,
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::new(|_| None)
    }
}
