//! Flows in the kernel: their order, their counts, and what takes them back.

use crate::firewall::load;
use crate::site::*;
use crate::support::*;
use netslice::flow_offload::{Action, Flow, Forward, Report};
use netslice::graph::Mapping;
use netslice::{Batch, Context, Needs, Offloads, Stage, Summary};
use netslice_lab::{Line, Process, Signal, transfer, wait_until};
use std::io;
use std::net::UdpSocket;
use std::time::Duration;

/// A bridge that offloads every flow. Any command takes them all back.
#[derive(Clone, Default)]
struct Mover {
    /// In place of forwarding.
    action: Option<Action>,
    moves: u64,
    reported: u64,
}

impl Stage for Mover {
    fn needs(&self) -> Needs {
        Needs::new().flow_offload().offloads(Offloads::SuperFrames)
    }

    fn command(&mut self, _: &[&str], cx: &mut Context) -> netslice::Result<String> {
        cx.offloaded_flows().unwrap().take_back_if(|_, _| true);
        Ok(String::new())
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let action = self.action.unwrap_or(Action::Forward(Forward::by(cx.opposite())));
        for flow in batch.iter().filter_map(Flow::of) {
            self.moves += u64::from(cx.offload(flow, action));
        }
        cx.send_all(cx.opposite(), batch);
    }

    fn offloaded(&mut self, report: &Report, _: &mut Context) {
        self.reported += report.packets;
    }
}

/// Sends `count` numbered packets through a [`Mover`], which may have a thread of its own.
fn move_flows(backend: &str, count: u64, rate: &str, has_thread: bool) -> Test {
    let line = Line::new()?;
    // XDP can send out of a veth only if its peer has NAPI, which the sink's program gives it.
    let sink = start(&line.b, &format!("sink {},ring=16384", port(backend, "eth0")))?;
    let ports = specs(&[&port(backend, "left"), &port(backend, "right")]);
    let graph = netslice::Graph::new()
        .port("left", ports[0].clone())
        .port("right", ports[1].clone())
        .stage("mover", |_| Mover::default())
        .link("left <-> mover <-> right");
    let running = line.middle.run(|| graph.start(&options(1)).map_err(io::Error::other))?;
    if has_thread {
        running.remap("mover", Mapping::new().replicas(3))?;
    }
    let load = format!("gen packet:eth0 --count {count} --rate {rate} --flows 50");
    let generator = start(&line.a, &load)?;
    let mut taken_back_at = 0;
    while let Some(Summary { account, .. }) = running.sample()
        && account.received + account.missed < count
    {
        if account.offloaded.forwarded > taken_back_at + 2000 {
            running.command(&["back"])?;
            taken_back_at = account.offloaded.forwarded;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    generator.wait()?.success()?;
    let finished = running.stop()?;
    let account = &finished.summary.account;
    let movers = || finished.replicas::<Mover>("mover");
    assert!(account.balanced() && account.received + account.missed == count, "{account}");
    assert_eq!(movers().map(|it| it.reported).sum::<u64>(), account.offloaded.forwarded);
    let moves: u64 = movers().map(|it| it.moves).sum();
    assert!(moves > 200 && account.offloaded.forwarded > count / 20, "{moves} moves, {account}");

    let report = sink.stop()?.json()?;
    let arrived = report["received"].as_u64().unwrap() + report["missed"].as_u64().unwrap();
    assert_eq!(arrived, account.sent, "{report}");
    assert_eq!((&report["reordered"], &report["duplicates"]), (&0.into(), &0.into()), "{report}");
    Ok(())
}

#[test]
fn a_million_packets_stay_in_order_and_are_counted_while_their_flows_move() -> Test {
    needs_root!();
    move_flows("packet:{}", 1_000_000, "100kpps", false)?;
    move_flows("xdp:{}", 1_000_000, "100kpps", false)
}

#[test]
fn flows_stay_in_order_when_their_stage_is_on_other_threads() -> Test {
    needs_root!();
    move_flows("packet:{}", 100_000, "40kpps", true)
}

#[test]
fn a_flow_is_dropped_or_left_to_the_host_by_the_kernel() -> Test {
    needs_root!("ip");
    for backend in ["packet:{}", "xdp:{}"] {
        for action in [Action::Drop("unwanted"), Action::Host] {
            let line = Line::new()?.address_subnets()?;
            let mover = move |_| Mover { action: Some(action), ..Mover::default() };
            let running = run_stage(&line.middle, backend, 1, mover)?;
            let socket = line.a.run(|| UdpSocket::bind((Line::B[0], 0)))?;
            let offloaded = || running.sample().unwrap().account.offloaded;
            wait_until("the kernel to have the flow", || {
                socket.send_to(b"x", (Line::FAR[0], 9)).unwrap();
                offloaded().total() >= 10
            })?;
            let account = running.stop()?.summary.account;
            // The host does not forward, and counts what it was given to.
            assert_eq!(snmp(&line.middle, "Ip", "InAddrErrors")?, account.offloaded.to_host);
            assert_eq!(account.total_dropped(), account.offloaded.dropped);
            assert_eq!(account.offloaded.to_host > 0, action == Action::Host, "{backend}");
        }
    }
    Ok(())
}

/// A router or a NAT with one UDP flow through it.
struct Rig {
    site: Site,
    line: Line,
    tool: Process,
    sockets: [UdpSocket; 2],
}

impl Rig {
    fn new(command: &str, rules: Option<&str>) -> io::Result<Self> {
        let site = Site::new();
        let line = Line::new()?.address_subnets()?;
        rules.map_or(Ok(()), |rules| load(&site, &line.middle, "", rules))?;
        let tool = site.start_in(&line.middle, command)?;
        let sockets = transfer::udp_pair([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])])?;
        Ok(Rig { site, line, tool, sockets })
    }

    fn offloaded(&self) -> netslice::Offloaded {
        self.site.stats(&self.tool).unwrap().account.offloaded
    }

    /// How many of the packets of `count` round trips the kernel forwards.
    fn exchange(&self, count: u64) -> u64 {
        let before = self.offloaded().forwarded;
        for number in 0..count {
            transfer::round_trip(&self.sockets, number).unwrap();
            // The flow moves only once the stage has finished with its last packet.
            std::thread::sleep(Duration::from_micros(200));
        }
        self.offloaded().forwarded - before
    }

    fn await_offload(&self) -> io::Result<()> {
        wait_until("the kernel to have both directions", || self.exchange(10) == 20)
    }

    fn await_flows(&self, count: u64) -> io::Result<()> {
        wait_until("flows to be taken back", || self.offloaded().flows == count)
    }
}

