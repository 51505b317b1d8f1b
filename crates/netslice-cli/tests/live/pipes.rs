//! Chains of processes.

use crate::site::*;
use crate::support::*;
use netslice::{Batch, Needs, Ports, Summary};
use netslice_lab::{Line, Process, Signal, transfer, wait_until};

fn peers(stats: &Summary, port: usize) -> netslice::port::Peers {
    stats.ports[port].peers.unwrap()
}

#[test]
fn a_chain_starts_in_any_order_and_neither_loses_nor_copies() -> Test {
    let tools = [
        "gen pipe:a --count 200k --flows 8 --slices 2",
        "bridge pipe:a pipe:b --slices 3",
        "sink pipe:b --count 200k",
    ];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let site = Site::new();
        let mut started = [const { None }; 3];
        for tool in order {
            started[tool] = Some(site.start(tools[tool])?);
        }
        let [sender, bridge, sink] = started.map(Option::unwrap);
        assert_eq!(faultless(sink.wait()?)?, 200_000);
        for account in [summary(sender.wait()?)?.account, stop(bridge)?.account] {
            assert_eq!((account.sent, account.copied), (200_000, 0), "{order:?}");
        }
        assert_eq!(std::fs::read_dir(site.path(""))?.count(), 0);
    }
    Ok(())
}

#[test]
fn tcp_crosses_a_chain_from_device_to_device() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let site = Site::new();
        let line = Line::new()?.address_hosts()?;
        let chain = [
            site.start_in(&line.middle, &format!("bridge {} pipe:a", port(backend, "left")))?,
            site.start("bridge pipe:a pipe:b")?,
            site.start_in(&line.middle, &format!("bridge pipe:b {}", port(backend, "right")))?,
        ];
        for address in Line::B {
            let (client, server) = transfer::connect(&line.a, &line.b, address)?;
            transfer::tcp(&client, &server, 16 << 20)?;
        }
        assert_eq!(snmp(&line.b, "Udp", "InCsumErrors")?, 0);
        let [_, middle, _] = chain.map(|tool| stop(tool).unwrap().account);
        assert!(middle.sent > 500 && middle.copied == 0, "{middle}");
    }
    Ok(())
}

#[test]
fn frames_go_from_af_xdp_through_two_processes_and_back_out_without_a_copy() -> Test {
    needs_root!();
    let site = Site::new();
    let line = Line::new()?;
    let graph = "links = ['in -> a', 'c -> out']\n[ports]\nin = 'xdp:left'\nout = 'xdp:right'\na = 'pipe:a'\nc = 'pipe:c'";
    std::fs::write(site.path("g.toml"), graph)?;
    let chain = [
        site.start_in(&line.middle, "run $g.toml")?,
        site.start("bridge pipe:a pipe:b")?,
        site.start("bridge pipe:b pipe:c --swap-macs")?,
    ];
    run(&line.a, "gen eth0 --count 5000 --rate 5kpps")?;
    await_arrival(&line.b, 5000)?;
    for account in chain.map(|tool| stop(tool).unwrap().account) {
        assert!(account.sent >= 5000 && account.copied == 0, "{account}");
    }
    Ok(())
}

#[test]
fn killing_the_middle_of_a_chain_100_times_leaks_no_buffer() -> Test {
    let site = Site::new();
    let sender = site.start("gen pipe:a --duration 300s")?;
    let sink = site.start("sink pipe:b --duration 300s")?;
    let files =
        |tool: &Process| std::fs::read_dir(format!("/proc/{}/fd", tool.id())).unwrap().count();
    let mappings = |tool: &Process| {
        std::fs::read_to_string(format!("/proc/{}/maps", tool.id()))
            .unwrap()
            .matches("memfd")
            .count()
    };
    let at_first = [&sender, &sink].map(|tool| (files(tool), mappings(tool)));
    for _ in 0..100 {
        let mut middle = site.start("bridge pipe:a pipe:b")?;
        site.await_traffic(&sink, 5000)?;
        middle.signal(Signal::KILL)?;
    }
    site.await_stats(&sender, "the buffers", |stats| {
        peers(stats, 0) == Default::default() && stats.account.balanced()
    })?;
    site.await_stats(&sink, "the buffers", |stats| peers(stats, 0) == Default::default())?;
    // Each may have become the listener since, which takes a lock and a socket.
    let has_not_grown = |(tool, (before, maps)): (&Process, (usize, usize))| {
        files(tool) <= before + 2 && mappings(tool) == maps
    };
    wait_until("descriptors to close", || {
        [&sender, &sink].into_iter().zip(at_first).all(has_not_grown)
    })?;
    stop(sender)?;
    let report = sink.stop()?.json()?;
    assert!(report["reordered"] == 0 && report["duplicates"] == 0, "{report}");
    Ok(())
}

