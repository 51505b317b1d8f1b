//! The gateway's WAN with super-frames, and as a UDP socket.

use crate::gateway::{every_size, narrow_the_path};
use crate::gateway_guards::{await_health, full_tunnel, ip, kill, leaks, run_near, send};
use crate::offloads::exchange_between;
use crate::support::*;
use crate::tunnels::*;
use netslice::Batch;
use netslice::port::Intake;
use netslice_lab::{Line, Process, Sites, transfer, wait_until};
use std::net::UdpSocket;
use std::process::Command;

const SOCKET_PORTS: &str = "lan = 'lan'\nwan = 'udp:wan'";

#[test]
fn tcp_goes_in_super_frames_that_tshark_reads_as_ordinary_esp_on_the_wire() -> Test {
    const LEN: usize = 1 << 20;
    needs_root!("ip", "ethtool", "tshark");
    for (ports, family) in [(PORTS, 0), (PORTS, 1), (SOCKET_PORTS, 0), (SOCKET_PORTS, 1)] {
        let lab = Lab::new(Sites::routed(1)?)?;
        let Sites { line: Line { a, middle, b }, gateways, .. } = &lab.sites;
        for gateway in gateways {
            gateway.output("ethtool -K wan tx off tso off tx-udp-segmentation off gro on")?;
        }
        lab.configure(ports, family, "encapsulation = 'udp'\nmanual")?;
        let [near, _far] = lab.join([1, 1])?;
        assert_has(&lab.tunnels(0), "offload udp-gso");
        let capture = lab.folder.start_in(middle, "capture left,ring=16384 -w $wan.pcap")?;
        let (client, server) = transfer::connect(a, b, Line::FAR[0])?;
        transfer::tcp(&client, &server, LEN)?;
        let frames_sent = lab.folder.stats(&near)?.ports[1].counts.sent;
        assert!(frames_sent < LEN as u64 / 1400 / 2, "{ports}: {frames_sent}");
        let on_the_wire = middle.counters("left")?.received;
        lab.folder.await_stats(&capture, "the packets", |it| it.account.received > on_the_wire)?;
        capture.stop()?;

        let [key, auth_key] = manual_keys(0);
        let version = ["IPv4", "IPv6"][family];
        let arguments = format!(
            r#"-r $wan.pcap -o esp.enable_encryption_decode:TRUE -o esp.enable_authentication_check:TRUE
               -o udp.check_checksum:TRUE -o tcp.check_checksum:TRUE -o tcp.analyze_sequence_numbers:FALSE
               -o uat:esp_sa:"{version}","*","*","0x00001000","AES-CBC~[RFC3602]","0x{key}","HMAC-SHA-256-128~[RFC4868]","0x{auth_key}"
               -Y esp.icv_good==1&&tcp.checksum.status==1&&udp.checksum.status!=0&&frame.len<=1514
               -T fields -e tcp.seq_raw -e tcp.len"#
        );
        let decoded = lab.folder.spawn(Command::new("tshark"), &arguments)?.wait()?.success()?;
        let segments: std::collections::HashSet<_> = decoded.stdout.lines().collect();
        let len_of = |line: &&str| line.split_once('\t').unwrap().1.parse::<usize>().unwrap();
        assert!(segments.iter().map(len_of).sum::<usize>() >= LEN, "{ports} {family}");
    }
    Ok(())
}

#[test]
fn a_socket_carries_every_size_and_offload_also_over_a_narrow_path() -> Test {
    needs_root!("ip", "nft");
    for (family, is_narrow) in [(0, false), (1, false), (0, true), (1, true)] {
        let lab = Lab::new(Sites::routed(2)?)?;
        let line = &lab.sites.line;
        if is_narrow {
            narrow_the_path(&line.middle, 1280)?;
        }
        lab.configure(SOCKET_PORTS, family, "")?;
        let gateways = lab.join([2, 1 + family])?;
        lab.transfer(4 << 20)?;
        for (inner, dont_fragment) in [(0, false), (0, true), (1, true), (1, false)] {
            every_size(line, inner, dont_fragment)?;
        }
        if !is_narrow {
            exchange_between(line, [Line::B, Line::FAR], true)?;
        }
        gateways.into_iter().try_for_each(|gateway| stop(gateway).map(drop))?;
    }
    Ok(())
}

