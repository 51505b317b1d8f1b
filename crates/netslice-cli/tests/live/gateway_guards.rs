//! The gateway's protections, while the host changes under it.

use crate::support::*;
use crate::tunnels::*;
use netslice::port::Intake;
use netslice_lab::{Ended, Line, Namespace, Process, Signal, Sites, transfer, wait_until};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::process::Stdio;
use std::{fs, io};

const SECRET: &[u8] = b"nobody may read this";
const NEAR: [&str; 2] = ["198.19.9.1", "2001:db8:9::1"];
pub const FAR: [&str; 2] = ["198.19.8.1", "2001:db8:8::1"];
const FAR_NETS: &str = "['198.19.8.0/24', '2001:db8:8::/64']";

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Two machines that are their own sites.
pub fn tap_lab() -> io::Result<(Lab, [Process; 2])> {
    let lab = Lab::new(Sites::routed(1)?)?;
    let nets = ["['198.19.9.0/24', '2001:db8:9::/64']", FAR_NETS];
    for (side, own) in [NEAR, FAR].into_iter().enumerate() {
        let tunnel = format!(
            "remote = '{}'\nlocal_nets = {}\nremote_nets = {}\n{}",
            lab.sites.ends[1 - side][0],
            nets[side],
            nets[1 - side],
            lab.negotiated(side)
        );
        let address = format!("['{}/24', '{}/64']", own[0], own[1]);
        let top = format!("lan = 'tap:vpn'\nwan = 'wan'\naddress = {address}");
        lab.write(side, &format!("{top}\n[[tunnel]]\n{tunnel}"))?;
    }
    let gateways = [lab.start(0, 1)?, lab.start(1, 1)?];
    await_taps(&lab).map(|()| (lab, gateways))
}

fn await_taps(lab: &Lab) -> io::Result<()> {
    let [near, far] = &lab.sites.gateways;
    FAR.into_iter()
        .zip(NEAR)
        .try_for_each(|(to, from)| wait_until(to, || answers([(near, ip(from)), (far, ip(to))])))
}

/// Runs `netslice ARGUMENTS` on the first gateway's host.
pub fn run_near(lab: &Lab, arguments: &str) -> io::Result<Ended> {
    lab.folder.spawn(lab.sites.gateways[0].command(NETSLICE), arguments)?.wait()
}

pub fn await_health(lab: &Lab, answer: &str, reason: &str) -> io::Result<()> {
    let mut last = String::new();
    let holds = || {
        last = lab.folder.run("ctl -i side0 health").map(|it| it.stdout).unwrap_or_default();
        last.starts_with(answer) && last.contains(reason)
    };
    wait_until(answer, holds).map_err(|error| io::Error::other(format!("{error} {reason}: {last}")))
}

/// The names of the gateways' tables that outlast them.
pub fn persistent_tables(host: &Namespace) -> io::Result<Vec<String>> {
    let listed = host.output("nft list tables")?;
    let is_persistent =
        |name: &&str| name.starts_with("netslice-gateway-") && !name.ends_with("-locked");
    Ok(listed.split_whitespace().filter(is_persistent).map(String::from).collect())
}

pub fn await_table(host: &Namespace) -> io::Result<()> {
    wait_until("the table", || persistent_tables(host).is_ok_and(|names| names.len() == 1))
}

pub fn reload(gateway: &mut Process) -> io::Result<()> {
    let before = gateway.stderr().len();
    gateway.signal(Signal::HUP)?;
    wait_until("the reload", || gateway.stderr()[before..].contains("reloaded"))?;
    assert!(!gateway.stderr().contains("not reloaded"), "{}", gateway.stderr());
    Ok(())
}

pub fn kill(gateway: &mut Process) -> io::Result<()> {
    gateway.signal(Signal::KILL)?;
    wait_until("its end", || gateway.has_ended())
}

pub fn send(from: &Namespace, payload: &[u8], to: &str) -> io::Result<()> {
    let any = if ip(to).is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    from.run(|| UdpSocket::bind(any)?.send_to(payload, (ip(to), 9)).map(drop))
}