const TOOLS: [&str; 2] = ["router left right", "nat --inside left --outside right"];

#[test]
fn a_change_takes_back_the_flows_that_it_touches_and_no_others() -> Test {
    needs_root!("ip", "nft");
    for tool in TOOLS {
        let rig = Rig::new(tool, None)?;
        let middle = &rig.line.middle;
        rig.await_offload()?;
        middle.output("ip neighbour add 198.19.0.9 lladdr 02:00:00:00:09:09 dev right")?;
        middle.output("ip route add 198.19.9.0/24 via 198.19.0.9")?;
        let route = || rig.site.run("ctl route 198.19.9.1").unwrap().stdout;
        wait_until("the route", || route().contains("198.19.0.9"))?;
        assert_eq!(rig.exchange(10), 20, "{tool}");

        let changes = [
            ("ip route add blackhole 198.19.0.2", "ip route delete blackhole 198.19.0.2", 0),
            (
                "ip neighbour replace 198.19.0.2 lladdr 02:00:00:00:09:02 dev right",
                "ip neighbour delete 198.19.0.2 dev right",
                1,
            ),
            ("ip rule add to 198.19.0.2 prohibit", "ip rule delete to 198.19.0.2 prohibit", 0),
            ("ip link set right mtu 1400", "ip link set right mtu 1500", 0u64),
        ];
        for (change, undoing, flows_left) in changes {
            rig.await_offload()?;
            middle.output(change)?;
            let changed = std::time::Instant::now();
            rig.await_flows(flows_left)?;
            assert!(changed.elapsed() < netslice::flow_offload::IDLE_TIMEOUT, "{change}");
            middle.output(undoing)?;
            middle.output("ip route add 198.19.8.0/24 via 198.19.0.9")?;
            let route = || rig.site.run("ctl route 198.19.8.1").unwrap().stdout;
            wait_until("the undoing", || route().contains("198.19.0.9"))?;
            middle.output("ip route delete 198.19.8.0/24")?;
            wait_until("the route to go", || !route().contains("198.19.0.9"))?;
        }

        // Once the tool shows a rule, no packet gets around it.
        rig.await_offload()?;
        load(&rig.site, middle, "", "counter drop")?;
        wait_until("the rule", || rig.site.run("ctl rules").unwrap().stdout.contains("packets"))?;
        let before = rig.offloaded().forwarded;
        rig.sockets[0].send(b"x")?;
        rig.site
            .await_stats(&rig.tool, "the drop", |it| it.account.dropped.contains_key("firewall"))?;
        assert_eq!(rig.offloaded().forwarded, before);
        stop(rig.tool)?;
    }
    Ok(())
}