#[test]
fn without_bpf_a_bare_name_is_a_socket_that_joins_any_other_wan() -> Test {
    needs_root!("ip", "nft", "setpriv");
    const WITHOUT_BPF: &str = "setpriv --bounding-set=-bpf,-sys_admin";
    for far_ports in [PORTS, XDP_PORTS] {
        let lab = Lab::new(Sites::cabled(1)?)?;
        let arguments = format!("gateway {}", lab.folder.path("0.toml"));
        let start_near = || spawn_under(&lab.sites.gateways[0], WITHOUT_BPF, &arguments);
        lab.configure(far_ports, 0, "encapsulation = 'esp'")?;
        let _far = lab.start(1, 1)?;
        lab.configure(PORTS, 0, "encapsulation = 'esp'")?;
        let near = start_near()?.ready()?;
        assert_has(&near.stderr(), "using a UDP socket, since netslice lacks CAP_BPF");
        lab.await_tunnel().and_then(|()| lab.transfer(2 << 20))?;
        near.stop()?;

        lab.configure(PORTS, 0, "manual")?;
        assert_has(&refusal(start_near()?.wait()?), "has no bare ESP");
    }
    Ok(())
}

#[test]
fn a_device_without_ethernet_is_a_socket() -> Test {
    needs_root!("ip", "nft", "python3");
    let lab = Lab::new(Sites::cabled(1)?)?;
    let mut links = Vec::new();
    for (side, gateway) in lab.sites.gateways.iter().enumerate() {
        let [own, peer] = [side, 1 - side].map(|end| lab.sites.ends[end][0].to_string());
        let mut link = gateway.command("python3");
        link.args(["-c", include_str!("tun_over_udp.py"), &own, &peer]);
        links.push(Process::spawn(&mut link)?.ready()?);
        let [own, peer] = [side, 1 - side].map(|end| format!("198.18.7.{}", end + 1));
        gateway.output(&format!("ip address add {own} peer {peer} dev ppp"))?;
        gateway.output("ip link set ppp up mtu 1450")?;
        let tunnel = lab.sites.tunnel(side, 0).replace("198.18.1.", "198.18.7.");
        let keys = lab.negotiated(side);
        lab.write(side, &format!("lan = 'lan'\nwan = 'ppp'\n[[tunnel]]\n{tunnel}{keys}"))?;
    }
    let [near, _far] = lab.join([1, 1])?;
    lab.transfer(1 << 20)?;
    assert_has(&lab.tunnels(0), "mtu 1374");
    assert_eq!(stop(near)?.ports[1].info.backend.to_string(), "udp");
    Ok(())
}

#[test]
fn a_socket_keeps_forged_clear_text_from_the_host() -> Test {
    needs_root!("ip", "nft");
    let lab = Lab::new(Sites::routed(1)?)?;
    lab.configure(SOCKET_PORTS, 0, "")?;
    let _gateways = lab.join([1, 1])?;
    let near = &lab.sites.gateways[0];
    let attacker = &lab.sites.line.middle;
    attacker.output("ip address add 198.19.0.77 dev lo")?;
    attacker.output("ip route add 198.18.0.0/24 via 198.18.1.1")?;
    let listener = near.run(|| UdpSocket::bind("0.0.0.0:9"))?;
    listener.set_read_timeout(Some(netslice_lab::WAIT_TIMEOUT))?;

    attacker.run(|| UdpSocket::bind("198.19.0.77:0")?.send_to(b"forged", "198.18.1.1:9"))?;
    send(attacker, b"for the LAN's address", "198.18.0.1")?;
    send(attacker, b"for the WAN's address", "198.18.1.1")?;
    let mut datagram = [0; 100];
    let len = listener.recv(&mut datagram)?;
    assert_eq!(&datagram[..len], b"for the WAN's address");
    assert!(!leaks(&lab, "198.19.0.9")?);
    Ok(await_health(&lab, "healthy", "")?)
}

