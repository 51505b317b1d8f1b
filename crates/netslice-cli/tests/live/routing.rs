//! The router beside the kernel's, and configured through it.

use crate::site::*;
use crate::support::*;
use netslice::wire::header::Tcp;
use netslice::wire::{Builder, checksum};
use netslice_lab::{Line, Process, Signal, transfer, wait_until};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

const SET_UP: &str = "
    link set right mtu 1400
    neigh add 198.18.0.2 dev left lladdr 02:00:00:00:00:0a
    neigh add 198.19.0.2 dev right lladdr 02:00:00:00:00:0b
    neigh add 198.19.0.3 dev right lladdr 02:00:00:00:00:0c
    neigh add 2001:db8::2 dev left lladdr 02:00:00:00:00:0a
    neigh add 2001:db8:1::2 dev right lladdr 02:00:00:00:00:0b
    neigh add 2001:db8:1::3 dev right lladdr 02:00:00:00:00:0c
    route add 198.18.0.0/16 via 198.18.0.2
    route add 198.19.8.0/21 via 198.19.0.2 metric 9
    route add 198.19.8.0/21 via 198.19.0.3 metric 5
    route add 198.19.9.64/27 via 198.19.0.2 mtu lock 700
    route add 198.19.10.0/24 via inet6 2001:db8:1::3
    route add blackhole 198.19.11.0/24
    route add unreachable 198.19.12.0/24
    route add prohibit 198.19.13.1/32
    route add 2001:db8:8::/48 via 2001:db8::2
    route add 2001:db8:10::/44 via 2001:db8:1::3
    route add 2001:db8:11::40/123 via 2001:db8:1::2 mtu lock 1300
    route add blackhole 2001:db8:12::/48
    route add unreachable 2001:db8:13::/48
    route add prohibit 2001:db8:14::1/128
";

const DESTINATIONS: [&str; 2] = [
    "198.19.0.2 198.18.8.1 198.19.8.1 198.19.9.65 198.19.9.96 198.19.10.1 198.19.11.1 198.19.12.1 198.19.13.1 198.19.99.1",
    "2001:db8:1::2 2001:db8:8::1 2001:db8:10::1 2001:db8:11::41 2001:db8:11::60 2001:db8:12::1 2001:db8:13::1 2001:db8:14::1 2001:db8:99::1",
];

/// Good packets and faulty ones, the same in every run.
fn mix(count: u16) -> Vec<Vec<u8>> {
    let mut state = 1u64;
    let mut below = move |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (((state >> 32) * bound as u64) >> 32) as usize
    };
    let packet = |number: u16| {
        let family = below(2);
        let all: Vec<IpAddr> =
            DESTINATIONS[family].split(' ').map(|text| text.parse().unwrap()).collect();
        // The kernel has a limit on errors for each sender, which a namespace cannot lift.
        let sender = IpAddr::from([198, 18, 64 + (number >> 8) as u8, number as u8]);
        let from = [sender, Line::B[1]][family];
        let to = all[below(all.len())];
        let builder = match below(5) {
            0 => Builder::tcp((from, number).into(), (to, 80).into(), Tcp::SYN),
            1 => Builder::icmp(from, to, [[8, 3], [128, 1]][family][below(2)], 0, number.into()),
            2 => Builder::ip(from, to, 253).payload(&[7; 8]),
            _ => Builder::udp((from, number).into(), (to, 9).into()),
        };
        let len = [0, 61, 590, 714, 715, 1314, 1315, 1414, 1415, 1514][below(10)];
        let mut frame = builder.ttl([0, 1, 2, 64, 64, 64, 255][below(7)]).min_len(len).build();
        let fault = below(24);
        if family == 0 {
            frame[15] = below(256) as u8;
            frame[18..20].copy_from_slice(&number.to_be_bytes());
            frame[20..22].copy_from_slice(
                &[[0x40, 0], [0x40, 0], [0, 0], [0, 0], [0x20, 0], [0, 99]][below(6)],
            );
        }
        match (fault, family) {
            (0, _) => frame[14] ^= 0x10,
            (1, _) => frame.truncate(15 + below(frame.len() - 15)),
            (2, _) => frame.resize((frame.len() + 1 + below(20)).min(1514), 0xee),
            (3, _) => frame[5] ^= 0x40,
            (4, _) => frame[..6].fill(0xff),
            (5, _) => frame[16 + 2 * family] += 1,
            (6, 0) => frame[14] = 0x44,
            (7, 0) => frame[16..18].copy_from_slice(&[0, 19]),
            (8, 0) if frame.len() > 60 => {
                frame[14] = 0x46;
                frame[34..38].copy_from_slice(&[1, 1, 1, 0]);
            }
            _ => {}
        }
        if family == 0 && frame.len() >= 34 {
            frame[24..26].fill(0);
            let sum = !checksum::sum(&frame[14..14 + usize::from(frame[14] & 15) * 4])
                ^ u16::from(fault == 9);
            frame[24..26].copy_from_slice(&sum.to_be_bytes());
        }
        frame
    };
    (1..=count).map(packet).collect()
}

