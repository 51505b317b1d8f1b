//! Graphs and their mappings. Most have more threads than the machine has CPUs.

use crate::captures::Folder;
use crate::support::*;
use netslice::graph::{Graph, Mapping, Registry, Spread};
use netslice::wire::{Builder, FlowKey};
use netslice::{Batch, Buckets, Context, FlowTable, Frame, Needs, PortSpec, Replication, Stage};
use netslice_apps::generator::{Generator, Traffic};
use netslice_apps::sink::{Report, Sink};
use netslice_lab::{Line, transfer, wait_until};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

fn numbered(number: u32, flow: u32) -> Vec<u8> {
    let [_, _, high, low] = flow.to_be_bytes();
    let mut frame = Builder::udp(([198, 18, high, low], 1).into(), ([198, 19, 0, 1], 2).into())
        .min_len(60)
        .build();
    frame[56..].copy_from_slice(&number.to_be_bytes());
    frame
}

fn number(frame: &[u8]) -> u32 {
    u32::from_be_bytes(frame[56..60].try_into().unwrap())
}

/// Packet *n* is of flow *n* modulo `flows`. None is sent until `allowed` is above its number.
fn source(count: u32, flows: u32, allowed: Arc<AtomicU64>) -> PortSpec {
    PortSpec::source("numbers", move |feed| {
        let mut frames: Vec<_> = (0..flows).map(|flow| numbered(0, flow)).collect();
        (0..count).try_for_each(|number| {
            while allowed.load(Relaxed) <= number.into() && !feed.has_ended() {
                std::thread::yield_now();
            }
            let frame = &mut frames[(number % flows) as usize];
            frame[56..].copy_from_slice(&number.to_be_bytes());
            feed.send(frame)
        })
    })
}

fn all_of(count: u32, flows: u32) -> PortSpec {
    source(count, flows, Arc::new(u64::MAX.into()))
}

/// Drops the multiples of 3, doubles the multiples of 5, and sends the multiples of 7 to output 1.
struct Juggler;

impl Stage for Juggler {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            let (number, output) = (number(&frame), usize::from(number(&frame).is_multiple_of(7)));
            if number.is_multiple_of(3) {
                cx.discard(frame, "third");
                continue;
            }
            if number.is_multiple_of(5) {
                let copy = cx.duplicate(&frame).unwrap();
                cx.send(output, copy);
            }
            cx.send(output, frame);
        }
    }
}

#[derive(Default)]
struct Recorder(Vec<u32>);

impl Stage for Recorder {
    fn needs(&self) -> Needs {
        Needs::new().replication(Replication::Never)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.0.extend(batch.iter().map(|frame| number(frame)));
        cx.consume_all(batch);
    }
}

#[test]
fn every_mapping_gives_the_same_frames_in_the_order_that_it_promises() -> Test {
    const COUNT: u32 = 100_000;
    let expected = |sevens: bool| -> Vec<u32> {
        let kept = (0..COUNT).filter(|n| n % 3 != 0 && (n % 7 == 0) == sevens);
        kept.flat_map(|n| vec![n; 1 + usize::from(n % 5 == 0)]).collect()
    };
    let five = || Mapping::new().replicas(5);
    for (mapping, slices, flows_in_order, all_in_order) in [
        (Mapping::new(), 1, true, true),
        (Mapping::new().replicas(1), 1, true, true),
        (five().spread(Spread::Ordered), 1, true, true),
        (Mapping::new().spread(Spread::Ordered), 3, true, true),
        (five().cpus(netslice::slice::CpuSet::allowed()?).spread(Spread::Ordered), 1, true, true),
        (five(), 2, true, false),
        (five().spread(Spread::Unordered), 1, false, false),
    ] {
        let graph = Graph::new()
            .port("in", all_of(COUNT, 64))
            .stage("juggler", |_| Juggler)
            .stage("most", |_| Recorder::default())
            .stage("sevens", |_| Recorder::default())
            .link("in -> juggler -> most")
            .link("juggler -> sevens")
            .map("juggler", mapping.clone())
            .map("sevens", Mapping::new().replicas(1));
        let finished = graph.start(&options(slices))?.wait()?;
        let account = &finished.summary.account;
        assert!(
            account.balanced() && account.held == 0 && account.dropped.len() == 1,
            "{mapping}: {account}"
        );
        assert!(
            finished.summary.stages[0].replicas.iter().all(|replica| replica.received > 0),
            "{mapping}"
        );
        for (name, mut expected) in [("most", expected(false)), ("sevens", expected(true))] {
            let mut seen = finished.replicas::<Recorder>(name).next().unwrap().0.clone();
            for numbers in [&mut seen, &mut expected].into_iter().filter(|_| !all_in_order) {
                numbers
                    .sort_by_key(|&number| (number % 64, if flows_in_order { 0 } else { number }));
            }
            assert!(seen == expected, "{mapping}: {name}");
        }
    }
    Ok(())
}

