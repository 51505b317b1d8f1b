//! `ctl`, `top` and metrics.

use crate::site::*;
use crate::support::*;
use netslice_lab::{Line, Process, Signal, wait_until};
use std::io::{Read, Write};
use std::process::Command;

const GRAPH: &str = r#"
links = ["in -> odd -> slow -> out", "odd.1 -> never -> out"]
ports = { in = "null:,flows=4", out = "null:" }
stages.odd = { type = "filter", match = "udp[1] & 1 = 1" }
stages.slow = { type = "work", steps = 20000 }
stages.never = { type = "filter", match = "tcp" }
"#;

fn graph(site: &Site, flags: &str) -> std::io::Result<Process> {
    std::fs::write(site.path("g.toml"), GRAPH)?;
    site.start(&format!("bench-graph $g.toml {flags}"))
}

#[test]
fn top_names_the_bottleneck_and_its_command_replicates_it() -> Test {
    let site = Site::new();
    let tool = graph(&site, "")?;
    let screen = site.run("top -n 1 --interval 300ms")?.success()?.stdout;
    assert_has(&screen, "bottleneck: slow takes");
    assert_has(&screen, "dropped: filtered");
    let command = screen.lines().find_map(|line| line.strip_prefix("  netslice ")).unwrap();
    // Beside a worker, a slice keeps 15 buckets for every 16.
    let answer = site.run(command)?.success()?.stdout;
    let is_mixed = answer.contains("worker") && answer.contains("slice");
    assert_has(&answer, if is_mixed { "moved 496 buckets" } else { "moved 512 buckets" });
    site.run("ctl map slow --replicas 3 --spread ordered")?.success()?;
    site.await_stats(&tool, "work for all", |stats| {
        let replicas = &stats.stages[1].replicas;
        replicas.len() == 3
            && replicas.iter().all(|one| one.received > 0 && one.busy_seconds > 0.0)
            && replicas.iter().any(|one| one.queued > 0)
    })?;
    assert_has(&refusal(site.run("ctl map sloe")?), "choose from odd, slow, never");
    assert_has(&refusal(site.run("ctl map slow --replicas 0")?), "use 1 to 256");
    assert_has(&refusal(site.run("ctl flush")?), "no stage has such a command");
    site.run("ctl stop")?.success()?;
    summary(tool.wait()?)?;
    Ok(())
}

#[test]
fn ctl_moves_a_stage_to_the_cpu_that_it_is_told() -> Test {
    let site = Site::new();
    let tool = graph(&site, "")?;
    for cpu in netslice::slice::CpuSet::allowed()?.iter().take(2) {
        site.run(&format!("ctl map slow --cpus {cpu}"))?.success()?;
        let thread = format!("Name:\t{}\n", site.stats(&tool)?.stages[1].replicas[0].thread);
        let tasks = std::fs::read_dir(format!("/proc/{}/task", tool.id()))?.flatten();
        let mut statuses =
            tasks.filter_map(|task| std::fs::read_to_string(task.path().join("status")).ok());
        assert_has(
            &statuses.find(|status| status.starts_with(&thread)).unwrap(),
            &format!("Cpus_allowed_list:\t{cpu}\n"),
        );
    }
    Ok(())
}

