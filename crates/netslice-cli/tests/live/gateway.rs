//! Gateways between real hosts.

use crate::offloads::exchange_between;
use crate::support::*;
use crate::tunnels::*;
use netslice::port::Intake;
use netslice::wire::Packet;
use netslice_lab::{Line, Namespace, Signal, Sites, transfer, wait_until};
use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, UdpSocket};

#[test]
fn tcp_and_udp_cross_every_kind_of_tunnel() -> Test {
    needs_root!("ip");
    for (ports, family, slices, more, state) in [
        (PORTS, 0, [2, 2], "rekey_bytes = '16MiB'", "aes128-gcm local 198.18.1.1"),
        (XDP_PORTS, 1, [1, 2], "encapsulation = 'esp'\ncipher = 'aes256-gcm'", "esp sas 1+2"),
        (PORTS, 1, [2, 1], "cipher = 'chacha20-poly1305'", "udp sas 2+1"),
        (PORTS, 0, [2, 2], "manual", "esp sas 1+1"),
    ] {
        let lab = Lab::new(Sites::cabled(2)?)?;
        lab.configure(ports, family, more)?;
        let gateways = lab.join(slices)?;
        exchange_between(&lab.sites.line, [Line::B, Line::FAR], true)?;
        assert_has(&lab.tunnels(0), state);
        assert_eq!(lab.handshakes(0) > 2, more.contains("rekey"));
        for gateway in gateways {
            let account = stop(gateway)?.account;
            let faults = ["bad_icv", "replayed", "outside_selectors", "no_sequence_number"];
            assert!(faults.iter().all(|it| !account.dropped.contains_key(*it)), "{account}");
        }
        // Decrypted TCP was joined again: 128 MiB are over 90,000 segments.
        let frames = lab.sites.line.b.counters("eth0")?.received;
        assert_eq!(frames < 60_000, ports == PORTS, "{frames}");
    }
    Ok(())
}

#[test]
fn tcp_goes_on_while_a_gateways_stages_are_remapped() -> Test {
    needs_root!("ip");
    for (more, stages) in [
        ("rekey_bytes = '8MiB'", &["esp"][..]),
        ("manual", &["esp"]),
        ("fec = '8,3'\ndedup = '1MiB'", &["esp", "accelerate", "selectors"]),
    ] {
        let lab = Lab::new(Sites::cabled(2)?)?;
        lab.configure(PORTS, 0, more)?;
        let gateways = lab.join([2, 1])?;
        std::thread::scope(|scope| -> Test {
            let transfer = scope.spawn(|| lab.transfer(8 << 20));
            for remap in (0..).take_while(|&remap| remap < 12 || !transfer.is_finished()) {
                let stage = stages[remap % stages.len()];
                let mapping = ["--replicas 3", "--replicas 1", "--replicas 4", ""][remap % 4];
                let side = remap / 4 % 2;
                lab.folder.run(&format!("ctl -i side{side} map {stage} {mapping}"))?.success()?;
            }
            Ok(transfer.join().unwrap()?)
        })?;
        lab.transfer(1 << 20)?;
        for gateway in gateways {
            let account = stop(gateway)?.account;
            let faults = ["bad_icv", "replayed", "outside_selectors", "no_sequence_number"];
            assert!(faults.iter().all(|it| !account.dropped.contains_key(*it)), "{account}");
        }
    }
    Ok(())
}