/// Whether a datagram from the first gateway's host to `to` shows on the WAN in the clear.
pub fn leaks(lab: &Lab, to: &str) -> io::Result<bool> {
    let near = &lab.sites.gateways[0];
    let mut wiretap = Probe::open(&lab.sites.line.middle, "packet:left", Intake::copies())?;
    let _ = send(near, SECRET, to);
    // This one waits for the same neighbour, so it comes second.
    send(near, b"the end", if ip(to).is_ipv4() { "198.18.1.254" } else { "2001:db8:0:1::fe" })?;
    let seen = wiretap.receive_until(|seen| seen.iter().any(|it| it.ends_with(b"the end")))?;
    Ok(seen.iter().any(|frame| frame.ends_with(SECRET)))
}

#[test]
fn nothing_leaves_in_the_clear_whatever_becomes_of_routes_rules_and_the_firewall() -> Test {
    needs_root!("ip", "nft");
    let (lab, [mut gateway, _far]) = tap_lab()?;
    let near = &lab.sites.gateways[0];
    await_health(&lab, "healthy", "")?;
    let cases = [
        ("-4", FAR[0], "198.19.8.0/25", "198.18.1.254"),
        ("-6", FAR[1], "2001:db8:8::/80", "2001:db8:0:1::fe"),
    ];
    for (family, far, narrower, router) in cases {
        let run = |words: &str| near.output(&format!("ip {family} {words}"));
        let routes = run("route show proto 110")?;
        // A stopped gateway puts nothing back in time.
        freeze(&mut gateway)?;
        run("route flush proto 110")?;
        assert!(!leaks(&lab, far)?);
        gateway.signal(Signal::CONT)?;
        wait_until("the routes", || run("route show proto 110").is_ok_and(|now| now == routes))?;
        await_taps(&lab)?;

        freeze(&mut gateway)?;
        near.output("nft flush ruleset")?;
        assert!(!leaks(&lab, far)?);
        gateway.signal(Signal::CONT)?;
        await_table(near)?;

        run(&format!("route add {narrower} via {router}"))?;
        assert!(!leaks(&lab, far)?);
        await_health(&lab, "degraded", &format!("{narrower}: a route leads around"))?;
        await_taps(&lab)?;
        run(&format!("route delete {narrower}"))?;
        wait_until("the routes", || run("route show proto 110").is_ok_and(|now| now == routes))?;

        run(&format!("route add default via {router} table 100"))?;
        run("rule add lookup 100 priority 100")?;
        assert!(!leaks(&lab, far)?);
        await_health(&lab, "", "a policy rule leads around")?;
        // Now only the firewall stops a leak, so it cannot be flushed.
        freeze(&mut gateway)?;
        near.output("nft flush ruleset")?;
        assert!(!leaks(&lab, far)?);
        gateway.signal(Signal::CONT)?;
        await_table(near)?;
        run("rule delete priority 100")?;
        await_taps(&lab)?;
    }

    // As a DHCP server could.
    near.output("ip address add 198.19.8.77/25 dev wan")?;
    near.output("ip neighbour add 198.19.8.1 lladdr 02:00:00:00:00:09 dev wan")?;
    await_health(&lab, "degraded", "198.19.8.0/25: this subnet of the host collides")?;
    assert!(!leaks(&lab, FAR[0])?);
    near.output("ip address delete 198.19.8.77/25 dev wan")?;

    kill(&mut gateway)?;
    near.output("ip route flush proto 110")?;
    assert!(!leaks(&lab, FAR[0])?);
    run_near(&lab, "gateway down")?.success()?;
    assert!(leaks(&lab, FAR[0])? && leaks(&lab, FAR[1])?);
    Ok(())
}

#[test]
fn a_tap_gets_its_routes_and_addresses_back_and_health_fails_if_it_cannot() -> Test {
    needs_root!("ip");
    let (lab, _gateways) = tap_lab()?;
    let near = &lab.sites.gateways[0];
    near.output("ip link set vpn down")?;
    assert!(!leaks(&lab, FAR[0])?);
    await_health(&lab, "failed", "vpn")?;
    near.output("ip link set vpn up")?;
    await_taps(&lab)?;

    near.sysctl("ipv6/conf/vpn/disable_ipv6", "1")?;
    await_health(&lab, "failed", "cannot restore its protections")?;
    near.sysctl("ipv6/conf/vpn/disable_ipv6", "0")?;
    await_taps(&lab)?;
    Ok(await_health(&lab, "healthy", "")?)
}

