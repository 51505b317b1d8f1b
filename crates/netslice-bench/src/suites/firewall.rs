//! The router with the [access list](crate::acl) in nftables.

use super::forwarding::arrival_rate;
use super::load_on_one_core as load;
use crate::peers::dpdk::{self, TEST_ACL, TESTPMD};
use crate::peers::{IP, NFT};
use crate::programs::{on_pinned_thread, start};
use crate::scratch::{self, CaptureWriter};
use crate::{Rig, Row, acl};
use netslice::wire::{Builder, Mac};
use netslice_apps::firewall::Classifier;
use netslice_lab::{Line, Process, transfer, wait_until};
use std::hint::black_box;
use std::io;
use std::process::Command;
use std::time::{Duration, Instant};

const ROUTER_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);
/// How often each classifier goes through the flows.
const PASSES: usize = 10_000;

fn frames() -> Vec<Vec<u8>> {
    let frame = |[from, to]: acl::Flow| {
        Builder::udp(from.into(), to.into()).macs(Mac([2; 6]), ROUTER_MAC).min_len(60).build()
    };
    acl::flows().map(frame).collect()
}

/// The Mpps that arrive behind a host with 1,000 rules. Without a `router`, its kernel forwards.
fn on_veth(rig: &Rig, router: Option<&str>) -> io::Result<f64> {
    let capture = scratch::cached(rig, "acl.pcap", |path| {
        let mut writer = CaptureWriter::create(path)?;
        frames().iter().try_for_each(|frame| writer.write(0, frame))?;
        writer.finish()
    })?;
    let line = Line::new()?.address_subnets()?;
    line.middle.output(&format!("ip link set left address {ROUTER_MAC}"))?;
    // The far host counts the frames, and then finds that they are not for it.
    line.middle.output("ip neighbour add 198.19.0.3 lladdr 02:00:00:00:00:03 dev right")?;
    line.middle.output("ip route add 198.19.0.0/16 via 198.19.0.3")?;
    acl::load(&line.middle, &acl::ruleset(1000, 0))?;
    line.middle.sysctl("ipv4/ip_forward", "1")?;
    let start_router =
        |ports| start(Some(&line.middle), &format!("router {ports} {}", rig.on_cpu()));
    let _router = router.map(start_router).transpose()?;
    let flood = format!(
        "replay {} xdp:eth0 --loop 0 --speed max {}",
        capture.display(),
        rig.on_hosts_cpu()
    );
    let _sender = start(Some(&line.a), &flood)?;
    arrival_rate(rig, &line.b, "eth0")
}

/// Millions of packets a second that the rules alone accept.
fn classify(rig: &Rig, rules: usize) -> io::Result<f64> {
    let classifier = Classifier::new(acl::mirror(&acl::ruleset(rules, 0))?.ruleset());
    let frames = frames();
    on_pinned_thread(rig.cpu, || {
        let started = Instant::now();
        let pass = |_| frames.iter().filter(|frame| classifier.accepts(black_box(frame))).count();
        let accepted: usize = (0..PASSES).map(pass).sum();
        if accepted != PASSES * frames.len() {
            return Err(io::Error::other("a verdict was wrong"));
        }
        Ok(accepted as f64 / started.elapsed().as_secs_f64() / 1e6)
    })
}

fn dpdk_classify(rig: &Rig, rules: usize) -> io::Result<f64> {
    let trace = |[from, to]: acl::Flow| {
        format!(
            "{}\t{}\t{}\t{}\t17",
            from.ip().to_bits(),
            to.ip().to_bits(),
            from.port(),
            to.port()
        )
    };
    let rule_file =
        scratch::write_lines(rig, "acl", acl::rules(rules).iter().map(acl::Rule::for_classbench))?;
    let trace_file = scratch::write_lines(rig, "trace", acl::flows().map(trace))?;
    let mut command = Command::new("dpdk-test-acl");
    dpdk::prepare(rig, &mut command);
    command.args([dpdk::LOG_CLOCK, "-m", "2048", "-l", &rig.cpu.to_string(), "--"]);
    command.arg(format!("--rulesf={}", rule_file.display()));
    command.arg(format!("--tracef={}", trace_file.display()));
    command.args([&format!("--iter={PASSES}"), "--bldcat=1", "--runcat=1", "--verbose=0"]);
    let ended = Process::spawn(&mut command)?.wait()?.success()?;
    let log = ended.stderr + &ended.stdout;
    // The report has "N cycles (S sec), M cycles/pkt".
    Ok(1e3 / dpdk::nanoseconds(&ended.stdout, " sec), ", &log)?)
}