#[test]
fn the_gateways_own_connections_never_stall() -> Test {
    needs_root!("ip");
    for ports in [PORTS, XDP_PORTS] {
        let lab = Lab::new(Sites::cabled(1)?)?;
        lab.configure(ports, 0, "")?;
        let [mut near, _far] = lab.join([1, 1])?;
        let Sites { line, gateways, ends } = &lab.sites;
        let sessions = [
            transfer::connect(&line.a, &gateways[0], Line::A[0])?,
            transfer::connect(&gateways[1], &gateways[0], ends[0][0])?,
            transfer::connect(&gateways[0], &gateways[1], ends[1][1])?,
        ];
        for _ in 0..2 {
            for (client, server) in &sessions {
                for host in gateways.iter().chain([&line.a]) {
                    host.output("ip neigh flush all")?;
                }
                transfer::tcp(client, server, 1 << 20).and(transfer::tcp(
                    server,
                    client,
                    1 << 20,
                ))?;
            }
            freeze(&mut near)?;
        }
    }
    Ok(())
}

pub fn narrow_the_path(router: &Namespace, mtu: usize) -> io::Result<()> {
    ["left", "right"].into_iter().zip(1..).try_for_each(|(device, subnet)| {
        let way = format!("dev {device} mtu lock {mtu}");
        router.output(&format!("ip route replace 198.18.{subnet}.0/24 {way}"))?;
        router.output(&format!("ip route add 2001:db8:0:{subnet}::/64 metric 1 {way}")).map(drop)
    })
}

/// Sends datagrams of every size from 1,200 to 1,600, each until it arrives or its sender is told.
pub fn every_size(line: &Line, family: usize, dont_fragment: bool) -> Test {
    use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery as V4, Ipv6PathMtuDiscovery as V6};
    let [near, far] =
        transfer::udp_pair([(&line.a, Line::B[family]), (&line.b, Line::FAR[family])])?;
    match (family, dont_fragment) {
        (0, _) => {
            sockopt::set_ip_mtu_discover(&near, if dont_fragment { V4::DO } else { V4::DONT })?
        }
        (_, true) => sockopt::set_ipv6_mtu_discover(&near, V6::DO)?,
        _ => {}
    }
    far.set_nonblocking(true)?;
    let data = transfer::pattern(1600);
    let mut datagram = [0; 2000];
    let mut arrives = |len: usize| {
        let payload = &data[..len - [28, 48][family]];
        let mut is_told = near.send(payload).is_err();
        wait_until(&format!("{len} bytes or an error"), || {
            is_told = is_told || near.take_error().unwrap().is_some();
            is_told || far.recv(&mut datagram).is_ok_and(|got| datagram[..got] == *payload)
        })
        .map(|()| !is_told)
    };
    for len in 1200..=1600 {
        if !arrives(len)? {
            let mtu = if family == 0 { sockopt::ip_mtu(&near)? } else { sockopt::ipv6_mtu(&near)? };
            // A host fragments IPv6 itself, once it has been told.
            assert!(dont_fragment || family == 1, "{len}");
            assert!(
                mtu > 1150 && arrives(if dont_fragment { mtu as usize } else { len })?,
                "{len}"
            );
        }
    }
    Ok(())
}

#[test]
fn no_size_vanishes() -> Test {
    needs_root!("ip", "nft");
    for (family, narrow) in [(0, ""), (1, ""), (0, "path"), (0, "port"), (1, "port"), (1, "route")]
    {
        let lab = Lab::new(Sites::routed(1)?)?;
        let Sites { line, gateways, .. } = &lab.sites;
        if !narrow.is_empty() {
            narrow_the_path(&line.middle, 1280)?;
        }
        if narrow == "port" {
            for gateway in gateways {
                gateway.output("ip link set wan mtu 1280")?;
            }
        }
        if narrow == "route" {
            gateways[0].output("ip route replace default via 2001:db8:0:1::fe mtu 1280")?;
        }
        lab.configure(PORTS, family, "")?;
        let _gateways = lab.join([2, 2])?;
        if narrow == "path" || narrow == "route" {
            // While the gateway learns of it, the MTU that a sender was told may not be the last.
            lab.await_state(0, ["mtu 1214", "mtu 1198"][family])?;
        }
        for (inner, dont_fragment) in [(0, false), (0, true), (1, true), (1, false)] {
            every_size(line, inner, dont_fragment)
                .map_err(|error| format!("{family} {narrow} {inner} {dont_fragment}: {error}"))?;
        }
    }
    Ok(())
}

