//! The host keeps its own traffic.

use crate::support::*;
use netslice::port::{Claim, Intake};
use netslice::wire::header::{Ipv4, Tcp};
use netslice::wire::{Builder, Mac, Packet, neighbour};
use netslice_lab::{Line, Signal, transfer, wait_until};

const MIDDLE: [std::net::IpAddr; 2] = Line::addresses(3);

fn line_with_a_reachable_middle() -> std::io::Result<Line> {
    let line = Line::new()?.address_hosts()?;
    line.middle.output("ip link set left address 02:00:00:00:00:02")?;
    line.middle.add_address("left", MIDDLE[0], 24)?;
    line.middle.add_address("left", MIDDLE[1], 64)?;
    Ok(line)
}

#[test]
fn a_session_to_the_host_survives_flushed_caches_and_a_stopped_tool() -> Test {
    needs_root!("ip");
    for backend in BACKENDS {
        let line = line_with_a_reachable_middle()?;
        let [ipv4, ipv6] = MIDDLE.map(|address| transfer::connect(&line.a, &line.middle, address));
        let sessions = [ipv4?, ipv6?];
        let talk = || -> std::io::Result<()> {
            for (client, server) in &sessions {
                line.a.output("ip neigh flush all")?;
                line.middle.output("ip neigh flush all")?;
                transfer::tcp(client, server, 1 << 20)?;
                transfer::tcp(server, client, 1 << 20)?;
            }
            Ok(())
        };
        let mut bridge = bridge(&line.middle, backend)?;
        talk()?;
        freeze(&mut bridge)?;
        talk()?;
        bridge.signal(Signal::CONT)?;
        let left = &stop(bridge)?.ports[0];
        assert!(left.counts.received_bytes < 10_000 && left.passed > Some(40), "{left:?}");
        talk()?;
    }
    Ok(())
}

#[test]
fn the_classifier_follows_addresses() -> Test {
    needs_root!("ip");
    for backend in BACKENDS {
        let line = line_with_a_reachable_middle()?;
        let bridge = bridge(&line.middle, backend)?;
        let mut near = Probe::on(&line.a)?;
        let mut far = Probe::on(&line.b)?;
        for (ip, prefix) in Line::addresses(4).into_iter().zip([24, 64]) {
            line.middle.add_address("left", ip, prefix)?;
            transfer::connect(&line.a, &line.middle, ip)?;
            line.middle.output(&format!("ip address delete {ip}/{prefix} dev left"))?;
            let frame = Builder::udp((ip, 1).into(), (ip, 2).into()).build();
            wait_until("the address to be ours again", || {
                near.send(&frame);
                far.receive_until(|_| true).is_ok_and(|frames| frames.contains(&frame))
            })?;
        }
        transfer::connect(&line.a, &line.b, Line::B[1])?;
        stop(bridge)?;
    }
    Ok(())
}

#[test]
fn the_sink_takes_its_port_from_the_host_and_nothing_else() -> Test {
    needs_root!("ip");
    for backend in BACKENDS {
        let line = line_with_a_reachable_middle()?;
        let sink = start(&line.middle, &format!("sink {}", port(backend, "left")))?;
        assert_has(&sink.stderr(), "claims udp port 9\n");
        for (from, to) in Line::A.into_iter().zip(MIDDLE) {
            run(&line.a, &format!("gen eth0 --src {from} --dst {to} --count 500"))?;
            transfer::round_trip(&transfer::udp_pair([(&line.a, from), (&line.middle, to)])?, 1)?;
        }
        assert_eq!(sink.stop()?.json()?["received"], 1000);
        assert_eq!(snmp(&line.middle, "Udp", "NoPorts")?, 0);
    }
    Ok(())
}

fn fragment(mut frame: Vec<u8>, field: u16) -> Vec<u8> {
    Ipv4::view_mut(&mut frame[14..]).unwrap().set_fragment(field);
    Packet::parse(&mut frame[..]).unwrap().recompute_checksums();
    frame
}