/// Counts each flow's packets, and checks that each is the next of its flow.
struct Meter(FlowTable<FlowKey, u32>, u32);

impl Meter {
    fn new(flows: u32) -> Self {
        Meter(FlowTable::new(flows as usize, Duration::MAX), flows)
    }
}

impl Stage for Meter {
    fn needs(&self) -> Needs {
        Needs::new().replication(Replication::ByFlow(Frame::flow_hash))
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.0)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.iter_mut() {
            let flow = frame.packet().unwrap().flow();
            let count = self.0.get_or_insert(frame.bucket(), flow, cx.now(), || 0).unwrap();
            assert_eq!(number(frame) / self.1, *count);
            *count += 1;
        }
        cx.send_all(0, batch);
    }
}

#[test]
fn ten_million_packets_of_25_000_flows_are_counted_exactly_and_in_order_across_100_remaps() -> Test
{
    let allowed = Arc::new(AtomicU64::new(0));
    let graph = Graph::new()
        .port("in", source(10_000_000, 25_000, Arc::clone(&allowed)))
        .port("out", "null:".parse()?)
        .stage("first", |_| Meter::new(25_000))
        .stage("second", |_| Meter::new(25_000))
        .link("in -> first -> second -> out");
    let mut options = options(2);
    options.duration = Some(Duration::from_secs(600));
    let running = graph.start(&options)?;
    let cpus = netslice::slice::CpuSet::allowed()?;
    let mut moved = 0;
    for remap in 0..100u64 {
        // Each remap comes in the middle of 99,000 packets.
        allowed.store((remap + 1) * 99_000, Relaxed);
        wait_until("traffic", || {
            running.sample().is_some_and(|all| all.account.received > remap * 99_000)
        })?;
        let mapping = match remap % 7 {
            0 => Mapping::new(),
            1 => {
                Mapping::new().cpus(cpus.iter().skip(remap as usize % cpus.len()).take(1).collect())
            }
            _ => Mapping::new().replicas(1 + remap as usize * 3 % 5),
        };
        moved +=
            running.remap(["first", "second", "first"][remap as usize % 3], mapping)?.moved_buckets;
    }
    allowed.store(u64::MAX, Relaxed);
    let finished = running.wait()?;
    let account = &finished.summary.account;
    assert_eq!(finished.failure, None);
    assert!(
        account.balanced() && account.sent == 10_000_000 && moved > 20_000,
        "{account}; {moved}"
    );
    for stage in ["first", "second"] {
        let counts: Vec<_> = finished
            .replicas::<Meter>(stage)
            .flat_map(|meter| meter.0.iter())
            .map(|(_, &count)| count)
            .collect();
        assert!(counts == [400; 25_000]);
    }
    Ok(())
}

fn by_ports(frame: &mut Frame) -> u32 {
    frame.packet().map_or(0, |packet| packet.flow().symmetric_hash())
}

/// A [`Meter`] with a flow key of its own.
struct PortMeter(Meter);

impl Stage for PortMeter {
    fn needs(&self) -> Needs {
        Needs::new().replication(Replication::ByFlow(by_ports))
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        self.0.flows()
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.0.process(batch, cx);
    }
}