#[test]
fn tcp_completes_with_icmp_blocked() -> Test {
    needs_root!("ip", "nft");
    for (family, mtu, blocks_outside) in
        [(0, 1500, true), (0, 1280, true), (1, 1280, false), (1, 1280, true)]
    {
        let lab = Lab::new(Sites::routed(1)?)?;
        let Line { a, middle, b } = &lab.sites.line;
        narrow_the_path(middle, mtu)?;
        for (host, hook) in [(a, "input"), (b, "input"), (middle, "output")] {
            host.output("nft add table inet it")?;
            host.output(&format!(
                "nft add chain inet it rules {{ type filter hook {hook} priority 0 ; }}"
            ))?;
            if hook == "input" || blocks_outside {
                host.output("nft add rule inet it rules icmp type destination-unreachable drop")?;
                host.output("nft add rule inet it rules icmpv6 type packet-too-big drop")?;
            }
        }
        lab.configure(PORTS, family, "")?;
        let _gateways = lab.join([1, 1])?;
        // The gateways find out how narrow the path is when the first transfer has begun.
        lab.transfer(4 << 20).map_err(|error| format!("{family} {mtu}: {error}"))?;
    }
    Ok(())
}

#[test]
fn killed_ends_come_back_and_never_repeat_a_number_or_show_a_byte() -> Test {
    needs_root!("ip");
    let secret = b"nobody may read this";
    let run = |keys: &str| -> Test {
        let lab = Lab::new(Sites::routed(2)?)?;
        let Sites { line, gateways, .. } = &lab.sites;
        lab.configure(PORTS, 0, keys)?;
        let mut wiretap = lab.wiretap()?;
        let mut seen = Vec::new();
        let pair = transfer::udp_pair([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])])?;
        let mut running = lab.join([2, 2])?;
        for side in (0..20).map(|round| round % 2) {
            (0..50).try_for_each(|number| transfer::round_trip(&pair, number).map(drop))?;
            running[side].signal(Signal::KILL)?;
            wait_until("its end", || running[side].has_ended())?;
            // Even a kernel that has been told to forward finds no way.
            gateways[side].sysctl("ipv4/conf/lan/forwarding", "1")?;
            let host = [&line.a, &line.b][side];
            let to = [Line::FAR[0], Line::B[0]][side];
            for sender in [host, &gateways[side]] {
                let _ = sender.run(|| UdpSocket::bind("0.0.0.0:0")?.send_to(secret, (to, 9)));
            }
            assert_has(&lab.refusal(side)?, "net.ipv4.conf.lan.forwarding=0");
            gateways[side].sysctl("ipv4/conf/lan/forwarding", "0")?;
            running[side] = lab.start(side, 2)?;
            lab.await_tunnel()?;
            seen.extend(wiretap.receive(0)?);
        }
        let headers: Vec<_> = seen.iter().filter_map(|frame| esp_header(frame)).collect();
        assert!(
            headers.len() > 2000 && headers.iter().collect::<HashSet<_>>().len() == headers.len()
        );
        let is_outer = |packet: Packet<&[u8]>| {
            [packet.source(), packet.destination()]
                .iter()
                .all(|end| lab.sites.ends.as_flattened().contains(end))
                || packet.protocol() == 58
        };
        assert!(seen.iter().all(|frame| Packet::parse(&frame[..]).ok().is_none_or(is_outer)));
        assert!(seen.iter().all(|frame| !frame.windows(secret.len()).any(|it| it == secret)));

        let mut attacker = Probe::open(&line.middle, "packet:right", Intake::nothing())?;
        let old = seen.iter().filter(|frame| frame[30..34] == [198, 18, 2, 2] && frame[12] == 8);
        pair[1].set_nonblocking(true)?;
        let before = lab.folder.stats(&running[1])?.account;
        let delivered = || {
            Ok::<_, io::Error>(
                snmp(&line.b, "Udp", "NoPorts")? + u64::from(pair[1].recv(&mut [0]).is_ok()),
            )
        };
        let earlier = delivered()?;
        let old = old.take(500);
        let count = old.inspect(|frame| attacker.send(frame)).count() as u64;
        lab.folder.await_stats(&running[1], "the replay", |it| {
            it.account.received >= before.received + count
        })?;
        running.into_iter().try_for_each(|gateway| stop(gateway).map(drop))?;
        assert_eq!((count, delivered()?), (500, earlier));

        assert_has(&gateways[0].output("ip -6 route")?, "blackhole 2001:db8:1::/64");
        lab.folder
            .spawn(gateways[0].command(NETSLICE), "gateway down $0.toml")?
            .wait()?
            .success()?;
        assert!(
            !(gateways[0].output("ip route")? + &gateways[0].output("ip -6 route")?)
                .contains("blackhole")
        );
        Ok(())
    };
    std::thread::scope(|scope| {
        let manual = scope.spawn(|| run("manual").map_err(|error| error.to_string()));
        run("").and(Ok(manual.join().unwrap()?))
    })
}

