//! What a lease, a router advertisement or a DHCP client's route can do to the gateway's protections.

use crate::gateway_guards::*;
use crate::support::*;
use crate::tunnels::*;
use netslice::port::Intake;
use netslice::wire::{Builder, Mac, neighbour};
use netslice_lab::{Sites, wait_until};
use std::io;
use std::net::{Ipv6Addr, UdpSocket};

/// What a DHCP client or the kernel's SLAAC gives an address.
const LEASE: &str = "valid_lft 600 preferred_lft 600";

fn write_site(lab: &Lab, top: &str, local: &str, remote: &str) -> io::Result<()> {
    let tunnel = format!("remote = '198.18.2.2'\nlocal_nets = {local}\nremote_nets = {remote}");
    lab.write(0, &format!("{top}\n[[tunnel]]\n{tunnel}\n{}", lab.negotiated(0)))
}

/// Whether a datagram from the first gateway's host to `to` leaves by `device`, a neighbour there.
fn leaves_by(lab: &Lab, device: &str, to: &str) -> io::Result<bool> {
    let near = &lab.sites.gateways[0];
    near.output(&format!("ip neighbour replace {to} lladdr 02:00:00:00:00:09 dev {device}"))?;
    let both_ways = Intake::copies().direction(None);
    let mut wiretap = Probe::open(near, &format!("packet:{device}"), both_ways)?;
    let _ = send(near, b"a secret", to);
    let mut sender = Probe::open(near, &format!("packet:{device}"), Intake::nothing())?;
    sender
        .send(&udp("198.18.7.1:9", "198.18.7.2:9").payload(b"the end of all that is sent").build());
    let seen = wiretap.receive_until(|seen| seen.iter().any(|it| it.ends_with(b"is sent")))?;
    Ok(seen.iter().any(|frame| frame.ends_with(b"a secret")))
}

#[test]
fn a_later_subnet_takes_nothing_out_of_a_remote_network() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::routed(1)?)?;
    let near = &lab.sites.gateways[0];
    near.output("ip -6 address flush dev wan scope global")?;
    let write = |more: &str| {
        let top = format!("lan = 'tap:vpn'\nwan = 'wan'\naddress = '198.19.9.1/24'\n{more}");
        write_site(
            &lab,
            &top,
            "['198.19.9.1', '2001:db8:9::1']",
            "['198.19.0.0/21', '2001:db8:5::/48']",
        )
    };
    write("")?;
    let mut gateway = lab.start(0, 1)?;
    let cases = [
        ("wan", "2001:db8:5:1::", 64, LEASE),
        ("lan", "2001:db8:5:2::", 64, LEASE),
        ("lan", "198.19.3.", 24, ""),
    ];
    for (device, net, bits, lifetime) in cases {
        near.output(&format!("ip address add {net}77/{bits} dev {device} {lifetime}"))?;
        await_health(&lab, "", &format!("{}/{bits}: this subnet", ip(&format!("{net}0"))))?;
        assert!(!leaves_by(&lab, device, &format!("{net}1"))?, "{net}");
        reload(&mut gateway)?;
        assert!(!leaves_by(&lab, device, &format!("{net}1"))?, "{net}");
    }
    await_health(&lab, "", "bypass_nets")?;
    write("bypass_nets = '2001:db8:5:1::/64'")?;
    reload(&mut gateway)?;
    assert!(leaves_by(&lab, "wan", "2001:db8:5:1::1")?);
    Ok(())
}

#[test]
fn only_a_static_private_subnet_is_taken_out_of_a_full_tunnel_later() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::routed(1)?)?;
    let near = &lab.sites.gateways[0];
    near.output("ip -6 address flush dev wan scope global")?;
    full_tunnel(&lab, "198.18.2.2", "")?;
    let _gateway = lab.start(0, 1)?;
    near.output("ip address add 2001:db8:5::77/64 dev wan")?;
    near.output("ip address add 2001:db8:6::77/64 dev lan")?;
    near.output("ip address add 198.19.3.77/24 dev lan")?;
    near.output("ip address add 198.19.4.77/24 dev wan")?;
    near.output(&format!("ip address add 198.19.5.77/24 dev lan {LEASE}"))?;
    await_health(&lab, "", "198.19.5.0/24: this subnet")?;
    for (device, to, is_clear) in [
        ("wan", "2001:db8:5::1", false),
        ("lan", "2001:db8:6::1", false),
        ("lan", "198.19.3.1", true),
        ("wan", "198.19.4.1", false),
        ("lan", "198.19.5.1", false),
    ] {
        assert_eq!(leaves_by(&lab, device, to)?, is_clear, "{to}");
    }
    Ok(())
}

