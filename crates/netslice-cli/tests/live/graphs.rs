//! Graphs on real devices, and their files. The engine's own tests are in the `netslice` crate.

use crate::captures::Folder;
use crate::support::*;
use netslice::graph::{Graph, Mapping, Registry, Spread};
use netslice::{Batch, Context, Stage};
use netslice_apps::sink::{Report, Sink};
use netslice_lab::{Line, transfer, wait_until};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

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
