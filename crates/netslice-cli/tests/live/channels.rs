//! Programs without privilege on a port that another process holds.

use crate::site::*;
use crate::support::*;
use netslice_lab::{Line, Process, Signal, transfer};

const NOBODY: u32 = 65_534;

fn send(line: &Line, port: u16, count: u64) -> std::io::Result<()> {
    run(
        &line.a,
        &format!("gen eth0 --src 198.18.0.0/24 --dst-port {port} --rate 2kpps --count {count}"),
    )
    .map(drop)
}

#[test]
fn the_first_match_wins_and_the_next_takes_over_when_it_dies() -> Test {
    needs_root!("setpriv");
    let site = Site::new();
    let line = Line::new()?;
    let holder = site.start_in(&line.middle, "share left $s --mode 666")?;
    let mut narrow = site.start("sink channel:$s,filter=udp~dst~port~7")?;
    let wide = site.start_as(NOBODY, "sink channel:$s,filter=udp~dst~portrange~7-8")?;
    for port in [7, 8, 9] {
        send(&line, port, 100 * u64::from(port))?;
    }
    site.await_stats(&narrow, "its packets", |stats| stats.account.received == 700)?;
    narrow.signal(Signal::KILL)?;
    site.await_stats(&holder, "the channel to close", |stats| {
        stats.ports[1].peers.unwrap().links == 1
    })?;
    send(&line, 7, 50)?;
    let account = stop(holder)?.account;
    assert!(account.sent == 1550 && account.dropped["no_channel"] >= 900, "{account}");
    assert_eq!(faultless(wide.stop()?)?, 850);
    Ok(())
}

#[test]
fn programs_with_one_filter_share_by_flow_or_in_turn() -> Test {
    needs_root!();
    for (spread, flows) in [("flow", 254), ("round-robin", 3 * 254)] {
        let site = Site::new();
        let line = Line::new()?;
        let holder = site.start_in(&line.middle, "share left $s")?;
        let sinks = [(); 3].map(|()| {
            site.start(&format!("sink channel:$s,filter=udp~port~9,spread={spread}")).unwrap()
        });
        send(&line, 9, 3 * 512)?;
        stop(holder)?;
        let reports = sinks.map(|sink| sink.stop().unwrap().json().unwrap());
        let each = |field: &str| reports.each_ref().map(|report| report[field].as_u64().unwrap());
        assert_eq!(each("flows").iter().sum::<u64>(), flows);
        assert_eq!(each("test_packets").iter().sum::<u64>(), 3 * 512);
        let least_share = if spread == "flow" { 301 } else { 512 };
        assert!(each("test_packets").iter().all(|&count| count >= least_share));
    }
    Ok(())
}

#[test]
fn a_program_can_change_drop_pass_on_and_send_its_own() -> Test {
    needs_root!("setpriv");
    for user in [0, NOBODY] {
        let site = Site::new();
        let line = Line::new()?.address_hosts()?;
        let holder = site.start_in(&line.middle, "bridge left,share=$s,share-mode=666 right")?;
        let programs = [
            site.start_as(user, "bridge channel:$s,filter=tcp channel:$s,inner")?,
            site.start_as(
                user,
                "bridge channel:$s,filter=udp~port~7 channel:$s,inner --swap-macs",
            )?,
            site.start_as(user, "sink channel:$s,filter=udp~port~8")?,
        ];
        let (client, server) = transfer::connect(&line.a, &line.b, Line::B[0])?;
        transfer::tcp(&client, &server, 8 << 20)?;

        let mut near = Probe::on(&line.a)?;
        let mut far = Probe::on(&line.b)?;
        let frames = [8, 7, 9]
            .map(|port| udp("198.18.0.1:1", &format!("198.19.0.1:{port}")).min_len(60).build());
        near.send_all(&frames);
        let swapped = [&frames[1][6..12], &frames[1][..6], &frames[1][12..]].concat();
        let seen =
            far.receive_until(|seen| seen.contains(&swapped) && seen.contains(&frames[2]))?;
        assert!(!seen.contains(&frames[0]) && !seen.contains(&frames[1]));

        summary(site.start_as(user, "gen channel:$s --count 10 --size 99")?.wait()?)?;
        near.receive_until(|seen| seen.iter().filter(|frame| frame.len() == 95).count() == 10)?;
        let [tcp, ..] = programs.map(|program| stop(program).unwrap());
        assert!(tcp.ports[0].counts.received_bytes > 8 << 20);
        stop(holder)?;
    }
    Ok(())
}

