//! Nothing is forwarded that the host would have stopped or sent another way.

use crate::site::*;
use crate::support::*;
use crate::tunnels::{Lab, PORTS, answers};
use netslice_lab::{Line, Namespace, Process, Sites, transfer, wait_until};
use std::io;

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

/// Commands that set a policy up, each with the words by which it is to be named.
fn policies_that_apply() -> Vec<(String, &'static str)> {
    let in_chain = |family: &str, chain: &str, rule: &str| {
        format!(
            "nft add table {family} t ; add chain {family} t c {{ {chain} ; }} ; add rule {family} t c {rule}"
        )
    };
    vec![
        (FORWARD_CHAIN.replace("0 ;", "0 ; policy drop ;"), "`policy drop` of the nftables chain `inet f c`"),
        (with_rule("iifname le* tcp dport 22 drop"), "the `drop` rule at handle 2 of"),
        (with_rule("iifname { docker0, right } drop"), "from right to left"),
        (with_rule("iifname != { docker0, right } drop"), "from left to left"),
        ("ip link add br0 type bridge && ip link set left master br0".into(), "the bridge br0, which left"),
        (with_rule("oif right reject"), "the `reject` rule"),
        (with_rule("ip saddr vmap { 198.18.0.2 : drop }"), "the `vmap` rule"),
        (with_rule("tcp flags syn tcp option maxseg size set 1400"), "the `set` rule"),
        (format!("{FORWARD_CHAIN} ; add chain inet f d ; add rule inet f c jump d ; add rule inet f d drop"), "`inet f d`"),
        (in_chain("ip", "type nat hook postrouting priority 100", "masquerade"), "`masquerade`"),
        (in_chain("ip6", "type filter hook prerouting priority 0", "drop"), "`ip6 t c`"),
        (in_chain("netdev", "type filter hook ingress device left priority 0", "udp dport 9 drop"), "`netdev t c`"),
        ("iptables-nft -A FORWARD -p udp -j REJECT".into(), "`REJECT` rule"),
        ("iptables-legacy -P FORWARD DROP".into(), "`policy drop` of `iptables-legacy -t filter -L FORWARD`"),
        ("iptables-legacy -N own && iptables-legacy -A own -m comment --comment x && iptables-legacy -A own -o right -j DROP && iptables-legacy -A FORWARD -j own".into(), "line 2 of `iptables-legacy -t filter -L own`"),
        ("ip6tables-legacy -A FORWARD -s 2001:db8::2 -j DROP".into(), "`ip6tables-legacy -t filter -L FORWARD`"),
        ("ip rule add pref 9 from 198.18.0.0/24 prohibit".into(), "`ip rule pref 9 from 198.18.0.0/24 prohibit`"),
        ("ip -6 rule add pref 9 iif left lookup 100".into(), "`ip -6 rule pref 9 from all iif left lookup 100`"),
        ("ip rule add pref 9 not iif lo lookup 100".into(), "not from all iif lo"),
        ("ip rule delete lookup main".into(), "lack of a policy rule"),
        ("ip route add 198.19.7.0/24 tos 0x10 via 198.18.0.2".into(), "the route `198.19.7.0/24 tos 0x10`"),
        (format!("ip xfrm policy add {TUNNEL} tmpl src 198.19.0.1 dst 198.19.0.2 proto esp mode tunnel"), "the XFRM policy `src 198.18.0.0/24 dst 198.19.0.0/24 dir out`"),
        ("ip xfrm policy add src 2001:db8::/64 dst ::/0 dir fwd action block".into(), "src 2001:db8::/64 dst ::/0 dir fwd action block"),
        ("ip xfrm policy setdefault fwd block".into(), "dir fwd action block"),
    ]
}

#[test]
fn a_tool_refuses_to_start_beside_a_policy_and_names_the_rule() -> Test {
    needs_root!("ip", "nft", "iptables-legacy");
    for (index, (commands, name)) in policies_that_apply().into_iter().enumerate() {
        let line = Line::new()?.address_subnets()?;
        apply(&line.middle, &commands)?;
        let tool = TOOLS[index % TOOLS.len()];
        let said =
            refusal(spawn_under(&line.middle, "", &format!("{tool} --duration 2s"))?.wait()?);
        assert_has(&said, name);
        assert_has(&said, "--ignore-host-policy");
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
fn forwarding_stops_when_a_policy_appears_and_resumes_when_it_goes() -> Test {
    needs_root!("ip", "nft", "iptables-legacy");
    for tool in TOOLS {
        let site = Site::new();
        let line = Line::new()?.address_subnets()?;
        let tool = site.start_in(&line.middle, &format!("{tool} --beacon alive"))?;
        let sockets = transfer::udp_pair([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])])?;
        let block = format!("ip xfrm policy add {TUNNEL} action block");
        for (set, unset, name) in [
            (with_rule("drop").as_str(), "nft delete table inet f", "nftables"),
            ("iptables-legacy -A FORWARD -j DROP", "iptables-legacy -F", "iptables-legacy"),
            ("ip rule add prohibit", "ip rule delete prohibit", "prohibit"),
            (&block, "ip xfrm policy flush", "XFRM"),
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
        assert_eq!(ended.stderr.matches("forwarding has stopped").count(), 4, "{}", ended.stderr);
        assert_eq!(ended.stderr.matches("forwarding has resumed").count(), 4);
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
    let router = site.start_in(&line.middle, TOOLS[0])?;
    apply(&line.middle, "nft add rule inet f c drop")?;
    let mut element = 0;
    wait_until("forwarding to stop", || {
        element += 1;
        apply(&line.middle, &format!("nft add element inet f s {{ {element} }}")).unwrap();
        router.stderr().contains("forwarding has stopped: the `drop` rule")
    })?;
    Ok(())
}

#[test]
fn a_gateway_with_a_lan_device_stops_for_a_new_rule_and_resumes() -> Test {
    needs_root!("ip", "nft");
    let lab = Lab::new(Sites::routed(1)?)?;
    lab.configure(PORTS, 0, "")?;
    let gateways = [lab.start(0, 1)?, lab.start(1, 1)?];
    let Line { a: near, b: far, .. } = &lab.sites.line;
    let crosses = || answers([(near, Line::B[0]), (far, Line::FAR[0])]);
    wait_until("the tunnel", crosses)?;
    apply(&lab.sites.gateways[0], &with_rule("iifname lan drop"))?;
    assert_has(&await_health(&lab.folder, &gateways[0], 1)?, "the `drop` rule");
    assert!(!crosses());
    lab.folder.await_stats(&gateways[0], "the drop", |it| {
        it.account.dropped.contains_key("host_policy")
    })?;
    apply(&lab.sites.gateways[0], "nft delete table inet f")?;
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
    apply(&line.middle, "ip rule add prohibit")?;
    for kind in ["router", "nat"] {
        assert_has(&refusal(check(kind, "")?), "from all prohibit");
        check(kind, "ignore_host_policy = true")?.success()?;
    }
    Ok(())
}
