//! Nothing is forwarded that the host would have stopped or sent another way.

use crate::site::*;
use crate::support::*;
use crate::tunnels::{Lab, PORTS, answers};
use netslice::kernel::policy::{Policy, Transit};
use netslice_lab::{Line, Namespace, Process, Sites, transfer, wait_until};
use std::io;
use std::net::UdpSocket;
use std::time::Duration;

const TOOLS: [&str; 3] =
    ["router left right", "router xdp:left xdp:right", "nat --inside left --outside right"];
const FORWARD_CHAIN: &str =
    "nft add table inet f ; add chain inet f c { type filter hook forward priority 0 ; }";
const TUNNEL: &str = "src 198.18.0.0/24 dst 198.19.0.0/24 dir out";

fn apply(host: &Namespace, commands: &str) -> io::Result<()> {
    for command in commands.split(" && ") {
        host.output(command)?;
    }
    Ok(())
}

fn with_rule(rule: &str) -> String {
    format!("{FORWARD_CHAIN} ; add rule inet f c {rule}")
}

/// Commands that set up what netslice can obey for no packet, each with the words by which it is to be named.
const OBSTACLES: [(&str, &str); 5] = [
    (
        "nft add table netdev t ; add chain netdev t c { type filter hook ingress device left priority 0 ; } ; add rule netdev t c udp dport 9 drop",
        "`netdev t c`",
    ),
    ("iptables-legacy -P FORWARD DROP", "`policy drop` of `iptables-legacy -t filter -L FORWARD`"),
    (
        "iptables-legacy -N own && iptables-legacy -A own -m comment --comment x && iptables-legacy -A own -o right -j DROP && iptables-legacy -A FORWARD -j own",
        "line 2 of `iptables-legacy -t filter -L own`",
    ),
    (
        "ip6tables-legacy -A FORWARD -s 2001:db8::2 -j DROP",
        "`ip6tables-legacy -t filter -L FORWARD`",
    ),
    ("ip link add br0 type bridge && ip link set left master br0", "the bridge br0, which left"),
];

#[test]
fn a_tool_refuses_to_start_beside_an_obstacle_and_names_it() -> Test {
    needs_root!("ip", "nft", "iptables-legacy");
    for (index, (commands, name)) in OBSTACLES.into_iter().enumerate() {
        let line = Line::new()?.address_subnets()?;
        apply(&line.middle, commands)?;
        let tool = TOOLS[index % TOOLS.len()];
        let said =
            refusal(spawn_under(&line.middle, "", &format!("{tool} --duration 2s"))?.wait()?);
        assert_has(&said, name);
        assert_has(&said, "--ignore-host-policy");
    }
    Ok(())
}

#[test]
fn the_policy_reader_names_each_rule_that_could_apply() -> Test {
    needs_root!("ip", "nft");
    for (commands, name) in [
        (
            FORWARD_CHAIN.replace("0 ;", "0 ; policy drop ;"),
            "`policy drop` of the nftables chain `inet f c`",
        ),
        (with_rule("iifname le* tcp dport 22 drop"), "the `drop` rule at handle 2 of"),
        (with_rule("iifname != { docker0, right } drop"), "from left to left"),
        (with_rule("ip saddr vmap { 198.18.0.2 : drop }"), "the `vmap` rule"),
        ("iptables-nft -A FORWARD -p udp -j REJECT".into(), "`REJECT` rule"),
        (
            "ip -6 rule add pref 9 iif left lookup 100".into(),
            "`ip -6 rule pref 9 from all iif left lookup 100`",
        ),
        ("ip rule delete lookup main".into(), "lack of a policy rule"),
        ("ip xfrm policy setdefault fwd block".into(), "dir fwd action block"),
    ] {
        let line = Line::new()?.address_subnets()?;
        apply(&line.middle, &commands)?;
        let found = line.middle.run(|| {
            let policy = Policy::read().map_err(io::Error::other)?;
            let ports = policy.devices().into_iter().filter(|device| device.name != "lo");
            Ok(policy.first_that_applies(&Transit::between(
                &ports.map(|it| it.index).collect::<Vec<_>>(),
            )))
        })?;
        assert_has(&found.unwrap_or_default(), name);
    }
    Ok(())
}

