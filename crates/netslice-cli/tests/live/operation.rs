//! What an operator relies on: signals, the log, health, and errors in place of aborts.

use crate::host_policy::await_health;
use crate::site::*;
use crate::support::*;
use netslice_lab::{Line, Process, Signal, transfer, wait_until};
use std::io::Write;
use std::process::{Command, Stdio};

const IDLE: &str = "null:,flows=0 null:,flows=0";

#[test]
fn sighup_ends_a_tool_with_its_summary_where_there_is_nothing_to_reload() -> Test {
    let site = Site::new();
    let nat = "nat --inside null:,flows=0 --outside null:,flows=0 --address 198.19.0.1".to_owned();
    let between = ["bridge", "switch", "router", "wan"].map(|tool| format!("{tool} {IDLE}"));
    for tool in between.into_iter().chain([nat, "sink null:,flows=0".into()]) {
        let mut tool = site.start(&tool)?;
        tool.signal(Signal::HUP)?;
        summary(tool.wait()?)?;
    }
    Ok(())
}

#[test]
fn sighup_reloads_a_route_file_unless_it_has_a_mistake() -> Test {
    let site = Site::new();
    let write = |text: &str| std::fs::write(site.path("routes"), text);
    write("neighbour 198.18.0.2 dev 0 lladdr 02:00:00:00:00:0a\r198.19.0.0/24 via 198.18.0.2\r")?;
    let mut router = site.start(&format!("router {IDLE} --routes $routes"))?;
    let route = |address: &str| {
        site.run(&format!("ctl route {address} --json")).unwrap().json().unwrap()["answers"][0]
            .take()
    };
    assert_eq!(route("198.19.0.1")["next_hops"][0]["via"], "198.18.0.2");

    write("blackhole 198.19.1.0/24\n198.19.2.0/24 via 198.18.0.2\n")?;
    router.signal(Signal::HUP)?;
    assert_has(&await_health(&site, &router, 3)?, "routes:2");
    assert_eq!([&route("198.19.0.1")["kind"], &route("198.19.1.1")["kind"]], ["unicast", "none"]);

    write("blackhole 198.19.1.0/24\n")?;
    router.signal(Signal::HUP)?;
    await_health(&site, &router, 0)?;
    assert_eq!([&route("198.19.0.1")["kind"], &route("198.19.1.1")["kind"]], ["none", "blackhole"]);
    assert_eq!(
        site.run("ctl neighbours --json")?.json()?["answers"][0]["neighbours"],
        serde_json::json!([])
    );
    assert_eq!(site.run("ctl routes --json")?.json()?["answers"][0]["routes"], 1);
    stop(router)?;
    Ok(())
}

#[test]
fn a_tool_runs_and_ends_although_nobody_reads_its_errors() -> Test {
    let site = Site::new();
    let (_reader, mut writer) = std::io::pipe()?;
    let capacity = rustix::pipe::fcntl_getpipe_size(&writer)?;
    writer.write_all(&vec![b'x'; capacity])?;
    let mut command = Command::new(NETSLICE);
    command.args(format!("bridge {IDLE} --duration 120s").split(' '));
    command.env("NETSLICE_RUN_DIR", site.path("")).stdout(Stdio::null()).stderr(writer);
    let mut child = command.spawn()?;
    let is_up = wait_until("ctl", || site.run("ctl health").is_ok_and(|it| it.status.success()));
    rustix::process::kill_process(rustix::process::Pid::from_child(&child), Signal::TERM)?;
    let has_ended = wait_until("its end", || matches!(child.try_wait(), Ok(Some(_))));
    child.kill()?;
    let status = child.wait()?;
    is_up?;
    has_ended?;
    assert!(status.success(), "{status}");
    Ok(())
}

