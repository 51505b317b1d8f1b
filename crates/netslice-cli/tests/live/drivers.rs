//! What devices do to frames on their way to us, as far as veth and TAP can show it. Real drivers
//! are checked in guests, by `scripts/test-kernel`.

use crate::site::Site;
use crate::support::*;
use netslice::wire::header::Tcp;
use netslice::wire::{Builder, Packet};
use netslice_lab::{Line, Namespace, Process, wait_until};

/// Whether a frame comes from a [`Builder`].
fn is_built(frame: &[u8]) -> bool {
    frame.get(6..12) == Some(&[2, 0, 0, 0, 0, 1])
}

fn receive_built(probe: &mut Probe, count: usize) -> std::io::Result<Vec<Vec<u8>>> {
    let enough = |frames: &[Vec<u8>]| frames.iter().filter(|it| is_built(it)).count() >= count;
    Ok(probe.receive_until(enough)?.into_iter().filter(|frame| is_built(frame)).collect())
}

/// A host behind a kernel bridge in `line.a`. That takes each frame's outer tag out of it, and hands
/// it to veth beside the frame, just as a NIC with `rxvlan` does.
fn behind_tag_stripper(line: &Line) -> std::io::Result<Namespace> {
    let far = Namespace::new()?;
    line.a.veth("far", &far, "eth0", 1)?;
    line.a.kernel_bridge("stripper", &["far", "eth0"])?;
    Ok(far)
}

#[test]
fn stripped_tags_are_put_back_for_us_and_for_a_filter_but_not_twice_for_the_host() -> Test {
    needs_root!();
    let line = Line::new()?;
    let far = behind_tag_stripper(&line)?;
    let bridge = start(&line.middle, "bridge xdp:left,filter=ether[15]!=7 xdp:right")?;
    let mut host = Probe::open(&line.middle, "packet:left", netslice::port::Intake::copies())?;
    let mut receiver = Probe::on(&line.b)?;

    let datagram = || udp("198.18.0.1:1", "198.18.0.2:2").payload(&[9; 100]);
    let mut stacked = datagram().vlan(300, 1).vlan(5, 0).build();
    stacked[12..14].copy_from_slice(&[0x88, 0xa8]);
    let ours = [datagram().vlan(100, 5).build(), datagram().build(), stacked];
    let hosts = [datagram().vlan(7, 3).build()];
    let mut sender = Probe::on(&far)?;
    sender.send_all(&hosts);
    sender.send_all(&ours);
    assert_eq!(receive_built(&mut receiver, 3)?, ours);
    assert_eq!(receive_built(&mut host, 1)?, hosts);
    stop(bridge)?;
    Ok(())
}

#[test]
fn a_router_leaves_tagged_frames_to_the_hosts_vlan_devices() -> Test {
    needs_root!("ip", "setpriv");
    let without_bpf = "setpriv --bounding-set -bpf,-sys_admin";
    for (wrapper, backend) in [("", "xdp:{}"), ("", "packet:{}"), (without_bpf, "packet:{}")] {
        let line = Line::new()?.address_subnets()?;
        with_builder_macs(&line)?;
        let ports = ["left", "right"].map(|device| port(backend, device)).join(" ");
        let router = spawn_under(&line.middle, wrapper, &format!("router {ports}"))?.ready()?;
        let mut receiver = Probe::on(&line.b)?;

        let datagram = || udp("198.18.0.2:1", "198.19.0.2:2").payload(b"routed");
        let mut sender = Probe::on(&line.a)?;
        for vlan in [100, 4094, 0] {
            sender.send(&datagram().vlan(vlan, 3).build());
        }
        sender.send(&datagram().build());
        receiver.receive_until(|frames| frames.iter().any(|frame| frame.ends_with(b"routed")))?;
        // Only the frame that has a priority and no VLAN is ours to drop.
        assert_eq!(stop(router)?.account.dropped["not_ip"], 1, "{wrapper} {backend}");
    }
    Ok(())
}

#[test]
fn a_tagged_flow_keeps_to_one_queue_whatever_its_sizes() -> Test {
    needs_root!("ethtool", "setpriv");
    for wrapper in ["", "setpriv --bounding-set -bpf,-sys_admin"] {
        let line = Line::with_queues(8, 1)?;
        let sink = start(&line.middle, "sink xdp:left")?;
        let flow = "gen packet:eth0 --slices 1 --vlan 5 --size imix --flows 1 --count 200";
        summary(spawn_under(&line.a, wrapper, flow)?.wait()?)?;
        assert_eq!(sink.stop()?.json()?["test_packets"], 200);
        let counters = line.middle.output("ethtool -S left")?;
        assert_has(&counters, "xdp_redirect: 200");
    }
    Ok(())
}

