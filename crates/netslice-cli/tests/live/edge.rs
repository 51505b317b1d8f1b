//! The edge box of `docs/edge.md`, from the files on that page.
//!
//! ```text
//!  client ── [ eth1  edge  eth0 ] ── provider ── branch
//! ```

use crate::manual::blocks;
use crate::nat_changes::dial;
use crate::site::Site;
use crate::support::*;
use crate::tunnels::{Lab, PORTS, XDP_PORTS, answers, write_private};
use netslice::wire::{Builder, header::Tcp};
use netslice_lab::{Namespace, Process, Sites, transfer, wait_until};
use std::fs;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

const PAGE: &str = include_str!("../../../../docs/edge.md");
const RULE: &str = "drop tcp any any -> any any (msg:\"caught\"; content:\"forbidden\"; sid:1;)\n";
const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 19, 0, 1));
const BRANCH_HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 2, 1));
const BRANCH_SITE: &str = "lan = 'tap:vpn'
wan = 'eth0'
address = '198.18.2.1/24'
[[tunnel]]
local_nets = ['198.18.2.0/24']
remote_nets = ['198.18.0.0/24']
private_key_file = 'branch.key'
";
/// The least that a script for udhcpc has to do.
const LEASE_SCRIPT: &str = "#!/bin/sh
[ \"$1\" = bound ] || exit 0
ip -4 address flush dev $interface
ip address add $ip/$mask dev $interface
ip route replace default via $router
echo $ip
";

fn write_files(site: &Site) -> io::Result<()> {
    let keygen = |name| site.run(&format!("gateway keygen ${name}.key"))?.success();
    let [own_key, branch_key] = [keygen("site")?, keygen("branch")?].map(|ended| ended.stdout);
    let block = |language, index| blocks(PAGE, language).nth(index).unwrap();
    fs::write(site.path("edge.toml"), block("toml", 0))?;
    fs::write(site.path("tunnel.toml"), block("toml", 1).replace("BASE64", branch_key.trim()))?;
    fs::write(site.path("edge.nft"), block("nft", 0))?;
    fs::write(site.path("dnsmasq.conf"), block("ini", 0))?;
    fs::create_dir(site.path("rules"))?;
    fs::write(site.path("rules/own.rules"), RULE)?;
    let branch = format!("{BRANCH_SITE}peer_public_key = '{}'", own_key.trim());
    write_private(&site.path("branch.toml"), &branch)?;
    fs::write(site.path("lease"), LEASE_SCRIPT)?;
    fs::set_permissions(site.path("lease"), PermissionsExt::from_mode(0o755))
}

/// Serves only DHCP, and stores nothing.
fn dnsmasq(site: &Site, inside: &Namespace, settings: &str) -> io::Result<Process> {
    let arguments = format!("--no-daemon --port=0 --leasefile-ro --no-ping {settings}");
    site.spawn(inside.command("dnsmasq"), &arguments)?.saying("IP range")
}

/// Configures `eth0` by DHCP, and returns its address.
fn lease(site: &Site, inside: &Namespace) -> io::Result<IpAddr> {
    let client =
        site.spawn(inside.command("busybox"), "udhcpc -i eth0 -f -q -n -T 1 -t 20 -s $lease")?;
    let printed = client.wait()?.success()?.stdout;
    printed.lines().find_map(|line| line.parse().ok()).ok_or_else(|| io::Error::other(printed))
}

/// Whether a connection is neither made nor refused within a moment.
fn is_filtered(client: &Namespace, address: IpAddr, port: u16) -> bool {
    let connect =
        || TcpStream::connect_timeout(&(address, port).into(), Duration::from_millis(300));
    client.run(connect).is_err_and(|error| error.kind() == io::ErrorKind::TimedOut)
}

#[test]
fn one_process_translates_tunnels_and_inspects_beside_dhcp_and_a_firewall() -> Test {
    needs_root!("ip", "nft", "dnsmasq", "busybox");
    let site = Site::new();
    write_files(&site)?;
    let [client, edge, provider, branch] = [(); 4].map(|()| Namespace::new().unwrap());
    edge.veth("eth1", &client, "eth0", 1)?;
    edge.veth("eth0", &provider, "customer", 1)?;
    branch.veth("eth0", &provider, "branch", 1)?;
    edge.add_address("eth1", [198, 18, 0, 1].into(), 24)?;
    provider.add_address("customer", SERVER, 24)?;
    provider.add_address("branch", [198, 18, 1, 1].into(), 24)?;
    provider.sysctl("ipv4/ip_forward", "1")?;
    branch.add_address("eth0", [198, 18, 1, 2].into(), 24)?;
    branch.add_default_route([198, 18, 1, 1].into())?;
    let _branch_gateway = site.start_in(&branch, "gateway $branch.toml --slices 1")?;
    let provider_dhcp = |address: &str| {
        let settings = format!("--conf-file=/dev/null --dhcp-range={address},{address}");
        dnsmasq(&site, &provider, &settings)
    };

    edge.output(&format!("nft -f {}", site.path("edge.nft")))?;
    let _lan_dhcp = dnsmasq(&site, &edge, "--conf-file=$dnsmasq.conf")?;
    let wan_dhcp = provider_dhcp("198.19.0.50")?;
    site.spawn(edge.command(NETSLICE), "run $edge.toml --check")?.wait()?.success()?;
    let mut netslice = site.start_in(&edge, "run $edge.toml")?;
    let public = lease(&site, &edge)?;
    let private = lease(&site, &client)?;
    let await_tunnel =
        || wait_until("the tunnel", || answers([(&client, private), (&branch, BRANCH_HOST)]));
    await_tunnel()?;

    // The provider sees the public address, and the branch the private one.
    let mut connections = Vec::new();
    for (server, address, seen) in [(&provider, SERVER, public), (&branch, BRANCH_HOST, private)] {
        let (near, far) = transfer::connect(&client, server, address)?;
        assert_eq!(far.peer_addr()?.ip(), seen);
        transfer::tcp(&near, &far, 1 << 20)?;
        transfer::tcp(&far, &near, 1 << 20)?;
        connections.push((near, far));
    }

    // The detector sees both directions of both.
    let alerts = |netslice: &Process| netslice.stdout().matches("caught").count();
    for (server, address) in [(&provider, SERVER), (&branch, BRANCH_HOST)] {
        for is_inbound in [false, true] {
            let (near, far) = transfer::connect(&client, server, address)?;
            let (mut sender, receiver) = if is_inbound { (far, near) } else { (near, far) };
            let before = alerts(&netslice);
            sender.write_all(b"forbidden")?;
            wait_until("an alert", || alerts(&netslice) > before)?;
            receiver.set_nonblocking(true)?;
            assert_eq!(receiver.peek(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        }
    }

    // From outside only the forward is open, and the box is managed from inside or the branch.
    client.add_address("eth0", [198, 18, 0, 2].into(), 24)?;
    let _web = client.run(|| TcpListener::bind("198.18.0.2:443"))?;
    let _ssh = edge.run(|| TcpListener::bind("0.0.0.0:22"))?;
    dial(&provider, &format!("{public}:443"))?;
    dial(&client, "198.18.0.1:22")?;
    dial(&branch, "198.18.0.1:22")?;
    assert!(is_filtered(&provider, public, 22));
    dial(&branch, "198.18.0.2:443")?;
    assert!(is_filtered(&client, SERVER, 25) && is_filtered(&client, BRANCH_HOST, 25));

    let dropped = stop(netslice)?.account.dropped;
    assert!(!dropped.contains_key("other_device"), "{dropped:?}");
    netslice = site.start_in(&edge, "run $edge.toml")?;
    for (near, far) in &connections {
        transfer::tcp(far, near, 1 << 16)?;
    }

    // The NAT and the tunnel follow a new lease.
    drop(wan_dhcp);
    let _wan_dhcp = provider_dhcp("198.19.0.60")?;
    let public = lease(&site, &edge)?;
    assert_eq!(public.to_string(), "198.19.0.60");
    await_tunnel()?;
    assert_eq!(transfer::connect(&client, &provider, SERVER)?.1.peer_addr()?.ip(), public);
    assert_eq!(snmp(&edge, "Ip", "ForwDatagrams")?, 0);
    stop(netslice)?;
    Ok(())
}

#[test]
fn an_output_of_a_router_that_leads_to_no_port_is_refused() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = netslice_lab::Line::new()?.address_subnets()?;
    for kind in ["nat", "router"] {
        let text = format!(
            "links = ['left -> hop.0', 'hop.0 -> copy -> left', 'copy -> seen', 'hop.1 <-> right']
            ports = {{ left = 'left', right = 'right' }}
            stages = {{ hop.type = '{kind}', copy.type = 'tee', seen.type = 'count' }}"
        );
        fs::write(site.path("graph.toml"), text)?;
        for flag in ["--check", "--duration 1s"] {
            let run = site.spawn(line.middle.command(NETSLICE), &format!("run $graph.toml {flag}"));
            assert_has(
                &refusal(run?.wait()?),
                "`hop.0`: behind `copy.0` it leads to no single port",
            );
        }
    }
    Ok(())
}

#[test]
fn a_second_process_beside_an_xdp_gateway_is_told_what_it_would_not_see() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::cabled(1)?)?;
    let (site, inside) = (&lab.folder, &lab.sites.gateways[0]);
    fs::write(site.path("rules"), RULE)?;
    let watch = "ids lan --rules $rules";
    let detector = site.start_in(inside, watch)?;
    let health = || site.run(&format!("ctl -i {} health", detector.id()));

    lab.configure(XDP_PORTS, 0, "")?;
    let gateway = site.start_in(inside, "gateway $0.toml")?;
    let hidden = format!("process {} takes the transit traffic of lan by XDP", gateway.id());
    assert_has(&health()?.stdout, &hidden);
    let second = |arguments: &str| {
        site.spawn(inside.command(NETSLICE), &format!("{arguments} --quiet --duration 0.1s"))?
            .wait()
    };
    assert_has(&refusal(second(watch)?), &hidden);
    assert_has(&refusal(second("nat --inside lan --outside wan")?), "already takes this traffic");
    for tool in ["capture lan -w $lan.pcap", "sink lan"] {
        assert_has(&second(tool)?.success()?.stderr, &hidden);
    }
    stop(gateway)?;

    // What the message advises works.
    lab.configure(&PORTS.replace("'lan'", "'packet:lan'"), 0, "")?;
    let _gateway = site.start_in(inside, "gateway $0.toml")?;
    health()?.success()?;
    let segment = Builder::tcp("198.18.0.2:1".parse()?, "198.19.0.2:2".parse()?, Tcp::ACK);
    Probe::on(&lab.sites.line.a)?.send(&segment.payload(b"forbidden").build());
    wait_until("an alert", || detector.stdout().contains("caught"))?;
    Ok(())
}