#[test]
fn a_log_that_is_a_file_has_times_and_no_live_rate() -> Test {
    let said = run_plain("bridge null: null: --duration 1500ms")?.success()?.stderr;
    let (start, _) = said.split_once("\nready\n").unwrap();
    let is_timed = |line: &str| line.starts_with("20") && line.contains("Z ");
    assert!(start.lines().all(is_timed), "{said}");
    assert_eq!(
        said.matches("pps").count(),
        said.rsplit("ready").next().unwrap().matches("pps").count()
    );
    assert!(!said.contains('\r'), "{said}");
    Ok(())
}

#[test]
fn a_redundant_link_degrades_health_and_the_last_one_fails_it() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    line.middle.output("ip route add default nexthop via 198.18.0.2 nexthop via 198.19.0.2")?;
    let router = site.start_in(&line.middle, "router left right")?;
    await_health(&site, &router, 0)?;
    line.a.output("ip link set eth0 down")?;
    assert_has(&await_health(&site, &router, 3)?, "left: it has no carrier");
    line.b.output("ip link set eth0 down")?;
    await_health(&site, &router, 1)?;
    let answer: serde_json::Value = serde_json::from_str(&site.run("ctl health --json")?.stdout)?;
    assert_eq!(
        (answer["health"].as_str(), answer["reasons"].as_array().map(Vec::len)),
        (Some("failed"), Some(2))
    );
    Ok(())
}

#[test]
fn a_full_nat_is_degraded_and_its_metrics_count_sessions_and_routes() -> Test {
    needs_root!("ip", "curl");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    line.middle.output("ip link set lo up")?;
    let arguments = "nat --inside left --outside right --max-sessions 2 --metrics 9100";
    let nat = site.start_in(&line.middle, arguments)?;
    let _first = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    await_health(&site, &nat, 0)?;
    let _second = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    assert_has(&await_health(&site, &nat, 3)?, "the table is full");
    assert_eq!(
        site.run("ctl sessions --json")?.json()?["answers"][0]["sessions"][1]["state"],
        "established"
    );
    let metrics = line.middle.output("curl -s --noproxy * http://127.0.0.1:9100/metrics")?;
    let value = |name: &str| {
        let line = metrics.lines().find(|line| line.starts_with(name)).expect(name);
        line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()
    };
    assert_eq!(value("netslice_sessions{"), 2);
    assert!(value("netslice_routes{") >= 4);
    Ok(())
}

#[test]
fn a_table_without_memory_is_an_error() -> Test {
    needs_root!("prlimit");
    let many = "--address 198.19.0.0/24";
    let nat = format!("nat --inside null: --outside null: {many}");
    let site = Site::new();
    let limited = |mebibytes: u32, tool: &str| {
        let mut command = Command::new("prlimit");
        command.args([&format!("--data={}", mebibytes << 20), NETSLICE]);
        site.spawn(command, &format!("{tool} --slices 1 --duration 10ms")).and_then(Process::wait)
    };
    assert_has(&refusal(limited(48, &format!("router {IDLE}"))?), "cannot get 64 MiB of memory");
    assert_has(&refusal(limited(256, &nat)?), "the table of sessions: cannot get");
    Ok(())
}

#[test]
fn escape_bytes_in_names_and_words_stay_text() -> Test {
    let site = Site::new();
    std::fs::write(site.path("routes"), "\x1b[2Jdefault")?;
    std::fs::write(site.path("bad.toml"), "\"\\u001b[2J\" = 1\n# \x1b[2J")?;
    let graph = "[ports]\na = \"pcap:\\u001b[2J.pcap\"\nb = \"null:\"\n";
    std::fs::write(site.path("graph.toml"), format!("links = [\"a -> b\"]\n{graph}"))?;
    for arguments in [
        "sink pcap:$\x1b[2J.pcap",
        &format!("router {IDLE} --routes $routes"),
        "run $bad.toml",
        "run $graph.toml --dot",
    ] {
        let ended = site.run(arguments)?;
        let said = ended.stdout + &ended.stderr;
        assert!(said.contains("[2J") && !said.contains('\x1b'), "{arguments}: {said:?}");
    }
    Ok(())
}