#[test]
fn two_machines_with_one_device_each_meet_through_a_nat_that_rebinds() -> Test {
    needs_root!("ip", "nft", "ping");
    let lab = Lab::new(Sites::routed(2)?)?;
    let Sites { line, gateways: [hidden, public], .. } = &lab.sites;
    let nat = |rule: &str| line.middle.output(&format!("nft {rule}"));
    nat("add table ip it")?;
    nat("add chain ip it zone { type filter hook prerouting priority -300 ; }")?;
    nat("add chain ip it out { type nat hook postrouting priority 100 ; }")?;
    nat("add rule ip it out oifname right ip protocol udp masquerade to :20000")?;
    nat("add chain ip it in { type filter hook forward priority 0 ; }")?;
    nat("add rule ip it in iifname right ip protocol udp ct state new drop")?;
    // As on a host with containers. All of the first machine's traffic goes into the tunnel.
    hidden.sysctl("ipv4/ip_forward", "1")?;
    let common = "lan = 'tap:vpn'\nwan = 'wan'\nlisten_port = 51000\naddress";
    lab.write(
        0,
        &format!(
            "{common} = ['198.19.9.1/24', '2001:db8:9::1/64']\n[[tunnel]]\nremote = '198.18.2.2'
         remote_nets = ['0.0.0.0/0', '2001:db8:9::2']\nkeepalive = '1s'\n{}",
            lab.negotiated(0)
        ),
    )?;
    lab.write(1, &format!(
        "{common} = ['198.19.9.2/24', '2001:db8:9::2/64']\n[[tunnel]]
         local_nets = ['0.0.0.0/0', '2001:db8:9::2']\nremote_nets = ['198.19.9.1', '2001:db8:9::1']\n{}",
        lab.negotiated(1)
    ))?;
    let _running = [lab.start(1, 2)?, lab.start(0, 2)?];
    let [near, far]: [IpAddr; 2] = [[198, 19, 9, 1].into(), [198, 19, 9, 2].into()];
    wait_until("the tunnel", || answers([(public, far), (hidden, near)]))?;
    lab.await_state(1, "remote 198.18.2.254:20000")?;
    assert_has(&hidden.output("ip route get 198.19.0.1")?, "dev vpn");
    assert_has(&hidden.output("ip route get 198.18.2.2")?, "via 198.18.1.254 dev wan");
    let sessions = [
        transfer::connect(hidden, public, far)?,
        transfer::connect(public, hidden, "2001:db8:9::1".parse()?)?,
        transfer::connect(hidden, public, lab.sites.ends[1][0])?,
    ];
    for zone in 1..=2 {
        // A new zone has no mappings. Only the hidden end's keepalive can make one, and it must
        // not meet the new zone with the old port.
        nat(&format!(
            "flush chain ip it zone ; add rule ip it zone ip protocol udp ct zone set {zone} ; \
             flush chain ip it out ; add rule ip it out oifname right ip protocol udp masquerade to :2000{zone}"
        ))?;
        lab.await_state(1, &format!(":2000{zone}"))?;
        for (client, server) in &sessions {
            transfer::tcp(server, client, 4 << 20).and(transfer::tcp(client, server, 4 << 20))?;
        }
    }
    assert_has(&hidden.output("ping -c 1 -w 20 -s 4000 198.19.9.2")?, " 1 received");
    assert_eq!(lab.handshakes(1), 1);
    Ok(())
}

