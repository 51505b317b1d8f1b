//! The same packets go through the kernel and through the router, on two hosts with the same policy.
//! What comes out has to be the same, and so have the rules' counters.

mod offload;
mod random;
mod rules;
mod traffic;

use crate::support::*;
use netslice::port::Intake;
use netslice::wire::header::Ethernet;
use netslice::wire::{Mac, Packet};
use netslice::{Batch, Running};
use netslice_apps::router::{OffloadMode, Router, Routing};
use netslice_lab::{Namespace, Process, wait_until};
use random::Random;
use rules::Rules;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;
use traffic::{Sent, Shape, address, tag_of};

const PORTS: usize = 3;
const PACKETS: u16 = 1200;

fn port_mac(port: usize) -> Mac {
    Mac([2, 0, 0, 0, 0, port as u8])
}

fn host_mac(port: usize) -> Mac {
    Mac([2, 0, 0, 0, 1, port as u8])
}

/// Commands, each with the text of the file that is its last argument.
type Policy = Vec<(&'static str, String)>;

/// What has come out for each tag, as [`describe`] has it. Resets have the tag zero.
type Outputs = BTreeMap<u16, BTreeSet<String>>;

/// A host with three ports, and the far ends of their cables.
struct Host {
    inside: Namespace,
    probes: Vec<Probe>,
    outputs: Outputs,
    /// How many frames have come out.
    frames: usize,
}

fn apply(inside: &Namespace, command: &str, text: &str) -> io::Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    let outcome = inside.output(&format!("{command} {}", file.path().display()));
    outcome.map(drop).map_err(|error| io::Error::other(format!("{error}\n{text}")))
}

/// The tag of a frame, and what has to be the same about it. An error's own header differs, the kernel
/// quotes a packet after it has counted the hop, and it may cut a datagram into other fragments.
fn describe(port: usize, frame: &[u8]) -> (u16, String) {
    let packet = Packet::parse(frame).unwrap();
    let ends = format!("p{port} {} > {}", packet.source(), packet.destination());
    let network = &frame[Ethernet::LEN..];
    // No forwarded packet has such a TTL.
    let is_own = packet.ttl() == 64;
    match &frame[packet.transport_offset()..] {
        tcp if is_own && packet.tcp().is_some() => (0, format!("reset {ends} {:?}", &tcp[..16])),
        [kind, code, _, _, rest @ ..] if is_own => {
            (tag_of(&rest[4..]), format!("error {kind} {code} p{port} {:?}", &rest[..4]))
        }
        _ if packet.is_fragment() => (tag_of(network), format!("fragments {ends}")),
        _ => (tag_of(network), format!("p{port} {:02x?}", &frame[..frame.len().min(90)])),
    }
}

/// The tag of the first packet that has had another effect on the router than on the kernel.
fn first_difference(kernels: &Outputs, ours: &Outputs, hands_back: bool) -> Option<u16> {
    let nothing = BTreeSet::new();
    // The kernel's limit on errors about IPv4 routes cannot be lifted in a namespace.
    let may_be_withheld = |line: &String| {
        ["0 ", "1 ", "13 "].iter().any(|code| line.starts_with(&format!("error 3 {code}")))
    };
    (1..=PACKETS).chain([0]).find(|tag| {
        let [expected, found] = [kernels, ours].map(|outputs| outputs.get(tag).unwrap_or(&nothing));
        // What is handed back meets that limit in the router's own kernel.
        !expected.difference(found).all(|line| hands_back && may_be_withheld(line))
            || !found.difference(expected).all(may_be_withheld)
    })
}

