//! Losses that the test causes are found, exactly and in their place.

use crate::captures::Folder;
use crate::support::*;
use netslice_lab::{Line, Namespace, Signal, transfer};
use serde_json::{Value, json};
use std::io;
use std::net::UdpSocket;
use std::time::Duration;

/// The report of a `doctor` that watches while `cause` runs.
fn doctor(
    inside: &Namespace,
    cause: impl FnOnce() -> Test,
) -> Result<Value, Box<dyn std::error::Error>> {
    let doctor = start(inside, "doctor left")?;
    cause()?;
    Ok(doctor.stop()?.json()?)
}

fn lost(report: &Value) -> Vec<(&str, u64)> {
    let all = report["lost"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(kind, count)| (kind.as_str(), count.as_u64().unwrap()));
    all.filter(|(_, count)| *count > 0).collect()
}

#[test]
fn doctor_counts_what_sockets_and_the_stack_lose() -> Test {
    needs_root!();
    let line = Line::new()?.address_hosts()?;
    let host = Line::addresses(3)[0];
    line.middle.add_address("left", host, 24)?;
    let [near, far] =
        netslice_lab::transfer::udp_pair([(&line.a, Line::A[0]), (&line.middle, host)])?;
    let mut probe = Probe::on(&line.a)?;
    let mac =
        line.middle.output("cat /sys/class/net/left/address")?.parse::<netslice::wire::Mac>()?;
    near.send(b"resolves the neighbour")?;
    far.recv(&mut [])?;
    let report = doctor(&line.middle, || {
        for _ in 0..17 {
            probe.send(&[&mac.0[..], &[2, 0, 0, 0, 0, 1, 0x88, 0xb5], &[0; 46]].concat());
        }
        for _ in 0..20_000 {
            near.send(&[0; 1000])?;
        }
        Ok(())
    })?;
    far.set_nonblocking(true)?;
    let read = std::iter::from_fn(|| far.recv(&mut []).ok()).count() as u64;
    assert_eq!(lost(&report), [("stack", 17), ("socket_buffer", 20_000 - read)]);
    assert_eq!(report["path"], "xdp-copy");
    Ok(())
}

#[test]
fn doctor_counts_what_tcp_prunes() -> Test {
    needs_root!();
    let line = Line::new()?.address_hosts()?;
    let host = Line::addresses(3)[0];
    line.middle.add_address("left", host, 24)?;
    let (mut client, server) = netslice_lab::transfer::connect(&line.a, &line.middle, host)?;
    // The window that was offered stands, but the memory behind it is gone.
    rustix::net::sockopt::set_socket_recv_buffer_size(&server, 1)?;
    let counted = || -> io::Result<u64> {
        let shown =
            line.middle.output("nstat -asz TcpExtTCPRcvQDrop TcpExtTCPOFODrop TcpExtOfoPruned")?;
        Ok(shown.lines().filter_map(|row| row.split_whitespace().nth(1)?.parse::<u64>().ok()).sum())
    };
    let report = doctor(&line.middle, || {
        client.set_nodelay(true)?;
        for _ in 0..40 {
            io::Write::write_all(&mut client, &[0; 1000])?;
        }
        netslice_lab::wait_until("pruning", || counted().is_ok_and(|count| count > 0))?;
        Ok(line.a.set_up("eth0", false)?)
    })?;
    assert_eq!(report["lost"]["tcp_pruning"], counted()?);
    Ok(())
}

#[test]
fn doctor_counts_what_our_rings_miss_and_flags_a_lopsided_queue() -> Test {
    needs_root!();
    for backend in ["xdp:left", "packet:left"] {
        let line = Line::with_queues(2, 1)?;
        let mut sink = start(&line.middle, &format!("sink {backend}"))?;
        let report = doctor(&line.middle, || {
            freeze(&mut sink)?;
            run(&line.a, "gen xdp:eth0 --count 10000")?;
            Ok(sink.signal(Signal::CONT)?)
        })?;
        freeze(&mut sink)?;
        assert_has(
            &doctor(&line.middle, || Ok(()))?.to_string(),
            &format!("kill -CONT {}", sink.id()),
        );
        sink.signal(Signal::CONT)?;
        assert_eq!(lost(&report), [("netslice_rings", 10_000 - stop(sink)?.account.received)]);
        assert_eq!(
            report.to_string().contains("queue 0 of 2 took 100% of the packets"),
            backend == "xdp:left"
        );
    }
    Ok(())
}

