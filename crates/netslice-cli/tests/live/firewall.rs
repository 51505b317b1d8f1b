//! Rules that change, connections that change hands, and what `ctl` and the log show. The verdicts
//! themselves are compared with the kernel's in `differential`.

use crate::site::*;
use crate::support::*;
use crate::tunnels::answers;
use netslice_lab::{Line, Namespace, WAIT_TIMEOUT, transfer, wait_until};
use std::io;
use std::net::{TcpListener, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// Only the left side may begin connections, and only with a SYN, so none survives being forgotten.
const STATEFUL: &str = "ct state invalid drop
    ct state established,related accept
    tcp flags & (syn | ack) != syn reject with tcp reset
    iifname left accept";

/// Replaces the rule set with a forward chain that has `rules` and then drops.
pub fn load(site: &Site, host: &Namespace, sets: &str, rules: &str) -> io::Result<()> {
    let chain =
        format!("chain c {{ type filter hook forward priority 0; policy drop;\n{rules}\n}}");
    std::fs::write(
        site.path("rules"),
        format!("flush ruleset\ntable inet f {{\n{sets}\n{chain}\n}}\n"),
    )?;
    host.output(&format!("nft -f {}", site.path("rules"))).map(drop)
}

/// Runs `step` over and over on another thread while `work` runs.
fn meanwhile<T>(mut step: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..1_000_000).take_while(|_| !is_done.load(Relaxed)).for_each(|_| step()));
        let _stop = Stop(&is_done);
        work()
    })
}

#[test]
fn no_packet_slips_through_between_two_rule_sets_that_both_drop_it() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    // Either would let port 9 through with its set or its last rule missing, or with the other's set.
    let filler: String = (100..400).map(|port| format!("udp dport {port} drop\n")).collect();
    let versions = [
        (
            "set s { type inet_service; elements = { 9, 2 } }",
            format!("udp dport @s drop\n{filler}accept"),
        ),
        (
            "set s { type inet_service; elements = { 9, 1, 2 } }",
            format!("udp dport != @s drop\n{filler}udp dport {{ 9, 1 }} drop\naccept"),
        ),
    ];
    load(&site, &line.middle, versions[0].0, &versions[0].1)?;
    let router = site.start_in(&line.middle, "router left right")?;
    let [forbidden, allowed @ ..] =
        [9, 1, 2].map(|port| line.b.run(|| UdpSocket::bind(("198.19.0.2", port))).unwrap());
    let client = line.a.run(|| UdpSocket::bind("0.0.0.0:0"))?;
    let send = || {
        for port in [9, 9, 9, 1, 2].repeat(4) {
            let _ = client.send_to(b"x", ("198.19.0.2", port));
        }
        std::thread::sleep(Duration::from_micros(200));
    };
    meanwhile(send, || {
        for version in (0..40).map(|round| round % 2) {
            load(&site, &line.middle, versions[version].0, &versions[version].1)?;
            let socket = &allowed[version];
            socket.set_nonblocking(true)?;
            while socket.recv(&mut [0]).is_ok() {}
            wait_until("the new rules", || socket.recv(&mut [0]).is_ok())?;
        }
        io::Result::Ok(())
    })?;
    let account = stop(router)?.account;
    forbidden.set_nonblocking(true)?;
    assert!(forbidden.recv(&mut [0]).is_err() && account.dropped["firewall"] > 1000, "{account}");
    assert!(!account.dropped.contains_key("host_policy"), "{account}");
    Ok(())
}

