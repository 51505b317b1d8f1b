//! Route-based tunnels: two with the BIRD configuration that `docs/cloud-vpn.md` explains, and one with a static route.

use crate::failover::bird;
use crate::gateway_guards::{await_health, kill};
use crate::support::*;
use crate::tunnels::Lab;
use netslice::port::Intake;
use netslice_lab::{Line, Process, Sites, transfer, wait_until};
use std::io;
use std::net::UdpSocket;
use std::time::Instant;

const BIRD: &str = include_str!("../../../../examples/bird-vpn.conf");

/// The second site has an outer address for each tunnel, as a cloud has.
fn site_file(side: usize) -> String {
    let tunnel = |number: usize| {
        let outer = if side == 0 {
            format!("remote = '198.18.2.{}'", 2 + number)
        } else {
            format!("local = '198.18.2.{}'\nremote = '198.18.1.1'", 2 + number)
        };
        let inside = format!("198.18.{}", 10 + number);
        format!(
            "[[tunnel]]\n{outer}\ninside = '{inside}.{}/30'\ninside_peer = '{inside}.{}'
             protected_nets = ['{}']\n[tunnel.ike]\npsk_file = 'site.psk'\nliveness_timeout = '6s'\n",
            2 - side,
            1 + side,
            Sites::NETS[1 - side][0],
        )
    };
    format!("lan = 'tap:vpn'\nwan = 'wan'\n{}{}", tunnel(0), tunnel(1))
}

#[test]
fn bgp_moves_traffic_to_the_other_tunnel_and_nothing_leaks_without_one() -> Test {
    needs_root!("ip", "nft", "bird");
    let lab = crate::ike::lab(Sites::routed(1)?)?;
    let Sites { line, gateways, .. } = &lab.sites;
    gateways[1].add_address("wan", [198, 18, 2, 3].into(), 24)?;
    let near = BIRD.replace("169.254.", "198.18.");
    let swaps =
        [("10.2;", "10.1;"), (".1 as 64512", ".2 as 65000"), ("local as 65000", "local as 64512")];
    let swaps = swaps
        .into_iter()
        .chain([("198.18.0.0/24", "198.19.0.0/24"), ("198.19.0.0/16", "198.18.0.0/16")]);
    let far = swaps.fold(near.clone(), |text, (from, to)| text.replace(from, to));
    let mut running = Vec::new();
    for (side, configuration) in [near, far].iter().enumerate() {
        gateways[side].sysctl("ipv4/ip_forward", "1")?;
        lab.write(side, &site_file(side))?;
        running.push(lab.start(side, 1)?);
        running.push(bird(&lab.folder, &gateways[side], &format!("bird{side}"), configuration)?);
    }
    let route = || gateways[0].output("ip route show 198.19.0.0/24 proto bird").unwrap_or_default();
    let await_route = |next_hop: &str| wait_until(next_hop, || route().contains(next_hop));
    let filter = |command: &str| line.middle.output(&format!("nft {command}"));
    filter("add table ip it ; add chain ip it cut { type filter hook forward priority 0 ; }")?;
    let cut = |host: u8| {
        filter(&format!(
            "flush chain ip it cut ; add rule ip it cut ip daddr 198.18.2.{host} drop ; \
             add rule ip it cut ip saddr 198.18.2.{host} drop"
        ))
    };
    lab.await_tunnel()?;
    // BGP's hold time is four minutes, so only the liveness check can end these waits.
    for (host, next_hop) in [(3, "198.18.10.1"), (2, "198.18.11.1"), (3, "198.18.10.1")] {
        filter("flush chain ip it cut")?;
        wait_until("two BGP sessions", || {
            let sessions = gateways[0].output("ss -Htn state established").unwrap_or_default();
            sessions.lines().count() == 2 && lab.tunnels(0).matches(" up ").count() == 2
        })?;
        let started = Instant::now();
        cut(host)?;
        await_route(next_hop)?;
        lab.await_tunnel()?;
        println!("traffic went by {next_hop} after {:.1?}", started.elapsed());
        lab.await_state(0, " silent ")?;
    }

    filter("add rule ip it cut meta l4proto udp drop")?;
    wait_until("no route", || route().is_empty())?;
    assert!(gateways[0].output("ip route get 198.19.0.2").is_err());
    Ok(())
}

fn has_inside_address(lab: &Lab) -> bool {
    lab.sites.gateways[0].output("ip address show vpn").is_ok_and(|it| it.contains("198.18.10.2"))
}

fn route_into_tunnel(lab: &Lab) -> io::Result<()> {
    wait_until("the inside address", || has_inside_address(lab))?;
    lab.sites.gateways[0].output("ip route replace 198.19.0.0/24 via 198.18.10.1")?;
    lab.await_tunnel()
}

