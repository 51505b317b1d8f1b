//! What holds for the switch, the router, the NAT and the relay alike.

use crate::offloads::exchange_between;
use crate::site::*;
use crate::support::*;
use netslice_lab::{Line, Namespace, Process, Signal, transfer, wait_until};
use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, TcpListener, UdpSocket};

/// Runs ping, traceroute, curl and iperf3 from `client` to `address` in `server`.
fn real_programs(client: &Namespace, server: &Namespace, address: IpAddr, hops: &[&str]) -> Test {
    // The last size takes three fragments each way.
    for size in [56, 1400, 4000] {
        assert_has(
            &client.output(&format!("ping -c 3 -i 0.01 -w 20 -s {size} {address}"))?,
            " 3 received",
        );
    }
    assert_eq!(traceroute(client, &address.to_string())?, [hops, &[&address.to_string()]].concat());

    let listener = server.run(|| TcpListener::bind((address, 0)))?;
    let page = "netslice\n".repeat(200_000);
    let url = format!("http://{}/", listener.local_addr()?);
    let curl =
        Process::spawn(client.command("curl").args(["-sS", "--noproxy", "*", "-m", "30", &url]))?;
    listener.set_nonblocking(true)?;
    let mut accepted = None;
    wait_until("curl", || listener.accept().map(|(stream, _)| accepted = Some(stream)).is_ok())?;
    let mut stream = accepted.unwrap();
    BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
    write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{page}", page.len())?;
    assert!(curl.wait()?.success()?.stdout == page);

    let _iperf = Process::spawn(server.command("iperf3").args(["-s", "-1", "--forceflush"]))?
        .saying("listening")?;
    assert_has(&client.output(&format!("iperf3 -c {address} -n 8M -R"))?, "receiver");
    Ok(())
}

#[test]
fn real_programs_work_through_the_switch() -> Test {
    needs_root!("ping", "traceroute", "curl", "iperf3");
    for ports in ["left right", "xdp:left xdp:right"] {
        let line = Line::with_queues(2, 2)?.address_hosts()?;
        let switch = start(&line.middle, &format!("switch {ports} --slices 2"))?;
        Line::B.into_iter().try_for_each(|b| real_programs(&line.a, &line.b, b, &[]))?;
        exchange_between(&line, [Line::A, Line::B], true)?;
        assert!(stop(switch)?.account.counters["flooded"] < 100);
    }
    Ok(())
}

#[test]
fn real_programs_work_through_the_router() -> Test {
    needs_root!("ip", "ping", "traceroute", "curl", "iperf3");
    for ports in ["left right", "xdp:left xdp:right", "packet:left xdp:right,mode=generic"] {
        let line = Line::with_queues(2, 2)?.address_subnets()?;
        let router = start(&line.middle, &format!("router {ports} --slices 2"))?;
        for (far, hop) in Line::FAR.into_iter().zip(["198.18.0.1", "2001:db8::1"]) {
            real_programs(&line.a, &line.b, far, &[hop])?;
        }
        exchange_between(&line, [Line::B, Line::FAR], !ports.contains("generic"))?;
        stop(router)?;
        assert_eq!(snmp(&line.middle, "Ip", "ForwDatagrams")?, 0);
    }
    Ok(())
}

