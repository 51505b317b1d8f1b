//! The contract that every tool keeps.

use crate::support::*;
use netslice::slice::CpuSet;
use netslice_lab::{Line, Process, Signal};
use serde_json::Value;
use std::process::Command;

#[test]
fn the_summary_has_the_documented_fields() -> Test {
    let summary = run_plain("bridge null: null:,flows=0 --count 1000 --slices 2 --json")?.json()?;
    for (field, count) in [
        ("received", 1000),
        ("created", 0),
        ("sent", 1000),
        ("consumed", 0),
        ("held", 0),
        ("missed", 0),
        ("copied", 0),
    ] {
        assert_eq!(summary[field], count, "{field}");
    }
    assert!(
        summary["seconds"].is_f64()
            && summary["cpu_seconds"].is_f64()
            && summary["dropped"].is_object()
    );
    let port = ["port", "backend", "mode", "received", "sent"]
        .map(|field| summary["ports"][0][field].to_string());
    assert_eq!(port, [r#""null:""#, r#""null""#, r#""memory""#, "1000", "0"]);
    Ok(())
}

#[test]
fn either_signal_ends_a_tool_with_its_summary_after_its_samples() -> Test {
    for signal in [Signal::INT, Signal::TERM] {
        let arguments =
            "gen null: --rate 1kpps --slices 2 --interval 10ms --json --duration 60".split(' ');
        let mut tool =
            Process::spawn(Command::new(NETSLICE).args(arguments))?.saying(r#"{"slice":1,"#)?;
        tool.signal(signal)?;
        let ended = tool.wait()?;
        assert!(ended.stdout.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
        assert!(summary(ended)?.seconds < 60.0);
    }
    Ok(())
}

#[test]
fn bad_input_is_refused_with_the_thing_and_the_fix() -> Test {
    for (arguments, expected) in [
        ("gen null: --rate 1.5G", "could mean packets or bits; write it like 1Mpps"),
        ("gen null: --size 63", "--size 63: out of range"),
        ("gen null: --dst-mac 1:2:3", "six hexadecimal bytes"),
        ("gen null: --via 198.18.0.1", "use --dst-mac"),
        ("sink null: --batch 0", "use 1 to 1024"),
        ("sink null: --slices 0", "--slices 0: out of range"),
        ("sink null: --cpus 1023", "may not run there; choose from"),
        ("sink null: --duration soon", "write it like 5s"),
        ("bridge null: dpdk:0", "unknown kind of port"),
    ] {
        assert_has(&refusal(run_plain(arguments)?), expected);
    }
    Ok(())
}

#[test]
fn a_tool_keeps_to_the_cpus_that_it_was_started_on() -> Test {
    needs_root!("taskset");
    let line = Line::with_queues(4, 4)?;
    let cpu = CpuSet::allowed()?.iter().last().unwrap();
    let bridge = spawn_under(
        &line.middle,
        &format!("taskset -c {cpu}"),
        "bridge xdp:left right --slices 2",
    )?
    .ready()?;
    for task in std::fs::read_dir(format!("/proc/{}/task", bridge.id()))? {
        assert_has(
            &std::fs::read_to_string(task?.path().join("status"))?,
            &format!("Cpus_allowed_list:\t{cpu}\n"),
        );
    }
    let plan = line.middle.output(&format!("{NETSLICE} plan left null: --cpus {cpu}"))?;
    assert_eq!(
        plan.lines().last().unwrap().split_whitespace().skip(2).collect::<Vec<_>>(),
        [&cpu.to_string(), &cpu.to_string(), "left", "0,1,2,3"]
    );
    Ok(())
}

#[test]
fn bench_nic_measures_both_ways_over_a_cable() -> Test {
    needs_root!();
    let inside = netslice_lab::Namespace::new()?;
    inside.veth("near", &inside, "far", 1)?;
    let bench = |ports: &str| {
        let arguments = format!("bench nic {ports} --rounds 1 --duration 100ms --json");
        netslice_lab::Process::spawn(inside.command(NETSLICE).args(arguments.split(' ')))?.wait()
    };
    let ended = bench("xdp:near xdp:far")?;
    assert_has(&ended.stdout, "xdp:far: xdp, copy");
    let report = ended.json()?;
    let rows = report["rows"].as_array().unwrap();
    assert!(
        rows.len() == 6
            && rows.iter().all(|row| row["contenders"][0]["median"].as_f64() > Some(0.0)),
        "{report}"
    );
    assert_has(&refusal(bench("near xdp:near")?), "named twice");
    Ok(())
}

#[test]
fn bench_runs_every_peer() -> Test {
    needs_root!("dpdk-testpmd", "iperf3", "ethtool", "cc");
    let arguments = "bench forward gen tcp null --rounds 1 --duration 100ms --json".split(' ');
    let output = Command::new(NETSLICE).args(arguments).output()?;
    let (table, json) = str::from_utf8(&output.stdout)?.trim_end().rsplit_once('\n').unwrap();
    assert!(output.status.success() && !table.contains("skipped"), "{table}");
    let report: Value = serde_json::from_str(json)?;
    let all = |list| {
        report["rows"].as_array().unwrap().iter().flat_map(move |row| row[list].as_array().unwrap())
    };
    assert!(all("contenders").all(|contender| contender["median"].as_f64() > Some(0.0)), "{table}");
    assert_eq!(all("targets").count(), 7);
    Ok(())
}
