//! Filters, claims, `addr=`, and the ports on the host's side.

use crate::captures::*;
use crate::support::*;
use netslice::port::Intake;
use netslice::wire::capture::{Format, LinkType};
use netslice::{Batch, Context, Needs, Offloads, Stage};
use netslice_lab::{Line, Signal, transfer};

const MIDDLE: [std::net::IpAddr; 2] = Line::addresses(3);

const FILTERS: [&str; 16] = [
    "tcp",
    "udp or arp",
    "not port 80",
    "ip6",
    "vlan",
    "vlan 200 and vlan 2001 and arp",
    "vlan 100 and udp",
    "tcp[tcpflags] & (tcp-syn|tcp-fin) != 0",
    "greater 200",
    "ether multicast",
    "portrange 60-70 or icmp or esp",
    "ip[2:2] - ((ip[0]&0xf)<<2) - ((tcp[12]&0xf0)>>2) != 0",
    "not ether[300] = 1",
    "ip[8] % 7 = 1 or len / ip[1] > 3",
    "ether[ether[15] + 12] ^ 5 > -len * 3 & 0x7f",
    "ether[len - 1] >> (ether[14] & 63) = 0",
];

fn tcpdump(input: &str, filter: &str, folder: &Folder) -> Option<Vec<Vec<u8>>> {
    let ended =
        shell(&format!("tcpdump -Z root -r {input} -w {} '{filter}'", folder.file("theirs")))
            .unwrap();
    ended.status.success().then(|| packets(folder.file("theirs")))
}

#[test]
fn filtering_a_file_agrees_with_libpcap() -> Test {
    needs_root!("tcpdump");
    let folder = Folder::new();
    let corpus = corpus();
    let mut compared = 0;
    for (input, filter) in
        corpus.iter().flat_map(|file| FILTERS.map(|filter| (file.display().to_string(), filter)))
    {
        // tcpdump refuses files with several link types, and filters that a link type rules out.
        let Some(expected) = tcpdump(&input, filter, &folder) else { continue };
        shell(&format!("netslice capture pcap:{input} -w {} '{filter}'", folder.file("ours")))?
            .success()?;
        assert!(packets(folder.file("ours")) == expected, "{input}: {filter}");
        compared += 1;
    }
    assert!(compared >= corpus.len() * FILTERS.len() / 3, "only {compared} were compared");
    Ok(())
}

#[test]
fn filtering_in_the_kernel_agrees_with_libpcap() -> Test {
    needs_root!("tcpdump", "ip");
    let all = corpus().into_iter().flat_map(records);
    let whole = all.filter(|(record, frame)| {
        record.link_type == LinkType::ETHERNET
            && record.missing == 0
            && (14..=9014).contains(&frame.len())
    });
    let mut frames: Vec<_> = whole.map(|(_, frame)| frame).collect();
    frames.push(udp("198.18.0.1:1", "198.19.0.1:2").vlan(100, 5).build());
    // These mark the end on each of the two paths by which frames reach an XDP port.
    let markers = [[2, 0, 0, 0, 0, 2], [1, 0x80, 0xc2, 0, 0, 0x0e]]
        .map(|to| [&to[..], &[2, 0, 0, 0, 0, 1, 0x88, 0xb5], &[0; 46]].concat());
    frames.extend(markers.clone());
    let folder = Folder::new();
    for (backend, mtu) in
        BACKENDS.map(|backend| (backend, 1500)).into_iter().chain([("xdp:{}", 9000)])
    {
        let line = Line::new()?;
        set_mtu(&line, mtu)?;
        let frames: Vec<_> =
            frames.iter().filter(|frame| frame.len() <= mtu + 14).cloned().collect();
        let file = folder.put("all", &ethernet_recording(Format::Pcap, &frames));
        let mut sender = Probe::on(&line.a)?;
        for filter in FILTERS.map(|filter| format!("ether proto 0x88b5 or ({filter})")) {
            let mut ours = Probe::open(
                &line.middle,
                &format!("{},filter={filter}", port(backend, "left")),
                Intake::transit(),
            )?;
            sender.send_all(&frames);
            let mut taken =
                ours.receive_until(|taken| markers.iter().all(|marker| taken.contains(marker)))?;
            let mut expected = tcpdump(&file, &filter, &folder).unwrap();
            taken.sort();
            expected.sort();
            assert!(
                taken == expected,
                "{backend} at {mtu}, {filter}: {} for {}",
                taken.len(),
                expected.len()
            );
        }
    }
    Ok(())
}