#[test]
fn buffers_that_a_survivor_holds_stay_out_until_it_lets_go() -> Test {
    let site = Site::new();
    let sender = site.start("gen pipe:a")?;
    let mut first = site.start("bridge pipe:a pipe:b")?;
    let _second = site.start("bridge pipe:b pipe:c")?;
    let mut last = Ports::open(
        &specs(&[&format!("pipe:{}", site.path("c.pipe"))]),
        &options(1),
        &Needs::new(),
    )?
    .slice(0)?;
    let mut kept = Vec::new();
    let mut rest = Batch::default();
    let mut receive = |kept: &mut Vec<netslice::Frame>, most: usize| {
        last.wait(Some(std::time::Duration::from_millis(1))).unwrap();
        while last.receive(0, &mut rest).unwrap() > 0 && kept.len() < most {
            kept.extend(rest.drain().take(most - kept.len()));
        }
        for frame in rest.drain() {
            last.context().consume(frame);
        }
    };
    wait_until("frames", || {
        receive(&mut kept, 10);
        kept.len() == 10
    })?;
    let bytes: Vec<_> = kept.iter().map(|frame| frame.to_vec()).collect();
    first.signal(Signal::KILL)?;
    for held in [10, 4, 0] {
        // Every other buffer is used over and over meanwhile.
        let other = site.start("sink pipe:a --count 100k")?;
        assert_eq!(faultless(other.wait()?)?, 100_000);
        assert!(kept.iter().zip(&bytes).all(|(frame, bytes)| frame[..] == bytes[..]));
        kept.truncate(held);
        wait_until("the sender to get the rest back", || {
            for _ in 0..20 {
                receive(&mut Vec::new(), 0);
            }
            site.stats(&sender).is_ok_and(|stats| peers(&stats, 0).lent == held as u64)
        })?;
    }
    stop(sender)?;
    Ok(())
}

#[test]
fn nonsense_over_the_rings_neither_crashes_nor_hangs_either_end() -> Test {
    for (sending, receiving) in [
        ("pipe:a", "pipe:a"),
        ("memif:$m,role=client", "memif:$m"),
        ("memif:$m", "memif:$m,role=client"),
    ] {
        let site = Site::new();
        let sink = site.start(&format!("sink {receiving}"))?;
        let sender = site.start(&format!("gen {sending} --size imix"))?;
        for seed in 1..=40 {
            site.await_traffic(&sink, 3000)?;
            wait_until("rings", || scribble(&sink, seed) > 0)?;
        }
        site.await_traffic(&sink, 100_000)?;
        let ends = [stop(sender)?, stop(sink)?];
        assert!(ends.iter().map(|end| peers(end, 0).broken).sum::<u64>() > 0, "{sending}");
    }
    Ok(())
}

#[test]
fn a_busy_pipe_makes_no_system_call_and_an_idle_one_sleeps() -> Test {
    let site = Site::new();
    let sink = site.start("sink pipe:a")?;
    let sender = site.start("gen pipe:a --rate 1pps")?;
    let switches = || {
        let status = first_slice_proc_file(&sink, "status").unwrap();
        let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse::<u64>().unwrap()
    };
    site.await_traffic(&sink, 1)?;
    let before = switches();
    let started = std::time::Instant::now();
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(switches() - before <= 3 * (1 + started.elapsed().as_secs()));
    drop((sink, sender));

    // With both ends on one thread, neither can ever be idle. Its only calls are to the clock.
    needs_root!("strace");
    let calls = |count: &str| {
        let mut strace = std::process::Command::new("strace");
        std::fs::write(
            site.path("g.toml"),
            "links = ['in -> a', 'b -> out']\nports = { in = 'null:', out = 'null:', a = 'pipe:x', b = 'pipe:x' }",
        )?;
        strace.args(["-f", "-o", &site.path("calls"), NETSLICE]);
        site.spawn(strace, &format!("run $g.toml -q --duration 60s --count {count}"))?
            .wait()?
            .success()?;
        std::fs::read_to_string(site.path("calls")).map(|calls| calls.lines().count())
    };
    let few = calls("10k")?;
    let many = calls("5M")?;
    assert!(many < few + 200, "{few} calls, then {many}");
    Ok(())
}