#[test]
fn state_follows_its_flows_across_a_remap_whatever_the_flow_key() -> Test {
    let allowed = Arc::new(AtomicU64::new(3000));
    let graph = Graph::new()
        .port("in", source(6000, 3000, Arc::clone(&allowed)))
        .port("out", "null:".parse()?)
        .stage("meter", |_| PortMeter(Meter::new(3000)))
        .link("in -> meter -> out");
    let running = graph.start(&options(1))?;
    wait_until("traffic", || running.sample().is_some_and(|all| all.account.sent >= 2000))?;
    running.remap("meter", Mapping::new().replicas(3))?;
    allowed.store(u64::MAX, Relaxed);
    let finished = running.wait()?;
    assert_eq!((finished.failure, finished.summary.account.sent), (None, 6000));
    Ok(())
}

#[test]
fn remapping_between_spreads_keeps_the_whole_order() -> Test {
    let allowed = Arc::new(AtomicU64::new(0));
    let graph = Graph::new()
        .port("in", source(600_000, 64, Arc::clone(&allowed)))
        .stage("wire", |_| netslice_apps::bridge::Bridge::new())
        .stage("all", |_| Recorder::default())
        .link("in -> wire -> all");
    let running = graph.start(&options(1))?;
    for remap in 1..30 {
        allowed.store(remap * 20_000, Relaxed);
        running.remap(
            "wire",
            Mapping::new().replicas(1 + remap as usize % 4).spread(Spread::Ordered),
        )?;
        running.remap(
            "all",
            if remap % 3 == 0 { Mapping::new() } else { Mapping::new().replicas(1) },
        )?;
    }
    let refusal = running.remap("all", Mapping::new().replicas(2)).unwrap_err();
    assert_has(&refusal.to_string(), "cannot be replicated");
    allowed.store(u64::MAX, Relaxed);
    assert!(
        running
            .wait()?
            .replicas::<Recorder>("all")
            .next()
            .unwrap()
            .0
            .iter()
            .copied()
            .eq(0..600_000)
    );
    Ok(())
}

#[test]
fn a_single_queue_is_spread_and_remapped_under_tcp() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let line = Line::new()?.address_hosts()?;
        let running =
            run_stage(&line.middle, backend, 1, |_| netslice_apps::bridge::Bridge::new())?;
        let (client, server) = transfer::connect(&line.a, &line.b, Line::B[0])?;
        std::thread::scope(|scope| -> Test {
            let transfer = scope.spawn(|| transfer::tcp(&client, &server, 32 << 20));
            for remap in (0..).take_while(|&remap| remap < 6 || !transfer.is_finished()) {
                let spread = [Spread::Flow, Spread::Ordered][remap % 2];
                running.remap("bridge", Mapping::new().replicas(1 + remap % 3).spread(spread))?;
                std::thread::sleep(Duration::from_millis(5));
            }
            Ok(transfer.join().unwrap().map(drop)?)
        })?;
        let account = running.stop()?.summary.account;
        // TCP probes until a queue overflows, wherever the stage runs.
        assert!(account.balanced() && account.held == 0, "{account}");
        assert!(
            account.dropped.keys().all(|reason| [
                "edge_full",
                "tx_full",
                "no_buffer",
                "tx_refused"
            ]
            .contains(&&**reason)),
            "{account}"
        );
    }
    Ok(())
}

#[test]
fn a_wire_loses_nothing_to_remaps() -> Test {
    needs_root!();
    let line = Line::new()?;
    let sink = |_| Sink::new("9".parse().unwrap(), 1000);
    let graph = Graph::new()
        .port("in", "packet:left,ring=32768".parse()?)
        .stage("wire", |_| netslice_apps::bridge::Bridge::new())
        .stage("sink", sink)
        .link("in -> wire -> sink");
    let running = line.middle.run(|| graph.start(&options(1)).map_err(std::io::Error::other))?;
    let mut sender = start(&line.a, "gen eth0 --src 198.18.0.0/24 --rate 2kpps --count 4000")?;
    for remap in (0..).take_while(|_| !sender.has_ended()) {
        running.remap("wire", Mapping::new().replicas(1 + remap % 4))?;
    }
    let finished = running.stop()?;
    let report = Report::of(finished.replicas::<Sink>("sink"));
    assert_eq!((report.test_packets, report.faults), (4000, Default::default()));
    Ok(())
}