#[test]
fn a_clear_packet_from_a_protected_source_reaches_neither_the_lan_nor_the_host() -> Test {
    needs_root!("ip");
    for ports in [PORTS, XDP_PORTS] {
        let lab = Lab::new(Sites::routed(1)?)?;
        let Sites { line, gateways, .. } = &lab.sites;
        gateways[1].output("ip link set wan address 02:00:00:00:00:02")?;
        lab.configure(ports, 0, "")?;
        let [_near, far] = lab.join([1, 1])?;
        let mut attacker = Probe::open(&line.middle, "packet:right", Intake::nothing())?;
        let refused = snmp(&gateways[1], "Udp", "NoPorts")?;
        for to in ["198.19.0.2:9", "198.19.0.1:9", "198.18.2.2:9"] {
            attacker.send(&udp("198.18.0.2:9", to).build());
        }
        for to in ["[2001:db8:1::2]:9", "[2001:db8:1::1]:9"] {
            attacker.send(&udp("[2001:db8::2]:9", to).build());
        }
        lab.folder
            .await_stats(&far, "the drops", |it| it.account.dropped.get("clear") == Some(&5))?;
        assert_eq!(snmp(&gateways[1], "Udp", "NoPorts")?, refused);
    }
    Ok(())
}

#[test]
fn sighup_adds_a_tunnel_and_a_bad_file_changes_nothing() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::cabled(1)?)?;
    let Line { a, b, .. } = &lab.sites.line;
    let write = |side: usize, more: &str| {
        let [ours, theirs] = [side, 1 - side].map(|side| Sites::NETS[side]);
        let tunnel = |family: usize| {
            let peer = lab.sites.ends[1 - side][family];
            let nets = (ours[family], theirs[family]);
            format!(
                "[[tunnel]]\nremote = '{peer}'\nlocal_nets = '{}'\nremote_nets = '{}'\n",
                nets.0, nets.1
            )
        };
        let second = if more.is_empty() { String::new() } else { tunnel(1) + more + &manual(side) };
        lab.write(side, &format!("{PORTS}\n{}{}{second}", tunnel(0), lab.negotiated(side)))
    };
    (0..2).try_for_each(|side| write(side, ""))?;
    let mut running = lab.join([1, 1])?;
    lab.await_state(0, " up ")?;
    let mut reload = |more: &str, expected: &str| {
        running.iter_mut().enumerate().try_for_each(|(side, gateway)| {
            let before = gateway.stderr().len();
            write(side, more).and_then(|()| gateway.signal(Signal::HUP))?;
            wait_until(expected, || gateway.stderr()[before..].contains(expected))
        })
    };
    for (more, expected) in [
        ("name = 'six'\n", "reloaded /"),
        ("name = 'six'\nmtu = 1400\n", "reloaded /"),
        ("mut = 1400\n", "not reloaded: `mut`"),
    ] {
        reload(more, expected)?;
        wait_until("the second tunnel", || answers([(a, Line::B[1]), (b, Line::FAR[1])]))?;
        lab.transfer(1 << 20)?;
    }
    lab.await_state(0, "\nsix up aes128-cbc")?;
    // Both ends may have begun the first one at once.
    assert!((1..=2).contains(&lab.handshakes(0)));
    for gateway in running {
        assert_eq!(stop(gateway)?.account.dropped.get("replayed"), None);
    }
    Ok(())
}