/// The first site has a route-based tunnel on a TAP that outlives it. The second has a LAN device, as a firewall has,
/// and so sends the longest packets that the cipher allows.
fn start_with_inside(inside: &str) -> io::Result<(Lab, [Process; 2])> {
    let lab = crate::ike::lab(Sites::routed(1)?)?;
    let near = &lab.sites.gateways[0];
    near.sysctl("ipv4/ip_forward", "1")?;
    near.output("ip link set wan address 02:00:00:00:00:02")?;
    near.output("ip tuntap add dev vpn mode tap multi_queue")?;
    let ike = "[tunnel.ike]\npsk_file = 'site.psk'\n";
    let near_tunnel = format!("{inside}\nprotected_nets = '198.19.0.0/24'\nremote = '198.18.2.2'");
    lab.write(0, &format!("lan = 'tap:vpn'\nwan = 'wan'\n[[tunnel]]\n{near_tunnel}\n{ike}"))?;
    let far_tunnel = "local_nets = '198.19.0.0/24'\nremote_nets = '198.18.0.0/24'";
    lab.write(1, &format!("lan = 'lan'\nwan = 'wan'\n[[tunnel]]\n{far_tunnel}\n{ike}"))?;
    let far = lab.start(1, 1)?;
    let gateways = [lab.start(0, 1)?, far];
    Ok((lab, gateways))
}

fn with_a_static_route() -> io::Result<(Lab, [Process; 2])> {
    let (lab, gateways) =
        start_with_inside("inside = '198.18.10.2/30'\ninside_peer = '198.18.10.1'")?;
    route_into_tunnel(&lab).map(|()| (lab, gateways))
}

/// The addresses only choose the tunnel here. No packet has them.
#[test]
fn the_link_local_inside_addresses_of_the_clouds_lead_into_a_tunnel() -> Test {
    needs_root!("ip", "nft");
    let (lab, _gateways) =
        start_with_inside("inside = '169.254.10.2/30'\ninside_peer = '169.254.10.1'")?;
    let host = &lab.sites.gateways[0];
    wait_until("the route to the peer", || {
        let route = host.output("ip route get 169.254.10.1").unwrap_or_default();
        route.contains("dev vpn src 169.254.10.2")
    })?;
    host.output("ip route add 198.19.0.0/24 via 169.254.10.1")?;
    Ok(lab.await_tunnel()?)
}

#[test]
fn full_sized_packets_cross_a_route_based_tunnel_or_their_sender_is_told() -> Test {
    needs_root!("ip", "nft");
    let (lab, [near, _far]) = with_a_static_route()?;
    let Line { a, b, .. } = &lab.sites.line;
    let (client, server) = transfer::connect(a, b, Line::FAR[0])?;
    transfer::tcp(&server, &client, 500_000)?;
    transfer::tcp(&client, &server, 500_000)?;
    let path_mtu = || b.output(&format!("ip route get {}", Line::B[0])).unwrap_or_default();
    assert!(!path_mtu().contains("mtu"), "TCP has needed ICMP");
    let sender = b.run(|| UdpSocket::bind((Line::FAR[0], 0)))?;
    sender.send_to(&[0; 1438 - 28], (Line::B[0], 9))?;
    wait_until("the error", || path_mtu().contains("mtu 1406"))?;
    assert_eq!(stop(near)?.account.dropped.get("too_big"), Some(&1));
    Ok(())
}

#[test]
fn a_route_based_tunnel_keeps_its_route_and_its_guards_while_the_host_changes() -> Test {
    needs_root!("ip", "nft");
    let (lab, [near, _far]) = with_a_static_route()?;
    let host = &lab.sites.gateways[0];
    // A second gateway for the same file cannot start, and must leave the first one's addresses alone.
    lab.refusal(0)?;
    lab.await_tunnel()?;

    host.output("ip route add 198.19.0.0/24 via 198.18.1.254 metric 50")?;
    await_health(&lab, "degraded", "a route leads around the tunnel")?;
    lab.await_tunnel()?;
    host.output("ip route delete 198.19.0.0/24 via 198.18.1.254")?;

    host.output("ip address flush dev vpn")?;
    route_into_tunnel(&lab)?;
    host.output("ip neighbour flush dev vpn nud all")?;
    lab.await_tunnel()?;

    let mut forger = Probe::open(&lab.sites.line.middle, "packet:left", Intake::nothing())?;
    for (from, to) in [("198.19.0.2:9", "198.18.1.1:9"), ("198.18.1.254:9", "198.18.10.2:9")] {
        forger.send(&udp(from, to).build());
    }
    lab.folder.await_stats(&near, "the drops", |it| it.account.dropped.get("clear") == Some(&2))?;
    Ok(())
}

#[test]
fn a_tap_that_outlives_the_gateway_does_not_keep_the_inside_address() -> Test {
    needs_root!("ip", "nft");
    let (lab, [near, far]) = with_a_static_route()?;
    stop(near)?;
    assert!(!has_inside_address(&lab));
    let mut near = lab.start(0, 1)?;
    route_into_tunnel(&lab)?;
    kill(&mut near)?;
    stop(far)?;
    assert!(has_inside_address(&lab));
    let _near = lab.start(0, 1)?;
    Ok(wait_until("its removal", || !has_inside_address(&lab))?)
}