/// Takes no frame until it is let.
struct Stuck(Arc<AtomicU64>);

impl Stage for Stuck {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        wait_until("the test", || self.0.load(Relaxed) > 0).unwrap();
        cx.consume_all(batch);
    }
}

#[test]
fn a_full_edge_drops_and_counts_what_a_wire_sends() -> Test {
    needs_root!();
    for spread in [Spread::Flow, Spread::Ordered] {
        let line = Line::new()?;
        let go = Arc::new(AtomicU64::new(0));
        let gate = Arc::clone(&go);
        let graph = Graph::new()
            .port("in", "packet:left,ring=16384".parse()?)
            .stage("stuck", move |_| Stuck(Arc::clone(&gate)))
            .link("in -> stuck")
            .map(
                "stuck",
                Mapping::new()
                    .cpus(netslice::slice::CpuSet::allowed()?.iter().take(1).collect())
                    .replicas(2)
                    .spread(spread),
            );
        let running =
            line.middle.run(|| graph.start(&options(1)).map_err(std::io::Error::other))?;
        run(&line.a, "gen eth0 --count 10000 --rate 20kpps")?;
        go.store(1, Relaxed);
        let account = running.stop()?.summary.account;
        assert!(
            account.balanced() && account.received == 10_000 && account.dropped["edge_full"] > 0,
            "{account}"
        );
    }
    Ok(())
}

#[test]
fn a_generator_in_a_graph_waits_for_its_edges_and_obeys_count() -> Test {
    let mut traffic = Traffic::default();
    traffic.flows = Some(10);
    let generator = Generator::new(traffic)?;
    let graph = Graph::new()
        .stage("gen", move |_| generator.clone())
        .port("out", "null:".parse()?)
        .stage("wire", |_| netslice_apps::bridge::Bridge::new())
        .link("gen -> wire -> out")
        .map("wire", Mapping::new().replicas(3));
    let mut options = options(2);
    options.count = Some(300_001);
    let account = graph.start(&options)?.wait()?.summary.account;
    assert!(
        account.balanced() && account.sent == 300_001 && account.created == 300_001,
        "{account}"
    );
    Ok(())
}

#[test]
fn a_panic_on_a_worker_names_its_stage_and_the_account_still_closes() -> Test {
    let graph = Graph::new()
        .port("in", all_of(1_000_000, 7))
        .port("out", "null:".parse()?)
        .stage("fussy", |_| Meter::new(8))
        .link("in -> fussy -> out")
        .map("fussy", Mapping::new().replicas(4));
    let finished = graph.start(&options(1))?.wait()?;
    assert_has(&finished.failure.unwrap().to_string(), "the stage fussy: it panicked on ");
    assert!(finished.summary.account.balanced() && finished.summary.account.held == 0);
    Ok(())
}

#[test]
fn frames_that_go_in_circles_do_not_keep_a_run_from_ending() -> Test {
    let graph = Graph::new()
        .port("in", all_of(2000, 1))
        .stage("wire", |_| netslice_apps::bridge::Bridge::new());
    let account = graph.link("in -> wire -> wire").start(&options(1))?.wait()?.summary.account;
    assert!(account.balanced() && account.dropped["stopping"] == 2000, "{account}");
    Ok(())
}

#[test]
fn a_source_of_ones_own_is_registered_beside_the_built_in_types() -> Test {
    let registry: Registry = netslice_apps::registry().source("zeros", |settings| {
        let count: usize = settings.require("count")?;
        Ok(move |feed: &mut netslice::port::Feed| {
            (0..count).try_for_each(|n| feed.send(&vec![0; 60 + n % 9000]))
        })
    });
    let text =
        "links = ['z -> c']\nstages.z = { type = 'zeros', count = 9000 }\nstages.c.type = 'count'";
    let counters =
        registry.parse("g".as_ref(), text)?.start(&options(2))?.wait()?.summary.account.counters;
    assert_eq!((counters["packets"], counters["bytes"]), (9000, (60..9060).sum()));
    Ok(())
}

const MIRROR: &str = include_str!("../../../../examples/mirror.toml");