#[test]
fn down_leaves_a_running_gateway_alone() -> Test {
    needs_root!("ip", "nft");
    let (lab, [gateway, _far]) = tap_lab()?;
    let near = &lab.sites.gateways[0];
    for arguments in ["gateway down", "gateway down $0.toml"] {
        assert_has(&refusal(run_near(&lab, arguments)?), "it is running");
    }
    let log = gateway.stop()?.success()?.stderr;
    assert!(!log.contains("put back") && !log.contains("error"), "{log}");
    assert_has(&near.output("ip route")?, "blackhole 198.19.8.0/24");
    run_near(&lab, "gateway down $0.toml")?.success()?;
    assert_eq!(near.output("ip route show proto 110")? + &near.output("nft list tables")?, "");
    Ok(())
}

#[test]
fn forwarding_that_is_turned_on_later_is_reported_and_forwards_nothing() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::routed(1)?)?;
    let Sites { line, gateways: [near, _], .. } = &lab.sites;
    lab.configure(PORTS, 0, "")?;
    let [mut gateway, _far] = lab.join([1, 1])?;
    near.sysctl("ipv4/ip_forward", "1")?;
    await_health(&lab, "degraded", "the kernel forwards")?;
    kill(&mut gateway)?;

    line.middle.output("ip route add 198.18.0.0/24 via 198.18.1.1")?;
    let before = snmp(&line.a, "Udp", "NoPorts")?;
    let arrivals = snmp(near, "Ip", "InReceives")?;
    send(&line.middle, SECRET, "198.18.0.2")?;
    wait_until("the packet", || snmp(near, "Ip", "InReceives").is_ok_and(|now| now > arrivals))?;
    send(near, b"the end", "198.18.0.2")?;
    wait_until("the end", || snmp(&line.a, "Udp", "NoPorts").is_ok_and(|now| now > before))?;
    assert_eq!(snmp(&line.a, "Udp", "NoPorts")?, before + 1);
    Ok(())
}

pub fn full_tunnel(lab: &Lab, remote: &str, more: &str) -> io::Result<()> {
    let tunnel = format!("remote = '{remote}'\nremote_nets = '0.0.0.0/0'\n{}", lab.negotiated(0));
    let top = format!("lan = 'tap:vpn'\nwan = 'wan'\naddress = '198.19.9.1/24'\n{more}");
    lab.write(0, &format!("{top}\n[[tunnel]]\n{tunnel}"))
}

#[test]
fn a_full_tunnel_holds_back_the_other_family_unless_told_otherwise() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::routed(1)?)?;
    let near = &lab.sites.gateways[0];
    full_tunnel(&lab, "198.18.2.2", "")?;
    let mut gateway = lab.start(0, 1)?;
    near.output("ip route add 198.19.7.0/24 via 198.18.1.254")?;
    near.output("ip route add 2001:db8:7::/64 via 2001:db8:0:1::fe")?;
    for (to, is_clear) in
        [(FAR[1], false), ("198.19.7.1", false), ("2001:db8:7::1", false), ("198.18.2.2", true)]
    {
        assert_eq!(leaks(&lab, to)?, is_clear, "{to}");
    }
    full_tunnel(&lab, "198.18.2.2", "bypass_nets = ['::/0', '198.19.6.0/24']")?;
    reload(&mut gateway)?;
    for (to, is_clear) in [(FAR[1], true), ("198.19.6.1", true), ("198.19.7.1", false)] {
        assert_eq!(leaks(&lab, to)?, is_clear, "{to}");
    }
    full_tunnel(&lab, "198.18.2.2", "")?;
    reload(&mut gateway)?;
    kill(&mut gateway)?;
    assert!(!leaks(&lab, FAR[1])? && !leaks(&lab, "198.19.6.1")?);
    Ok(())
}

#[test]
fn a_name_server_cannot_take_an_address_out_of_a_full_tunnel() -> Test {
    needs_root!("ip", "unshare", "mount");
    let lab = Lab::new(Sites::routed(1)?)?;
    full_tunnel(&lab, "hub.example.org", "")?;
    let hub = "lan = 'tap:vpn'\nwan = 'wan'\naddress = '198.19.9.2/24'\n[[tunnel]]
        local_nets = '0.0.0.0/0'\nremote_nets = '198.19.9.1'\n";
    lab.write(1, &(hub.to_owned() + &lab.negotiated(1)))?;
    fs::write(lab.folder.path("hosts"), "198.18.2.2 hub.example.org\n")?;
    let script = format!(
        "mount --bind $hosts /etc/hosts && exec {NETSLICE} gateway $0.toml --name side0 --duration 120s"
    );
    let _hub = lab.start(1, 1)?;
    // The second time, the blackholes are there from the start.
    for _ in 0..2 {
        let command = lab.sites.gateways[0].command("unshare");
        let arguments = format!("--mount sh -c {}", script.replace(' ', "~"));
        let mut gateway = lab.folder.spawn(command, &arguments)?.ready()?;
        lab.await_state(0, "up aes128-gcm local 198.18.1.1 remote 198.18.2.2")?;
        assert!(!leaks(&lab, "198.18.2.2")?);
        kill(&mut gateway)?;
    }
    Ok(())
}