#[test]
fn starting_and_stopping_beside_the_kernel_keeps_packets_and_connections() -> Test {
    needs_root!("ip", "nft");
    for backend in ["{}", "xdp:{}"] {
        let site = Site::new();
        let line = Line::new()?.address_subnets()?;
        line.middle.sysctl("ipv4/ip_forward", "1")?;
        line.middle.sysctl("ipv6/conf/all/forwarding", "1")?;
        load(&site, &line.middle, "", STATEFUL)?;
        // The stream goes the way that only an established connection can.
        let [near, far] = transfer::udp_pair([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])])?;
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&near, 64 << 20)?;
        near.send(b"open")?;
        far.connect(far.recv_from(&mut [0])?.1)?;
        let mut sent = 0_u32;
        let send = || {
            sent += u32::from(far.send(&sent.to_be_bytes()).is_ok());
            std::thread::sleep(Duration::from_micros(900));
        };

        let mut connections = Vec::new();
        let mut open_and_use_all = || {
            for address in Line::FAR {
                connections.push(transfer::connect(&line.a, &line.b, address)?);
            }
            connections.iter().try_for_each(|(client, server)| {
                transfer::tcp(server, client, 1 << 18)?;
                transfer::tcp(client, server, 1 << 18).map(drop)
            })
        };
        meanwhile(send, || {
            for _ in 0..2 {
                open_and_use_all()?;
                let router = site.start_in(
                    &line.middle,
                    &format!("router {} {}", port(backend, "left"), port(backend, "right")),
                )?;
                open_and_use_all()?;
                site.await_traffic(&router, 100)?;
                let account = stop(router)?.account;
                assert!(
                    account.sent > 100 && !account.dropped.contains_key("firewall"),
                    "{account}"
                );
            }
            open_and_use_all()
        })?;

        let mut received = Vec::new();
        let mut number = [0; 4];
        near.set_read_timeout(Some(Duration::from_millis(200)))?;
        while near.recv(&mut number).is_ok() {
            received.push(u32::from_be_bytes(number));
        }
        received.sort_unstable();
        let lost = sent as usize - received.len();
        println!("{backend}: {lost} of {sent} lost in two starts and two stops");
        assert!(
            lost <= 5 && received.is_sorted_by(|one, next| one < next),
            "{backend}: {lost} lost"
        );
    }
    Ok(())
}

#[test]
fn connections_survive_a_restart_without_the_kernels_forwarding() -> Test {
    needs_root!("ip", "nft");
    for tool in ["router left right", "nat --inside left --outside right"] {
        let site = Site::new();
        let line = Line::new()?.address_subnets()?;
        load(&site, &line.middle, "", STATEFUL)?;
        let first = site.start_in(&line.middle, tool)?;
        let (client, server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
        transfer::tcp(&client, &server, 1 << 16)?;
        stop(first)?;
        let _second = site.start_in(&line.middle, tool)?;
        transfer::tcp(&server, &client, 1 << 20)?;
    }
    Ok(())
}

#[test]
fn a_connection_of_ours_that_comes_to_need_the_kernel_stays_open() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    line.middle.sysctl("ipv4/ip_forward", "1")?;
    load(
        &site,
        &line.middle,
        "",
        &format!("iifname right meta length > 1000 quota over 1000 mbytes drop\n{STATEFUL}"),
    )?;
    let router = site.start_in(&line.middle, "router left right")?;
    let is_ours = || {
        let before = site.stats(&router)?.account.sent;
        let ends = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
        io::Result::Ok((site.stats(&router)?.account.sent > before).then_some(ends))
    };
    // A connection that begins just after the start stays with the kernel.
    let (client, server) = (0..100).find_map(|_| is_ours().unwrap()).unwrap();
    transfer::tcp(&server, &client, 1 << 20)?;
    let before = site.stats(&router)?.account;
    transfer::tcp(&client, &server, 1 << 20)?;
    let after = stop(router)?.account;
    assert!(
        after.sent == before.sent && after.counters["handed_back"] > before.counters["handed_back"],
        "{after}"
    );
    Ok(())
}

#[test]
fn elements_come_and_go_and_time_out() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    let sets = "set s { type ipv4_addr; flags interval, timeout; }
        map m { type ipv4_addr : verdict; }
        set later { type ipv4_addr; elements = { 198.18.0.2 } }
        chain d { ip saddr @later drop; }";
    load(&site, &line.middle, sets, "ip saddr vmap @m\nip saddr @s drop\naccept")?;
    let _router = site.start_in(&line.middle, "router left right")?;
    let crosses = || answers([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])]);
    for (change, then_crosses) in [
        ("add element inet f s { 198.18.0.0/30 }", false),
        ("delete element inet f s { 198.18.0.0/30 }", true),
        ("add element inet f m { 198.18.0.2 : jump d }", false),
        ("flush set inet f later", true),
        ("add element inet f s { 198.18.0.1-198.18.0.9 timeout 2s }", false),
        ("list ruleset", true),
    ] {
        line.middle.output(&format!("nft {change}"))?;
        wait_until(change, || crosses() == then_crosses)?;
    }
    Ok(())
}

