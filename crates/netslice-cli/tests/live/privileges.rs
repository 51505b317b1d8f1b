//! With less than root, a tool runs on an announced fallback or names what it lacks.

use crate::support::*;
use netslice_lab::{Line, Process};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

#[test]
fn each_missing_privilege_is_worked_around_or_named() -> Test {
    needs_root!("setpriv", "prlimit", "unshare");
    let without = |capability: &str| format!("setpriv --bounding-set=-sys_admin,-{capability}");
    let memlock = |bytes: u32| format!("prlimit --memlock={bytes} {}", without("ipc_lock"));
    for (wrapper, lack, packet_works) in [
        (memlock(64 << 10), "memlock limit is 64 KiB", true),
        (memlock(8 << 20), "memlock limit is 8192 KiB", true),
        (without("bpf"), "CAP_BPF", true),
        (without("net_admin"), "CAP_NET_ADMIN", true),
        (without("net_raw"), "CAP_NET_RAW", false),
        ("unshare --map-root-user".into(), "CAP_", false),
    ] {
        let line = Line::new()?;
        assert_has(
            &refusal(spawn_under(&line.middle, &wrapper, "bridge xdp:left xdp:right")?.wait()?),
            lack,
        );
        let sink = spawn_under(&line.middle, &wrapper, "sink left --count 100")?;
        if packet_works {
            let sink = sink.ready()?;
            run(&line.a, "gen eth0 --count 100")?;
            let port = &summary(sink.wait()?)?.ports[0];
            assert_eq!(
                (port.info.backend, port.counts.received),
                (netslice::port::Backend::Packet, 100)
            );
            // A sink may have other reasons to pass AF_XDP over before it comes to its memory.
            let sender =
                summary(spawn_under(&line.middle, &wrapper, "gen left --count 1")?.wait()?)?;
            let said = [&port.info, &sender.ports[0].info].map(|info| info.notes.concat()).concat();
            // A sender's pool is small enough for 8 MiB.
            assert!(said.contains(lack) || lack.contains("8192"), "{said}");
        } else {
            assert_has(&refusal(sink.wait()?), "CAP_NET_RAW");
        }
    }
    let line = Line::new()?;
    let locked = spawn_under(&line.middle, &memlock(64 << 10), "bridge left right --lock-memory")?;
    assert_has(&refusal(locked.wait()?), "raise the memlock limit (64 KiB)");
    Ok(())
}

#[test]
fn four_capabilities_are_enough_for_xdp() -> Test {
    needs_root!("setpriv");
    let line = Line::new()?.address_hosts()?;
    let four = "setpriv --bounding-set=-all,+net_raw,+net_admin,+bpf,+ipc_lock";
    let sink = spawn_under(&line.b, four, "sink xdp:eth0 --count 100")?.ready()?;
    let _bridge = spawn_under(&line.middle, four, "bridge xdp:left xdp:right")?.ready()?;
    netslice_lab::transfer::connect(&line.a, &line.b, Line::B[1])?;
    run(&line.a, "gen packet:eth0 --dst 198.18.0.2 --count 100")?;
    assert_eq!(sink.wait()?.json()?["test_packets"], 100);
    Ok(())
}

#[test]
fn the_demo_runs_as_root_as_nobody_and_without_namespaces() -> Test {
    needs_root!("setpriv", "unshare");
    let folder = tempfile::tempdir()?;
    let copy = folder.path().join("netslice").display().to_string();
    // By another process, so that no child of ours inherits the file open for writing.
    Process::spawn(Command::new("cp").args([NETSLICE, &copy]))?.wait()?.success()?;
    std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755))?;
    let demo = |script: String| Process::spawn(Command::new("sh").args(["-c", &script]))?.wait();

    for (wrapper, backend) in
        [("", "xdp"), ("setpriv --reuid=65534 --regid=65534 --clear-groups", "packet")]
    {
        let ended = demo(format!("exec {wrapper} {copy} demo --json"))?;
        assert_eq!(ended.stdout.contains("As root"), backend == "packet", "{ended:?}");
        let results = ended.json()?;
        assert_eq!(results["flood"]["bridge"]["ports"][0]["backend"], backend);
        assert!(results["paced"]["sink"]["latency_ns"]["p50"].as_u64() > Some(0));
        assert!(
            results["tcp"]["bridge"]["ports"][1]["sent_bytes"].as_u64()
                > results["tcp"]["bytes"].as_u64()
        );
    }
    let forbid = "echo 0 >/proc/sys/user/max_net_namespaces";
    let results =
        demo(format!("exec unshare --map-root-user sh -c '{forbid} && exec {copy} demo --json'"))?
            .json()?;
    assert!(results["ports"] == "memory" && results["flood"]["bridge"]["sent"].as_u64() > Some(0));
    Ok(())
}