#[test]
fn flows_stay_with_the_stage_when_it_is_told_or_has_to_see_them() -> Test {
    needs_root!("ip", "nft");
    let cases = [
        ("--offload off", None),
        ("", Some("limit rate 1000000/second accept")),
        ("", Some("udp sport != 9 log level debug\naccept")),
        ("", Some("meta length < 1000 accept")),
        ("", Some("meta l4proto udp @th,104,8 1 drop\naccept")),
        ("", Some("ct mark 1 drop\naccept")),
        ("", Some("ct mark set 1 accept")),
    ];
    for (flag, rules) in cases {
        let rig = Rig::new(&format!("router left right {flag}"), rules)?;
        assert_eq!(rig.exchange(50), 0, "{flag} {rules:?}");
    }
    // Rules that do not match the flow do not keep it.
    let rules =
        "tcp dport 22 limit rate 1/second log\nmeta length > 1000 udp dport 1 drop\ncounter accept";
    let rig = Rig::new("router left right", Some(rules))?;
    rig.await_offload()?;
    let sent = rig.site.stats(&rig.tool)?.account.sent;
    assert_has(&rig.site.run("ctl rules")?.stdout, &format!("packets {sent} bytes {}", 36 * sent));
    Ok(())
}

#[test]
fn a_trace_takes_back_the_flows_that_it_may_match() -> Test {
    needs_root!("ip");
    let rig = Rig::new(TOOLS[1], None)?;
    let trace = |filter: &str| {
        let command = std::process::Command::new(NETSLICE);
        rig.site.spawn(command, &format!("ctl trace --count 1000 {filter}"))?.ready()
    };
    for (filter, flows_left) in [("tcp", 2), ("src host 198.19.0.1", 1), ("udp and greater 10", 0)]
    {
        rig.await_offload()?;
        let tracing = trace(filter)?;
        rig.await_flows(flows_left)?;
        assert_eq!(rig.exchange(40), 40 * flows_left, "{filter}");
        assert_eq!(tracing.stop()?.stdout.contains("UDP"), flows_left < 2, "{filter}");
    }
    Ok(())
}

#[test]
fn a_dead_tool_forwards_nothing_and_a_frozen_one_not_for_long() -> Test {
    needs_root!("ip");
    for signal in [Signal::KILL, Signal::STOP] {
        let mut rig = Rig::new(TOOLS[1], None)?;
        rig.await_offload()?;
        rig.tool.signal(signal)?;
        let [near, far] = &rig.sockets;
        far.set_read_timeout(Some(Duration::from_millis(300)))?;
        wait_until("the flow to stop", || near.send(b"x").is_ok() && far.recv(&mut [0]).is_err())?;
        rig.tool.signal(Signal::KILL)?;
    }
    Ok(())
}

#[test]
fn tcp_crosses_a_stateful_firewall_in_the_kernel_and_closes_in_the_stage() -> Test {
    needs_root!("ip", "nft");
    let rules = "ct state established accept\nct state invalid counter drop\niifname left accept";
    for (tool, family) in [(TOOLS[0], 0), (TOOLS[0], 1), (TOOLS[1], 0), (TOOLS[1], 1)] {
        let rig = Rig::new(tool, Some(rules))?;
        let (near, far) = transfer::connect(&rig.line.a, &rig.line.b, Line::FAR[family])?;
        wait_until("the kernel to have most packets", || {
            transfer::tcp(&near, &far, 20 << 20).and(transfer::tcp(&far, &near, 20 << 20)).unwrap();
            let account = rig.site.stats(&rig.tool).unwrap().account;
            account.offloaded.forwarded > account.sent / 2
        })?;
        // The stage has to know the windows when a new rule set gives it the connection back.
        load(&rig.site, &rig.line.middle, "", &format!("limit rate 1/hour counter\n{rules}"))?;
        rig.await_flows(0)?;
        transfer::tcp(&near, &far, 5 << 20)?;
        drop((near, far));
        wait_until("the connection to close", || {
            let sockets = |host: &netslice_lab::Namespace| host.output("ss -Ht").unwrap();
            sockets(&rig.line.a).is_empty() && sockets(&rig.line.b).is_empty()
        })?;
        let dropped = stop(rig.tool)?.account.dropped;
        assert!(!dropped.contains_key("firewall"), "{tool} {family}: {dropped:?}");
    }
    Ok(())
}
