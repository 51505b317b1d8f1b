//! `memif:` against DPDK.

use crate::site::*;
use crate::support::*;
use netslice_lab::{Line, Process, Signal, transfer};
use std::process::Command;

fn testpmd(site: &Site, device: &str, queues: usize, mode: &str) -> std::io::Result<Process> {
    let mut command = Command::new("dpdk-testpmd");
    command.env("RUNTIME_DIRECTORY", site.path(""));
    let cpu = netslice::slice::CpuSet::allowed().unwrap().iter().next().unwrap();
    let arguments = format!(
        "--no-huge -m 256 --no-pci --no-telemetry --no-shconf --lcores 0@{cpu},1@{cpu} \
         --vdev net_memif0,socket=$m,socket-abstract=no,{device} -- --total-num-mbufs 16384 \
         --rxq {queues} --txq {queues} --forward-mode {mode} --stats-period 1 --no-flush-rx --port-topology loop"
    );
    site.spawn(command, &arguments)?.saying("Tx-pps")
}

#[test]
fn testpmd_sends_back_every_frame_in_both_roles_and_on_several_queues() -> Test {
    needs_root!("dpdk-testpmd");
    for (ours, theirs, queues, slices) in
        [("server", "client", 3, 2), ("server", "client", 1, 2), ("client", "server", 2, 2)]
    {
        let site = Site::new();
        let port =
            format!("memif:{},role={ours},id=7,secret=sesame,queues={queues}", site.path("m"));
        let peer = || testpmd(&site, &format!("role={theirs},id=7,secret=sesame"), queues, "io");
        // The server has to be there before its client.
        let _server = if theirs == "server" { Some(peer()?) } else { None };
        let needs = netslice::Needs::new();
        let mut ports = netslice::Ports::open(&specs(&[&port]), &options(slices), &needs)?;
        assert!(!ports.info().next().unwrap().port.contains("sesame"));
        let _client = if theirs == "client" { Some(peer()?) } else { None };
        let mut probes: Vec<_> =
            (0..slices).map(|slice| Probe(ports.slice(slice).unwrap())).collect();
        // Over three turns of the rings, with sizes on both sides of a buffer's.
        for round in 0..40u8 {
            let lens = [60, 64, 1514, 1792, 1793, 2048, 2049, 9014].into_iter().cycle().take(64);
            let frames: Vec<Vec<u8>> = lens
                .zip(0..)
                .map(|(len, n)| (0..len).map(|at| (at % 251) as u8 ^ n ^ round).collect())
                .collect();
            let mut back = Vec::new();
            for burst in frames.chunks(8) {
                let sender = &mut probes[usize::from(round) % slices];
                netslice_lab::wait_until("carrier", || {
                    sender.0.wait(Some(std::time::Duration::ZERO)).is_ok()
                        && sender.0.context().room(0) > 0
                })?;
                sender.send_all(burst);
                let awaited = back.len() + 8;
                netslice_lab::wait_until("the echo", || {
                    for probe in &mut probes {
                        back.extend(probe.receive(0).unwrap());
                    }
                    back.len() == awaited
                })
                .map_err(|error| {
                    format!("{error}: {ours} of {queues}, round {round}, {} back", back.len())
                })?;
            }
            assert!(back == frames, "{ours}, round {round}");
        }
    }
    Ok(())
}

#[test]
fn every_queue_of_testpmd_is_read_and_a_killed_one_can_come_back() -> Test {
    needs_root!("dpdk-testpmd");
    let site = Site::new();
    let sink = site.start("sink memif:$m --slices 2")?;
    for _ in 0..2 {
        let before = site.stats(&sink)?;
        let mut peer = testpmd(&site, "role=client", 4, "txonly")?;
        site.await_stats(&sink, "both slices", |now| {
            now.threads
                .iter()
                .zip(&before.threads)
                .all(|(now, old)| now.account.received > old.account.received + 50_000)
        })?;
        peer.signal(Signal::KILL)?;
        site.await_stats(&sink, "no carrier", |now| !now.ports[0].carrier)?;
    }
    assert_eq!(stop(sink)?.ports[0].peers.unwrap().broken, 0);
    Ok(())
}

#[test]
fn tcp_crosses_memif_with_default_offloads() -> Test {
    needs_root!();
    let site = Site::new();
    let line = Line::new()?.address_hosts()?;
    let ends = [
        site.start_in(&line.middle, "bridge left memif:$m")?,
        site.start_in(&line.middle, "bridge memif:$m,role=client right --slices 2")?,
    ];
    let (client, server) = transfer::connect(&line.a, &line.b, Line::B[0])?;
    transfer::tcp(&client, &server, 16 << 20)?;
    for end in ends {
        stop(end)?;
    }
    Ok(())
}

#[test]
fn a_wrong_id_or_secret_and_a_file_in_the_way_are_named() -> Test {
    let site = Site::new();
    let _server = site.start("sink memif:$m,secret=a")?;
    let refused = |port: &str| refusal(site.run(&format!("gen {port} --duration 20s")).unwrap());
    assert_has(&refused("memif:$m,role=client,secret=a,id=3"), "no interface with id 3");
    assert_has(&refused("memif:$m,role=client,secret=b"), "the secret is wrong");
    assert_has(&refused("memif:$m"), "add role=client");
    std::fs::write(site.path("file"), "precious")?;
    assert_has(&refused("memif:$file"), "something else is at that path");
    assert_eq!(std::fs::read_to_string(site.path("file"))?, "precious");
    Ok(())
}