/// A kernel bridge that drops by an nftables rule, between two devices of namespace A.
fn device_under_test(rule: &str) -> io::Result<Line> {
    let line = Line::new()?;
    line.middle.veth("out", &line.a, "eth1", 1)?;
    line.middle.kernel_bridge("bridge", &["left", "out"])?;
    line.middle.output("nft add table netdev t")?;
    line.middle
        .output("nft add chain netdev t c { type filter hook ingress device left priority 0 ; }")?;
    line.middle.output(&format!("nft add rule netdev t c udp dport 9 {rule} drop"))?;
    Ok(line)
}

/// The exit code and the report of a `gen --sink` through the device under test.
fn verdict(line: &Line, flags: &str) -> io::Result<(Option<i32>, Value)> {
    let ended =
        spawn_under(&line.a, "", &format!("gen eth0 --sink eth1 --drain 300ms {flags}"))?.wait()?;
    Ok((
        ended.status.code(),
        serde_json::from_str(&ended.stdout).map_err(|_| io::Error::other(ended.stderr))?,
    ))
}

#[test]
fn the_verdict_names_the_packets_that_were_lost() -> Test {
    needs_root!("nft");
    // The rule matches the sequence number in the stamp, which each of the two flows has once.
    let line = device_under_test("@th,112,32 { 0, 100-104, 499 }")?;
    let folder = Folder::new();
    let (code, report) = verdict(
        &line,
        &format!("--count 1000 --flows 2 --max-loss 1% --plot {}", folder.file("plot.svg")),
    )?;
    assert_eq!(
        report["lost_ranges"],
        json!([{"first": 0, "count": 2}, {"first": 200, "count": 10}, {"first": 998, "count": 2}])
    );
    assert_eq!((code, &report["lost"], &report["valid"]), (Some(3), &json!(14), &json!(true)));
    assert_eq!(report["ports"][1]["time_source"], "kernel");
    assert!(report["counters"].is_null() && report["inter_arrival_ns"]["p50"].as_u64() > Some(0));
    assert_has(&std::fs::read_to_string(folder.file("plot.svg"))?, "Latency: min");

    assert_eq!(verdict(&line, "--count 1000 --max-loss 1%")?.0, Some(0));
    assert_eq!(verdict(&line, "--count 1000 --max-p99 1ns")?.0, Some(4));
    let (code, report) = verdict(&line, "--count 20000 --rate 900Mpps --max-loss 50%")?;
    assert_eq!(code, Some(5));
    assert_has(&report["invalid_because"].to_string(), "missed its rate");
    Ok(())
}

#[test]
fn a_run_that_lost_packets_in_our_own_receiver_is_invalid() -> Test {
    needs_root!("nft");
    let line = device_under_test("udp sport 1")?;
    let mut tester = start(&line.a, "gen packet:eth0 --sink eth1,ring=64 --rate 100pps")?;
    freeze(&mut tester)?;
    run(&line.a, "gen packet:eth0 --count 1000")?;
    tester.signal(Signal::CONT)?;
    assert_has(&tester.stop()?.json()?["invalid_because"].to_string(), "our own receiver lost");
    Ok(())
}

#[test]
fn the_search_finds_the_rate_from_which_packets_are_lost() -> Test {
    needs_root!("nft");
    // In a trial of 0.2 s, packet 200 is sent only above 1,000 packets a second.
    let (_, report) =
        verdict(&device_under_test("@th,112,32 200")?, "--search --rate 4kpps --duration 200ms")?;
    let trials = report["search"]["trials"].as_array().unwrap();
    assert!(
        trials
            .iter()
            .all(|trial| trial["lost"] == u64::from(trial["offered"].as_u64() > Some(200))),
        "{trials:?}"
    );
    let passed = trials.iter().filter(|trial| trial["lost"] == 0 && trial["valid"] == true);
    assert_eq!(
        report["search"]["rate"].as_f64(),
        passed.filter_map(|trial| trial["rate"].as_f64()).reduce(f64::max)
    );
    assert!(trials.len() > 5, "{trials:?}");
    Ok(())
}