#[test]
fn beside_an_obstacle_the_router_leaves_all_to_a_kernel_that_forwards() -> Test {
    needs_root!("ip", "iptables-legacy");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    line.middle.sysctl("ipv4/ip_forward", "1")?;
    apply(&line.middle, "iptables-legacy -A FORWARD -p tcp --dport 25 -j DROP")?;
    let refused = site.spawn(line.middle.command(NETSLICE), "router left right")?.wait()?;
    assert_has(&refusal(refused), "iptables-legacy");
    line.middle.sysctl("ipv6/conf/all/forwarding", "1")?;
    let router = site.start_in(&line.middle, "router left right --beacon alive")?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    assert_has(&await_health(&site, &router, 3)?, "all traffic is left to the kernel");
    line.middle.output("ip link show alive")?;
    assert_eq!(site.stats(&router)?.account.sent, 0);

    apply(&line.middle, "iptables-legacy -F")?;
    await_health(&site, &router, 0)?;
    transfer::tcp(&client, &server, 1 << 20)?;
    assert!(stop(router)?.account.sent > 0);
    Ok(())
}

/// Commands whose effect on UDP to port 9 only the kernel can tell, each with what `ctl health` then names.
const FOR_THE_KERNEL: [(&str, &str); 4] = [
    ("nft add rule inet f c udp dport 9 numgen inc mod 1 != 0 drop", "inet f c handle 2"),
    (
        "nft add set inet f s { type ipv4_addr ; } ; add rule inet f c udp dport 9 add @s { ip saddr }",
        "inet f c handle 3",
    ),
    (
        "ip xfrm policy add src 198.19.0.0/24 dst 198.18.0.0/24 proto udp dport 7 dir out action block",
        "xfrm src 198.19.0.0/24",
    ),
    ("ip route add 198.19.0.2 tos 0x10 via 198.18.0.2", ""),
];

#[test]
fn what_needs_the_kernel_is_handed_back_or_else_dropped_with_a_reason() -> Test {
    needs_root!("ip", "nft");
    for (commands, name) in FOR_THE_KERNEL {
        let site = Site::new();
        let line = Line::new()?.address_subnets()?;
        apply(&line.middle, &format!("{FORWARD_CHAIN} && {commands}"))?;
        let router = site.start_in(&line.middle, TOOLS[0])?;
        let server = line.b.run(|| UdpSocket::bind("198.19.0.2:9"))?;
        server.set_read_timeout(Some(Duration::from_millis(20)))?;
        let client = line.a.run(|| UdpSocket::bind("0.0.0.0:0"))?;
        let arrives =
            || client.send_to(b"x", "198.19.0.2:9").is_ok() && server.recv(&mut [0]).is_ok();

        assert!(!arrives());
        let reason = if name.is_empty() { "other_device" } else { "host_policy" };
        site.await_stats(&router, reason, |it| it.account.dropped.contains_key(reason))?;
        assert_has(&await_health(&site, &router, if name.is_empty() { 0 } else { 3 })?, name);

        line.middle.sysctl("ipv4/ip_forward", "1")?;
        wait_until("the kernel to forward", arrives)?;
        let account = stop(router)?.account;
        assert!(account.sent == 0 && account.counters["handed_back"] > 0, "{account}");
    }
    Ok(())
}

#[test]
fn a_policy_that_cannot_touch_transit_is_no_obstacle() -> Test {
    needs_root!("ip", "nft", "iptables-legacy");
    let line = Line::new()?.address_subnets()?;
    for commands in [
        &with_rule("iifname docker0 drop"),
        "nft add rule inet f c iifname { docker0, virbr0 } drop",
        "nft add rule inet f c fib daddr type local drop",
        "iptables-legacy -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DNAT --to 198.18.0.2",
        "iptables-nft -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DNAT --to 198.18.0.2",
        "nft add rule inet f c counter meta mark set 1",
        "nft add rule inet f c oifname != left oifname != right reject",
        "nft add chain inet f i { type filter hook input priority 0 ; } ; add rule inet f i tcp dport 23 drop",
        "nft add chain inet f p { type filter hook forward priority 1 ; policy drop ; } ; add rule inet f p iif left accept ; add rule inet f p iif right accept",
        "nft add table ip off { flags dormant ; } ; add chain ip off c { type filter hook forward priority 0 ; policy drop ; }",
        "iptables-legacy -A INPUT -p tcp --dport 23 -j DROP && iptables-legacy -A FORWARD -i veth+ -j DROP",
        "ip6tables-legacy -A FORWARD -j ACCEPT && ip6tables-legacy -P FORWARD DROP",
        "ip rule add iif lo lookup 100 && ip rule add from 198.19.0.1 lookup 100",
        "ip rule add pref 40000 prohibit && ip rule add lookup main suppress_prefixlength 0",
        &format!("ip xfrm policy add {TUNNEL} action allow"),
    ] {
        apply(&line.middle, commands)?;
    }
    let router = start(&line.middle, TOOLS[0])?;
    for address in Line::FAR {
        transfer::connect(&line.a, &line.b, address)?;
    }
    stop(router)?;
    Ok(())
}