impl Host {
    fn new(policy: &Policy, forwards: bool, rp_filter: usize) -> io::Result<Self> {
        let inside = Namespace::new()?;
        let outside = Namespace::new()?;
        let mut batch = String::new();
        for port in 0..PORTS {
            inside.veth(&format!("p{port}"), &outside, &format!("e{port}"), 1)?;
            // XDP can send out of a veth only if its peer has NAPI.
            outside.output(&format!("ethtool -K e{port} gro on"))?;
            batch += &format!("link set p{port} address {}\n", port_mac(port));
            for (ipv6, suffix) in [(false, "/24"), (true, "/64 nodad")] {
                batch += &format!("address add {}{suffix} dev p{port}\n", address(port, 1, ipv6));
                for host in 2..6 {
                    batch += &format!(
                        "neighbour add {} lladdr {} dev p{port}\n",
                        address(port, host, ipv6),
                        host_mac(port)
                    );
                }
            }
        }
        batch += "route add 198.18.3.0/24 via 198.18.2.2 mtu 1300\nroute add 2001:db8:3::/64 via 2001:db8:2::2 mtu lock 1300\n";
        apply(&inside, "ip -batch", &batch)?;
        for (name, value) in [
            ("ipv4/ip_forward", forwards.into()),
            ("ipv6/conf/all/forwarding", forwards.into()),
            ("ipv4/conf/all/rp_filter", rp_filter),
            ("ipv4/icmp_ratemask", 0),
            ("ipv6/icmp/ratelimit", 0),
        ] {
            inside.sysctl(name, &value.to_string())?;
        }
        for (command, text) in policy {
            apply(&inside, command, text)?;
        }
        let probe = |port| Probe::open(&outside, &format!("packet:e{port}"), Intake::copies());
        Ok(Host {
            probes: (0..PORTS).map(probe).collect::<io::Result<_>>()?,
            inside,
            outputs: Outputs::new(),
            frames: 0,
        })
    }

    /// Returns whether an ICMP error has come out.
    fn collect(&mut self) -> bool {
        let mut has_error = false;
        let mut batch = Batch::default();
        for (port, probe) in self.probes.iter_mut().enumerate() {
            while probe.0.receive(0, &mut batch).unwrap() > 0 {
                for frame in batch.drain().filter(|frame| frame[..6] == host_mac(port).0) {
                    let (tag, line) = describe(port, &frame);
                    self.frames += 1;
                    has_error |= line.starts_with("error");
                    // We send no redirects.
                    if !line.starts_with("error 5 ") && !line.starts_with("error 137 ") {
                        self.outputs.entry(tag).or_default().insert(line);
                    }
                }
            }
        }
        has_error
    }

    /// The packets that the kernel has counted, by table and handle.
    fn counters(&self) -> io::Result<BTreeMap<String, u64>> {
        let listed: serde_json::Value =
            serde_json::from_str(&self.inside.output("nft -j list ruleset")?)?;
        let mut counters = BTreeMap::new();
        for rule in listed["nftables"].as_array().unwrap().iter().map(|object| &object["rule"]) {
            let mut statements = rule["expr"].as_array().into_iter().flatten();
            if let Some(packets) =
                statements.find_map(|statement| statement["counter"]["packets"].as_u64())
            {
                let [family, table, chain] =
                    ["family", "table", "chain"].map(|key| rule[key].as_str().unwrap());
                counters
                    .insert(format!("{family} {table} {chain} handle {}", rule["handle"]), packets);
            }
        }
        Ok(counters)
    }
}

/// The packets between the two hosts of the one with `tag`, up to that one, and where the kernel sent them.
fn history(frames: &[Sent], tag: u16, kernels: &Outputs) -> String {
    let hosts = |frame: &[u8]| {
        Packet::parse(frame).ok().map(|it| BTreeSet::from([it.source(), it.destination()]))
    };
    let tag_in = |(_, frame): &Sent| tag_of(&frame[Ethernet::LEN..]);
    let wanted = frames.iter().find(|sent| tag_in(sent) == tag).and_then(|(_, frame)| hosts(frame));
    let earlier = frames.iter().filter(|sent| tag_in(sent) <= tag && hosts(&sent.1) == wanted);
    let line = |sent @ (port, frame): &Sent| {
        let packet = Packet::parse(&frame[..]).unwrap();
        let (source, len, is_valid) = (packet.source(), frame.len(), packet.checksums_are_valid());
        let transport = &frame[packet.transport_offset()..];
        let output = kernels.get(&tag_in(sent)).and_then(BTreeSet::first);
        let output = output.and_then(|line| line.split(' ').next()).unwrap_or("-");
        format!(
            "  {} p{port} {output} {source} {len} {is_valid} {:02x?}\n",
            tag_in(sent),
            &transport[..transport.len().min(32)]
        )
    };
    earlier.map(line).collect()
}