/// What comes out on the left, without the errors; the errors; and what comes out on the right.
fn outputs(mix: &[Vec<u8>], ports: Option<&str>) -> io::Result<[Vec<Vec<u8>>; 3]> {
    let site = Site::new();
    let line = Line::new()?;
    with_builder_macs(&line)?;
    let line = line.address_subnets()?;
    std::fs::write(site.path("batch"), SET_UP)?;
    line.middle.output(&format!("ip -batch {}", site.path("batch")))?;
    let _router = ports.map(|ports| start(&line.middle, &format!("router {ports}"))).transpose()?;
    let kernel = [
        ("ipv4/ip_forward", "1"),
        ("ipv6/conf/all/forwarding", "1"),
        ("ipv4/icmp_ratemask", "0"),
        ("ipv6/icmp/ratelimit", "0"),
        ("ipv4/conf/all/send_redirects", "0"),
        ("ipv4/conf/left/send_redirects", "0"),
    ];
    if ports.is_none() {
        for (name, value) in kernel {
            line.middle.sysctl(name, value)?;
        }
    }
    let mut probes = [Probe::on(&line.a)?, Probe::on(&line.b)?];
    let mut seen = [Vec::new(), Vec::new()];
    for frame in mix {
        probes[0].send(frame);
        // So that neither router meets its limit on errors.
        std::thread::sleep(Duration::from_micros(1100));
        (0..2).for_each(|side| seen[side].extend(probes[side].receive(0).unwrap()));
    }
    for (side, to) in [(1, "198.19.0.2:1"), (0, "198.18.8.1:1")] {
        probes[0].send(&udp("198.18.0.2:1", to).payload(b"the end").build());
        seen[side].extend(
            probes[side]
                .receive_until(|frames| frames.iter().any(|frame| frame.ends_with(b"the end")))?,
        );
    }
    let is_forwarded = |frame: &Vec<u8>| frame[..5] == [2, 0, 0, 0, 0] && frame[5] >= 0x0a;
    let is_redirect =
        |frame: &Vec<u8>| frame[12] == 0x86 && (frame[20], frame.get(54)) == (58, Some(&137));
    let [left, right] = seen.map(|frames| {
        frames.into_iter().filter(|frame| is_forwarded(frame) && !is_redirect(frame))
    });
    let (mut errors, left): (Vec<_>, Vec<_>) =
        left.partition(|frame| frame[if frame[12] == 8 { 29 } else { 37 }] == 1);
    // The IP ID with its checksum, and the flow label, are each router's own choice.
    for error in &mut errors {
        assert!(netslice::wire::Packet::parse(&error[..]).unwrap().checksums_are_valid());
        let own: &[usize] = if error[12] == 8 { &[18, 19, 24, 25] } else { &[16, 17] };
        own.iter().for_each(|&at| error[at] = 0);
        error[15] &= if error[12] == 8 { 0xff } else { 0xf0 };
    }
    Ok([left, errors, right.collect()])
}

#[test]
fn the_output_equals_the_kernel_routers_packet_for_packet() -> Test {
    needs_root!("ip");
    let mix = mix(3000);
    let kernel = outputs(&mix, None)?;
    assert!(kernel.iter().all(|frames| frames.len() > 100));
    for ports in ["left right", "xdp:left xdp:right"] {
        for (ours, theirs) in outputs(&mix, Some(ports))?.iter().zip(&kernel) {
            let only = |these: &[Vec<u8>], others: &[Vec<u8>]| {
                let all: Vec<_> = these.iter().filter(|frame| !others.contains(frame)).collect();
                let show = |frame: &&Vec<u8>| {
                    format!("\n{} {:02x?}", frame.len(), &frame[12..frame.len().min(104)])
                        .replace(", ", "")
                };
                format!("{} {}", all.len(), all.iter().take(8).map(show).collect::<String>())
            };
            assert!(
                ours == theirs,
                "{ports}: only ours: {}\nonly the kernel's: {}",
                only(ours, theirs),
                only(theirs, ours)
            );
        }
    }
    Ok(())
}

