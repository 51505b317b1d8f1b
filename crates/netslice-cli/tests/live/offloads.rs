//! Real TCP and UDP cross with the default offloads: checksums, TSO and UDP GSO. The far host's
//! stack checks what arrives.

use crate::support::*;
use netslice::wire::{Mac, Packet};
use netslice::{Batch, Context, Needs, Offloads, Stage};
use netslice_lab::{Line, transfer, wait_until};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;

#[allow(unsafe_code)]
fn set_segment_size(socket: &UdpSocket, size: i32) {
    let fd = socket.as_raw_fd();
    let value = (&raw const size).cast();
    // SAFETY: the kernel reads the four bytes of `size`.
    assert_eq!(unsafe { libc::setsockopt(fd, libc::SOL_UDP, libc::UDP_SEGMENT, value, 4) }, 0);
}

fn exchange(line: &Line, with_udp_segment: bool) -> Test {
    exchange_between(line, [Line::A, Line::B], with_udp_segment)
}

pub fn exchange_between(line: &Line, [a, b]: [[IpAddr; 2]; 2], with_udp_segment: bool) -> Test {
    for (a, b) in a.into_iter().zip(b) {
        let (client, server) = transfer::connect(&line.a, &line.b, b)?;
        transfer::tcp(&client, &server, 64 << 20)?;
        transfer::tcp(&server, &client, 1 << 20)?;

        let [near, far] = transfer::udp_pair([(&line.a, a), (&line.b, b)])?;
        let data = transfer::pattern(51_000);
        let mut datagram = [0; 2000];
        for len in 1..=1000 {
            near.send(&data[len..2 * len])?;
            let received = far.recv(&mut datagram)?;
            assert_eq!(datagram[..received], data[len..2 * len]);
        }
        if !with_udp_segment {
            continue;
        }
        for size in (1..=25).map(|step| 50 * step + 1) {
            set_segment_size(&near, size as i32);
            near.send(&data[..40 * size - 7])?;
            for expected in data[..40 * size - 7].chunks(size) {
                let received = far.recv(&mut datagram)?;
                assert_eq!(&datagram[..received], expected);
            }
        }
    }
    for host in [&line.a, &line.b] {
        assert_eq!(snmp(host, "Tcp", "InCsumErrors")? + snmp(host, "Udp", "InCsumErrors")?, 0);
    }
    Ok(())
}

#[test]
fn tcp_and_udp_cross_every_pair_of_back_ends() -> Test {
    needs_root!();
    for ports in [
        "left right",
        "xdp:left xdp:right",
        "packet:left xdp:right",
        "xdp:left packet:right",
        "packet:left,ring=off xdp:right",
        "xdp:left,mode=generic xdp:right,mode=generic",
    ] {
        let line = Line::new()?.address_hosts()?;
        let bridge = start(&line.middle, &format!("bridge {ports}"))?;
        // Generic XDP does not tell where the datagrams of a UDP super-frame end.
        exchange(&line, !ports.contains("generic"))?;
        let account = stop(bridge)?.account;
        assert_eq!(account.total_dropped(), 0, "{ports}: {account}");
        let segmented = ports.starts_with("packet:") || ports.contains("generic");
        assert_eq!(account.created > 40_000, segmented, "{ports}: {account}");
    }
    Ok(())
}

#[test]
fn super_frames_are_cut_into_jumbo_frames() -> Test {
    needs_root!("ip");
    let line = Line::new()?.address_hosts()?;
    set_mtu(&line, 9000)?;
    let bridge = start(&line.middle, "bridge packet:left xdp:right")?;
    exchange(&line, true)?;
    let account = stop(bridge)?.account;
    assert!(account.total_dropped() == 0 && account.copied > 14_000, "{account}");
    Ok(())
}

#[test]
fn the_kernel_can_finish_what_we_pass_on() -> Test {
    needs_root!("ethtool");
    let line = Line::new()?.address_hosts()?;
    line.middle.output("ethtool -K right tx off")?;
    let _bridge = bridge(&line.middle, "packet:{}")?;
    exchange(&line, true)
}

/// A stage that checks that its frames have only the offloads that it declares.
struct OffloadCheck(Offloads);

impl Stage for OffloadCheck {
    fn needs(&self) -> Needs {
        Needs::new().offloads(self.0)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.iter() {
            assert!(frame.len() <= 1514 && frame.offload().segment_size().is_none());
            cx.count("unfinished", u64::from(!frame.offload().is_none()));
            assert!(frame.packet().ok().is_none_or(|packet| packet.checksums_are_valid()));
        }
        cx.send_all(cx.opposite(), batch);
    }
}

#[test]
fn a_stage_gets_only_the_offloads_that_it_takes() -> Test {
    needs_root!();
    for takes in [Offloads::None, Offloads::Checksums] {
        let line = Line::new()?.address_hosts()?;
        let running = run_stage(&line.middle, "packet:{}", 1, move |_| OffloadCheck(takes))?;
        exchange(&line, true)?;
        let account = running.stop()?.summary.account;
        assert!(account.balanced(), "{account}");
        assert_eq!(account.counters.contains_key("unfinished"), takes == Offloads::Checksums);
    }
    Ok(())
}