#[test]
fn what_does_not_match_goes_to_the_kernel_and_a_claim_does_not() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let line = Line::new()?.address_hosts()?;
        line.middle.add_address("left", MIDDLE[0], 24)?;
        let options = "filter=tcp,claim=udp[2:2]=7";
        let bridge = start(
            &line.middle,
            &format!("bridge {},{options} null:,flows=0", port(backend, "left")),
        )?;
        assert_has(&bridge.stderr(), "claims udp[2:2]=7\n");
        for (flags, count) in [
            ("--dst 198.18.0.3 --dst-port 7", 100),
            ("--dst 198.18.0.3 --dst-port 8", 20),
            ("--dst 198.19.0.1", 3),
        ] {
            run(&line.a, &format!("gen eth0 --via 198.18.0.3 {flags} --count {count}"))?;
        }
        assert_eq!(stop(bridge)?.account.received, 100, "{backend}");
        assert_eq!(
            [snmp(&line.middle, "Udp", "NoPorts")?, snmp(&line.middle, "Ip", "InAddrErrors")?],
            [20, 3]
        );
    }
    Ok(())
}

#[test]
fn addr_answers_for_an_address_that_the_host_lacks() -> Test {
    needs_root!();
    for (backend, tool) in BACKENDS
        .map(|backend| (backend, "sink"))
        .into_iter()
        .chain([("packet:{}", "gen --rate 1pps")])
    {
        let line = Line::new()?.address_hosts()?;
        let tool = start(
            &line.middle,
            &format!("{tool} {},addr={},addr={}", port(backend, "left"), MIDDLE[0], MIDDLE[1]),
        )?;
        for (own, address) in Line::A.into_iter().zip(MIDDLE) {
            // The kernel holds the datagram back until it has a good answer.
            line.a.run(|| std::net::UdpSocket::bind((own, 0))?.send_to(b"hello", (address, 9)))?;
            let known = || {
                line.a
                    .output(&format!("ip neigh show {address}"))
                    .is_ok_and(|entry| entry.contains("REACHABLE"))
            };
            netslice_lab::wait_until("the neighbour", known)?;
        }
        assert!(stop(tool)?.account.sent >= 2);
        assert_has(
            &refusal(spawn_under(&line.a, "", "sink eth0,addr=198.18.0.1")?.wait()?),
            "the host has 198.18.0.1 itself",
        );
    }
    Ok(())
}

/// Makes host A resolve `address` afresh, and tells whether it learned the MAC address of `side`.
fn resolves_to_the_tap(line: &Line, address: std::net::IpAddr) -> std::io::Result<bool> {
    let mac = line.middle.output("cat /sys/class/net/side/address")?;
    line.a.output("ip neigh flush all")?;
    line.a.run(|| std::net::UdpSocket::bind(("::", 0))?.send_to(&[], (address, 9)))?;
    Ok(line.a.output(&format!("ip neigh show {address}"))?.contains(mac.trim()))
}

#[test]
fn a_tap_joins_its_host_to_a_wire_with_offloads() -> Test {
    needs_root!();
    for wire in ["packet:left", "xdp:left"] {
        let line = Line::new()?.address_hosts()?;
        let bridge = start(&line.middle, &format!("bridge {wire} tap:side --slices 2"))?;
        for (address, prefix) in MIDDLE.into_iter().zip([24, 64]) {
            line.middle.add_address("side", address, prefix)?;
            // An answer that the stack gave on `left` before the classifier knew would be wrong.
            netslice_lab::wait_until("the TAP's own answer", || {
                resolves_to_the_tap(&line, address).unwrap_or(false)
            })?;
            let (client, server) = transfer::connect(&line.a, &line.middle, address)?;
            transfer::tcp(&client, &server, 8 << 20)?;
            transfer::tcp(&server, &client, 8 << 20)?;
        }
        let tap = stop(bridge)?.ports[1].counts;
        assert!(tap.sent_bytes > 16 << 20 && tap.received_bytes / tap.received > 1514, "{tap:?}");
        assert!(!line.middle.proc_net("dev")?.contains("side"));
    }
    Ok(())
}