#[test]
fn ctl_lists_tools_chooses_among_them_and_forgets_the_dead() -> Test {
    let site = Site::new();
    assert_has(&refusal(site.run("ctl stats")?), "no tool of this user's is running");
    let mut lonely = site.start("sink pipe:a")?;
    let _other = site.start("sink null:,flows=0 --name quiet")?;
    let names = || {
        site.run("ctl --json")
            .unwrap()
            .json()
            .unwrap()
            .as_array()
            .unwrap()
            .iter()
            .map(|one| one["name"].to_string())
            .collect::<String>()
    };
    assert!(names().contains(r#""sink""#) && names().contains(r#""quiet""#));
    assert_has(&refusal(site.run("ctl stats")?), "choose with -i from");
    let health = site.run("ctl -i sink health")?;
    assert_eq!(health.status.code(), Some(1));
    assert_eq!(health.stdout, "failed\n  pipe:a: it has no carrier\n");
    assert_has(&site.run("ctl -i quiet stats")?.success()?.stdout, "received 0 + created 0 =");
    lonely.signal(Signal::KILL)?;
    wait_until("the list to shrink", || names() == r#""quiet""#)?;
    site.run("ctl health")?.success()?;
    Ok(())
}

#[test]
fn a_trace_shows_each_packets_stages_and_fate() -> Test {
    let site = Site::new();
    let _tool = graph(&site, "--mapping slow:replicas=2,spread=ordered")?;
    for (port, expected) in [
        (1025, "in -> odd.0; odd.0 -> slow.0; slow.0 -> out; sent on out"),
        (1026, "in -> odd.0; odd.1 -> never.0; dropped by never: filtered"),
    ] {
        let stories =
            site.run(&format!("ctl trace --json -c 3 udp src port {port}"))?.success()?.stdout;
        assert_eq!(stories.lines().count(), 3);
        for story in
            stories.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap())
        {
            assert_has(story["packet"].as_str().unwrap(), &format!(":{port} > 198.19.0.1:9"));
            let steps = story["steps"]
                .as_array()
                .unwrap()
                .iter()
                .map(|step| step["event"].as_str().unwrap());
            assert_eq!(steps.collect::<Vec<_>>().join("; "), expected);
        }
    }
    assert_has(&site.run("ctl trace --duration 50ms tcp")?.success()?.stderr, "traced 0 packets");
    assert_has(&refusal(site.run("ctl trace prot 53")?), "man pcap-filter");
    Ok(())
}

#[test]
fn tshark_reads_a_capture_of_an_edge_and_of_the_drops() -> Test {
    needs_root!("tshark");
    let site = Site::new();
    let _tool = graph(&site, "")?;
    let capture = |what: &str| -> std::io::Result<std::collections::BTreeSet<String>> {
        site.run(&format!("ctl capture -c 100 -w $c.pcapng {what}"))?.success()?;
        let fields = site
            .spawn(
                Command::new("tshark"),
                "-r $c.pcapng -T fields -e udp.srcport -e frame.comment",
            )?
            .wait()?
            .success()?
            .stdout;
        assert_eq!(fields.lines().count(), 100);
        Ok(fields.lines().map(|line| line.trim().to_owned()).collect())
    };
    assert!(capture("odd->slow")?.iter().eq(["1025", "1027"]));
    assert!(capture("in udp src port 1024")?.iter().eq(["1024"]));
    assert!(
        capture("drops")?
            .iter()
            .eq(["1024\tdropped by never: filtered", "1026\tdropped by never: filtered"])
    );
    assert_has(
        &refusal(site.run("ctl capture odd -w $c.pcapng")?),
        "choose from odd.0 -> slow.0, odd.1 -> never.0",
    );
    assert!(std::fs::metadata(site.path("c.pcapng"))?.len() > 6000);
    Ok(())
}

#[test]
fn promtool_accepts_the_metrics_which_are_off_by_default() -> Test {
    needs_root!("promtool");
    let site = Site::new();
    let inside = netslice_lab::Namespace::new()?;
    inside.set_up("lo", true)?;
    std::fs::write(site.path("g.toml"), GRAPH.replace("out = \"null:\"", "out = 'null:\"\\'"))?;
    let silent = site.start_in(&inside, "bench-graph $g.toml")?;
    assert_eq!(inside.proc_net("tcp")?.lines().count(), 1);
    drop(silent);
    let tool = site.start_in(&inside, "bench-graph $g.toml --metrics 9100")?;
    site.await_traffic(&tool, 100)?;
    let get = |path: &str| {
        let mut stream = inside.run(|| std::net::TcpStream::connect("127.0.0.1:9100"))?;
        let mut answer = String::new();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: x\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut answer))
            .map(|_| answer)
    };
    let _silent_client = inside.run(|| std::net::TcpStream::connect("127.0.0.1:9100"))?;
    assert!(get("/")?.starts_with("HTTP/1.1 404"));
    let answer = get("/metrics")?;
    assert_has(
        &answer,
        r#"netslice_stage_dropped_packets_total{stage="never",replica="0",reason="filtered"} "#,
    );
    std::fs::write(site.path("page"), answer.split_once("\r\n\r\n").unwrap().1)?;
    let check = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(std::fs::File::open(site.path("page"))?)
        .output()?;
    assert!(check.status.success(), "{check:?}");
    stop(tool)?;
    Ok(())
}

struct Fussy;

impl netslice::Stage for Fussy {
    fn process(&mut self, _: &mut netslice::Batch, _: &mut netslice::Context) {
        panic!("no frames, please");
    }
}

#[test]
fn a_panic_is_named_and_releases_the_devices() -> Test {
    needs_root!();
    let line = Line::new()?;
    let running = run_stage(&line.middle, "xdp:{}", 1, |_| Fussy)?;
    assert_has(&line.middle.output("ip link show left")?, "xdp");
    run(&line.a, "gen eth0 --count 1")?;
    let finished = running.wait()?;
    assert_eq!(
        finished.failure.unwrap().to_string(),
        "the stage fussy: it panicked on slice 0: no frames, please"
    );
    assert!(
        finished.summary.account.balanced()
            && !line.middle.output("ip link show left")?.contains("xdp")
    );
    Ok(())
}
