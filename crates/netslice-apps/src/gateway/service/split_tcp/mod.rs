//! The TCP stack for split TCP. It is the kernel's own, in a network namespace that has only a TAP,
//! with a transparent proxy on top.

mod connection;
mod proxy;
mod quota;
mod relay;
mod syn;

use super::host::ROUTE_PROTOCOL;
use crate::gateway::settings::Site;
use crate::gateway::{Gateway, Split};
use netslice::kernel::{Editor, Namespace, NextHop};
use netslice::slice::CpuSet;
use netslice::wire::Prefix;
use netslice::{Error, PortSpec, Result};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const TAP: &str = "split";
/// The TAP's MTU. It may be generous, since the stage clamps the MSS to the tunnel's.
const MTU: usize = 9000;

/// The sysctls under `/proc/sys/net/ipv4`. The first two cap the buffers, which the kernel tunes to
/// each leg's path.
const SYSCTLS: [(&str, &str); 9] = [
    ("tcp_rmem", "4096 131072 67108864"),
    ("tcp_wmem", "4096 65536 67108864"),
    // Data for a slow reader then waits in one socket's buffer, and not in both.
    ("tcp_notsent_lowat", "1048576"),
    ("tcp_slow_start_after_idle", "0"),
    ("tcp_no_metrics_save", "1"),
    ("tcp_mtu_probing", "1"),
    ("tcp_syn_retries", "4"),
    // The source port is the client's, so the kernel cannot pick another.
    ("tcp_tw_reuse", "1"),
    ("tcp_tw_reuse_delay", "1"),
];

/// The namespace of the stack.
#[derive(Clone)]
pub struct Stack(Namespace);

impl Stack {
    /// Creates the namespace, if any tunnel has `split_tcp`.
    pub fn for_site(site: &Site) -> Result<Option<Self>> {
        let is_wanted = site.tunnels.iter().any(|settings| settings.tunnel.features.split_tcp);
        if !is_wanted {
            return Ok(None);
        }
        let namespace = Namespace::new().map_err(|error| Error::new("split_tcp", error))?;
        Ok(Some(Stack(namespace)))
    }

    /// The TAP, as a port of the graph.
    pub fn port(&self) -> Result<PortSpec> {
        format!("tap:{TAP}").parse::<PortSpec>()?.inside(&self.0)
    }

    /// Configures the namespace and starts the proxy, once the TAP is open. The proxy runs until
    /// the process ends, with one relaying thread for each of `cpus`.
    pub fn start(&self, gateway: Gateway, cpus: CpuSet) -> Result<()> {
        self.0.run(|| {
            // The proxy's threads would otherwise inherit the single CPU of the calling slice.
            cpus.pin()?;
            let mut editor = Editor::open(ROUTE_PROTOCOL)?;
            let tap = editor.device(TAP)?;
            editor.make_point_to_point(tap, Split::MAC, MTU)?;
            let ipv6 = [1, 2].map(|host| Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, host).into());
            intercept_family(&mut editor, tap, [Split::PROXY.ip(), Split::STAGE.ip()])?;
            if let Err(error) = intercept_family(&mut editor, tap, ipv6) {
                log::warn!("TCP over IPv6 cannot cross a tunnel with split_tcp: {error}");
            }
            let set = |(name, value)| std::fs::write(format!("/proc/sys/net/ipv4/{name}"), value);
            // The first shows whether /proc/sys is writable. An older kernel lacks some of the others.
            if let [Err(error), ..] = SYSCTLS.map(set) {
                log::warn!(
                    "split TCP has the kernel's default buffers, since /proc/sys is closed: {error}"
                );
            }
            proxy::start(gateway, cpus.len())
                .map_err(|error| Error::io("split_tcp", "start the proxy", &error))
        })
    }
}

/// Makes the stack accept every address of one family as local. Its default route goes through an
/// imaginary router, so that the neighbour table needs only one entry.
fn intercept_family(editor: &mut Editor, tap: u32, [own, router]: [IpAddr; 2]) -> Result<()> {
    let (any, bits) = match own {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), 30),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), 64),
    };
    let [subnet, all] = [(own, bits), (any, 0)]
        .map(|(address, bits)| Prefix::new(address, bits).unwrap_or(address.into()));
    editor.put_address(tap, own, subnet)?;
    editor.put_route(all, 1, Some(NextHop::new(tap, Some(router))))?;
    editor.add_any_ip(all)
}