#[test]
fn a_wrong_checksum_is_never_repaired() -> Test {
    needs_root!("ip");
    for backend in BACKENDS {
        let line = Line::new()?.address_hosts()?;
        line.b.output("ip link set eth0 address 02:00:00:00:00:02")?;
        let _bridge = bridge(&line.middle, backend)?;
        let socket = line.b.run(|| UdpSocket::bind("198.18.0.2:7"))?;
        socket.set_read_timeout(Some(netslice_lab::WAIT_TIMEOUT))?;
        let datagram = |text: &[u8]| udp("198.18.0.1:7", "198.18.0.2:7").payload(text).build();
        let mut probe = Probe::on(&line.a)?;
        let mut wrong = datagram(b"wrong");
        wrong[41] ^= 1;
        probe.send(&wrong);
        probe.send(&datagram(b"right"));
        let mut text = [0; 5];
        socket.recv(&mut text)?;
        assert_eq!((&text, snmp(&line.b, "Udp", "InCsumErrors")?), (b"right", 1));
    }
    Ok(())
}

#[test]
fn a_frame_that_does_not_fit_is_dropped_by_name() -> Test {
    needs_root!("ip");
    for backend in BACKENDS {
        let line = Line::new()?;
        let bridge = start(
            &line.middle,
            &format!("bridge {} {} --interval 10ms", port(backend, "left"), port(backend, "right")),
        )?;
        line.middle.output("ip link set right mtu 1000")?;
        let mut probe = Probe::on(&line.a)?;
        wait_until("the new MTU to count", || {
            probe.send(&udp("198.18.0.1:1", "198.18.0.2:1").min_len(1015).build());
            bridge.stdout().contains("too_long")
        })?;
        let mut far = Probe::on(&line.b)?;
        let fitting = udp("198.18.0.1:1", "198.18.0.2:1").min_len(1014).build();
        probe.send(&fitting);
        assert_eq!(far.receive(1)?, [fitting]);
    }
    Ok(())
}

#[test]
fn tshark_finds_every_tuple_equally_often_with_right_checksums() -> Test {
    needs_root!("tshark", "tcpdump");
    for (flags, address) in [
        ("--src 198.18.7.0/24 --vlan 100:5", "ip.src"),
        ("--src 2001:db8::1-2001:db8::fe --size imix", "ipv6.src"),
    ] {
        let line = Line::new()?;
        let folder = tempfile::tempdir()?;
        let count = 2 * 254 * 16;
        let file = folder.path().join("gen.pcap").display().to_string();
        let tcpdump = format!("-i left -Z root -B 65536 -c {count} -w {file}");
        let tcpdump =
            netslice_lab::Process::spawn(line.middle.command("tcpdump").args(tcpdump.split(' ')))?
                .saying("listening")?;
        run(&line.a, &format!("gen eth0 {flags} --dst-port 1000-1015 --slices 3 --count {count}"))?;
        tcpdump.wait()?.success()?;
        let checks = "-o ip.check_checksum:TRUE -o udp.check_checksum:TRUE -Y udp.checksum.status==1&&!(ip.checksum.status==0)";
        let rows = line.middle.output(&format!(
            "tshark -n -r {file} {checks} -T fields -e {address} -e udp.dstport"
        ))?;
        let mut rows: Vec<_> = rows.lines().collect();
        rows.sort_unstable();
        let tuples: Vec<_> = rows.chunk_by(|a, b| a == b).map(<[_]>::len).collect();
        assert_eq!(tuples, vec![2; 254 * 16]);
    }
    Ok(())
}

#[test]
fn via_finds_the_router_with_or_without_an_address_of_our_own() -> Test {
    needs_root!("ip");
    let line = Line::new()?.address_hosts()?;
    line.middle.output("ip link set left address 02:00:00:00:00:77")?;
    line.middle.output("ip link set right address 02:00:00:00:00:77")?;
    line.b.output("ip address flush eth0")?;
    for (host, device, routers) in
        [(&line.a, "left", Line::addresses(3)), (&line.b, "right", Line::addresses(4))]
    {
        for router in routers {
            line.middle.add_address(device, router, if router.is_ipv4() { 24 } else { 64 })?;
            let mut probe = Probe::open(
                &line.middle,
                &format!("packet:{device}"),
                netslice::port::Intake::copies(),
            )?;
            run(host, &format!("gen eth0 --via {router} --count 1"))?;
            let is_udp =
                |frame: &Vec<u8>| Packet::parse(frame).is_ok_and(|packet| packet.udp().is_some());
            let frames = probe.receive_until(|frames| frames.iter().any(is_udp))?;
            assert_eq!(
                frames.into_iter().find(is_udp).unwrap()[..6],
                "02:00:00:00:00:77".parse::<Mac>()?.0
            );
        }
    }
    assert_has(
        &refusal(spawn_under(&line.a, "", "gen eth0 --via 198.18.0.99")?.wait()?),
        "no answer on eth0",
    );
    Ok(())
}