#[test]
fn a_third_end_and_another_version_are_refused() -> Test {
    use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
    let site = Site::new();
    let _ends = [site.start("sink pipe:a")?, site.start("sink pipe:a")?];
    assert_has(&refusal(site.run("gen pipe:a --duration 20s")?), "it has two ends already");

    let lone = site.start("sink pipe:b")?;
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(site.path("b.pipe"))?)?;
    rustix::net::send(&socket, br#"{"version": 1}"#, SendFlags::empty())?;
    let mut answer = [0; 200];
    rustix::net::recv(&socket, &mut answer, RecvFlags::empty())?;
    assert!(answer.starts_with(br#"{"version":2,"links":0"#));
    lone.saying("its other end has version 1 of the layout, and we have 2")?;
    Ok(())
}

#[test]
fn the_end_of_a_pipelined_run_waits_for_a_peer_that_has_stalled() -> Test {
    let site = Site::new();
    let mut sink = site.start("sink pipe:a,ring=64 --count 500")?;
    let graph = "links = ['gen -> wire -> out']\nports.out = 'pipe:a'\nstages.gen = { type = 'gen', count = 500, rate = '2kpps' }\n\
                 stages.wire = { type = 'work', steps = 1000000, replicas = 1 }";
    std::fs::write(site.path("g.toml"), graph)?;
    let sender = site.start("bench-graph $g.toml")?;
    freeze(&mut sink)?;
    std::thread::sleep(std::time::Duration::from_millis(2500));
    sink.signal(Signal::CONT)?;
    assert_eq!((summary(sender.wait()?)?.account.sent, faultless(sink.wait()?)?), (500, 500));
    Ok(())
}

/// An end of `pipe:a` in this process, which does nothing unless it is called.
fn own_end(site: &Site, needs: &Needs) -> netslice::Result<netslice::Slice> {
    let port = format!("pipe:{},ring=64", site.path("a.pipe"));
    Ports::open(&specs(&[&port]), &options(1), needs)?.slice(0)
}

fn receive_all(
    end: &mut netslice::Slice,
    count: u64,
    mut meanwhile: impl FnMut(),
) -> std::io::Result<()> {
    let mut batch = Batch::default();
    wait_until("all frames", || {
        meanwhile();
        end.receive(0, &mut batch).unwrap();
        end.context().consume_all(&mut batch);
        end.account().received == count
    })
}

#[test]
fn a_slice_that_is_done_keeps_the_pipe_open_for_one_that_is_not() -> Test {
    let site = Site::new();
    let mut receiver = own_end(&site, &Needs::new())?;
    // One slice's share fits its ring, and the other's does not.
    let sender = site.start("gen pipe:a --count 129 --flows 2 --slices 2")?;
    std::thread::sleep(std::time::Duration::from_millis(300));
    receive_all(&mut receiver, 129, || {})?;
    assert_eq!(summary(sender.wait()?)?.account.sent, 129);
    Ok(())
}

#[test]
fn a_peer_that_came_and_went_costs_the_next_one_no_frame() -> Test {
    let site = Site::new();
    let mut sender = own_end(&site, &Needs::new().intake(netslice::port::Intake::nothing()))?;
    own_end(&site, &Needs::new())?.close();
    let mut receiver = own_end(&site, &Needs::new())?;
    let frame = sender.context().create(&[0; 60]).unwrap();
    sender.context().send(0, frame);
    receive_all(&mut receiver, 1, || _ = sender.push())?;
    assert!(sender.close().dropped.is_empty());
    Ok(())
}

/// Sends each frame from port 0 through port 1 three times.
struct ThreePasses;

impl netslice::Stage for ThreePasses {
    fn process(&mut self, batch: &mut Batch, cx: &mut netslice::Context) {
        for mut frame in batch.drain() {
            frame[0] = if cx.input() == 0 { 0 } else { frame[0] + 1 };
            if frame[0] < 3 { cx.send(1, frame) } else { cx.discard(frame, "done") }
        }
    }
}

#[test]
fn frames_that_loop_through_one_pipe_do_not_block_it_for_good() -> Test {
    let site = Site::new();
    std::fs::write(site.path("g.toml"), "links = ['a -> a']\nports.a = 'pipe:a,ring=64'")?;
    let _reflector = site.start("run $g.toml")?;
    let running = netslice::start(
        &specs(&["null:", &format!("pipe:{}", site.path("a.pipe"))]),
        &options(1),
        |_| ThreePasses,
    )?;
    wait_until("frames", || {
        running.sample().is_some_and(|stats| stats.account.dropped.get("done") > Some(&5000))
    })?;
    Ok(())
}
