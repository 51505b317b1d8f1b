//! The arguments of `netslice-bench`. They are declared here so that the help, the manual page and
//! the completions of `netslice bench` are complete without that program.

use std::path::PathBuf;

/// Which suites to run, and where their plots go.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Selection {
    /// The suites to run [default: all]
    #[arg(value_name = "SUITE")]
    pub suites: Vec<Suite>,

    /// Draw goodput against loss and against round trip, as SVG files in this folder
    #[arg(long, value_name = "FOLDER")]
    pub plots: Option<PathBuf>,
}

/// The suites, in the order in which they run.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Suite {
    /// Forwarding between two veth pairs, beside testpmd and libpcap
    Forward,
    /// Sending into a veth, beside testpmd and a raw socket
    Gen,
    /// TCP through a bridge, beside the kernel's bridge and testpmd
    Tcp,
    /// Forwarding in memory, beside testpmd
    Null,
    /// Forwarding in memory on two cores
    Scaling,
    /// CPU and memory with little or no traffic
    Idle,
    /// Round trips through a bridge, beside the kernel's
    Latency,
    /// The rate for each batch size
    Batch,
    /// The rate for each frame size
    Size,
    /// The rate for each placement of interrupts and slices
    Placement,
    /// Capturing a flood, beside tcpdump
    Capture,
    /// Replaying a file, beside tcpreplay
    Replay,
    /// Filtering a file, beside tcpdump
    Filter,
    /// Frames between two processes, beside testpmd over memif
    Pipe,
    /// Frames between two threads, beside rte_ring
    Edge,
    /// The cost of one more stage on the same thread
    Fused,
    /// Ways to spread a stage over two cores
    Mapping,
    /// Automatic mapping, beside fixed ones
    Auto,
    /// The work for each frame that each mapping can do without loss
    Budget,
    /// A flow table for each replica, beside a shared one with locks
    Pinning,
    /// The router, switch, NAT and relay in memory, beside testpmd
    Appliances,
    /// The router and the NAT on two cores
    ApplianceScaling,
    /// Route lookups beside DPDK's FIB, and the tables' load time and memory
    ApplianceTables,
    /// TCP through the router and the NAT, beside the kernel
    ApplianceTcp,
    /// Flows that are handed to the kernel, beside its own forwarding
    Offload,
    /// The router with nftables rules, beside the kernel and DPDK's ACL library
    Firewall,
    /// TCP through a VXLAN tunnel, beside the kernel's
    Vxlan,
    /// Metering a million flows in memory, beside testpmd
    FlowExport,
    /// ESP in memory, beside ring, DPDK's ipsec-mb and OpenSSL
    Esp,
    /// ESP, deduplication and split TCP on two cores
    EspScaling,
    /// TCP through two gateways, beside strongSwan and wireguard-go
    EspTcp,
    /// Tunnels of IKE: on two cores, beside our own handshake, and under a flood
    Ike,
    /// The accuracy of the link emulator
    Wan,
    /// TCP over a lossy link, with and without loss repair
    Loss,
    /// The overhead, delay and fairness of loss repair
    RepairCosts,
    /// Loss repair in memory
    Repair,
    /// Split TCP over a long link
    Split,
    /// Deduplication in memory, beside zstd
    Dedup,
    /// The intrusion detector with Emerging Threats Open, beside Suricata
    Ids,
    /// The detector with ten times the rules, and ten times the flows
    IdsScaling,
    /// The libpcap drop-in, beside the system's libpcap
    Libpcap,
    /// The examples of the C library
    C,
    /// The Python module, beside dpkt and scapy
    Python,
    /// Time and memory for ten times the routes, sessions, rules or packets
    Growth,
}
