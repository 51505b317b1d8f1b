//! libnetslice, from C under AddressSanitizer.

use crate::captures::shell;
use crate::site::{Site, faultless};
use crate::support::*;
use netslice_lab::{Ended, Line, Namespace, Process, WAIT_TIMEOUT, transfer};
use std::collections::BTreeSet;
use std::io;
use std::net::UdpSocket;
use std::process::Command;

pub const LIBRARY: &str = netslice_artifact::shared_library!(netslice_c);
pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
pub const STRICT: &str = "-Wall -Wextra -Werror -g -pthread";

/// A site with `source` compiled into `$program`.
fn site_with(source: &str) -> io::Result<Site> {
    let site = Site::new();
    let folder = site.path("");
    let include = format!("{ROOT}/crates/netslice-c/include");
    shell(&format!(
        "ln -s {LIBRARY} {folder}libnetslice.so.0 && cc {STRICT} -fsanitize=address,undefined \
         -fno-sanitize-recover=all -I{include} {ROOT}/{source} {LIBRARY} -Wl,-rpath,{folder} -o {folder}program"
    ))?
    .success()?;
    Ok(site)
}

fn spawn(site: &Site, inside: Option<&Namespace>, arguments: &str) -> io::Result<Process> {
    let program = site.path("program");
    let command = match inside {
        Some(namespace) => namespace.command(program),
        None => Command::new(program),
    };
    site.spawn(command, arguments)
}

/// The number on the line of output that starts with `name`.
fn printed_count(ended: &Ended, name: &str) -> u64 {
    let line = ended.stdout.lines().find_map(|line| line.strip_prefix(name));
    line.unwrap().trim().parse().unwrap()
}

#[test]
fn the_header_declares_just_what_the_library_exports() -> Test {
    needs_root!("nm");
    let symbols = shell(&format!("nm -D --defined-only {LIBRARY}"))?.success()?.stdout;
    let exported: BTreeSet<_> =
        symbols.lines().filter_map(|line| line.split(' ').next_back()).collect();
    let header = std::fs::read_to_string(format!("{ROOT}/crates/netslice-c/include/netslice.h"))?;
    let names = header.split('(').filter_map(|before| before.rsplit([' ', '*', '\n']).next());
    assert_eq!(
        names.filter(|name| name.starts_with("netslice_")).collect::<BTreeSet<_>>(),
        exported
    );
    Ok(())
}

#[test]
fn misuse_waiting_routing_helpers_and_stages_do_as_the_header_says() -> Test {
    needs_root!("cc", "ip");
    let site = site_with("crates/netslice-cli/tests/live/c/library.c")?;
    for case in ["misuse", "helpers", "waiting pipe:a", "stages", "builtin"] {
        spawn(&site, None, case)?
            .wait()
            .and_then(Ended::success)
            .map_err(|error| format!("{case}: {error}"))?;
    }
    // The kernel has to find the neighbour first, and then checks both checksums.
    let line = Line::new()?.address_subnets()?;
    let receiver = line.b.run(|| UdpSocket::bind((Line::FAR[0], 9)))?;
    spawn(&site, Some(&line.middle), "routed left right")?.wait()?.success()?;
    receiver.set_read_timeout(Some(WAIT_TIMEOUT))?;
    assert_eq!(receiver.recv(&mut [0; 100])?, 18);
    Ok(())
}

#[test]
fn the_socket_example_carries_tcp_on_every_queue() -> Test {
    needs_root!("cc");
    let site = site_with("examples/c/socket.c")?;
    for arguments in ["xdp:left xdp:right 256", "left right 1"] {
        let line = Line::with_queues(2, 2)?.address_hosts()?;
        let forwarder = spawn(&site, Some(&line.middle), arguments)?.ready()?;
        for server in Line::B {
            let (client, server) = transfer::connect(&line.a, &line.b, server)?;
            transfer::tcp(&client, &server, 1 << 20)?;
            transfer::tcp(&server, &client, 1 << 20)?;
        }
        assert!(printed_count(&forwarder.stop()?.success()?, "sent") > 2800);
    }
    Ok(())
}