#[test]
fn it_refuses_what_would_be_unsafe_and_shows_no_key() -> Test {
    needs_root!("ip", "chmod");
    let lab = Lab::new(Sites::routed(1)?)?;
    let near = &lab.sites.gateways[0];
    let [key, auth_key] = manual_keys(0);
    lab.configure(PORTS, 0, "")?;
    assert_has(&refusal(lab.folder.run("gateway keygen $0.key")?), "pubkey");
    near.output("ip route add 198.19.0.128/25 via 198.18.1.254")?;
    assert_has(&lab.refusal(0)?, "ip route delete 198.19.0.128/25");
    near.output("ip route delete 198.19.0.128/25")?;
    near.output(&format!("chmod g+r {}", lab.folder.path("0.key")))?;
    assert_has(&lab.refusal(0)?, "chmod 600");

    lab.configure(PORTS, 0, "manual")?;
    let good = std::fs::read_to_string(lab.folder.path("0.toml"))?;
    for (old, new, expected) in [
        ("state_file", "cipher = 'aes128-gcm'\nstate_file", "RFC 8221"),
        (&format!("{key}'"), &format!("{key}z'"), "hexadecimal"),
        (&format!("{key}'"), &key, "0.toml:"),
        (&format!("{key}'"), &format!("{key}00'"), "16 bytes"),
        ("0x1000", &format!("'{key}'"), "no SPI"),
        ("auth_key", "authkey", "unknown"),
    ] {
        lab.write(0, &good.replacen(old, new, 1))?;
        let message = lab.refusal(0)?;
        assert_has(&message, expected);
        assert!(!message.contains(&key[..12]) && !message.contains(&auth_key[..12]), "{message}");
    }
    lab.write(0, &good)?;
    let running = lab.start(0, 1)?;
    assert_has(&lab.refusal(0)?, "another gateway is using it");
    stop(running)?;
    let state = std::fs::read_to_string(lab.folder.path("0.state"))?;
    for damaged in [state.replace(" 0\n", " 1\n"), state[..state.len() - 2].into(), String::new()] {
        std::fs::write(lab.folder.path("0.state"), damaged)?;
        assert_has(&lab.refusal(0)?, "damaged");
    }
    Ok(())
}

#[test]
fn it_runs_with_no_more_than_the_capabilities_of_its_unit() -> Test {
    needs_root!("ip", "setpriv");
    let kept = crate::packages::bounding_set("netslice-gateway");
    for ports in [PORTS, XDP_PORTS] {
        let lab = Lab::new(Sites::cabled(1)?)?;
        lab.configure(ports, 0, "")?;
        let arguments = format!("gateway {} --quiet", lab.folder.path("0.toml"));
        let near = spawn_under(&lab.sites.gateways[0], &kept, &arguments)?;
        let _running = [near.ready()?, lab.start(1, 1)?];
        lab.await_tunnel().and_then(|()| lab.transfer(1 << 20))?;
    }
    Ok(())
}

#[test]
fn the_demo_joins_two_sites_with_and_without_privilege() -> Test {
    needs_root!("setpriv");
    let outside = Namespace::new()?;
    for (wrapper, wan) in [("env", "packet"), ("setpriv --bounding-set=-bpf,-sys_admin", "udp")] {
        let mut words = wrapper.split(' ').chain([NETSLICE, "demo", "gateway", "--json"]);
        let demo =
            netslice_lab::Process::spawn(outside.command(words.next().unwrap()).args(words))?;
        assert_eq!(demo.wait()?.json()?["gateways"][0]["ports"][1]["backend"], wan);
    }
    Ok(())
}