/// Whether `text` stands in any memfd that the tool has open.
fn shared_memory_has(tool: &Process, text: &[u8]) -> bool {
    for entry in std::fs::read_dir(format!("/proc/{}/fd", tool.id())).unwrap().flatten() {
        let Ok(name) = entry.path().read_link() else { continue };
        if name.to_string_lossy().contains("memfd") {
            let bytes = std::fs::read(entry.path()).unwrap();
            if bytes.windows(text.len()).any(|window| window == text) {
                return true;
            }
        }
    }
    false
}

#[test]
fn another_users_program_has_only_its_own_packets_in_its_memory() -> Test {
    needs_root!("setpriv");
    let site = Site::new();
    let line = Line::new()?;
    let _holder = site.start_in(&line.middle, "share left $s --mode 666")?;
    let programs = [0, NOBODY].map(|user| {
        site.start_as(user, &format!("sink channel:$s,filter=udp~port~{}", 7 + user % 3)).unwrap()
    });
    let mut probe = Probe::on(&line.a)?;
    for (port, text) in [(7, b"for root alone"), (9, b"for nobody too")] {
        probe.send(&udp("198.18.0.1:1", &format!("198.19.0.1:{port}")).payload(text).build());
    }
    netslice_lab::wait_until("the packets", || {
        shared_memory_has(&programs[0], b"for root alone")
            && shared_memory_has(&programs[1], b"for nobody too")
    })?;
    assert!(!shared_memory_has(&programs[1], b"for root alone"));
    Ok(())
}

#[test]
fn access_goes_by_the_sockets_permissions_and_by_user() -> Test {
    needs_root!("setpriv");
    let site = Site::new();
    let _holders = [
        site.start("share null:,flows=0 $private")?,
        site.start(&format!("share null:,flows=0 $group --mode 660 --group {NOBODY}"))?,
        site.start("share null:,flows=0 $listed --mode 666 --user 1234")?,
    ];
    let attach = |user, socket: &str| {
        site.start_as(user, &format!("sink channel:${socket}"))
            .map(drop)
            .map_err(|error| error.to_string())
    };
    assert_has(&attach(NOBODY, "private").unwrap_err(), "permission denied; ask its owner");
    assert_has(&attach(1234, "group").unwrap_err(), "permission denied");
    assert_has(&attach(NOBODY, "listed").unwrap_err(), "user 65534 is not allowed");
    assert_eq!([attach(NOBODY, "group"), attach(1234, "listed")], [Ok(()), Ok(())]);
    Ok(())
}

#[test]
fn a_program_that_stops_or_writes_nonsense_costs_the_others_nothing() -> Test {
    needs_root!("setpriv");
    let site = Site::new();
    let line = Line::new()?;
    let holder = site.start_in(&line.middle, "share packet:left,ring=16384 $s --mode 666")?;
    let mut stopped = site.start("sink channel:$s,filter=udp~port~7")?;
    let garbled = site.start_as(NOBODY, "sink channel:$s,filter=udp~port~8")?;
    let healthy = site.start("sink channel:$s,filter=udp~port~9")?;
    freeze(&mut stopped)?;
    run(&line.a, "gen eth0 --dst-port 7 --count 10000 --rate 50kpps")?;
    for seed in 1..10 {
        scribble(&garbled, seed);
        send(&line, 8, 20)?;
    }
    send(&line, 9, 1000)?;
    let account = stop(holder)?.account;
    assert!(account.dropped["channel_full"] > 9000, "{account}");
    assert_eq!(faultless(healthy.stop()?)?, 1000);
    Ok(())
}