#[test]
fn a_narrower_route_under_a_full_tunnel_is_named_and_overridden() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::routed(1)?)?;
    let [near, far] = &lab.sites.gateways;
    full_tunnel(&lab, "198.18.2.2", "")?;
    let hub = "lan = 'tap:vpn'\nwan = 'wan'\naddress = '198.19.9.2/24'\n[[tunnel]]
        local_nets = '0.0.0.0/0'\nremote_nets = '198.19.9.1'\n";
    lab.write(1, &(hub.to_owned() + &lab.negotiated(1)))?;
    let detours = [
        ("198.19.7.53", "198.19.7.53", 1024),
        ("198.19.7.54", "198.19.7.54", 0),
        ("198.19.6.0/24", "198.19.6.1", 0),
    ];
    for (prefix, server, metric) in detours {
        near.output(&format!("ip route add {prefix} via 198.18.1.254 metric {metric}"))?;
        far.output(&format!("ip address add {server} dev lan"))?;
    }
    let checked = run_near(&lab, "gateway $0.toml --check")?.success()?.stderr;
    let [mut gateway, _hub] = [lab.start(0, 1)?, lab.start(1, 1)?];
    for (prefix, server, metric) in detours {
        assert_has(&checked, prefix);
        gateway = gateway.saying(prefix)?;
        await_health(&lab, "degraded", prefix)?;
        wait_until(server, || answers([(near, ip("198.19.9.1")), (far, ip(server))]))?;
        near.output(&format!("ip route delete {prefix} via 198.18.1.254 metric {metric}"))?;
    }
    let is_tidy = || near.output("ip route show root 198.19.6.0/23").is_ok_and(|it| it.is_empty());
    Ok(wait_until("the overrides to go", is_tidy)?)
}

#[test]
fn a_remote_network_that_is_the_wans_subnet_is_guarded_and_dhcp_and_neighbours_pass() -> Test {
    needs_root!("ip");
    for ports in [PORTS, XDP_PORTS] {
        let lab = Lab::new(Sites::routed(1)?)?;
        let near = &lab.sites.gateways[0];
        near.output("ip link set wan address 02:00:00:00:00:02")?;
        write_site(
            &lab,
            ports,
            "['198.18.0.0/24', '2001:db8::/64']",
            "['198.18.1.0/24', '2001:db8:5::/48']",
        )?;
        let refused = lab.refusal(0)?;
        assert!(refused.contains("collides") && !refused.contains("delete"), "{refused}");

        near.output("ip -4 address flush dev wan")?;
        let gateway = lab.start(0, 1)?;
        let mut link = Probe::open(&lab.sites.line.middle, "packet:left", Intake::copies())?;
        let client = near.run(|| UdpSocket::bind("0.0.0.0:68"))?;
        client.set_read_timeout(Some(netslice_lab::WAIT_TIMEOUT))?;
        let to_all = |from| udp(from, "255.255.255.255:68").macs(Mac([2; 6]), Mac([0xff; 6]));
        link.send(&to_all("198.18.1.254:9").build());
        link.send(&to_all("198.18.1.254:67").build());
        assert_eq!(client.recv_from(&mut [0; 64])?.1.port(), 67);

        near.output(&format!("ip address add 198.18.1.1/24 dev wan {LEASE}"))?;
        await_health(&lab, "", "198.18.1.0/24: this subnet")?;
        // Only the last of these is for the host's own DHCP client.
        link.send(&udp("198.18.1.253:9", "198.18.1.1:68").build());
        link.send(&udp("198.18.1.253:67", "198.18.0.1:68").build());
        link.send(&udp("198.18.1.254:67", "198.18.1.1:68").build());
        assert_eq!(client.recv_from(&mut [0; 64])?.1.to_string(), "198.18.1.254:67");

        let own: Ipv6Addr = "2001:db8:0:1::1".parse()?;
        let question = [&own.octets()[..], &[1, 1, 2, 0, 0, 0, 0, 1]].concat();
        for (from, hop_limit) in [("2001:db8:5::1", 254), ("2001:db8:5::2", 255)] {
            let asking = Builder::icmp(ip(from), own.into(), neighbour::SOLICITATION, 0, 0);
            link.send(&asking.ttl(hop_limit).payload(&question).build());
        }
        let is_answer = |frame: &Vec<u8>| frame.get(54) == Some(&neighbour::ADVERTISEMENT);
        link.receive_until(|seen| seen.iter().any(is_answer))?;
        // These are the two unicast datagrams and the solicitation that a router could have forwarded.
        assert_eq!(stop(gateway)?.account.dropped["clear"], 3);
    }
    Ok(())
}

#[test]
fn with_all_addresses_local_only_the_wans_own_are_reachable_in_the_clear() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::routed(1)?)?;
    let near = &lab.sites.gateways[0];
    near.output("ip link set wan address 02:00:00:00:00:02")?;
    near.output("ip link set lo up")?;
    near.output("ip link add other up type veth peer name other_end")?;
    near.output("ip address add 198.19.20.1/24 dev lo")?;
    near.output("ip address add 198.19.21.1/32 dev lo")?;
    near.output("ip address add 198.18.1.9/32 dev other")?;
    let top = format!("{PORTS}\nbypass_nets = '198.19.21.1'");
    write_site(&lab, &top, "'0.0.0.0/0'", "'198.19.9.0/24'")?;
    let _gateway = lab.start(0, 1)?;
    near.output("ip address add 198.19.22.1/24 dev other")?;

    let mut stranger = Probe::open(&lab.sites.line.middle, "packet:left", Intake::nothing())?;
    let service = near.run(|| UdpSocket::bind("0.0.0.0:9"))?;
    service.set_read_timeout(Some(netslice_lab::WAIT_TIMEOUT))?;
    let guarded = ["198.19.20.1", "198.19.20.2", "198.18.1.9", "198.19.22.1", "198.18.0.1"];
    let open = ["198.18.1.1", "198.19.21.1"];
    for to in guarded.iter().chain(&open) {
        stranger.send(&udp("198.18.1.254:9", &format!("{to}:9")).payload(to.as_bytes()).build());
    }
    // Any of the others would have come before these.
    for to in open {
        let mut payload = [0; 64];
        let len = service.recv(&mut payload)?;
        assert_eq!(String::from_utf8_lossy(&payload[..len]), to);
    }
    Ok(())
}