#[test]
fn ctl_lists_the_rules_and_the_log_has_their_lines() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    let rules = "udp dport 9 limit rate 1/hour burst 2 packets log prefix \"nine\u{1b}[2J \"
        udp dport 9 counter drop comment \"discard\"
        udp dport 7 numgen inc mod 2 == 0 drop";
    load(&site, &line.middle, "", rules)?;
    let command = line.middle.command(NETSLICE);
    let router = site.spawn(command, "router left right --duration 120s")?.ready()?;
    let client = line.a.run(|| UdpSocket::bind("198.18.0.2:1000"))?;
    for port in [9, 9, 9, 9, 9, 8] {
        client.send_to(b"x", ("198.19.0.2", port))?;
    }
    site.await_stats(&router, "the drops", |it| it.account.dropped.get("firewall") == Some(&6))?;
    // The other rules keep their counts.
    line.middle.output("nft insert rule inet f c tcp dport 22 accept")?;
    let rules = || site.run(&format!("ctl -i {} rules", router.id())).unwrap().stdout;
    wait_until("the new rule", || rules().contains("handle 5"))?;
    let expected = "inet f c handle 5 packets 0 bytes 0
inet f c handle 2 packets 2 bytes 58
inet f c handle 3 packets 5 bytes 145 \"discard\"
inet f c handle 4 packets 0 bytes 0 left to the kernel: numgen
inet f c packets 1 bytes 29 \"policy drop\"";
    assert_eq!(rules().trim(), expected);
    let listed = site.run(&format!("ctl -i {} rules c --json", router.id()))?.json()?;
    assert_has(
        &listed.to_string(),
        r#""handle":3,"comment":"discard","left_to_kernel":null,"packets":5"#,
    );
    assert_has(
        &refusal(site.run(&format!("ctl -i {} rules absent", router.id()))?),
        "such a chain",
    );

    let logged = r"nine\u{1b}[2J IN=left OUT=right SRC=198.18.0.2 DST=198.19.0.2 LEN=29 TTL=63 PROTO=UDP SPT=1000 DPT=9";
    wait_until("the log", || router.stderr().matches(logged).count() == 2)?;
    Ok(())
}