#[test]
fn the_zero_copy_example_works_on_devices_pipes_and_channels() -> Test {
    needs_root!("cc");
    let site = site_with("examples/c/zero_copy.c")?;
    for ports in ["xdp:left pipe:b", "channel:$s pipe:b", "pipe:a pipe:b"] {
        let line = Line::new()?;
        let _holder = if ports.starts_with("channel") {
            Some(site.start_in(&line.middle, "share left $s")?)
        } else {
            None
        };
        let sink = site.start("sink pipe:b")?;
        let forwarder = spawn(&site, Some(&line.middle), ports)?.ready()?;
        let from = if ports.starts_with("pipe") { "pipe:a" } else { "eth0 --rate 2kpps" };
        site.start_in(&line.a, &format!("gen {from} --count 500"))?.wait()?.success()?;
        site.await_stats(&sink, ports, |stats| stats.account.received >= 500)?;
        assert!(printed_count(&forwarder.stop()?.success()?, "sent") >= 500);
        assert_eq!(faultless(sink.stop()?)?, 500);
    }
    Ok(())
}

#[test]
fn the_stage_example_is_seen_and_remapped_with_its_buckets() -> Test {
    needs_root!("cc");
    let site = site_with("examples/c/stage.c")?;
    let stage = spawn(&site, None, "pipe:a pipe:b 198.18.0.0/25 --name~mine")?.ready()?;
    let _sink = site.start("sink pipe:b")?;
    for (round, replicas) in [3, 2, 1].into_iter().enumerate() {
        site.run(&format!("ctl -i mine map screen --replicas {replicas}"))?.success()?;
        site.start("gen pipe:a --src 198.18.0.64-198.18.0.191 --count 12800")?.wait()?.success()?;
        site.await_stats(&stage, "the frames", |it| {
            it.account.received == 12_800 * (round as u64 + 1)
        })?;
    }
    let replicas = &site.stats(&stage)?.stages[0].replicas;
    assert!(
        replicas.len() == 3 && replicas.iter().all(|replica| replica.received > 0),
        "{replicas:?}"
    );
    let ended = stage.stop()?.success()?;
    assert_eq!(["sent", "dropped", "counted"].map(|name| printed_count(&ended, name)), [19_200; 3]);
    Ok(())
}

#[test]
fn a_stage_in_c_offloads_a_flow_and_takes_it_back() -> Test {
    needs_root!("cc");
    let site = site_with("crates/netslice-cli/tests/live/c/library.c")?;
    let line = Line::new()?.address_hosts()?;
    let program = spawn(&site, Some(&line.middle), "offloading")?;
    let receiver = line.b.run(|| UdpSocket::bind((Line::B[0], 9)))?;
    let sender = line.a.run(|| UdpSocket::bind((Line::A[0], 1000)))?;
    receiver.set_nonblocking(true)?;
    netslice_lab::wait_until("a datagram from the kernel's program", || {
        sender.send_to(b"x", (Line::B[0], 9)).unwrap();
        receiver.recv_from(&mut [0]).is_ok_and(|(_, from)| from.port() == 7)
    })?;
    program.wait()?.success()?;
    Ok(())
}

#[test]
fn a_type_in_c_runs_from_a_file_with_its_claims_names_and_commands() -> Test {
    needs_root!("cc", "ping");
    let site = site_with("examples/c/graph_file.c")?;
    let line = Line::new()?.address_hosts()?;
    line.middle.kernel_bridge("bridge", &["left", "right"])?;
    let resolver = site.start("sink pipe:resolver")?;
    let arguments = format!("{ROOT}/examples/c/graph_file.toml --json~--name~mine");
    let guard = spawn(&site, Some(&line.b), &arguments)?.ready()?;
    let client = line.a.run(|| UdpSocket::bind((Line::A[0], 1000)))?;
    let ask = |lens: &[usize], total| {
        lens.iter()
            .try_for_each(|&len| client.send_to(&vec![0; len], (Line::B[0], 53)).map(drop))?;
        site.await_stats(&guard, "the queries", |it| it.account.received == total)
    };
    line.a.output("ping -c 1 -W 10 198.18.0.2")?;
    ask(&[100, 300], 2)?;
    assert_has(&refusal(site.run("ctl -i mine length long")?), "give a length from 1");
    assert_eq!(site.run("ctl -i mine length 99")?.success()?.stdout.trim(), "done");
    ask(&[100, 10], 4)?;
    site.await_stats(&resolver, "the short queries", |it| it.account.received == 2)?;
    let account = stop(guard)?.account;
    assert_eq!(
        [account.counters["queries"], account.dropped["long_query"], account.sent],
        [4, 2, 2]
    );
    Ok(())
}