#[test]
fn the_first_ping_is_answered_and_absent_neighbours_cost_a_live_flow_nothing() -> Test {
    needs_root!("ip", "ping");
    for tool in
        ["router left right", "router xdp:left xdp:right", "nat --inside left --outside right"]
    {
        let site = Site::new();
        let line = Line::new()?.address_subnets()?;
        line.middle.output("ip route add 198.19.4.0/22 dev right")?;
        let router = site.start_in(&line.middle, &format!("{tool} --slices 1"))?;
        for far in Line::FAR {
            line.a.output(&format!("ping -c 1 -W 20 {far}"))?;
        }
        let pair = transfer::udp_pair([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])])?;
        let mut scan = start(
            &line.a,
            "gen packet:eth0 --src 198.18.0.9 --dst 198.19.4.1-198.19.7.232 --via 198.18.0.1 --rate 5kpps --count 5000",
        )?;
        for number in (0..).take_while(|_| !scan.has_ended()) {
            transfer::round_trip(&pair, number)?;
        }
        let account = site.stats(&router)?.account;
        assert!(account.held <= 512 && account.dropped["neighbour_queue_full"] > 4000, "{account}");
        site.await_stats(&router, "the held packets to be given up", |stats| {
            stats.account.held == 0
        })?;
        assert!(stop(router)?.account.dropped["no_neighbour"] >= 128);
    }
    Ok(())
}

fn await_route(site: &Site, address: &str, expected: &str) -> io::Result<()> {
    let found = || site.run(&format!("ctl route {address}")).map(|ended| ended.stdout);
    wait_until(expected, || found().is_ok_and(|found| found.trim() == expected))
        .map_err(|error| io::Error::other(format!("{error}: {:?}", found())))
}

#[test]
fn ip_configures_it_while_it_runs() -> Test {
    needs_root!("ip", "ping");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    let _router = site.start_in(&line.middle, "router left right")?;
    let [left, right] = ["via 198.18.0.2 dev left weight 1", "via 198.19.0.2 dev right weight 1"];
    let [left6, right6] =
        ["via 2001:db8::2 dev left weight 1", "via 2001:db8:1::2 dev right weight 1"];
    for (command, address, expected) in [
        ("route add 198.19.8.0/24 via 198.19.0.2", "198.19.8.1", right),
        ("route append 198.19.8.0/24 via 198.18.0.2", "198.19.8.1", right),
        ("route delete 198.19.8.0/24 via 198.19.0.2", "198.19.8.1", left),
        (
            "route replace 198.19.8.0/24 nexthop via 198.18.0.2 nexthop via 198.19.0.2",
            "198.19.8.1",
            &format!("{left}\n{right}"),
        ),
        ("route add 198.19.5.0/24 via 198.19.0.2 proto 40", "198.19.5.1", right),
        ("route append 198.19.5.0/24 via 198.18.0.2", "198.19.5.1", right),
        ("route append 198.19.5.0/24 via 198.19.0.2 proto 41", "198.19.5.1", right),
        ("route delete 198.19.5.0/24 via 198.19.0.2 proto 40", "198.19.5.1", left),
        ("route delete 198.19.5.0/24 via 198.18.0.2", "198.19.5.1", right),
        ("route add 2001:db8:8::/48 via 2001:db8::2", "2001:db8:8::1", left6),
        (
            "route append 2001:db8:8::/48 via 2001:db8:1::2",
            "2001:db8:8::1",
            &format!("{left6}\n{right6}"),
        ),
        ("route delete 2001:db8:8::/48 via 2001:db8::2", "2001:db8:8::1", right6),
        ("nexthop add id 1 via 198.19.0.2 dev right", "198.19.9.1", "no route"),
        ("route add 198.19.9.0/24 nhid 1", "198.19.9.1", right),
        ("nexthop replace id 1 via 198.18.0.2 dev left", "198.19.9.1", left),
        ("nexthop delete id 1", "198.19.9.1", "no route"),
        ("address add 198.19.7.1/24 dev right", "198.19.7.1", "host"),
        (
            "route add 198.19.6.0/24 via 198.19.7.2",
            "198.19.6.1",
            "via 198.19.7.2 dev right weight 1",
        ),
        // The kernel takes these routes out without a word.
        ("address delete 198.19.7.1/24 dev right", "198.19.7.1", "no route"),
        ("link set right down", "198.19.6.1", "no route"),
        ("link set right down", "198.19.8.1", left),
        ("link set right up", "198.19.8.1", &format!("{left}\n{right}")),
    ] {
        line.middle.output(&format!("ip {command}"))?;
        await_route(&site, address, expected).map_err(|error| format!("{command}: {error}"))?;
    }
    // A neighbour that changes its address is followed.
    line.a.output("ping -c 1 -w 20 198.19.0.2")?;
    line.b.output("ip link set eth0 address 02:00:00:00:00:77")?;
    line.a.output("ping -c 1 -w 20 198.19.0.1")?;
    line.b.output("ping -c 1 -w 20 198.19.0.1")?;
    line.a.output("ping -c 1 -w 20 198.19.0.2")?;
    assert_has(
        &site.run("ctl neighbours")?.stdout,
        "198.19.0.2 dev right lladdr 02:00:00:00:00:77",
    );
    Ok(())
}