/// The seconds from the start of `nft`, or from its end, until a packet passes that only the change
/// lets pass. `change` is given a list of 10,000 rules, and the rule that it is to add.
fn time_to_apply(from_start: bool, change: fn(&str, &str) -> String) -> io::Result<f64> {
    let line = Line::new()?.address_subnets()?;
    let ruleset = acl::ruleset(10_000, 0);
    acl::load(&line.middle, &ruleset)?;
    let _router = start(Some(&line.middle), &format!("router left right {}", Rig::TIME_LIMIT))?;
    let sockets = transfer::udp_pair([(&line.a, Line::B[0]), (&line.b, Line::FAR[0])])?;
    for socket in &sockets {
        socket.set_read_timeout(Some(Duration::from_millis(1)))?;
    }
    let passes = || sockets[0].send(&[0]).is_ok() && sockets[1].recv(&mut [0]).is_ok();
    if (0..100).any(|_| passes()) {
        return Err(io::Error::other("a packet has passed before the change"));
    }
    let text = change(&ruleset, "insert rule ip acl forward ip saddr 198.18.0.2 accept\n");
    let mut started = Instant::now();
    acl::load(&line.middle, &text)?;
    if !from_start {
        started = Instant::now();
    }
    wait_until("the change", passes)?;
    Ok(started.elapsed().as_secs_f64())
}

fn classifier_row(rules: usize) -> Row {
    Row::on_veth(format!("classifying alone, {rules} rules"), "Mpps")
        .with("netslice, from the frame", &[NFT], move |rig| classify(rig, rules))
        .with("dpdk-test-acl, from five fields", &[TEST_ACL], move |rig| dpdk_classify(rig, rules))
}

pub fn rows() -> Vec<Row> {
    let in_memory = |flags: &str, field| load(format!("firewall {flags}"), field);
    let replace_all = |ruleset: &str, rule: &str| format!("{ruleset}{rule}");
    vec![
        Row::on_veth("64 B through 1,000 rules, matching late", "Mpps")
            .with("netslice router", &[IP, NFT], |rig| on_veth(rig, Some("left right")))
            .with("the kernel, on the sender's CPU", &[IP, NFT], |rig| on_veth(rig, None))
            .ratio_at_least(10.0)
            .with("netslice router xdp: xdp:", &[IP, NFT], |rig| {
                on_veth(rig, Some("xdp:left xdp:right"))
            }),
        Row::on_veth("the same in memory, one core", "Mpps")
            .with("1,000 rules", &[NFT], in_memory("--rules 1000", "mpps"))
            .with("no rules", &[], in_memory("--rules 0", "mpps"))
            .ratio_at_least(0.5),
        Row::on_veth("larger rule sets in memory", "Mpps")
            .with("10,000 rules", &[NFT], in_memory("--rules 10000", "mpps"))
            .with(
                "1,000 and a million addresses",
                &[NFT],
                in_memory("--rules 1000 --blocked 1000000", "mpps"),
            )
            .with("1,000 rules", &[NFT], in_memory("--rules 1000", "mpps"))
            .each_at_least(&[0.6, 0.6]),
        Row::on_veth("a million established connections in memory", "Mpps")
            .with("netslice router", &[NFT], in_memory("--rules 100 --established", "mpps"))
            .with("testpmd mac, null devices", &[TESTPMD], dpdk::in_memory_rate)
            .ratio_at_least(0.3),
        Row::on_veth("resident memory for each of them", "bytes")
            .with("netslice router", &[NFT], in_memory("--rules 100", "bytes"))
            .at_most(128.0),
        classifier_row(1000),
        classifier_row(10_000),
        Row::on_veth("until a change to 10,000 rules is in force", "s")
            .with("one more rule, from the end of nft", &[IP, NFT], |_| {
                time_to_apply(false, |_, rule| rule.into())
            })
            .at_most(1.0)
            .with("all replaced, from the end of nft", &[IP, NFT], move |_| {
                time_to_apply(false, replace_all)
            })
            .at_most(1.0)
            .with("the same from its start", &[IP, NFT], move |_| time_to_apply(true, replace_all)),
    ]
}