#[test]
fn the_host_gets_nothing_clear_for_a_new_lan_address_or_from_any_remote_network() -> Test {
    needs_root!("ip");
    for ports in [PORTS, XDP_PORTS] {
        let lab = Lab::new(Sites::routed(1)?)?;
        let near = &lab.sites.gateways[0];
        near.output("ip link set wan address 02:00:00:00:00:02")?;
        let write = |more: &[&str]| {
            let many = (0..200).map(|net| format!("198.19.{net}.0/25"));
            let nets: Vec<_> = many.chain(more.iter().map(|net| net.to_string())).collect();
            let tunnel = format!(
                "remote = '198.18.2.2'\nlocal_nets = '198.18.0.0/24'\nremote_nets = {nets:?}"
            );
            lab.write(0, &format!("{ports}\n[[tunnel]]\n{tunnel}\n{}", lab.negotiated(0)))
        };
        write(&[])?;
        let mut gateway = lab.start(0, 1)?;
        near.output("ip address add 198.18.0.77/24 dev lan")?;
        // The second has the WAN's subnet and the peer in it, and the third lies within that subnet.
        write(&["198.19.250.0/24", "198.18.0.0/20", "198.18.1.32/27"])?;
        reload(&mut gateway)?;

        let mut stranger = Probe::open(&lab.sites.line.middle, "packet:left", Intake::nothing())?;
        let service = near.run(|| UdpSocket::bind("0.0.0.0:9"))?;
        service.set_read_timeout(Some(netslice_lab::WAIT_TIMEOUT))?;
        let remote = ["198.19.199.1", "198.19.250.1", "198.18.9.1", "198.18.1.33"];
        let outside = ["198.18.1.254", "198.18.2.2", "198.19.199.200"];
        stranger.send(&udp("198.18.1.253:9", "198.18.0.77:9").build());
        for from in remote.iter().chain(&outside) {
            stranger.send(&udp(&format!("{from}:9"), "198.18.1.1:9").build());
        }
        // Any of the others would have come before these.
        for from in outside {
            assert_eq!(service.recv_from(&mut [0; 64])?.1.ip(), ip(from));
        }
        assert!(stop(gateway)?.account.dropped["clear"] >= 5);
    }
    Ok(())
}

#[test]
fn check_refuses_what_a_start_would_and_changes_nothing() -> Test {
    needs_root!("ip", "nft", "setpriv");
    let lab = Lab::new(Sites::routed(1)?)?;
    let near = &lab.sites.gateways[0];
    let check = || run_near(&lab, "gateway $0.toml --check");
    let both_refuse = |expected: &str| -> io::Result<()> {
        assert_has(&refusal(check()?), expected);
        assert_has(&lab.refusal(0)?, expected);
        Ok(())
    };
    lab.configure(PORTS, 0, "manual")?;
    assert_eq!(check()?.success()?.stdout, "1 tunnels\n");
    assert_eq!(near.output("ip route show proto 110")? + &near.output("nft list tables")?, "");
    assert!(fs::metadata(lab.folder.path("0.state")).is_err());

    lab.configure("lan = 'lan'\nwan = 'packet:wan'", 0, "manual")?;
    check()?.success()?;

    // The unit checks before each reload.
    let gateway = lab.start(0, 1)?;
    check()?.success()?;
    stop(gateway)?;

    near.sysctl("ipv4/conf/lan/forwarding", "1")?;
    both_refuse("forwarding=0")?;
    near.sysctl("ipv4/conf/lan/forwarding", "0")?;
    near.output("ip route add 198.19.0.128/25 dev wan")?;
    both_refuse("around the tunnel")?;
    near.output("ip route delete 198.19.0.128/25")?;
    near.output("ip rule add iif lan prohibit")?;
    both_refuse("iif lan prohibit")?;
    run_near(&lab, "gateway $0.toml --check --ignore-host-policy")?.success()?;
    near.output("ip rule delete iif lan prohibit")?;
    for (lacking, expected) in [("bpf", "CAP_BPF"), ("net_raw", "CAP_NET_RAW")] {
        for flag in ["--check", "--duration 1s"] {
            let wrapper = format!("setpriv --bounding-set=-sys_admin,-{lacking}");
            let arguments = format!("gateway {} {flag}", lab.folder.path("0.toml"));
            assert_has(&refusal(spawn_under(near, &wrapper, &arguments)?.wait()?), expected);
        }
    }
    fs::write(lab.folder.path("routes"), "nonsense")?;
    assert_has(&refusal(run_near(&lab, "gateway $0.toml --check --routes $routes")?), "routes:1");
    fs::write(lab.folder.path("0.state"), "nonsense")?;
    both_refuse("damaged")?;
    lab.configure("lan = 'absent'\nwan = 'wan'", 0, "")?;
    both_refuse("absent")?;
    Ok(())
}