#[test]
fn it_recovers_from_a_netlink_overrun() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    line.middle.output("ip route add 198.18.9.0/24 via 198.18.0.2")?;
    let mut router = site.start_in(&line.middle, "router left right")?;
    let routes = (1..160).flat_map(|high| {
        (0..256).map(move |low| format!("route add 198.19.{high}.{low} via 198.19.0.2\n"))
    });
    std::fs::write(
        site.path("batch"),
        routes.collect::<String>() + "route delete 198.18.9.0/24\n",
    )?;
    freeze(&mut router)?;
    Process::spawn(line.middle.command("ip").args(["-batch", &site.path("batch")]))?
        .wait()?
        .success()?;
    let sockets = line.middle.proc_net("netlink")?;
    assert!(
        sockets.lines().skip(1).any(|socket| socket.split_whitespace().nth(8) != Some("0")),
        "nothing was lost: {sockets}"
    );
    router.signal(Signal::CONT)?;
    await_route(&site, "198.19.159.255", "via 198.19.0.2 dev right weight 1")?;
    await_route(&site, "198.18.9.1", "no route")?;
    Ok(())
}

#[test]
fn a_file_routes_ports_that_have_no_device() -> Test {
    let site = Site::new();
    let routes =
        "198.19.0.0/17 via 198.19.0.2 dev b\nneighbour 198.19.0.2 dev b lladdr 02:00:00:00:00:0b";
    std::fs::write(site.path("routes"), routes)?;
    let sink = site.start("sink pipe:b --count 10000")?;
    let router = site.start("router pipe:a pipe:b --routes $routes")?;
    site.await_stats(&router, "the sink", |stats| stats.ports[1].carrier)?;
    site.start("gen pipe:a --dst 198.19.1.1-100 --rate 20kpps --count 10000")?.wait()?.success()?;
    assert_eq!(faultless(sink.wait()?)?, 10_000);
    stop(router)?;
    assert_has(&refusal(site.run("router pipe:a pipe:c --routes $routes")?), "routes:1");
    Ok(())
}

#[test]
fn a_next_hop_that_does_not_answer_is_left_out_and_taken_back() -> Test {
    needs_root!("ip");
    let line = Line::new()?.address_subnets()?;
    line.middle.sysctl("ipv4/fib_multipath_use_neigh", "1")?;
    line.middle.sysctl("ipv4/neigh/right/retrans_time_ms", "20")?;
    line.middle.output("ip route add 198.19.8.1 nexthop via 198.19.0.2 nexthop via 198.19.0.3")?;
    line.b.output("ip address add 198.19.8.1/32 dev eth0")?;
    let _router = start(&line.middle, "router left right")?;
    let server = line.b.run(|| std::net::UdpSocket::bind("198.19.8.1:9"))?;
    server.set_read_timeout(Some(Duration::from_millis(100)))?;
    // Each datagram comes from a port of its own, so it is a flow of its own.
    let all_flows_arrive = || {
        let send = || std::net::UdpSocket::bind("0.0.0.0:0")?.send_to(b"x", "198.19.8.1:9");
        (0..100).all(|_| line.a.run(send).is_ok() && server.recv(&mut [0]).is_ok())
    };
    wait_until("every flow to arrive", all_flows_arrive)?;

    line.b.output("ip address add 198.19.0.3/24 dev eth0")?;
    let is_resolved =
        || line.middle.output("ip neighbour show 198.19.0.3").is_ok_and(|it| it.contains("lladdr"));
    Ok(wait_until("the second next hop", || all_flows_arrive() && is_resolved())?)
}
