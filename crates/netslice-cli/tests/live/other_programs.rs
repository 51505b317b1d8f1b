//! Living beside XDP and TCX programs that netslice did not load.

use crate::c_library::{ROOT, STRICT};
use crate::captures::shell;
use crate::site::Site;
use crate::support::*;
use netslice_lab::{Line, Process};
use std::io;

/// Runs netslice after bpftool has attached libxdp's own AF_XDP program to `left`, in the mode of
/// `attach`, if that is given. The program and its maps are pinned in a private `/sys/fs/bpf`.
fn beside_libxdp(line: &Line, attach: Option<&str>, arguments: &str) -> io::Result<Process> {
    let attach = attach.map_or("true".into(), |mode| {
        format!("bpftool net attach {mode} pinned /sys/fs/bpf/program dev left")
    });
    let script = format!(
        "mount -t bpf none /sys/fs/bpf
         bpftool prog load /usr/lib/*/bpf/xsk_def_xdp_prog.o /sys/fs/bpf/program pinmaps /sys/fs/bpf
         bpftool map create /sys/fs/bpf/array type array key 4 value 4 entries 4 name array
         {attach}
         exec setpriv --bounding-set -all,+net_raw,+ipc_lock {NETSLICE} {arguments} --json --duration 120s"
    );
    Process::spawn(line.middle.command("unshare").args(["--mount", "sh", "-ec", &script]))
}

#[test]
fn a_pinned_map_brings_frames_from_a_program_that_stays_attached() -> Test {
    needs_root!("bpftool", "ip", "setpriv", "unshare");
    for (attach, mode) in [("xdpdrv", "copy"), ("xdpgeneric", "generic")] {
        let line = Line::with_queues(4, 1)?;
        let ports = "xdp:left,map=/sys/fs/bpf/xsks_map,filter=udp packet:right";
        let bridge = beside_libxdp(&line, Some(attach), &format!("bridge {ports}"))?.ready()?;
        let attached = line.middle.output("ip link show left")?;
        assert_has(&attached, "xsk_def_prog");

        let ping = netslice::wire::Builder::icmp(Line::A[0], Line::B[0], 8, 0, 0);
        Probe::on(&line.a)?.send(&ping.build());
        run(&line.a, "gen xdp:eth0 --slices 4 --flows 64 --count 400")?;
        await_arrival(&line.b, 400)?;
        let summary = stop(bridge)?;
        assert_eq!((summary.ports[0].info.mode.as_str(), summary.ports[0].info.queues), (mode, 4));
        assert_eq!((summary.account.sent, summary.account.dropped["filtered"]), (400, 1));
        assert_eq!(line.middle.output("ip link show left")?, attached);
    }
    Ok(())
}

#[test]
fn a_map_that_could_bring_nothing_is_refused() -> Test {
    needs_root!("bpftool", "setpriv", "unshare");
    for (attach, options, expected) in [
        (None, "map=/sys/fs/bpf/xsks_map", "left has no XDP program"),
        (Some("xdpdrv"), "map=/sys/fs/bpf/missing", "open the pinned map /sys/fs/bpf/missing"),
        (Some("xdpdrv"), "map=/sys/fs/bpf/array", "array is not an XSKMAP"),
        (Some("xdpdrv"), "map=/sys/fs/bpf/program", "program is not an XSKMAP"),
        (Some("xdpgeneric"), "map=/sys/fs/bpf/xsks_map,mode=copy", "runs in generic mode"),
    ] {
        let line = Line::new()?;
        let tool = beside_libxdp(&line, attach, &format!("sink xdp:left,{options}"))?;
        assert_has(&refusal(tool.wait()?), expected);
    }
    Ok(())
}

#[test]
fn our_tcx_program_runs_before_one_that_ends_the_chain() -> Test {
    needs_root!("cc", "ip");
    let line = Line::new()?;
    with_builder_macs(&line)?;
    let site = Site::new();
    let program = site.path("tcx_accept");
    let source = format!("{ROOT}/crates/netslice-cli/tests/live/c/tcx_accept.c");
    shell(&format!("cc {STRICT} {source} -o {program}"))?.success()?;
    let link = line.middle.output("ip link show left")?;
    let (index, _) = link.split_once(':').unwrap();
    let _other = Process::spawn(line.middle.command(program).arg(index))?.ready()?;

    let bridge = bridge(&line.middle, "packet:{}")?;
    let datagram = udp("198.18.0.1:1", "198.18.0.2:2").build();
    let mut sender = Probe::on(&line.a)?;
    sender.send(&datagram);
    await_arrival(&line.b, 1)?;
    stop(bridge)?;
    assert_eq!(snmp(&line.middle, "Ip", "InReceives")?, 0);
    sender.send(&datagram);
    assert_eq!(snmp(&line.middle, "Ip", "InReceives")?, 1, "the host would have got it");
    Ok(())
}
