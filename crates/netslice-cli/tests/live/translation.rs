//! The NAT between real hosts.

use crate::site::*;
use crate::support::*;
use netslice::wire::{Fragments, Packet, checksum};
use netslice_lab::{Line, Namespace, WAIT_TIMEOUT, transfer, wait_until};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

pub const NATS: [&str; 3] = [
    "nat --inside left --outside right",
    "nat --inside xdp:left --outside xdp:right",
    "nat --inside left --outside right --address 198.19.0.100",
];

pub fn line() -> io::Result<Line> {
    let line = Line::with_queues(2, 2)?;
    with_builder_macs(&line)?;
    let line = line.address_subnets()?;
    line.a.output("ip address add 198.18.0.3/24 dev eth0")?;
    line.b.output("ip -4 route delete default").map(|_| line)
}

fn socket(host: &Namespace, address: &str) -> io::Result<UdpSocket> {
    let socket = host.run(|| UdpSocket::bind(address))?;
    socket.set_read_timeout(Some(WAIT_TIMEOUT)).map(|()| socket)
}

fn receive(socket: &UdpSocket) -> io::Result<(Vec<u8>, String)> {
    let mut datagram = [0; 5000];
    socket.recv_from(&mut datagram).map(|(len, from)| (datagram[..len].to_vec(), from.to_string()))
}

#[test]
fn traceroute_shows_every_hop_and_errors_reach_the_inside_host() -> Test {
    needs_root!("ip", "ping", "traceroute");
    for nat in NATS {
        let line = line()?;
        let far = Namespace::new()?;
        line.b.veth("eth1", &far, "eth0", 1)?;
        for (host, command) in [
            (&line.b, "address add 198.19.1.1/24 dev eth1"),
            (&line.b, "link set eth1 mtu 1300"),
            (&far, "address add 198.19.1.2/24 dev eth0"),
            (&far, "route add default via 198.19.1.1"),
            (&line.middle, "route add default via 198.19.0.2"),
        ] {
            host.output(&format!("ip {command}"))?;
        }
        line.b.sysctl("ipv4/ip_forward", "1")?;
        [&line.b, &far].iter().try_for_each(|host| host.sysctl("ipv4/icmp_ratemask", "0"))?;
        let nat = start(&line.middle, nat)?;
        for method in ["-U", "-I", "-T"] {
            assert_eq!(
                traceroute(&line.a, &format!("{method} 198.19.1.2"))?,
                ["198.18.0.1", "198.19.0.2", "198.19.1.2"],
                "{method}"
            );
        }

        // The host's stack takes both errors for its own.
        let near = socket(&line.a, "198.18.0.2:1000")?;
        near.connect("198.19.1.2:9")?;
        for (len, error) in [(10, libc::ECONNREFUSED), (1400, libc::EMSGSIZE)] {
            near.send(&vec![0; len])?;
            assert_eq!(receive(&near).unwrap_err().raw_os_error(), Some(error));
        }
        assert_has(&line.a.output("ip route get 198.19.1.2")?, "mtu 1300");

        let mut probe = Probe::on(&line.a)?;
        for (len, code) in [(101, 3), (1400, 4)] {
            let datagram = udp("198.18.0.2:1001", "198.19.1.2:9").min_len(len);
            probe.send(&datagram.build());
            let is_it = |frame: &Vec<u8>| frame[23] == 1 && frame[34..36] == [3, code];
            let error = probe
                .receive_until(|frames| frames.iter().any(is_it))?
                .into_iter()
                .find(is_it)
                .unwrap();
            let error = Packet::parse(&error[..]).unwrap();
            let quoted = error.payload();
            let sent = datagram.ttl(error.payload()[8]).build();
            assert!(
                error.checksums_are_valid() && quoted == &sent[14..][..quoted.len()],
                "{quoted:02x?}"
            );
        }
        stop(nat)?;
    }
    Ok(())
}

fn fragments(from: &str, to: &str, id: u8, payload: &[u8]) -> [Vec<u8>; 3] {
    let mut whole = udp(from, to).payload(payload).build();
    whole[18..22].copy_from_slice(&[0, id, 0, 0]);
    whole[24..26].fill(0);
    let sum = !checksum::sum(&whole[14..34]);
    whole[24..26].copy_from_slice(&sum.to_be_bytes());
    let fragments = Fragments::new(&whole, 1500).unwrap();
    std::array::from_fn(|index| {
        let mut fragment = vec![0; fragments.len_of(index)];
        fragments.write(index, &mut fragment);
        fragment
    })
}