#[test]
fn queues_that_are_added_under_xdp_lose_nothing_and_leak_nothing() -> Test {
    needs_root!("ethtool");
    let line = Line::with_queues(4, 1)?;
    line.a.output("ethtool -L eth0 tx 1")?;
    line.middle.output("ethtool -L left rx 1")?;
    let bridge = bridge(&line.middle, "xdp:{}")?;
    line.middle.output("ethtool -L left rx 4")?;
    line.a.output("ethtool -L eth0 tx 4")?;
    with_builder_macs(&line)?;

    let before = snmp(&line.middle, "Ip", "InReceives")?;
    run(&line.a, "gen xdp:eth0 --slices 4 --flows 64 --count 200 --dst-mac 02:00:00:00:00:02")?;
    await_arrival(&line.b, 200)?;
    let summary = stop(bridge)?;
    assert_eq!((summary.ports[0].info.queues, summary.account.sent), (1, 200));
    assert_eq!(snmp(&line.middle, "Ip", "InReceives")?, before);
    Ok(())
}

#[test]
fn an_mtu_of_3000_needs_no_copy_and_its_frames_cross_a_pipe() -> Test {
    needs_root!("ip");
    let line = Line::new()?;
    set_mtu(&line, 3000)?;
    let lens = [60, 1792, 1793, 2048, 3014];
    let of_len =
        |len: usize| udp("198.18.0.1:1", "198.18.0.2:2").payload(&vec![len as u8; len - 42]);
    let frames = lens.map(|len| of_len(len).build());
    let cross = || {
        let mut receiver = Probe::on(&line.b)?;
        Probe::on(&line.a)?.send_all(&frames);
        receive_built(&mut receiver, frames.len())
    };

    let direct = bridge(&line.middle, "xdp:{}")?;
    assert_eq!(cross()?, frames);
    assert_eq!(stop(direct)?.account.copied, 0);

    let site = Site::new();
    let pipe = site.path("pipe");
    let first = start(&line.middle, &format!("bridge xdp:left pipe:{pipe}"))?;
    let second = site.start_in(&line.middle, &format!("bridge pipe:{pipe} xdp:right"))?;
    site.await_stats(&second, "the pipe", |stats| stats.ports[0].carrier)?;
    assert_eq!(cross()?, frames);
    stop(second)?;
    // The peer is told of 2 KiB buffers, so only the frames that fit one are lent in place.
    assert_eq!(stop(first)?.account.copied, 3);
    Ok(())
}

#[test]
fn tcp_that_a_nic_has_joined_without_saying_so_is_cut_to_the_mtu() -> Test {
    needs_root!("ip", "python3");
    let line = Line::new()?;
    line.middle.output("ip tuntap add lro mode tap")?;
    line.middle.set_up("lro", true)?;
    let bridge = start(&line.middle, "bridge packet:lro right")?;
    let mut receiver = Probe::on(&line.b)?;

    let payload: Vec<_> = (0..5000).map(|at| at as u8).collect();
    let ends = ["198.18.0.1:1", "198.18.0.2:2"].map(|end| end.parse().unwrap());
    let joined = Builder::tcp(ends[0], ends[1], Tcp::ACK).payload(&payload).build();
    let script = format!(
        "import fcntl, os, struct; tap = os.open('/dev/net/tun', os.O_RDWR); \
         fcntl.ioctl(tap, 0x400454CA, struct.pack('16sH22x', b'lro', 0x1002)); \
         os.write(tap, bytes({joined:?}))"
    );
    Process::spawn(line.middle.command("python3").args(["-c", &script]))?.wait()?.success()?;

    let segments = receive_built(&mut receiver, 4)?;
    assert!(segments.iter().map(Vec::len).eq([1514, 1514, 1514, 674]));
    let data = |frame: &Vec<u8>| Packet::parse(&frame[..]).unwrap().payload().to_vec();
    assert_eq!(segments.iter().flat_map(data).collect::<Vec<_>>(), payload);
    stop(bridge)?;
    Ok(())
}

#[test]
fn only_a_device_with_routes_makes_the_router_read_them_again() -> Test {
    needs_root!("ip");
    let line = Line::new()?.address_subnets()?;
    let site = Site::new();
    let router = site.start_in(&line.middle, "router left right")?;
    let table = || site.run("ctl routes --json")?.json().map(|mut it| it["answers"][0].take());
    let await_route = |network: &str| -> std::io::Result<u64> {
        let routes = || table().map_or(0, |table| table["routes"].as_u64().unwrap());
        let before = routes();
        line.middle.output(&format!("ip route add {network} via 198.19.0.2"))?;
        wait_until("the route", || routes() > before)?;
        Ok(table()?["reloads"].as_u64().unwrap())
    };
    let at_start = await_route("198.19.1.0/24")?;

    let container = Namespace::new()?;
    line.middle.veth("container", &container, "eth0", 1)?;
    container.set_up("eth0", false)?;
    line.middle.output("ip link delete container")?;
    assert_eq!(await_route("198.19.2.0/24")?, at_start);

    line.a.set_up("eth0", false)?;
    wait_until("a reload", || table().is_ok_and(|table| table["reloads"] == at_start + 1))?;
    stop(router)?;
    Ok(())
}