/// Frames, each with whether we are to get it, when UDP ports 500–599 and protocol 50 are claimed.
fn verdicts() -> Vec<(&'static str, bool, Vec<u8>)> {
    let a = Line::A;
    let host = MIDDLE;
    let to_host =
        |family: usize, port| Builder::udp((a[family], 1).into(), (host[family], port).into());
    let error = |family: usize, kind, port| {
        let sent = Builder::udp((host[family], port).into(), (a[family], 1).into()).build();
        Builder::icmp(a[family], host[family], kind, 0, 0).payload(&sent[14..]).build()
    };
    let ipv6_fragment =
        |header: &[u8]| Builder::ip(a[1], host[1], 44).payload(header).min_len(80).build();
    let mut with_options =
        Builder::ip(a[0], host[0], 17).payload(&[1, 1, 1, 0, 0, 1, 2, 0, 0, 8, 0, 0]).build();
    with_options[14] = 0x46;
    let ask = |target| neighbour::request(Mac([2, 0, 0, 0, 0, 1]), Some(a[0]), target, None);
    vec![
        ("transit", true, udp("198.18.0.1:1", "198.19.0.1:22").build()),
        ("transit IPv6", true, udp("[2001:db8::1]:1", "[2001:db8:1::3]:22").build()),
        (
            "not IP",
            true,
            [&[2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 0x88, 0xb5][..], &[0; 46]].concat(),
        ),
        ("below the claim", false, to_host(0, 499).build()),
        ("first claimed port", true, to_host(0, 500).build()),
        ("last claimed port", true, to_host(1, 599).build()),
        ("above the claim", false, to_host(1, 600).build()),
        ("the host's, in two VLANs", false, to_host(0, 22).vlan(1, 0).vlan(2, 0).build()),
        ("claimed, in two VLANs", true, to_host(0, 500).vlan(1, 0).vlan(2, 0).build()),
        ("claimed, behind IP options", true, with_options),
        (
            "TCP to a claimed UDP port",
            false,
            Builder::tcp((a[0], 1).into(), (host[0], 500).into(), Tcp::RST).build(),
        ),
        ("claimed protocol", true, Builder::ip(a[1], host[1], 50).min_len(80).build()),
        ("error about a claimed port", true, error(0, 3, 500)),
        ("error about the host's port", false, error(0, 3, 22)),
        ("IPv6 error about a claimed port", true, error(1, 2, 500)),
        ("IPv6 echo reply", false, error(1, 129, 500)),
        ("the host's first fragment", false, fragment(to_host(0, 22).build(), 0x2000)),
        ("a later fragment", true, fragment(to_host(0, 22).build(), 100)),
        (
            "claimed first IPv6 fragment",
            true,
            ipv6_fragment(&[17, 0, 0, 1, 0, 0, 0, 1, 0, 1, 2, 0]),
        ),
        (
            "the host's first IPv6 fragment",
            false,
            ipv6_fragment(&[17, 0, 0, 1, 0, 0, 0, 2, 0, 1, 0, 22]),
        ),
        ("ARP for the host", false, ask(host[0])),
        ("ARP for another", true, ask(Line::B[0])),
        ("solicitation for another", true, ask(Line::B[1])),
        ("subnet broadcast", true, udp("198.18.0.1:1", "198.18.0.255:22").build()),
    ]
}

#[test]
fn every_form_of_the_classifier_gives_the_same_verdicts() -> Test {
    needs_root!("ip");
    for backend in BACKENDS {
        let line = line_with_a_reachable_middle()?;
        let intake = Intake::transit().claim(Claim::udp(500..=599)).claim(Claim::protocol(50));
        let mut ours = Probe::open(&line.middle, &port(backend, "left"), intake)?;
        let mut sender = Probe::on(&line.a)?;
        let cases = verdicts();
        for (_, _, frame) in &cases {
            sender.send(frame);
        }
        // One marker for each of the two paths by which frames reach an XDP port.
        let markers =
            ["198.19.9.9:1", "255.255.255.255:1"].map(|to| udp("198.18.0.1:1", to).build());
        sender.send_all(&markers);
        let taken =
            ours.receive_until(|frames| markers.iter().all(|marker| frames.contains(marker)))?;
        for (name, expected, frame) in cases {
            let count = taken.iter().filter(|taken| **taken == frame).count();
            assert_eq!(count, usize::from(expected), "{backend}: {name}");
        }
        // The stack got the datagrams on either side of the claim, and none within it.
        assert_eq!(snmp(&line.middle, "Udp", "NoPorts")?, 2, "{backend}");
    }
    Ok(())
}