#[test]
fn the_nat_shows_raw_chains_the_outside_address_and_the_others_the_inside_one() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    let raw = "chain raw { type filter hook prerouting priority raw; iifname right ip daddr 198.18.0.0/24 drop; }";
    load(
        &site,
        &line.middle,
        raw,
        &format!("{STATEFUL}\nip daddr 198.18.0.2 tcp dport 80 accept\nreject"),
    )?;
    let forwards = "--forward tcp:8080=198.18.0.2:80 --forward tcp:2222=198.18.0.2:22";
    let _nat =
        site.start_in(&line.middle, &format!("nat --inside left --outside right {forwards}"))?;
    let _servers = [80, 22].map(|port| line.a.run(|| TcpListener::bind(("198.18.0.2", port))));
    let dial = |port| {
        line.b.run(|| {
            std::net::TcpStream::connect_timeout(&([198, 19, 0, 1], port).into(), WAIT_TIMEOUT)
        })
    };
    dial(8080)?;
    assert_eq!(dial(2222).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    // Fragments, and ICMP's own kinds of connection and of error.
    line.a.output("ping -c 1 -W 20 -s 4000 198.19.0.2")?;
    let closed = line.a.run(|| UdpSocket::bind("0.0.0.0:0"))?;
    closed.set_read_timeout(Some(WAIT_TIMEOUT))?;
    closed.connect("198.19.0.2:9")?;
    closed.send(b"x")?;
    assert_eq!(closed.recv(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    Ok(())
}

/// A UDP socket on the right side, and one on the left that sends to it.
fn udp_across(line: &Line, port: u16) -> io::Result<[UdpSocket; 2]> {
    let server = line.b.run(|| UdpSocket::bind(("198.19.0.2", port)))?;
    server.set_read_timeout(Some(WAIT_TIMEOUT))?;
    let client = line.a.run(|| UdpSocket::bind(("198.18.0.2", 5000 + port)))?;
    client.connect(("198.19.0.2", port))?;
    Ok([client, server])
}

fn source_seen([client, server]: &[UdpSocket; 2]) -> io::Result<std::net::SocketAddr> {
    client.send(b"x")?;
    Ok(server.recv_from(&mut [0])?.1)
}

#[test]
fn the_nat_does_the_hosts_masquerade_and_lets_nothing_leave_untranslated() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    line.middle.sysctl("ipv4/ip_forward", "1")?;
    // The kernel gets port 2 for its route, and then sends it outside without translating its source.
    line.middle.output("ip link add other up type veth peer name unused")?;
    line.middle.output("ip link set unused up")?;
    line.middle.output("ip route add 198.18.9.0/24 dev other")?;
    let chains =
        "chain in { type nat hook prerouting priority dstnat; udp dport 2 dnat ip to 198.19.0.2; }
        chain out { type nat hook postrouting priority srcnat; udp dport 1 masquerade; }";
    load(&site, &line.middle, chains, "accept")?;
    let nat = site.start_in(&line.middle, "nat --inside left --outside right --no-state-file")?;
    let masqueraded = udp_across(&line, 1)?;
    let source = source_seen(&masqueraded)?;
    assert!(source.ip().to_string() == "198.19.0.1" && source.port() >= 61000, "{source}");

    let [client, server] = udp_across(&line, 2)?;
    client.send_to(b"x", "198.18.9.9:2")?;
    let rules = || line.middle.output("nft list ruleset").unwrap();
    wait_until("the guard's count", || rules().contains("counter packets 1 "))?;
    server.set_nonblocking(true)?;
    assert!(server.recv(&mut [0]).is_err());

    stop(nat)?;
    assert_eq!(source_seen(&masqueraded)?.ip().to_string(), "198.19.0.1");
    assert!(!rules().contains("netslice"));
    Ok(())
}

#[test]
fn the_nat_translates_what_policy_rules_send_by_another_table() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    for command in [
        "route add 198.18.0.0/24 dev left table 7",
        "route add 198.19.0.0/24 dev right mtu 1200 table 7",
        "rule add iif left lookup 7",
        "rule add iif right lookup 7",
        "rule add iif lo lookup 7",
        "route add blackhole 198.19.0.2",
    ] {
        line.middle.output(&format!("ip {command}"))?;
    }
    let _nat = site.start_in(&line.middle, "nat --inside left --outside right --no-state-file")?;
    assert_eq!(source_seen(&udp_across(&line, 1)?)?.ip().to_string(), "198.19.0.1");
    let (client, server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    transfer::tcp(&client, &server, 1 << 20)?;
    transfer::tcp(&server, &client, 1 << 20)?;
    // The first ping learns the route's MTU from an error, and a later one is sent in fragments.
    wait_until("a ping", || line.a.output("ping -c 1 -W 1 -s 1400 198.19.0.2").is_ok())?;
    assert_has(&line.a.output("ip route get 198.19.0.2")?, "mtu 1200");
    Ok(())
}

#[test]
fn the_nat_keeps_back_what_an_ipsec_policy_for_its_outside_address_covers() -> Test {
    needs_root!("ip");
    for (address, flag) in [("198.19.0.1", ""), ("198.19.0.100", " --address 198.19.0.100")] {
        let site = Site::new();
        let line = Line::new()?.address_subnets()?;
        let policy = format!("src {address} dst 198.19.0.2 dir out action block");
        line.middle.output(&format!("ip xfrm policy add {policy}"))?;
        let command = format!("nat --inside left --outside right --no-state-file{flag}");
        let nat = site.start_in(&line.middle, &command)?;
        assert!(!answers([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])]));
        assert!(stop(nat)?.account.dropped.contains_key("host_policy"));
    }
    Ok(())
}