#[test]
fn tagged_frames_stay_with_the_host_unless_the_graph_has_a_way_for_them() -> Test {
    needs_root!("ip");
    let site = Site::new();
    fs::write(site.path("rules"), RULE)?;
    let detector = "services.ids = { type = 'ids', mode = 'inline', rules = 'rules' }
        [stages]
        decode.type = 'decode'
        reassemble.type = 'reassemble'
        detect.type = 'detect'
        log.type = 'log'";
    let inspected =
        "'left -> decode.0', 'detect.2 -> left', 'detect.1 -> hop.0', 'hop.0 -> decode.1',
        'decode -> reassemble -> detect -> log', 'decode.1 -> log'";
    for (links, stages, is_taken) in [
        ("'left <-> hop.0'", "[stages]", false),
        (inspected, detector, false),
        (
            "'left -> pick -> right', 'pick.1 -> hop.0', 'hop.0 -> left'",
            "[stages]\npick = { type = 'filter', match = 'vlan' }",
            true,
        ),
    ] {
        let line = netslice_lab::Line::new()?;
        let ports = "ports = { left = 'left', right = 'right' }";
        let text =
            format!("links = [{links}, 'hop.1 <-> right']\n{ports}\n{stages}\nhop.type = 'nat'");
        fs::write(site.path("graph.toml"), text)?;
        let tool = site.start_in(&line.middle, "run $graph.toml")?;
        let datagram = udp("198.18.0.2:1", "198.19.0.2:2");
        Probe::on(&line.a)?.send_all(&[datagram.clone().vlan(5, 0).build(), datagram.build()]);
        site.await_stats(&tool, "the untagged frame", |stats| !stats.account.dropped.is_empty())?;
        assert_eq!(stop(tool)?.account.received, 1 + u64::from(is_taken), "{links}");
    }
    Ok(())
}