#[test]
fn real_programs_work_through_the_nat() -> Test {
    needs_root!("ip", "ping", "traceroute", "curl", "iperf3");
    for (ports, seen) in [
        ("--inside left --outside right", "198.19.0.1"),
        ("--inside xdp:left --outside xdp:right", "198.19.0.1"),
        ("--inside left --outside xdp:right --address 198.19.0.100", "198.19.0.100"),
    ] {
        let line = Line::with_queues(2, 2)?.address_subnets()?;
        line.b.output("ip -4 route delete default")?;
        let nat = start(&line.middle, &format!("nat {ports} --slices 2"))?;
        real_programs(&line.a, &line.b, Line::FAR[0], &["198.18.0.1"])?;
        exchange_between(&line, [Line::B, Line::FAR], true)?;
        let (_client, server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
        assert_eq!(server.peer_addr()?.ip().to_string(), seen);
        assert!(nat.stop()?.json()?["sessions"].as_u64() > Some(0));
        assert_eq!(
            snmp(&line.middle, "Tcp", "OutRsts")? + snmp(&line.middle, "Udp", "NoPorts")?,
            0
        );
    }
    Ok(())
}

#[test]
fn the_hosts_own_connections_never_stall() -> Test {
    needs_root!("ip", "ping");
    for tool in [
        "switch left right",
        "router xdp:left xdp:right",
        "nat --inside left --outside right",
        "nat --inside xdp:left --outside xdp:right",
        "relay left right --listen 198.18.0.1:5000",
    ] {
        let line = Line::new()?.address_subnets()?;
        let mut running = start(&line.middle, tool)?;
        let sessions = [
            transfer::connect(&line.a, &line.middle, Line::A[0])?,
            transfer::connect(&line.a, &line.middle, Line::A[1])?,
            transfer::connect(&line.b, &line.middle, [198, 19, 0, 1].into())?,
            transfer::connect(&line.middle, &line.b, Line::FAR[0])?,
        ];
        let talk = || {
            line.middle.output("ping -c 1 -w 20 -e 62000 198.19.0.2")?;
            sessions.iter().try_for_each(|(client, server)| {
                [&line.a, &line.middle, &line.b]
                    .iter()
                    .try_for_each(|host| host.output("ip neigh flush all").map(drop))?;
                transfer::tcp(client, server, 1 << 20)
                    .and(transfer::tcp(server, client, 1 << 20))
                    .map(drop)
            })
        };
        talk()?;
        freeze(&mut running)?;
        talk()?;
        running.signal(Signal::CONT)?;
        stop(running)?;
    }
    Ok(())
}

#[test]
fn a_switch_joins_a_device_a_pipe_and_memif_with_vlans() -> Test {
    needs_root!();
    let site = Site::new();
    let line = Line::new()?.address_hosts()?;
    let c = Namespace::new()?;
    line.middle.veth("third", &c, "eth0", 1)?;
    c.add_address("eth0", Line::addresses(3)[0], 24)?;
    let switch = site.start_in(
        &line.middle,
        "switch left pipe:p memif:$m --vlan left=7 --vlan 1=7t --vlan 2=7",
    )?;
    let others = [
        site.start_in(&line.middle, "switch pipe:p right --vlan right=7")?,
        site.start_in(&line.middle, "bridge memif:$m,role=client third")?,
    ];
    for (client, server, host) in [(&line.a, &line.b, 2), (&line.b, &c, 3), (&c, &line.a, 1)] {
        let (client, server) = transfer::connect(client, server, Line::addresses(host)[0])?;
        transfer::tcp(&client, &server, 4 << 20)?;
    }
    let stations = site.run(&format!("ctl -i {} stations", switch.id()))?.success()?.stdout;
    ["left", "pipe:p", "memif:"].iter().for_each(|port| {
        assert!(
            stations.lines().any(|line| line.contains(port) && line.contains("vlan 7")),
            "{stations}"
        )
    });
    others.into_iter().chain([switch]).try_for_each(|tool| stop(tool).map(drop))?;
    Ok(())
}

#[test]
fn the_relay_serves_real_sockets_and_ctl_changes_who_they_are() -> Test {
    needs_root!("ip");
    for (family, ports) in [(0, "left right"), (1, "xdp:left xdp:right")] {
        let site = Site::new();
        let line = Line::new()?.address_subnets()?;
        let bind = |host: &Namespace, address| {
            let socket = host.run(|| UdpSocket::bind((address, 0))).unwrap();
            socket.set_read_timeout(Some(netslice_lab::WAIT_TIMEOUT)).unwrap();
            socket
        };
        let [sender, near] = [(); 2].map(|()| bind(&line.a, Line::B[family]));
        let [first, second] = [(); 2].map(|()| bind(&line.b, Line::FAR[family]));
        let listen = std::net::SocketAddr::from((Line::A[family], 5000));
        let to = |socket: &UdpSocket| socket.local_addr().unwrap();
        let relay = site.start_in(
            &line.middle,
            &format!(
                "relay {ports} --slices 2 --listen {listen} --to {},{}",
                to(&near),
                to(&first)
            ),
        )?;
        let stream = |receivers: [&UdpSocket; 2]| {
            let data = transfer::pattern(3000);
            let mut datagram = [0; 2000];
            for len in (1..1400).step_by(13) {
                sender.send_to(&data[len..2 * len], listen).unwrap();
                for receiver in receivers {
                    let (got, from) = receiver.recv_from(&mut datagram).unwrap();
                    assert_eq!((&datagram[..got], from), (&data[len..2 * len], listen));
                }
            }
        };
        stream([&near, &first]);
        site.run(&format!("ctl receivers add {}", to(&second)))?.success()?;
        site.run(&format!("ctl receivers remove {}", to(&first)))?.success()?;
        stream([&near, &second]);
        assert_eq!(stop(relay)?.account.sent, 4 * 108);
        assert_eq!(snmp(&line.middle, "Udp", "NoPorts")?, 0);
    }
    Ok(())
}

#[test]
fn a_nat_is_a_stage_of_a_graph_and_keeps_its_sessions_when_remapped() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    std::fs::write(site.path("edge.toml"), include_str!("../../../../examples/edge.toml"))?;
    let graph = site.start_in(&line.middle, "run $edge.toml --slices 2")?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    assert_eq!(server.peer_addr()?.ip().to_string(), "198.19.0.1");
    for mapping in
        ["nat --replicas 2", "nat --replicas 5", "limit --replicas 1", "nat --replicas 1", "nat"]
    {
        site.run(&format!("ctl map {mapping}"))?.success()?;
        transfer::tcp(&client, &server, 2 << 20).and(transfer::tcp(&server, &client, 2 << 20))?;
    }
    assert_has(
        &site.run("ctl sessions")?.stdout,
        &format!("tcp {} {} established", client.local_addr()?, server.peer_addr()?),
    );
    stop(graph)?;
    Ok(())
}