/// Sends each frame to both hosts, and waits for the router before the next.
fn send_all(frames: &[Sent], kernels: &mut Host, ours: &mut Host, router: &Running<Router>) {
    let received = || router.sample().unwrap().account.received;
    for (port, frame) in frames {
        let before = received();
        kernels.probes[*port].send(frame);
        ours.probes[*port].send(frame);
        while received() == before {
            assert!(!router.has_ended(Duration::ZERO));
        }
        kernels.collect();
        // The router limits its errors to a thousand a second.
        if ours.collect() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Compares the two for one policy. With `hands_back` the router's host forwards too. Returns the
/// router's account.
fn compare(
    seed: u64,
    policy: &Policy,
    hands_back: bool,
    shape: Shape,
) -> io::Result<netslice::Account> {
    let mut random = Random(seed);
    let rp_filter = random.pick(&[0, 0, 1, 2]);
    let mut kernels = Host::new(policy, true, rp_filter)?;
    let mut ours = Host::new(policy, hands_back, rp_filter)?;
    let backend = if seed % 4 == 3 { "xdp:{}" } else { "packet:{}" };
    let ports =
        specs(&["p0", "p1", "p2"].map(|name| port(backend, name)).each_ref().map(String::as_str));
    let stage = Router::new(&Routing::new().offload(OffloadMode::On));
    let router = ours.inside.run(|| {
        netslice::start(&ports, &options(1), move |_| stage.clone()).map_err(io::Error::other)
    })?;

    let frames = traffic::generate(PACKETS, shape, &mut random);
    send_all(&frames, &mut kernels, &mut ours, &router);
    let sent = router.sample().unwrap().account.sent as usize;
    wait_until("the last frames", || {
        ours.collect();
        ours.frames >= sent
    })?;
    kernels.collect();
    let context = || policy.iter().map(|(_, text)| text.as_str()).collect::<String>();
    if let Some(tag) = first_difference(&kernels.outputs, &ours.outputs, hands_back) {
        let sent = history(&frames, tag, &kernels.outputs);
        let [expected, found] = [&kernels, &ours].map(|host| host.outputs.get(&tag));
        panic!(
            "{}\nseed {seed}, {shape:?}, rp_filter {rp_filter}, packet {tag}, after:\n{sent}kernel {expected:?}\nrouter {found:?}",
            context()
        );
    }
    if !hands_back {
        let counted = kernels.counters()?;
        for line in router.command(&["rules"]).map_err(io::Error::other)?.concat().lines() {
            let (name, counts) = line.split_once(" packets ").unwrap();
            let packets = counts.split(' ').next().unwrap().parse().ok();
            let is_equal = counted.get(name).is_none_or(|&kernels| Some(kernels) == packets);
            if !is_equal {
                let listed = kernels.inside.output("nft -a list ruleset")?;
                panic!(
                    "{listed}\nseed {seed}, rp_filter {rp_filter}: {line}, and the kernel has {}",
                    counted[name]
                );
            }
        }
    }
    Ok(router.stop().map_err(io::Error::other)?.summary.account)
}

/// Compares the two for each seed. In all, the router must have sent some packets and had each `reason`
/// to drop or to count one.
fn compare_seeds(
    seeds: std::ops::Range<u64>,
    hands_back: bool,
    reasons: &[&str],
    policy: impl Fn(&mut Rules<'_>) -> Policy,
) -> Test {
    let mut seen = BTreeSet::new();
    let mut sent = 0;
    let mut offloaded = 0;
    // More seeds look further, as in `NETSLICE_SEEDS=500 scripts/test differential`.
    let more = std::env::var("NETSLICE_SEEDS").map_or(Ok(0), |count| count.parse())?;
    for seed in seeds.start..seeds.end + more {
        let policy = policy(&mut Rules { random: &mut Random(seed), uses_kernel: hands_back });
        for shape in [Shape::Erratic, Shape::Steady] {
            let account = compare(seed, &policy, hands_back, shape)?;
            sent += account.sent;
            offloaded += account.offloaded.forwarded;
            seen.extend(account.dropped.into_keys().chain(account.counters.into_keys()));
        }
    }
    assert!(
        sent > 100 && reasons.iter().all(|reason| seen.contains(*reason)),
        "{sent} sent, and {seen:?}"
    );
    assert!(offloaded > 0, "none of {sent} was offloaded");
    assert!(!seen.contains("host_policy"), "a rule has needed the kernel");
    Ok(())
}

#[test]
fn every_packet_has_the_kernels_ct_state() -> Test {
    needs_root!("ip", "ethtool", "nft");
    // Each state leaves by a port of its own, so that a difference shows where it begins.
    let rules = "table inet t { chain c { type filter hook prerouting priority 0;
        ct state invalid counter drop
        ct direction reply counter
        ct state new counter meta mark set 1
        ct state established counter meta mark set 2
        ct state related counter meta mark set 3
    }; }";
    let routes = |ipv6| {
        let lines = |mark| {
            let via = address(mark - 1, 2, ipv6);
            format!(
                "rule add fwmark {mark} lookup {mark}\nroute add default via {via} table {mark}\n"
            )
        };
        (1..=PORTS).map(lines).collect::<String>()
    };
    let policy = vec![
        ("nft -f", rules.into()),
        ("ip -4 -batch", routes(false)),
        ("ip -6 -batch", routes(true)),
    ];
    compare_seeds(0..12, false, &["firewall", "bad_fragment", "incomplete"], |_| policy.clone())
}

#[test]
fn a_datagram_keeps_its_first_fragments_mark_and_headers() -> Test {
    needs_root!("ip", "ethtool", "nft");
    let rules = "table inet netslice-filter {
        chain early { type filter hook prerouting priority -450; udp dport 53 meta mark set 1; }
        chain c { type filter hook forward priority 0;
            ct state invalid drop
            meta mark 1 counter drop
            exthdr dst exists counter drop
            udp dport 80 counter continue
        }
    }";
    compare_seeds(20..24, false, &["firewall"], |_| vec![("nft -f", rules.into())])
}