#[test]
fn a_socket_lets_nothing_from_the_wan_be_forwarded_into_a_tunnel() -> Test {
    needs_root!("ip", "nft");
    let lab = Lab::new(Sites::routed(1)?)?;
    let Sites { line, gateways: [near, _], .. } = &lab.sites;
    lab.configure(PORTS, 0, "")?;
    let _far = lab.start(1, 1)?;
    near.sysctl("ipv4/ip_forward", "1")?;
    lab.configure("lan = 'tap:vpn'\nwan = 'udp:wan'", 0, "")?;
    let _near = lab.start(0, 1)?;
    lab.await_tunnel()?;
    line.middle.output("ip address add 198.18.0.77 dev lo")?;
    line.middle.output("ip route add 198.19.0.0/24 via 198.18.1.1")?;
    let listener = line.b.run(|| UdpSocket::bind("0.0.0.0:9"))?;
    listener.set_read_timeout(Some(netslice_lab::WAIT_TIMEOUT))?;

    line.middle.run(|| UdpSocket::bind("198.18.0.77:0")?.send_to(b"forged", "198.19.0.2:9"))?;
    send(&line.a, b"genuine", "198.19.0.2")?;
    let mut datagram = [0; 100];
    let len = listener.recv(&mut datagram)?;
    assert_eq!(&datagram[..len], b"genuine");
    Ok(())
}

#[test]
fn a_socket_reaches_a_peer_within_a_full_tunnel_and_leaves_no_rule_behind() -> Test {
    needs_root!("ip", "nft");
    let lab = Lab::new(Sites::routed(1)?)?;
    let [near, far] = &lab.sites.gateways;
    // As on many rented servers, the router is not in the WAN's subnet.
    near.output("ip address add 198.18.1.1/32 dev wan")?;
    near.output("ip address delete 198.18.1.1/24 dev wan")?;
    near.output("ip route replace default via 198.18.1.254 dev wan onlink")?;
    // The peer calls, so no route of the main table leads to it.
    full_tunnel(&lab, "", "")?;
    let file = std::fs::read_to_string(lab.folder.path("0.toml"))?;
    lab.write(0, &file.replace("remote = ''\n", "").replace("'wan'", "'udp:wan'"))?;
    let top = "lan = 'tap:vpn'\nwan = 'wan'\naddress = '198.19.8.1/24'";
    let nets = "local_nets = '0.0.0.0/0'\nremote_nets = '198.19.9.1/32'";
    let keys = lab.negotiated(1);
    lab.write(1, &format!("{top}\n[[tunnel]]\nremote = '198.18.1.1'\n{nets}\n{keys}"))?;
    let _far = lab.start(1, 1)?;
    let has_rule = || near.output("ip rule").map(|rules| rules.contains("sport 4500-4515"));
    for is_killed in [false, true] {
        let mut gateway = lab.start(0, 1)?;
        let hosts = [(far, ip("198.19.8.1")), (near, ip("198.19.9.1"))];
        wait_until("the tunnel", || answers(hosts))?;
        let mut wiretap = lab.wiretap()?;
        send(near, b"nobody may read this", "198.18.2.2")?;
        assert!(has_rule()? && answers(hosts));
        let is_ours = |frame: &Vec<u8>| frame[26..30] == [198, 18, 1, 1] && frame.len() > 110;
        let seen = wiretap.receive_until(|seen| seen.iter().any(is_ours))?;
        assert!(!seen.iter().any(|frame| frame.ends_with(b"read this")));
        if is_killed {
            kill(&mut gateway)?;
            run_near(&lab, "gateway down")?.success()?;
            assert_eq!(near.output("ip route show table all proto 110")?, "");
        } else {
            stop(gateway)?;
        }
        assert!(!has_rule()?);
    }
    Ok(())
}

#[test]
fn neither_port_of_a_socket_starves_the_other() -> Test {
    needs_root!("ip");
    let line = Line::new()?.address_subnets()?;
    let spec = "udp:eth0,port=4500,second-port=500";
    let Probe(mut slice) = Probe::open(&line.a, spec, Intake::transit())?;
    let witness = line.a.run(|| UdpSocket::bind((Line::B[0], 0)))?;
    witness.set_nonblocking(true)?;
    let sender = line.middle.run(|| UdpSocket::bind("0.0.0.0:0"))?;
    // Each port gets more than one batch holds.
    for port in [500, 4500].repeat(1000) {
        sender.send_to(&[0], (Line::B[0], port))?;
    }
    sender.send_to(&[0], witness.local_addr()?)?;
    wait_until("the last datagram", || witness.recv(&mut [0]).is_ok())?;
    let mut batch = Batch::default();
    let count = slice.receive(0, &mut batch)?;
    let count_for = |port: u16| batch.iter().filter(|it| it[36..38] == port.to_be_bytes()).count();
    assert!(count > 0);
    assert_eq!([500, 4500].map(count_for), [count / 2; 2]);
    Ok(())
}