#[test]
fn a_sink_takes_test_traffic_and_leaves_what_the_host_routes() -> Test {
    needs_root!("ip");
    for backend in BACKENDS {
        let line = Line::new()?.address_subnets()?;
        line.middle.sysctl("ipv4/ip_forward", "1")?;
        line.middle.sysctl("ipv6/conf/all/forwarding", "1")?;
        let left = port(backend, "left");
        let sink = start(&line.middle, &format!("sink {left}"))?;
        for (near, far) in Line::B.into_iter().zip(Line::FAR) {
            let (client, server) = transfer::connect(&line.a, &line.b, far)?;
            transfer::tcp(&client, &server, 1 << 20)?;
            let [sender, receiver] = transfer::udp_pair([(&line.a, near), (&line.b, far)])?;
            // This starts like a stamp, as some encrypted datagrams do.
            sender.send(&[0x9e, 0x51].repeat(50))?;
            assert_eq!(receiver.recv(&mut [0; 200])?, 100);
        }
        // Only the first stays with the host: it is for a port of the host that the sink does not claim.
        for flags in [
            "--dst 198.19.0.1 --dst-port 5000",
            "--dst 198.19.0.1",
            "--dst 198.19.0.7 --dst-port 5000",
            "--dst 198.19.0.7 --dst-port 5000 --vlan 7",
            "--dst 198.19.0.7 --dst-port 5000 --size 1500",
            "--dst 2001:db8:1::7 --dst-port 5000",
            "--dst 2001:db8:1::7 --dst-port 5000 --size 81",
        ] {
            run(&line.a, &format!("gen packet:eth0 --count 50 {flags}"))?;
        }
        let report = sink.stop()?.json()?;
        assert_eq!([&report["received"], &report["test_packets"]], [300, 300], "{backend}");

        let wider = start(&line.middle, &format!("sink {left},filter=udp --count 1"))?;
        Probe::on(&line.a)?.send(&udp("198.18.0.1:1", "198.19.7.7:2").build());
        assert_eq!(summary(wider.wait()?)?.account.consumed, 1);
    }
    Ok(())
}

#[test]
fn a_sink_leaves_unstamped_udp_to_its_ports_unless_that_is_for_the_host() -> Test {
    needs_root!("ip");
    let wake_on_lan = [0xff; 102];
    for backend in BACKENDS {
        let line = Line::new()?.address_subnets()?;
        line.middle.sysctl("ipv4/ip_forward", "1")?;
        let guest = line.b.run(|| UdpSocket::bind("0.0.0.0:9"))?;
        guest.set_read_timeout(Some(Duration::from_secs(10)))?;
        let sender = line.a.run(|| UdpSocket::bind("0.0.0.0:0"))?;
        // The default takes stamped packets to any port, and a range only its own.
        for (flags, stamped) in [("", 30), ("--dst-port 1-2000", 20)] {
            let sink = start(&line.middle, &format!("sink {} {flags}", port(backend, "left")))?;
            sender.send_to(&wake_on_lan, "198.19.0.1:9")?;
            sender.send_to(&wake_on_lan, (Line::FAR[0], 9))?;
            assert_eq!(guest.recv(&mut [0; 200])?, wake_on_lan.len());
            let broadcast = udp("198.18.0.1:1", "255.255.255.255:9").payload(&wake_on_lan);
            Probe::on(&line.a)?.send(&broadcast.build());
            for to in ["198.19.0.7", "255.255.255.255", "198.19.0.7 --dst-port 5000"] {
                run(&line.a, &format!("gen packet:eth0 --count 10 --dst {to}"))?;
            }
            let report = sink.stop()?.json()?;
            assert_eq!(report["test_packets"], stamped, "{backend} {flags}");
            assert_eq!(report["received"], stamped + 1, "{backend} {flags}");
        }
    }
    Ok(())
}

#[test]
fn a_verdict_follows_test_traffic_whose_port_the_device_changes() -> Test {
    needs_root!("nft");
    let line = device_under_test("udp sport 1")?;
    line.middle.output("nft add rule netdev t c udp dport 5000 udp dport set 6000")?;
    let (code, report) = verdict(&line, "--count 500 --dst-port 5000 --max-loss 0")?;
    assert_eq!(code, Some(0), "{report}");
    assert_eq!(report["per_flow"][0]["destination"], "198.19.0.1:6000");
    Ok(())
}
