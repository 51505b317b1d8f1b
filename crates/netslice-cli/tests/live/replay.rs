//! What a file holds arrives as valid Ethernet.

use crate::captures::*;
use crate::support::*;
use netslice::wire::capture::Format;
use netslice::wire::header::Tcp;
use netslice::wire::{Builder, Packet};
use netslice_lab::{Line, transfer};

/// Replays `file` from host A, and returns the capture of what arrived in the middle.
fn replayed(line: &Line, folder: &Folder, file: &str, flags: &str) -> std::io::Result<String> {
    let capture =
        start(&line.middle, &format!("capture left -Q in -w {}", folder.file("arrived.pcap")))?;
    run(&line.a, &format!("replay {file} {flags}"))?;
    stop(capture)?;
    Ok(folder.file("arrived.pcap"))
}

#[test]
fn other_link_types_and_short_records_replay_as_ethernet() -> Test {
    needs_root!();
    let line = Line::new()?;
    let folder = Folder::new();
    let [ipv4, ipv6] =
        [udp("198.18.0.1:1", "198.19.0.1:2"), udp("[2001:db8::1]:1", "[2001:db8::2]:2")]
            .map(|one| one.min_len(100).build());
    let under = |header: &[u8], frame: &[u8]| [header, &frame[14..]].concat();
    let mixed = [
        (113, 0, under(&[0, 0, 0, 1, 0, 6, 2, 0, 0, 0, 0, 1, 0, 0, 8, 0], &ipv4)),
        (276, 0, under(&[0x86, 0xdd, 0, 0, 0, 0, 0, 2, 0, 1, 0, 6, 2, 0, 0, 0, 0, 1, 0, 0], &ipv6)),
        (105, 0, vec![1; 80]),
        (101, 0, under(&[], &ipv6)),
        (0, 0, under(&[2, 0, 0, 0], &ipv4)),
        (108, 0, under(&[0, 0, 0, 24], &ipv6)),
        (1, 50, ipv4[..50].to_vec()),
    ];
    let file = folder.put("mixed", &recording(Format::Pcapng, &mixed));
    let expected = [&ipv4, &ipv6, &ipv6, &ipv4, &ipv6, &ipv4].map(Vec::clone);
    assert_eq!(packets(replayed(&line, &folder, &file, "eth0")?), expected);
    assert_eq!(run(&line.a, &format!("replay {file} eth0"))?.account.dropped["link_type"], 1);

    let wifi = folder.put("wifi", &recording(Format::Pcap, &mixed[2..3]));
    assert_has(
        &refusal(spawn_under(&line.a, "", &format!("replay {wifi} eth0"))?.wait()?),
        "IEEE802_11 (105)",
    );
    Ok(())
}

#[test]
fn recorded_super_frames_are_cut_to_the_mtu() -> Test {
    needs_root!("tshark");
    let line = Line::new()?;
    let folder = Folder::new();
    let data = transfer::pattern(200_000);
    let tcp = |ends: [&str; 2], len| {
        Builder::tcp(ends[0].parse().unwrap(), ends[1].parse().unwrap(), Tcp::ACK)
            .payload(&data[..len])
    };
    let ipv4 = ["198.18.0.1:1", "198.19.0.1:2"];
    let ipv6 = ["[2001:db8::1]:1", "[2001:db8::2]:2"];
    let mut without_length = tcp(ipv4, 5000).build_unfinished().0;
    without_length[16..18].fill(0);
    let frames =
        [without_length, tcp(ipv4, 200_000).build(), tcp(ipv6, 100_000).build_unfinished().0];
    let file = folder.put("large", &ethernet_recording(Format::Pcap, &frames));
    for port in ["xdp:eth0", "packet:eth0"] {
        let arrived = replayed(&line, &folder, &file, port)?;
        let payloads = packets(&arrived)
            .iter()
            .flat_map(|frame| Packet::parse(frame).unwrap().payload().to_vec())
            .collect::<Vec<_>>();
        assert!(payloads == [&data[..5000], &data[..], &data[..100_000]].concat());
        for row in tshark(&arrived, "frame.len tcp.checksum.status ip.checksum.status")? {
            let (len, statuses) = row.split_once('\t').unwrap();
            assert!(len.parse::<usize>()? <= 1514 && ["1\t1", "1\t"].contains(&statuses), "{row}");
        }
    }
    for gso in corpus().iter().filter(|file| file.ends_with("gso-ipv4.pcap")) {
        let arrived = replayed(&line, &folder, &gso.display().to_string(), "eth0")?;
        assert_eq!(tshark(&arrived, "tcp.len tcp.checksum.status")?, ["1448\t1"; 5]);
    }
    Ok(())
}

#[test]
fn loops_follow_each_other_at_the_files_own_pace() -> Test {
    let folder = Folder::new();
    let file = folder.put("in", &ethernet_recording(Format::Pcap, &vec![vec![0; 60]; 3]));
    shell(&format!("netslice capture pcap:{file},loop=4 -w {}", folder.file("out")))?.success()?;
    let times: Vec<_> = records(folder.file("out"))
        .iter()
        .map(|(record, _)| record.unix_nanos % 1_000_000)
        .collect();
    assert_eq!(times, (0..12).map(|n| 1 + 1000 * n).collect::<Vec<_>>());
    let counted = summary(shell(&format!(
        "netslice replay {file} null: --loop 0 --rate 100kpps --count 1000 --json"
    ))?)?;
    assert_eq!((counted.account.received, counted.account.sent), (1000, 1000));
    Ok(())
}

