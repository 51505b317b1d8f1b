//! Two route-based tunnels with BGP, with the BIRD configuration that `docs/cloud-vpn.md` explains.

use crate::failover::bird;
use crate::support::*;
use netslice_lab::{Sites, wait_until};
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
