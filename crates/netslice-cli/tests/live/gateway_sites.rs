//! Sites as people build them: hubs, managed gateways, VPN servers and changing addresses.

use crate::gateway_guards::{await_health, ip, send};
use crate::support::*;
use crate::tunnels::*;
use netslice::port::Intake;
use netslice_lab::{Line, Namespace, Sites, transfer, wait_until};
use std::io;
use std::net::IpAddr;

fn exchange(client: &Namespace, server: &Namespace, address: IpAddr) -> io::Result<IpAddr> {
    let (client, server) = transfer::connect(client, server, address)?;
    transfer::tcp(&client, &server, 2 << 20)?;
    transfer::tcp(&server, &client, 2 << 20)?;
    Ok(server.peer_addr()?.ip())
}

/// A third machine on the WAN's router, at 198.18.3.3.
fn third_machine(lab: &Lab) -> io::Result<Namespace> {
    let machine = Namespace::new()?;
    let router = &lab.sites.line.middle;
    router.veth("third", &machine, "wan", 1)?;
    router.add_address("third", ip("198.18.3.254"), 24)?;
    machine.add_address("wan", ip("198.18.3.3"), 24)?;
    machine.add_default_route(ip("198.18.3.254"))?;
    Ok(machine)
}

#[test]
fn a_hub_carries_traffic_from_spoke_to_spoke() -> Test {
    needs_root!("ip", "nft", "traceroute");
    const HUB: &str = "198.18.0.0/24";
    const SPOKES: [&str; 2] = ["198.19.0.0/24", "198.19.3.0/24"];
    const ON_TAP: &str = "lan = 'tap:vpn'\nwan = 'wan'\naddress = '198.19.7.1/24'";
    for (hub_ports, features) in
        [(PORTS, ""), (PORTS, "split_tcp = true\nfec = 'auto'"), (ON_TAP, "")]
    {
        let lab = Lab::new(Sites::routed(1)?)?;
        let Line { a, b, .. } = &lab.sites.line;
        let laptop = third_machine(&lab)?;
        let laptop_key = lab.folder.run("gateway keygen $2.key")?.success()?.stdout;
        let nets = |spoke: usize| (format!("['{HUB}', '{}']", SPOKES[1 - spoke]), SPOKES[spoke]);
        let from_hub = |spoke| {
            let (others, own) = nets(spoke);
            format!("[[tunnel]]\nlocal_nets = {others}\nremote_nets = '{own}'\n")
        };
        let to_hub = |spoke| {
            let (others, own) = nets(spoke);
            format!(
                "[[tunnel]]\nremote = '198.18.1.1'\nlocal_nets = '{own}'\nremote_nets = {others}\n"
            )
        };
        let first = format!("{}{features}\n{}", from_hub(0), lab.negotiated(0));
        let second =
            format!("private_key_file = '0.key'\npeer_public_key = '{}'", laptop_key.trim());
        lab.write(0, &format!("{hub_ports}\n{first}{}{second}", from_hub(1)))?;
        lab.write(1, &format!("{PORTS}\n{}{features}\n{}", to_hub(0), lab.negotiated(1)))?;
        let keys = lab.negotiated(1).replace("1.key", "2.key");
        lab.write(2, &format!("{}\n{}{keys}", ON_TAP.replace(".7.", ".3."), to_hub(1)))?;
        if hub_ports == ON_TAP {
            lab.sites.gateways[0].sysctl("ipv4/ip_forward", "1")?;
            lab.sites.gateways[0].sysctl("ipv4/conf/all/send_redirects", "0")?;
            lab.sites.gateways[0].sysctl("ipv4/conf/default/send_redirects", "0")?;
        }

        let [hub, _spoke] = lab.join([2, 1])?;
        let _laptop = lab.folder.start_in(&laptop, "gateway $2.toml --slices 1")?;
        wait_until("the other spoke", || {
            answers([(&laptop, ip("198.19.3.1")), (b, Line::FAR[0])])
        })?;
        assert_eq!(exchange(&laptop, b, Line::FAR[0])?, ip("198.19.3.1"));
        exchange(&laptop, a, Line::B[0])?;
        // The hub is a hop, and its ICMP error finds its way back.
        let hops = traceroute(b, "198.19.3.1")?;
        assert!(hops.len() == 3 && !hops.contains(&"*".into()), "{hub_ports} {features}: {hops:?}");
        let account = stop(hub)?.account;
        assert!(!account.dropped.contains_key("no_tunnel"), "{account}");
    }
    Ok(())
}