#[test]
fn the_example_file_runs_between_real_hosts() -> Test {
    needs_root!("tcpdump");
    let line = Line::new()?.address_hosts()?;
    let folder = Folder::new();
    let text = MIRROR
        .replace("eth0", "left")
        .replace("eth1", "right")
        .replace("dns.pcapng", &folder.file("dns.pcapng"));
    let graph = start(
        &line.middle,
        &format!("run {} --mapping dns:replicas=2", folder.put("g.toml", text.as_bytes())),
    )?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::B[1])?;
    transfer::tcp(&client, &server, 8 << 20)?;
    run(&line.a, "gen eth0 --dst-port 53 --rate 40kpps --count 8000")?;
    let summary = stop(graph)?;
    let limit = &summary.stages[1].replicas[0];
    assert!(limit.sent > 100 && limit.dropped["over_rate"] > 0, "{limit:?}");
    let recorded =
        line.a.output(&format!("tcpdump -nr {} udp port 53", folder.file("dns.pcapng")))?;
    assert_eq!(recorded.lines().count() as u64, limit.sent);
    Ok(())
}

#[test]
fn a_graph_reads_the_same_however_it_was_saved() -> Test {
    let folder = Folder::new();
    let draw = |text: &str| {
        run_plain(&format!("run --dot {}", folder.put("g.toml", text.as_bytes())))
            .unwrap()
            .success()
            .unwrap()
            .stdout
    };
    let drawing = draw(MIRROR);
    assert_has(&drawing, "stage0 -> port1 [taillabel=1];");
    assert_eq!(drawing.matches("->").count(), 7);
    for variant in [
        format!("\u{feff}{}", MIRROR.replace('\n', " \t\r\n")),
        MIRROR.trim_end().replace(" = ", "\t=\t").replace(" -> ", "->"),
        MIRROR
            .replace("type = \"rate_limit\"", "Type = 'Rate-Limit' # so")
            .replace("10kpps", "10 KPPS")
            .replace("dns.1", "DNS.1"),
    ] {
        assert_eq!(draw(&variant), drawing);
    }
    Ok(())
}

#[test]
fn a_mistake_in_a_graph_is_shown_in_its_line() -> Test {
    let folder = Folder::new();
    let base = MIRROR.replace("\"eth0", "\"null:").replace("\"eth1", "\"null:");
    let check = |text: &str| {
        run_plain(&format!("run --check {}", folder.put("g.toml", text.as_bytes()))).unwrap()
    };
    assert_has(&check(&base).success()?.stdout, "dns: fused into each slice");
    for (right, wrong, complaint) in [
        ("10kpps", "10k", "packets or bits"),
        ("udp port 53\"", "udp prot 53\"", "man pcap-filter"),
        ("type = \"tee\"", "type = \"tea\"", "there is no type `tea`; choose from"),
        (
            "rate = \"10kpps\"",
            "rate = '1pps'\nbust = '1s'",
            "unknown key `bust`; it takes type, burst, rate",
        ),
        ("right -> left", "right -> lift", "no such port or stage"),
        ("right -> left", "left -> right", "two links leave it"),
        ("right -> left", "right => left", "that is no link"),
        ("left = \"null:", "left = \"nul:", "unknown kind of port"),
        ("[ports]", "[ports", "g.toml:11"),
        ("[ports]", "version = 2\n[ports]", "reads version 1"),
    ] {
        let message = refusal(check(&base.replace(right, wrong)));
        assert_has(&message, complaint);
        assert!(
            wrong.lines().any(|line| message.lines().skip(1).any(|shown| shown.contains(line))),
            "{message}"
        );
    }
    for (right, wrong, complaint) in [
        ("dns.1 ->", "dns.2 ->", "give it 1 to 2"),
        ("copy.1 ->", "copy.2 ->", "`copy.1`: no link leaves it"),
        ("\"copy.1 -> record\",", "", "`record`: no link names it"),
        ("rate = \"10kpps\"", "rate = '1pps'\nreplicas = 2", "cannot be replicated"),
        ("type = \"tee\"", "type = 'tee'\ncpus = 1000", "may not use CPU 1000"),
    ] {
        assert_has(&refusal(check(&base.replace(right, wrong))), complaint);
    }
    Ok(())
}