#[test]
fn fragments_cross_in_every_order_and_do_not_mix() -> Test {
    needs_root!("ip");
    for nat in NATS {
        let line = line()?;
        let nat = start(&line.middle, &format!("{nat} --slices 2"))?;
        let hosts = ["198.18.0.2:1000", "198.18.0.3:1000"];
        let peer = "198.19.0.2:2000";
        let [first, second] = hosts.map(|host| socket(&line.a, host));
        let far = socket(&line.b, peer)?;
        let near = [first?, second?];
        let mut inside = Probe::on(&line.a)?;
        let mut outside = Probe::on(&line.b)?;
        let data = transfer::pattern(4100);
        for (order, id) in
            [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]].into_iter().zip(1..)
        {
            // Two hosts at once, with one ID.
            let payloads = [0, 50].map(|offset| &data[offset + usize::from(id)..][..4000]);
            let both = [0, 1].map(|host| fragments(hosts[host], peer, id, payloads[host]));
            order.iter().for_each(|&index| both.iter().for_each(|all| inside.send(&all[index])));
            let mut arrived = [receive(&far)?, receive(&far)?];
            arrived.sort_by_key(|(payload, _)| payload != payloads[0]);
            for (host, (payload, mapped)) in arrived.iter().enumerate() {
                assert!(payload == payloads[host], "{order:?}");
                let reply = fragments(peer, mapped, 2 * id + host as u8, payload);
                order.iter().for_each(|&index| outside.send(&reply[index]));
                assert!(receive(&near[host])? == (payload.clone(), peer.into()), "{order:?}");
            }
        }
        let mut unchecked = udp(hosts[0], peer).payload(b"no checksum").build();
        unchecked[40..42].fill(0);
        inside.send(&unchecked);
        let is_it = |frame: &Vec<u8>| frame.ends_with(b"no checksum");
        assert_eq!(
            outside
                .receive_until(|frames| frames.iter().any(is_it))?
                .into_iter()
                .find(is_it)
                .unwrap()[40..42],
            [0, 0]
        );
        stop(nat)?;
    }
    Ok(())
}

#[test]
fn forwards_and_hairpin_work() -> Test {
    needs_root!("ip");
    for (nat, address) in NATS.into_iter().zip(["198.19.0.1", "198.19.0.1", "198.19.0.100"]) {
        let line = line()?;
        let nat =
            start(&line.middle, &format!("{nat} --slices 2 --forward tcp:8080=198.18.0.3:80"))?;
        let listener = line.a.run(|| TcpListener::bind("198.18.0.3:80"))?;
        for (client, seen) in [(&line.b, "198.19.0.2"), (&line.a, address)] {
            let client = client.run(|| {
                TcpStream::connect_timeout(
                    &format!("{address}:8080").parse().unwrap(),
                    WAIT_TIMEOUT,
                )
            })?;
            let (server, from) = listener.accept()?;
            [&client, &server]
                .iter()
                .try_for_each(|end| end.set_read_timeout(Some(WAIT_TIMEOUT)))?;
            transfer::tcp(&client, &server, 1 << 20).and(transfer::tcp(
                &server,
                &client,
                1 << 20,
            ))?;
            assert_eq!(from.ip().to_string(), seen);
        }
        // The host keeps that port on its other addresses.
        line.middle.output("ip address add 198.19.0.7/24 dev right")?;
        let _own = line.middle.run(|| TcpListener::bind("0.0.0.0:8080"))?;
        for (client, own) in [(&line.b, "198.19.0.7:8080"), (&line.a, "198.18.0.1:8080")] {
            client.run(|| TcpStream::connect_timeout(&own.parse().unwrap(), WAIT_TIMEOUT))?;
        }
        let far = socket(&line.b, "198.19.0.2:3478")?;
        let [(first, first_outside), (second, second_outside)] =
            ["198.18.0.2:1000", "198.18.0.3:1000"].map(|host| {
                let near = socket(&line.a, host).unwrap();
                near.send_to(b"who am I?", "198.19.0.2:3478").unwrap();
                (near, receive(&far).unwrap().1)
            });
        first.send_to(b"hello", &second_outside)?;
        assert_eq!(receive(&second)?, (b"hello".into(), first_outside));
        stop(nat)?;
    }
    Ok(())
}