#[test]
fn a_stranger_does_not_pass_the_nat_by_a_macvlan_on_its_outside_port() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    load(&site, &line.middle, "", "accept")?;
    line.middle.output("ip link add vmac link right address 00:00:5e:00:02:01 up type macvlan")?;
    let nat = site.start_in(&line.middle, "nat --inside left --outside right --no-state-file")?;
    let routes = line.b.output("ip -6 route show default")?;
    let words: Vec<_> = routes.split_whitespace().collect();
    line.b.output(&format!(
        "ip neigh replace {} dev {} lladdr 00:00:5e:00:02:01",
        words[2], words[4]
    ))?;
    assert!(line.b.output(&format!("ping -c 2 -i 0.2 -W 0.2 {}", Line::B[1])).is_err());
    assert!(stop(nat)?.account.dropped.contains_key("unsolicited"));
    Ok(())
}

#[test]
fn forgotten_connections_end_and_the_hosts_own_are_not_revived() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    load(&site, &line.middle, "", STATEFUL)?;
    let own = transfer::connect(&line.a, &line.middle, [198, 18, 0, 1].into())?;
    let router = site.start_in(&line.middle, "router left right")?;
    drop(own);
    let (client, server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    transfer::tcp(&client, &server, 1000)?;
    assert!(
        site.run(&format!("ctl -i {} forget 198.19.0.0/24", router.id()))?
            .stdout
            .contains("ended: 1")
    );
    assert!(transfer::tcp(&server, &client, 1000).is_err());
    stop(router)?;
    let mut states = Vec::new();
    let mut kernel = line
        .middle
        .run(|| netslice::kernel::conntrack::Conntrack::open().map_err(io::Error::other))?;
    kernel.list(|it| states.push(it.tcp_state))?;
    const ESTABLISHED: u8 = 3;
    assert!(!states.is_empty() && !states.contains(&ESTABLISHED), "{states:?}");
    Ok(())
}

#[test]
fn the_firewall_stage_filters_a_wire_in_a_graph() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_hosts()?;
    load(&site, &line.middle, "", &format!("{STATEFUL}\nmeta l4proto tcp reject with tcp reset"))?;
    let graph = "links = ['left <-> it <-> right']\nports = { left = 'left', right = 'right' }\nstages.it.type = 'firewall'";
    std::fs::write(site.path("graph.toml"), graph)?;
    let firewall = site.start_in(&line.middle, "run $graph.toml")?;
    for family in 0..2 {
        let (client, server) = transfer::connect(&line.a, &line.b, Line::B[family])?;
        transfer::tcp(&server, &client, 1 << 20)?;
        let refused = transfer::connect(&line.b, &line.a, Line::A[family]).map(drop);
        assert_eq!(refused.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }
    assert_eq!(stop(firewall)?.account.dropped["rejected"], 2);
    Ok(())
}

#[test]
fn frames_to_a_macvlan_are_routed_as_that_devices() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    load(&site, &line.middle, "", "iifname { vrrp, right } accept")?;
    let router = site.start_in(&line.middle, "router left right")?;
    let crosses = || answers([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])]);
    assert!(!crosses());
    line.a.output("ip neighbour replace 198.18.0.1 lladdr 00:00:5e:00:01:33 dev eth0")?;
    assert!(!crosses());
    line.middle.output("ip link add vrrp link left address 00:00:5e:00:01:33 up type macvlan")?;
    wait_until("the macvlan", crosses)?;
    line.middle.output("ip link set vrrp down")?;
    wait_until("the macvlan to be down", || !crosses())?;
    let dropped = stop(router)?.account.dropped;
    assert!(
        dropped.contains_key("firewall") && dropped.contains_key("other_station"),
        "{dropped:?}"
    );
    Ok(())
}