#[test]
fn the_policy_can_be_ignored_and_one_that_cannot_be_read_is_not() -> Test {
    needs_root!("ip", "nft", "setpriv");
    let line = Line::new()?.address_subnets()?;
    let unprivileged = spawn_under(&line.middle, "setpriv --bounding-set=-net_admin", TOOLS[0])?;
    assert_has(&refusal(unprivileged.wait()?), "CAP_NET_ADMIN");
    apply(&line.middle, &with_rule("drop"))?;
    for tool in TOOLS {
        let tool = start(&line.middle, &format!("{tool} --ignore-host-policy"))?;
        transfer::connect(&line.a, &line.b, Line::FAR[0])?;
        stop(tool)?;
    }
    Ok(())
}

pub fn await_health(site: &Site, tool: &Process, code: i32) -> io::Result<String> {
    let mut said = String::new();
    wait_until(&format!("health {code}"), || {
        let ended = site.run(&format!("ctl -i {} health", tool.id())).unwrap();
        said = ended.stdout;
        ended.status.code() == Some(code)
    })?;
    Ok(said)
}

#[test]
fn forwarding_stops_when_an_obstacle_appears_and_resumes_when_it_goes() -> Test {
    needs_root!("ip", "nft", "iptables-legacy");
    for tool in TOOLS {
        let site = Site::new();
        let line = Line::new()?.address_subnets()?;
        let tool = site.start_in(&line.middle, &format!("{tool} --beacon alive"))?;
        let sockets = transfer::udp_pair([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])])?;
        for (set, unset, name) in [
            (OBSTACLES[0].0, "nft delete table netdev t", "nftables"),
            ("iptables-legacy -A FORWARD -j DROP", "iptables-legacy -F", "iptables-legacy"),
        ] {
            transfer::round_trip(&sockets, 1)?;
            apply(&line.middle, set)?;
            assert_has(&await_health(&site, &tool, 1)?, name);
            assert!(line.middle.output("ip link show alive").is_err());

            // The kernel gets this datagram, and does not forward it. If the tool did, the next round
            // trip would fail.
            let before = snmp(&line.middle, "Ip", "InReceives")?;
            sockets[0].send(b"stopped")?;
            wait_until("the host to get it", || {
                snmp(&line.middle, "Ip", "InReceives").is_ok_and(|count| count > before)
            })?;
            apply(&line.middle, unset)?;
            await_health(&site, &tool, 0)?;
            line.middle.output("ip link show alive")?;
        }
        transfer::round_trip(&sockets, 2)?;
        let ended = tool.stop()?;
        assert_eq!(ended.stderr.matches("forwarding has stopped").count(), 2, "{}", ended.stderr);
        assert_eq!(ended.stderr.matches("forwarding has resumed").count(), 2);
    }
    Ok(())
}

#[test]
fn a_kernel_that_would_forward_the_same_frames_is_an_obstacle() -> Test {
    needs_root!("ip", "setpriv");
    let line = Line::new()?.address_subnets()?;
    line.middle.sysctl("ipv4/ip_forward", "1")?;
    let without_bpf = "setpriv --bounding-set=-bpf,-sys_admin";
    let router = spawn_under(&line.middle, without_bpf, "router left right --duration 2s")?;
    assert_has(&refusal(router.wait()?), "the kernel's forwarding on");
    stop(start(&line.middle, TOOLS[0])?)?;
    Ok(())
}