#[test]
fn a_file_waits_for_a_slow_port_and_loses_nothing() -> Test {
    needs_root!();
    let line = Line::new()?;
    let folder = Folder::new();
    let file = folder.put(
        "in",
        &ethernet_recording(
            Format::Pcap,
            &vec![udp("198.18.0.1:1", "198.19.0.1:2").min_len(1000).build(); 1000],
        ),
    );
    line.middle.set_up("left", false)?;
    let tools = [
        format!("replay {file} eth0 --speed max --loop 5"),
        format!("bridge pcap:{file},loop=5 packet:eth0"),
    ];
    let tools = tools.map(|tool| start(&line.a, &tool));
    line.middle.set_up("left", true)?;
    for tool in tools {
        let summary = summary(tool?.wait()?)?;
        assert_eq!((summary.account.sent, summary.ports[0].progress), (5000, Some(1.0)));
    }
    let piped = shell(&format!(
        "netslice capture pcap:{file},loop=20 -w - --format pcap | (sleep 1.5; wc -c)"
    ))?;
    assert_eq!(piped.stdout.trim().parse::<u64>()?, 24 + 20_000 * 1016);
    Ok(())
}

#[test]
fn a_sender_waits_for_a_queueing_discipline() -> Test {
    needs_root!("tc");
    let line = Line::new()?;
    // Room for 1,000 frames, like the usual ones.
    line.a.output("tc qdisc add dev eth0 root tbf rate 10mbit burst 5000 limit 60000")?;
    let account = run(&line.a, "gen packet:eth0 --count 10000")?.account;
    assert_eq!((account.sent, account.total_dropped()), (10_000, 0));
    Ok(())
}

#[test]
fn a_rewritten_file_crosses_the_kernels_router() -> Test {
    needs_root!();
    let line = Line::new()?;
    let folder = Folder::new();
    line.middle.add_address("left", "198.18.0.254".parse()?, 24)?;
    line.middle.add_address("right", "198.19.0.254".parse()?, 24)?;
    line.middle.sysctl("ipv4/ip_forward", "1")?;
    let receivers = [1, 2].map(|host| std::net::IpAddr::from([198, 19, 0, host]));
    for address in receivers {
        line.b.add_address("eth0", address, 24)?;
    }
    let socket = line.b.run(|| std::net::UdpSocket::bind("0.0.0.0:7"))?;
    socket.set_read_timeout(Some(netslice_lab::WAIT_TIMEOUT))?;
    let file = folder.put(
        "in",
        &ethernet_recording(
            Format::Pcap,
            &[udp("198.18.50.5:9", "198.18.60.1:7").vlan(7, 0).build()],
        ),
    );
    let maps = "--map 198.18.0.0/16=198.18.0.0/24 --map 198.18.60.0/24=198.19.0.0/24 --vlan 7=none";
    run(&line.a, &format!("replay {file} eth0 --via 198.18.0.254 {maps} --loop 2 --vary"))?;
    let mut senders =
        [socket.recv_from(&mut [])?, socket.recv_from(&mut [])?].map(|(_, from)| from.to_string());
    senders.sort();
    assert_eq!(senders, ["198.18.0.5:9", "198.18.0.6:9"]);
    Ok(())
}

#[test]
fn jumbo_frames_cross_every_back_end_byte_for_byte() -> Test {
    needs_root!("ip");
    let edges = [1514, 1792, 1972, 2048, 3584, 4096, 5376, 7168, 8192, 8960, 9012];
    let sizes = edges.into_iter().flat_map(|edge| [edge - 1, edge, 60, edge + 1, edge + 2]);
    let data = transfer::pattern(20_000);
    let frames: Vec<_> = sizes
        .enumerate()
        .map(|(n, len)| udp("198.18.0.1:1", "198.19.0.1:2").payload(&data[n..][..len - 42]).build())
        .collect();
    for backend in BACKENDS.into_iter().chain(["tap:tap-{}", "host:{}"]) {
        let line = Line::new()?;
        set_mtu(&line, 9000)?;
        let mut from = Probe::on(&line.a)?;
        let mut to = Probe::on(&line.b)?;
        let _bridge = match backend {
            "tap:tap-{}" => {
                let taps = ["tap-left", "tap-right"];
                for tap in taps {
                    line.middle.output(&format!("ip tuntap add dev {tap} mode tap multi_queue"))?;
                    line.middle.output(&format!("ip link set {tap} mtu 9000"))?;
                }
                let bridge = bridge(&line.middle, backend)?;
                for tap in taps {
                    line.middle.await_running(tap)?;
                }
                let copies = |tap| {
                    Probe::open(
                        &line.middle,
                        &format!("packet:{tap}"),
                        netslice::port::Intake::copies(),
                    )
                };
                from = copies(taps[0])?;
                to = copies(taps[1])?;
                bridge
            }
            "host:{}" => {
                from = Probe::open(&line.middle, "packet:left", netslice::port::Intake::nothing())?;
                to = Probe::on(&line.a)?;
                start(&line.middle, "bridge xdp:left host:left")?
            }
            _ => bridge(&line.middle, backend)?,
        };
        // More than three times round a ring of 2,048.
        for _ in 0..115 {
            from.send_all(&frames);
            assert!(to.receive(frames.len())? == frames, "{backend}");
        }
    }
    Ok(())
}
