//! The gateway's table of nftables, beside the administrator's own and beside bridges.

use crate::gateway_guards::*;
use crate::support::*;
use crate::tunnels::*;
use netslice_lab::{Namespace, Sites, wait_until};
use std::{fs, io};

/// Joins a new namespace to `br0` of `host`, with the addresses that end in `number`.
fn guest(host: &Namespace, number: u8) -> io::Result<Namespace> {
    let guest = Namespace::new()?;
    host.veth(&format!("guest{number}"), &guest, "eth0", 1)?;
    host.output(&format!("ip link set guest{number} master br0"))?;
    guest.output(&format!("ip address add 198.19.50.{number}/24 dev eth0"))?;
    guest.output(&format!("ip address add 2001:db8:50::{number}/64 dev eth0"))?;
    Ok(guest)
}

fn await_bridging([one, two]: &[Namespace; 2]) -> io::Result<()> {
    for net in ["198.19.50.", "2001:db8:50::"] {
        let ends = [(one, ip(&format!("{net}1"))), (two, ip(&format!("{net}2")))];
        wait_until("the other guest", || answers(ends))?;
    }
    Ok(())
}

#[test]
fn frames_that_are_only_bridged_pass_and_routed_ones_do_not() -> Test {
    needs_root!("ip", "nft");
    let lab = Lab::new(Sites::routed(1)?)?;
    let near = &lab.sites.gateways[0];
    if near.sysctl("bridge/bridge-nf-call-iptables", "1").is_err() {
        skip("br_netfilter");
        return Ok(());
    }
    near.sysctl("bridge/bridge-nf-call-ip6tables", "1")?;
    near.output("ip link add br0 up type bridge")?;
    near.output("ip address add 198.19.51.1/24 dev br0")?;
    let guests = [guest(near, 1)?, guest(near, 2)?];
    guests[0].output("ip address add 198.19.51.2/24 dev eth0")?;
    guests[1].output("ip address add 198.19.51.3/24 dev eth0")?;
    guests[1].output("ip address add 198.19.52.1/32 dev eth0")?;
    full_tunnel(&lab, "198.18.2.2", "")?;
    let mut gateway = lab.start(0, 1)?;
    await_bridging(&guests)?;
    kill(&mut gateway)?;
    await_bridging(&guests)?;

    // What the host sends or routes out of that bridge is still dropped.
    near.output("ip route add 198.19.52.1 via 198.19.51.3")?;
    near.sysctl("ipv4/conf/br0/forwarding", "1")?;
    guests[0].output("ip route add 198.19.52.1 via 198.19.51.1")?;
    for (sender, expected) in [(near, 1), (&guests[0], 2)] {
        let before = snmp(&guests[1], "Udp", "NoPorts")?;
        let _ = send(sender, b"routed", "198.19.52.1");
        let dropped = |rules: String| rules.matches("packets 1 ").count();
        wait_until("the drop", || near.output("nft list ruleset").map_or(0, dropped) == expected)?;
        assert_eq!(snmp(&guests[1], "Udp", "NoPorts")?, before);
    }

    // The WAN is the bridge, and every address is local.
    let tunnel = format!(
        "local_nets = ['0.0.0.0/0', '::/0']\nremote_nets = ['198.19.9.2', '2001:db8:9::2']\n{}",
        lab.negotiated(0)
    );
    near.sysctl("ipv4/conf/br0/forwarding", "0")?;
    lab.write(0, &format!("lan = 'tap:vpn'\nwan = 'br0'\n[[tunnel]]\n{tunnel}"))?;
    kill(&mut lab.start(0, 1)?)?;
    Ok(await_bridging(&guests)?)
}

#[test]
fn a_mark_cannot_reroute_the_hosts_packets_around_the_tunnel() -> Test {
    needs_root!("ip", "nft");
    let (lab, _gateways) = tap_lab()?;
    let near = &lab.sites.gateways[0];
    near.output("ip route add default via 198.18.1.254 table 100")?;
    near.output("ip rule add fwmark 7 lookup 100")?;
    near.output("nft add table ip own")?;
    near.output("nft add chain ip own marks { type route hook output priority -150 ; }")?;
    near.output("nft add rule ip own marks udp dport 9 meta mark set 7")?;
    assert!(!leaks(&lab, FAR[0])?);
    Ok(await_health(&lab, "degraded", "they are dropped")?)
}

#[test]
fn a_rule_set_that_is_saved_while_the_gateway_runs_loads_again() -> Test {
    needs_root!("ip", "nft");
    let (lab, _gateways) = tap_lab()?;
    let near = &lab.sites.gateways[0];
    near.output("nft add table inet own")?;
    let saved = near.output("nft list ruleset")?;
    let file = lab.folder.path("saved.nft");
    fs::write(&file, format!("flush ruleset\n{saved}"))?;
    near.output("nft delete table inet own")?;
    near.output(&format!("nft -f {file}"))?;
    assert_has(&near.output("nft list tables")?, "inet own");
    await_table(near)?;
    Ok(await_health(&lab, "healthy", "")?)
}

#[test]
fn any_change_to_the_table_is_undone() -> Test {
    needs_root!("ip", "nft");
    let (lab, _gateways) = tap_lab()?;
    let near = &lab.sites.gateways[0];
    let table = format!("inet {}", persistent_tables(near)?[0]);
    let list = || near.output(&format!("nft list table {table}"));
    let whole = list()?;
    for change in [
        format!("flush set {table} destinations0_ipv4"),
        format!("insert rule {table} postrouting0 accept"),
        format!("add table {table} {{ flags dormant ; }}"),
        format!("flush table {table}"),
        "flush ruleset".into(),
    ] {
        near.output(&format!("nft {change}"))?;
        wait_until(&change, || list().is_ok_and(|now| now == whole))?;
    }
    Ok(())
}

#[test]
fn a_changed_or_moved_file_leaves_no_old_table() -> Test {
    needs_root!("ip", "nft");
    let lab = Lab::new(Sites::routed(1)?)?;
    let near = &lab.sites.gateways[0];
    let configure = |port: u16| lab.configure(&format!("{PORTS}\nlisten_port = {port}"), 0, "");
    for port in [4500, 4600] {
        configure(port)?;
        stop(lab.start(0, 1)?)?;
        let tables = persistent_tables(near)?;
        assert!(tables.len() == 1 && tables[0].contains(&format!("wan-{port}")), "{tables:?}");
    }
    fs::copy(lab.folder.path("0.toml"), lab.folder.path("moved.toml"))?;
    stop(lab.folder.start_in(near, "gateway $moved.toml")?)?;
    assert_eq!(persistent_tables(near)?.len(), 1);

    let gateway = lab.start(0, 1)?;
    configure(4700)?;
    assert_has(&refusal(run_near(&lab, "gateway down $0.toml")?), "it is running");
    stop(gateway)?;
    run_near(&lab, "gateway down $0.toml")?.success()?;
    assert_eq!(persistent_tables(near)?.len(), 0);
    Ok(())
}