#[test]
fn generated_nftables_rules_give_the_kernels_verdicts() -> Test {
    needs_root!("ip", "ethtool", "nft");
    compare_seeds(100..116, false, &["firewall", "rejected", "reverse_path"], |rules| {
        vec![("nft -f", rules.nftables())]
    })
}

#[test]
fn generated_iptables_rules_give_the_kernels_verdicts() -> Test {
    needs_root!("ip", "ethtool", "nft", "iptables-nft-restore");
    compare_seeds(200..208, false, &["firewall", "rejected"], |rules| {
        vec![
            ("iptables-nft-restore", rules.iptables(false)),
            ("ip6tables-nft-restore", rules.iptables(true)),
        ]
    })
}

fn with_policy_routing(rules: &mut Rules<'_>) -> Policy {
    let mut policy = vec![
        ("ip -4 -batch", rules.policy_routing(false)),
        ("ip -6 -batch", rules.policy_routing(true)),
    ];
    if !rules.random.one_in(3) {
        policy.push(("nft -f", rules.nftables()));
    }
    policy
}

#[test]
fn generated_policy_rules_give_the_kernels_routes() -> Test {
    needs_root!("ip", "ethtool", "nft");
    compare_seeds(300..312, false, &["no_route", "reverse_path"], with_policy_routing)
}

#[test]
fn what_is_handed_back_gets_the_kernels_verdict_too() -> Test {
    needs_root!("ip", "ethtool", "nft");
    compare_seeds(400..408, true, &["handed_back", "firewall"], with_policy_routing)
}

fn rules_of(firewall: &str) -> io::Result<String> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/live/differential/print-firewall");
    Ok(Process::spawn(std::process::Command::new(script).arg(firewall))?.wait()?.success()?.stdout)
}

#[test]
fn the_rules_of_ufw_give_the_kernels_verdicts() -> Test {
    needs_root!("ip", "ethtool", "nft", "ufw", "iptables-nft-restore");
    let saved = rules_of("ufw")?;
    let (ipv4, ipv6) = saved.split_at(saved.find("# Generated by ip6tables").unwrap());
    let policy =
        vec![("iptables-nft-restore", ipv4.to_owned()), ("ip6tables-nft-restore", ipv6.to_owned())];
    compare_seeds(500..504, false, &["firewall", "rejected"], |_| policy.clone())
}

#[test]
fn the_rules_of_firewalld_give_the_kernels_verdicts() -> Test {
    needs_root!("ip", "ethtool", "nft", "firewalld", "dbus-daemon");
    let rules = rules_of("firewalld")?;
    compare_seeds(600..604, false, &["firewall", "rejected"], |_| vec![("nft -f", rules.clone())])
}

#[test]
fn rules_like_dockers_give_the_kernels_verdicts() -> Test {
    needs_root!("ip", "ethtool", "nft", "iptables-nft-restore");
    // The containers are on p2, so that the kernel has to translate between two of the router's ports.
    let rules = crate::containers::docker_rules("p2", "198.18.2.0/24", "198.18.2.3")
        + "*filter\n-I DOCKER-USER -i p0 -o p1 -j ACCEPT\nCOMMIT\n";
    compare_seeds(700..704, true, &["handed_back", "firewall"], |_| {
        vec![("iptables-nft-restore --noflush", rules.clone())]
    })
}
