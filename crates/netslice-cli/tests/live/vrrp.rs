//! Two routers share addresses by VRRP, with the keepalived configuration of `docs/keepalived.md`.

use crate::manual::blocks;
use crate::site::Site;
use crate::support::*;
use netslice_lab::{Line, Namespace, Process, Signal, transfer, wait_until};
use std::{fs, io};

const PAGE: &str = include_str!("../../../../docs/keepalived.md");
const VIRTUAL_ADDRESSES: [&str; 2] = ["198.18.0.1/24", "198.19.0.1/24"];

/// Two hosts, each on a bridge to which both routers are connected.
struct Pair {
    site: Site,
    hosts: [Namespace; 2],
    routers: [Namespace; 2],
}

impl Pair {
    fn new() -> io::Result<Self> {
        let namespaces = || io::Result::Ok([Namespace::new()?, Namespace::new()?]);
        let pair = Pair { site: Site::new(), hosts: namespaces()?, routers: namespaces()? };
        for (host, (device, net)) in pair.hosts.iter().zip([("left", 18), ("right", 19)]) {
            for (router, number) in pair.routers.iter().zip(1..) {
                router.veth(device, host, &format!("eth{number}"), 1)?;
                router.add_address(device, [198, net, 0, 10 + number].into(), 24)?;
            }
            host.kernel_bridge("lan", &["eth1", "eth2"])?;
            host.add_address("lan", [198, net, 0, 2].into(), 24)?;
            host.add_default_route([198, net, 0, 1].into())?;
        }
        Ok(pair)
    }

    fn keepalived(&self, router: usize, configuration: &str) -> io::Result<Process> {
        fs::write(self.site.path(&format!("{router}.conf")), configuration)?;
        let files = format!("-f ${router}.conf --pid ${router}.pid --vrrp_pid ${router}.vrrp");
        let arguments =
            format!("--dont-fork --dont-respawn --vrrp --log-console --no-syslog {files}");
        self.site.spawn(self.routers[router].command("keepalived"), &arguments)
    }

    fn netslice(&self, router: usize) -> io::Result<Process> {
        self.site.start_in(&self.routers[router], "router left right --beacon netslice0 --slices 1")
    }

    /// Waits until only this router has the virtual addresses.
    fn await_master(&self, master: usize) -> io::Result<()> {
        let held = |router: usize| {
            let addresses = self.routers[router].output("ip address").unwrap_or_default();
            VIRTUAL_ADDRESSES.iter().filter(|address| addresses.contains(*address)).count()
        };
        let what = format!("router {master} to be the master");
        wait_until(&what, || held(master) == VIRTUAL_ADDRESSES.len() && held(1 - master) == 0)
    }
}

/// `configuration` is that of the preferred router.
fn fails_over_and_back(configuration: &str) -> Test {
    let pair = Pair::new()?;
    let backup = configuration.replace("priority 150", "priority 100");
    let mut daemons = [pair.keepalived(0, configuration)?, pair.keepalived(1, &backup)?];

    // The preferred router does not become the master before its netslice runs.
    let survivor = pair.netslice(1)?;
    pair.await_master(1)?;
    let mut victim = pair.netslice(0)?;
    pair.await_master(0)?;
    let (client, server) = transfer::connect(&pair.hosts[0], &pair.hosts[1], Line::FAR[0])?;
    let crosses = |router: &Process| {
        let before = pair.site.stats(router)?.account.sent;
        transfer::tcp(&client, &server, 1 << 20)?;
        transfer::tcp(&server, &client, 1 << 20)?;
        io::Result::Ok(pair.site.stats(router)?.account.sent >= before + 32)
    };
    // The hosts follow only once they have had the new master's gratuitous ARP, and the old one
    // forwards until then.
    let await_crossing =
        |router: &Process| wait_until("the hosts to follow", || crosses(router).unwrap());
    await_crossing(&victim)?;

    victim.signal(Signal::KILL)?;
    pair.await_master(1)?;
    await_crossing(&survivor)?;
    assert!(!daemons[0].has_ended());

    let restarted = pair.netslice(0)?;
    pair.await_master(0)?;
    await_crossing(&restarted)?;
    for (router, daemon) in pair.routers.iter().zip(daemons) {
        assert_eq!(snmp(router, "Ip", "ForwDatagrams")?, 0);
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn a_connection_moves_to_the_backup_when_the_masters_netslice_is_killed() -> Test {
    needs_root!("ip", "keepalived");
    fails_over_and_back(blocks(PAGE, "text").next().unwrap())
}

#[test]
fn the_same_with_a_virtual_mac() -> Test {
    needs_root!("ip", "keepalived");
    let configuration =
        blocks(PAGE, "text").next().unwrap().replace("198.18.0.1/24 dev left", "198.18.0.1/24");
    fails_over_and_back(&configuration.replace("interface left", "interface left\nuse_vmac"))
}