#[test]
fn outside_hosts_reach_inside_ipv6_only_where_that_is_allowed() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = line()?;
    let nat =
        site.start_in(&line.middle, &format!("{} --allow-inbound tcp:80=2001:db8::2", NATS[0]))?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::FAR[1])?;
    transfer::tcp(&server, &client, 1 << 20)?;

    let near = socket(&line.a, "[2001:db8::2]:1000")?;
    let far = socket(&line.b, "[2001:db8:1::2]:2000")?;
    far.send_to(b"unasked", near.local_addr()?)?;
    site.await_stats(&nat, "the drop", |stats| stats.account.dropped.contains_key("unsolicited"))?;
    near.send_to(b"question", far.local_addr()?)?;
    receive(&far)?;
    let in_fragments = transfer::pattern(4000);
    far.send_to(&in_fragments, near.local_addr()?)?;
    assert!(receive(&near)?.0 == in_fragments);

    let listener = line.a.run(|| TcpListener::bind("[2001:db8::2]:80"))?;
    line.b.run(|| TcpStream::connect_timeout(&listener.local_addr()?, WAIT_TIMEOUT))?;
    stop(nat)?;
    Ok(())
}

#[test]
fn short_connections_share_a_small_table_and_it_drains() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = line()?;
    let nat =
        site.start_in(&line.middle, &format!("{} --slices 2 --max-sessions 1024", NATS[0]))?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    let listener = line.b.run(|| TcpListener::bind("198.19.0.2:80"))?;
    line.a.run(|| {
        (0..20_000u32).try_for_each(|number| {
            let mut near = TcpStream::connect_timeout(&listener.local_addr()?, WAIT_TIMEOUT)?;
            near.write_all(&number.to_be_bytes())?;
            drop(near);
            let (mut far, _) = listener.accept()?;
            let mut all = Vec::new();
            far.set_read_timeout(Some(WAIT_TIMEOUT))?;
            far.read_to_end(&mut all).map(|_| assert_eq!(all, number.to_be_bytes()))
        })
    })?;
    transfer::tcp(&server, &client, 1 << 20)?;
    let drained = || {
        wait_until("the table to drain", || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            site.run("ctl sessions").is_ok_and(|ended| ended.stdout.ends_with("\n1 sessions\n"))
        })
    };
    drained().or_else(|_| drained())?;
    transfer::tcp(&client, &server, 1 << 20)?;
    assert_eq!(stop(nat)?.account.dropped.get("table_full"), None);
    Ok(())
}

#[test]
fn it_refuses_to_share_an_address_where_that_would_harm_the_host() -> Test {
    needs_root!("ip", "setpriv");
    let line = line()?;
    let refused = |wrapper, more| {
        refusal(
            spawn_under(&line.middle, wrapper, &format!("{} {more}", NATS[0]))
                .unwrap()
                .wait()
                .unwrap(),
        )
    };
    assert_has(&refused("", "--ports 50000-65535"), "ip_local_reserved_ports");
    // Without BPF the kernel cannot hide from the host what a packet socket takes.
    let without_bpf = "setpriv --bounding-set=-bpf,-sys_admin";
    assert_has(&refused(without_bpf, ""), "xdp:DEVICE, or give the NAT an address of its own");
    let nat = spawn_under(&line.middle, without_bpf, NATS[2])?.ready()?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    transfer::tcp(&client, &server, 1 << 20)?;
    stop(nat)?;
    Ok(())
}

#[test]
fn check_refuses_what_a_start_would_and_disturbs_nothing() -> Test {
    needs_root!("ip", "iptables-legacy");
    let line = line()?;
    let _running = start(&line.middle, NATS[0])?;
    let check = |more: &str| {
        let arguments = format!("{} --check {more}", NATS[0]);
        netslice_lab::Process::spawn(
            line.middle.command(NETSLICE).args(arguments.split_whitespace()),
        )?
        .wait()
    };
    assert_has(&check("--forward udp:5000-5009=198.18.0.2")?.success()?.stdout, "valid");
    assert_has(&refusal(check("--forward udp:40000-40009=198.18.0.2")?), "ip_local_reserved_ports");
    assert_has(&refusal(check("--inside nowhere")?), "nowhere");
    let (client, server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    transfer::tcp(&client, &server, 1 << 16)?;

    line.middle.output("iptables-legacy -A FORWARD -p tcp --dport 25 -j DROP")?;
    assert_has(&refusal(check("")?), "--ignore-host-policy");
    Ok(())
}