/// Lets everything through, except UDP to port 7 from the wire.
struct Firewall;

impl Stage for Firewall {
    fn needs(&self) -> Needs {
        Needs::new().offloads(Offloads::SuperFrames)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let denied = batch.extract(|frame| {
            frame.port() == 0
                && frame.packet().is_ok_and(|packet| packet.ports().is_some_and(|(_, to)| to == 7))
        });
        for frame in denied {
            cx.discard(frame, "denied");
        }
        cx.send_all(cx.opposite(), batch);
    }
}

#[test]
fn a_stage_beside_host_sees_what_the_stack_sends_and_decides_what_it_gets() -> Test {
    needs_root!();
    for wire in ["left", "xdp:left"] {
        let line = Line::new()?.address_hosts()?;
        line.middle.sysctl("ipv4/conf/all/rp_filter", "1")?;
        line.middle.add_address("left", MIDDLE[0], 24)?;
        line.middle.add_address("left", MIDDLE[1], 64)?;
        let ports = specs(&[wire, "host:left"]);
        let running = line.middle.run(|| {
            netslice::start(&ports, &options(2), |_| Firewall).map_err(std::io::Error::other)
        })?;
        for address in MIDDLE {
            let (client, server) = transfer::connect(&line.a, &line.middle, address)?;
            transfer::tcp(&client, &server, 8 << 20)?;
            transfer::tcp(&server, &client, 16 << 20)?;
        }
        for port in [7, 8] {
            run(
                &line.a,
                &format!(
                    "gen eth0 --via 198.18.0.3 --dst 198.18.0.3 --dst-port {port} --count {port}"
                ),
            )?;
        }
        let summary = running.stop()?.summary;
        assert!(
            summary.account.balanced() && summary.account.dropped["denied"] == 7,
            "{}",
            summary.account
        );
        assert!(
            summary.ports[1].counts.received_bytes > 32 << 20
                && summary.ports[1].counts.sent_bytes < 20 << 20
        );
        assert_eq!(snmp(&line.middle, "Udp", "NoPorts")?, 8);

        let mut bridge = start(&line.middle, &format!("bridge {wire} host:left"))?;
        bridge.signal(Signal::KILL)?;
        bridge.wait()?;
        transfer::connect(&line.a, &line.middle, MIDDLE[0])?;
        assert!(!line.middle.proc_net("dev")?.contains("netslice"));
    }
    let line = Line::new()?;
    assert_has(
        &refusal(spawn_under(&line.middle, "", "bridge right host:left")?.wait()?),
        "not one of the ports",
    );
    Ok(())
}

#[test]
fn a_filter_survives_an_endless_header_chain_and_a_link_type_that_it_cannot_read() -> Test {
    needs_root!("tcpdump");
    let folder = Folder::new();
    let [from, to] = [Line::A[0], Line::B[0]];
    let endless = netslice::wire::Builder::ip(from, to, 51).payload(&[51, 3]).min_len(100).build();
    let tcp = netslice::wire::Builder::tcp((from, 1).into(), (to, 2).into(), 0).build();
    let file = folder.put(
        "in",
        &recording(Format::Pcapng, &[(220, 0, vec![0; 64]), (1, 0, endless), (1, 0, tcp)]),
    );
    let account =
        summary(shell(&format!("netslice replay {file} null: ip protochain 6 --json"))?)?.account;
    assert_eq!((account.sent, account.dropped["link_type"]), (1, 1));
    Ok(())
}