#[test]
fn a_deleted_state_file_is_named_at_both_ends() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::cabled(1)?)?;
    lab.configure(PORTS, 0, "manual")?;
    let [near, far] = lab.join([1, 1])?;
    lab.transfer(8 << 20)?;
    let state = lab.folder.path("0.state");
    fs::remove_file(&state)?;
    wait_until("a running gateway to write it again", || fs::metadata(&state).is_ok())?;
    stop(near)?;
    fs::remove_file(&state)?;
    let near = lab.start(0, 1)?;
    lab.await_tunnel()?;
    near.saying("our state file was deleted")?;
    far.saying("the peer's state file was deleted")?;
    Ok(())
}

#[test]
fn a_blocked_standard_error_stops_no_handshake() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::cabled(1)?)?;
    lab.configure(PORTS, 0, "")?;
    let mut command = lab.sites.gateways[0].command(NETSLICE);
    command.args(["gateway", &lab.folder.path("0.toml"), "--name", "side0", "--duration", "60s"]);
    command.env("NETSLICE_RUN_DIR", lab.folder.path("")).stdout(Stdio::null());
    let (_reader, writer) = full_pipe()?;
    let mut child = command.stderr(writer).spawn()?;
    let joins_twice = || {
        await_health(&lab, "failed", "is connecting")?;
        for _ in 0..2 {
            let far = lab.start(1, 1)?;
            lab.await_tunnel()?;
            await_health(&lab, "healthy", "")?;
            stop(far)?;
        }
        io::Result::Ok(())
    };
    let outcome = joins_twice();
    child.kill()?;
    child.wait()?;
    Ok(outcome?)
}

#[test]
fn one_tunnel_cannot_use_up_the_split_connections_of_another() -> Test {
    needs_root!("ip", "prlimit");
    let lab = Lab::new(Sites::cabled(1)?)?;
    let Line { a, b, .. } = &lab.sites.line;
    for side in 0..2 {
        let tunnel = |family: usize| {
            let peer = lab.sites.ends[1 - side][family];
            let [ours, theirs] = [side, 1 - side].map(|side| Sites::NETS[side][family]);
            format!(
                "[[tunnel]]\nremote = '{peer}'\nlocal_nets = '{ours}'\nremote_nets = '{theirs}'\nsplit_tcp = true\n"
            )
        };
        let keys = lab.negotiated(side);
        lab.write(side, &format!("{PORTS}\n{}{keys}{}{}", tunnel(0), tunnel(1), manual(side)))?;
    }
    // That leaves room for 20 connections.
    let arguments = format!("--nofile=552 {NETSLICE} gateway $0.toml --name side0 --duration 120s");
    let near = lab.folder.spawn(lab.sites.gateways[0].command("prlimit"), &arguments)?;
    let _gateways = [near.ready()?, lab.start(1, 1)?];
    lab.await_tunnel()?;
    let listener = a.run(|| TcpListener::bind((Line::B[0], 0)))?;
    let server = listener.local_addr()?;
    let connect = |_| TcpStream::connect_timeout(&server, netslice_lab::WAIT_TIMEOUT).ok();
    let held: Vec<_> = b.run(|| Ok((0..30).map_while(connect).collect()))?;
    assert_eq!(held.len(), 15);
    await_health(&lab, "degraded", "split TCP refuses connections")?;
    let counted = lab.folder.run("ctl -i side0 connections --json")?.success()?.stdout;
    assert_has(&counted, "\"connections\":15");
    let (client, server) = transfer::connect(b, a, Line::B[1])?;
    transfer::tcp(&client, &server, 1000)?;
    Ok(())
}
