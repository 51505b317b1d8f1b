//! The stack for split TCP: the kernel's, in a namespace that has only a TAP, and a proxy there.

mod connection;
mod proxy;
mod shares;

use super::config::Site;
use super::host::PROTOCOL;
use netslice::kernel::{Editor, Namespace, NextHop};
use netslice::wire::Prefix;
use netslice::{Error, PortSpec, Result};
use netslice_apps::gateway::{Gateway, Split};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const TAP: &str = "split";
/// The MSS is clamped to the tunnel's in any case.
const MTU: usize = 9000;

/// Under `/proc/sys/net/ipv4`. Buffers grow with each leg's path, up to the first two.
const SETTINGS: [(&str, &str); 9] = [
    ("tcp_rmem", "4096 131072 67108864"),
    ("tcp_wmem", "4096 65536 67108864"),
    // What waits for a slow reader then waits in one buffer, and not in two.
    ("tcp_notsent_lowat", "1048576"),
    ("tcp_slow_start_after_idle", "0"),
    ("tcp_no_metrics_save", "1"),
    ("tcp_mtu_probing", "1"),
    ("tcp_syn_retries", "4"),
    // The client chose the port, so there is no other to try.
    ("tcp_tw_reuse", "1"),
    ("tcp_tw_reuse_delay", "1"),
];

#[derive(Clone)]
pub struct Stack(Namespace);

impl Stack {
    /// `None` if no tunnel splits.
    pub fn for_site(site: &Site) -> Result<Option<Self>> {
        let is_wanted = site.links.iter().any(|link| link.tunnel.features.split_tcp);
        let namespace = is_wanted.then(Namespace::new).transpose();
        Ok(namespace.map_err(|error| Error::new("split_tcp", error))?.map(Stack))
    }

    pub fn port(&self) -> Result<PortSpec> {
        format!("tap:{TAP}").parse::<PortSpec>()?.inside(&self.0)
    }

    /// Once the port is open. The proxy runs until the process ends.
    pub fn start(&self, gateway: Gateway) -> Result<()> {
        self.0.run(|| {
            let mut editor = Editor::open(PROTOCOL)?;
            let tap = editor.device(TAP)?;
            editor.make_point_to_point(tap, Split::MAC, MTU)?;
            let ipv6 = [1, 2].map(|host| Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, host).into());
            take_family(&mut editor, tap, [Split::PROXY.ip(), Split::STAGE.ip()])?;
            if let Err(error) = take_family(&mut editor, tap, ipv6) {
                log::warn!("TCP over IPv6 cannot cross a tunnel with split_tcp: {error}");
            }
            let set = |(name, value)| std::fs::write(format!("/proc/sys/net/ipv4/{name}"), value);
            if let [Err(error), ..] = SETTINGS.map(set) {
                log::warn!(
                    "split TCP has the kernel's default buffers, since /proc/sys is closed: {error}"
                );
            }
            proxy::start(gateway).map_err(|error| Error::io("split_tcp", "start the proxy", &error))
        })
    }
}

/// All goes by one router, which does not exist, so that the neighbour table has one entry.
fn take_family(editor: &mut Editor, tap: u32, [own, router]: [IpAddr; 2]) -> Result<()> {
    let (any, bits) = match own {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), 30),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), 64),
    };
    let [subnet, all] = [(own, bits), (any, 0)]
        .map(|(address, bits)| Prefix::new(address, bits).unwrap_or(address.into()));
    editor.put_address(tap, own, subnet)?;
    editor.put_route(all, 1, Some(NextHop::new(tap, Some(router))))?;
    editor.answer_for(all)
}