#[test]
fn a_new_rule_is_seen_while_a_set_changes_all_the_time() -> Test {
    needs_root!("ip", "nft");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    let rules = (1..=10_000).map(|port| format!("add rule inet f c udp dport {port} counter\n"));
    let set = "add set inet f s { type inet_service ; }\n".to_owned();
    std::fs::write(site.path("rules"), rules.chain([set]).collect::<String>())?;
    apply(&line.middle, &format!("{FORWARD_CHAIN} && nft -f {}", site.path("rules")))?;
    apply(&line.middle, "nft add rule inet f c udp sport @s counter")?;
    let _router = site.start_in(&line.middle, TOOLS[0])?;
    let crosses = || answers([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])]);
    wait_until("the router", crosses)?;
    apply(&line.middle, "nft add rule inet f c drop")?;
    let mut element = 0;
    wait_until("the rule to be in force", || {
        element += 1;
        apply(&line.middle, &format!("nft add element inet f s {{ {element} }}")).unwrap();
        !crosses()
    })?;
    Ok(())
}

#[test]
fn a_gateway_with_a_lan_device_obeys_nftables_and_stops_for_a_policy_rule() -> Test {
    needs_root!("ip", "nft");
    let lab = Lab::new(Sites::routed(1)?)?;
    lab.configure(PORTS, 0, "")?;
    let host = &lab.sites.gateways[0];
    apply(host, &with_rule("ct state established,related accept"))?;
    apply(
        host,
        "nft add rule inet f c iifname lan oifname wan tcp dport 23 reject with tcp reset",
    )?;
    apply(
        host,
        "nft add rule inet f c iifname wan oifname lan meta ipsec exists meta l4proto tcp reject",
    )?;
    let gateways = [lab.start(0, 1)?, lab.start(1, 1)?];
    let Line { a: near, b: far, .. } = &lab.sites.line;
    let crosses = || answers([(near, Line::B[0]), (far, Line::FAR[0])]);
    wait_until("the tunnel", crosses)?;
    for family in 0..2 {
        let (client, server) = transfer::connect(near, far, Line::FAR[family])?;
        transfer::tcp(&server, &client, 1 << 20)?;
        let refused = transfer::connect(far, near, Line::B[family]).map(drop);
        assert_eq!(refused.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }
    let _telnet = far.run(|| std::net::TcpListener::bind("198.19.0.2:23"))?;
    let refused = near.run(|| std::net::TcpStream::connect("198.19.0.2:23"));
    assert_eq!(refused.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);

    // The kernel would send this in the clear, so it does not get it.
    host.sysctl("ipv4/ip_forward", "1")?;
    apply(host, "nft insert rule inet f c udp dport != 9 numgen inc mod 1 != 0 drop")?;
    wait_until("the rule to be in force", || !crosses())?;
    assert_has(&await_health(&lab.folder, &gateways[0], 3)?, "needs the kernel");
    apply(host, "nft delete table inet f && ip rule add iif lan prohibit")?;
    assert_has(&await_health(&lab.folder, &gateways[0], 1)?, "iif lan prohibit");
    assert!(!crosses());
    apply(host, "ip rule delete iif lan prohibit")?;
    wait_until("the tunnel", crosses)?;
    Ok(())
}

#[test]
fn checking_a_graph_refuses_the_policy_and_the_routes_that_a_start_would() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    let check = |kind: &str, settings: &str| {
        let ports = "ports = { left = 'left', right = 'right' }";
        let stage = format!("[stages.it]\ntype = '{kind}'\n{settings}");
        let graph = format!("links = ['left <-> it <-> right']\n{ports}\n{stage}");
        std::fs::write(site.path("graph.toml"), graph)?;
        site.spawn(line.middle.command(NETSLICE), "run $graph.toml --check")?.wait()
    };
    std::fs::write(site.path("routes"), "198.19.7.0/24 via 198.19.0.2\n198.19.8.0/24 dev absent")?;
    assert_has(&refusal(check("router", "routes = 'routes'")?), "routes:2");
    apply(&line.middle, "iptables-legacy -P FORWARD DROP")?;
    for kind in ["router", "nat"] {
        assert_has(&refusal(check(kind, "")?), "iptables-legacy");
        check(kind, "ignore_host_policy = true")?.success()?;
    }
    Ok(())
}