#[test]
fn a_gateway_is_managed_over_its_own_tunnel() -> Test {
    needs_root!("ip", "nft");
    const GRAPH: &str = "links = ['lan <-> selectors <-> esp <-> wan']
        services.site = { type = 'gateway', site = '0.toml' }
        stages = { selectors = { type = 'selectors' }, esp = { type = 'esp' } }";
    let own_addresses = [ip("198.18.0.1"), ip("2001:db8::1")];
    for (ports, command) in [(PORTS, "gateway $0.toml"), (XDP_PORTS, "run $graph.toml")] {
        let lab = Lab::new(Sites::routed(1)?)?;
        let Sites { line, gateways: [near, far], .. } = &lab.sites;
        lab.configure(ports, 0, "")?;
        std::fs::write(lab.folder.path("graph.toml"), GRAPH)?;
        near.sysctl("ipv4/conf/all/rp_filter", "1")?;
        let gateway = lab.folder.start_in(near, &format!("{command} --name side0"))?;
        let _far = lab.start(1, 1)?;
        lab.await_tunnel()?;
        let mut wiretap = lab.wiretap()?;
        send(near, b"nobody may read this", "198.19.0.2")?;
        send(near, b"the end", "198.18.2.2")?;
        let seen = wiretap.receive_until(|seen| seen.iter().any(|it| it.ends_with(b"the end")))?;
        assert!(!seen.iter().any(|frame| frame.ends_with(b"read this")));

        for (own, far_host) in own_addresses.into_iter().zip(Line::FAR) {
            exchange(&line.b, near, own)?;
            assert_eq!(exchange(near, &line.b, far_host)?, own);
        }
        assert_eq!(exchange(near, far, ip("198.19.0.1"))?, own_addresses[0]);

        // The routes follow the host's address.
        near.output("ip address delete 198.18.0.1/24 dev lan")?;
        near.output("ip address add 198.18.0.7/24 dev lan")?;
        let route = || near.output("ip route get 198.19.0.2").unwrap_or_default();
        wait_until("the new source", || route().contains("src 198.18.0.7"))?;
        await_health(&lab, "healthy", "")?;
        assert_has(&gateway.stop()?.stderr, "run `netslice gateway down");
    }
    Ok(())
}

#[test]
fn a_full_tunnel_server_runs_beside_the_kernels_masquerade() -> Test {
    needs_root!("ip", "nft");
    for wan in ["wan", "udp:wan"] {
        let lab = Lab::new(Sites::routed(1)?)?;
        let [server, client] = &lab.sites.gateways;
        let router = &lab.sites.line.middle;
        let internet = third_machine(&lab)?;
        server.sysctl("ipv4/ip_forward", "1")?;
        server.output("nft add table ip nat")?;
        server.output("nft add chain ip nat out { type nat hook postrouting priority 100 ; }")?;
        server.output("nft add rule ip nat out oifname wan masquerade")?;
        let top = |host| format!("lan = 'tap:vpn'\nwan = '{wan}'\naddress = '198.19.9.{host}/24'");
        let nets = "local_nets = '0.0.0.0/0'\nremote_nets = '198.19.9.2/32'";
        lab.write(0, &format!("{}\n[[tunnel]]\n{nets}\n{}", top(1), lab.negotiated(0)))?;
        let nets = "remote = '198.18.1.1'\nremote_nets = '0.0.0.0/0'";
        lab.write(1, &format!("{}\n[[tunnel]]\n{nets}\n{}", top(2), lab.negotiated(1)))?;
        let gateways = [lab.start(0, 1)?, lab.start(1, 1)?];
        lab.await_state(0, " up ")?;
        assert_eq!(exchange(client, &internet, ip("198.18.3.3"))?, ip("198.18.1.1"));
        await_health(&lab, "healthy", "")?;

        // What is not a reply must not be forwarded from the WAN, with or without the gateway.
        drop(gateways);
        let mut host = Probe::open(&lab.sites.line.a, "packet:eth0", Intake::copies())?;
        router.output("ip route add 198.18.0.0/24 via 198.18.1.1")?;
        send(router, b"uninvited", "198.18.0.2")?;
        wait_until("the drop", || {
            server.output("nft list ruleset").is_ok_and(|rules| rules.contains("packets 1 "))
        })?;
        send(server, b"the end", "198.18.0.2")?;
        let seen = host.receive_until(|seen| seen.iter().any(|it| it.ends_with(b"the end")))?;
        assert!(!seen.iter().any(|frame| frame.ends_with(b"uninvited")));
    }
    Ok(())
}

#[test]
fn traffic_follows_a_new_wan_address() -> Test {
    needs_root!("ip", "nft");
    let cases = [
        ("wan", 0, "198.18.1.1/24", "198.18.1.77/24", "198.18.1.254"),
        ("udp:wan", 0, "198.18.1.1/24", "198.18.1.77/24", "198.18.1.254"),
        ("wan", 1, "2001:db8:0:1::1/64", "2001:db8:0:1::77/64", "2001:db8:0:1::fe"),
    ];
    for (wan, family, old, new, router) in cases {
        let lab = Lab::new(Sites::routed(1)?)?;
        let near = &lab.sites.gateways[0];
        lab.configure(&format!("lan = 'lan'\nwan = '{wan}'"), family, "keepalive = 'off'")?;
        let _gateways = lab.join([1, 1])?;
        near.output(&format!("ip address delete {old} dev wan"))?;
        lab.await_state(0, "lost our outer address")?;

        near.output(&format!("ip address add {new} dev wan"))?;
        near.output(&format!("ip route replace default via {router}"))?;
        // No data is sent, so only the gateway's own packets can tell the peer.
        lab.await_state(1, new.split('/').next().unwrap())?;
        lab.await_state(0, " up ")?;
        lab.transfer(1 << 20)?;
    }
    Ok(())
}
