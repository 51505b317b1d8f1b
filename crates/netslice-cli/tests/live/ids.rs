//! The intrusion detector, on captures and between real hosts.

use crate::captures::{corpus, ethernet_recording};
use crate::site::{Site, faultless};
use crate::support::*;
use netslice::wire::Builder;
use netslice::wire::capture::Format;
use netslice::wire::header::Tcp;
use netslice_lab::{Line, Signal, transfer, wait_until};
use serde_json::Value;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

fn rule(action: &str, content: &str, sid: u32) -> String {
    format!("{action} ip any any -> any any (content:\"{content}\"; sid:{sid};)\n")
}

pub fn events(path: &str) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap_or_default();
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn await_alert(path: &str, sid: u32) -> io::Result<()> {
    wait_until("an alert", || {
        events(path).iter().any(|event| event["alert"]["signature_id"] == sid)
    })
}

/// The checks of a case's `test.yaml` that are about alerts: a count, and fields with their values.
fn expectations(yaml: &str) -> Vec<(usize, Vec<(String, String)>)> {
    let read = |check: &str| {
        let pairs = check.lines().filter_map(|line| line.trim().split_once(": "));
        let mut pairs: Vec<_> = pairs
            .map(|(key, value)| (format!("/{}", key.replace('.', "/")), value.to_owned()))
            .collect();
        (pairs.remove(0).1.parse().unwrap(), pairs)
    };
    yaml.split("- filter:")
        .skip(1)
        .filter(|check| check.contains("event_type: alert"))
        .map(read)
        .collect()
}

#[test]
fn every_case_of_the_corpus_gives_its_alerts() -> Test {
    let all = corpus();
    let mut cases = 0;
    for capture in all.iter().filter(|path| path.with_file_name("test.rules").exists()) {
        let site = Site::new();
        let rules = capture.with_file_name("test.rules");
        summary(
            site.start(&format!(
                "ids --rules {} pcap:{} --alerts $eve",
                rules.display(),
                capture.display()
            ))?
            .wait()?,
        )?;
        let events = events(&site.path("eve"));
        let checks = expectations(&fs::read_to_string(capture.with_file_name("test.yaml"))?);
        assert!(!checks.is_empty());
        // This case is written for a Suricata that ignores connections without a handshake. With
        // `stream.midstream`, which is how the detector works, Suricata 7.0.10 alerts once.
        let is_midstream = capture.ends_with("alert-no-3whs-established/no-3whs.pcap");
        for (count, fields) in checks {
            let count = if is_midstream { 1 } else { count };
            let has = |event: &Value, (key, value): &(String, String)| {
                event.pointer(key).is_some_and(|it| it.to_string().trim_matches('"') == value)
            };
            let matching =
                events.iter().filter(|event| fields.iter().all(|field| has(event, field)));
            assert_eq!(matching.count(), count, "{capture:?} {fields:?} {events:?}");
        }
        cases += 1;
    }
    assert!(cases >= 5 || all.is_empty());
    Ok(())
}

/// 600 flows, in each of which `evil` lies across two segments that come in the wrong order.
pub fn split_signatures() -> Vec<Vec<u8>> {
    let segment = |host: u16, (flags, at, text): (u8, u32, &str)| {
        let client = ([198, 18, (host >> 8) as u8, host as u8], 2000).into();
        Builder::tcp(client, ([198, 19, 0, 1], 80).into(), flags)
            .sequence(at, 1)
            .payload(text.as_bytes())
            .build()
    };
    let steps = [(Tcp::SYN, 0, ""), (Tcp::ACK, 3, "il"), (Tcp::ACK, 1, "ev")];
    steps.into_iter().flat_map(|step| (0..600).map(move |host| segment(host, step))).collect()
}

pub fn site_with_capture() -> io::Result<Site> {
    let site = Site::new();
    let frames = split_signatures();
    fs::write(site.path("in.pcap"), ethernet_recording(Format::Pcap, &frames))?;
    fs::write(site.path("a.rules"), rule("drop", "evil", 1)).map(|()| site)
}

#[test]
fn every_mapping_gives_the_same_alerts() -> Test {
    let site = site_with_capture()?;
    let alerts = |flags: &str| {
        let ended =
            site.run(&format!("ids --rules $a.rules pcap:$in.pcap --quiet {flags}"))?.success()?;
        let mut lines: Vec<_> = ended
            .stdout
            .lines()
            .filter(|line| line.contains("[1:1:0]"))
            .map(String::from)
            .collect();
        lines.sort();
        io::Result::Ok(lines)
    };
    let expected = alerts("--slices 1")?;
    assert_eq!(expected.len(), 600);
    let replicated = "--mapping decode:replicas=2 --mapping reassemble:replicas=3 --mapping detect:replicas=4 --mapping log:replicas=2";
    for flags in ["", "--mapping detect:replicas=3", replicated] {
        assert_eq!(alerts(flags)?, expected, "{flags}");
    }
    Ok(())
}

#[test]
fn alerts_rotate_go_to_syslog_and_a_full_disk_is_an_error() -> Test {
    let site = site_with_capture()?;
    let ids = "ids --rules $a.rules pcap:$in.pcap";
    site.run(&format!("{ids} --alerts $eve --rotate-size 100kB"))?.success()?;
    let files = ["eve", "eve.1", "eve.2", "eve.3", "eve.4", "eve.5"].map(|name| site.path(name));
    assert_eq!(files.iter().map(|file| events(file).len()).sum::<usize>(), 600);
    assert!(files[..3].iter().all(|file| fs::metadata(file).unwrap().len() <= 100_000));
    site.run(&format!("{ids} --alerts $few --rotate-size 10kB --keep 2"))?.success()?;
    assert_eq!(["few.2", "few.3"].map(|name| fs::exists(site.path(name)).unwrap()), [true, false]);

    let daemon = UnixDatagram::bind(site.path("log"))?;
    daemon.set_read_timeout(Some(Duration::from_secs(60)))?;
    let tool = site.start(&format!("{ids} --syslog=$log"))?;
    let mut message = [0; 1000];
    for _ in 0..600 {
        let len = daemon.recv(&mut message)?;
        assert_has(str::from_utf8(&message[..len])?, "<36>netslice: 2023-11-14T22:13:20.");
    }
    assert_eq!(tool.wait()?.json()?["alerts_written"], 600);
    assert_has(&refusal(site.run(&format!("{ids} --alerts /dev/full"))?), "write alerts");
    Ok(())
}

#[test]
fn check_reads_a_folder_and_shows_what_is_skipped() -> Test {
    let site = site_with_capture()?;
    fs::write(site.path("b.rules"), "\n\nalert tcp $NOWHERE any -> any any (sid:2;)")?;
    let report = site.run("ids --check --rules $")?.success()?.stdout;
    assert_has(&report, "b.rules:3: addresses: $NOWHERE is not set");
    assert_has(&report, "1 loaded, 1 skipped");
    assert_eq!(
        site.run("ids --check --rules $ --var NOWHERE=any --json")?.json()?["rules_loaded"],
        2
    );
    for flags in ["--check", "pcap:$in.pcap"] {
        assert_has(
            &refusal(site.run(&format!("ids --rules $b.rules {flags}"))?),
            "none can be used",
        );
    }
    fs::write(site.path("b.rules"), "x\n".repeat(3 << 20))?;
    assert_has(&refusal(site.run("ids --check --rules $")?), "over 2097152 lines");
    Ok(())
}

#[test]
fn inline_it_passes_real_tcp_and_blocks_a_signature_in_two_writes() -> Test {
    needs_root!();
    for ports in ["left right", "xdp:left xdp:right --mapping detect:replicas=2"] {
        let site = Site::new();
        let line = Line::new()?.address_hosts()?;
        fs::write(site.path("a.rules"), rule("drop", "an evil signature", 1))?;
        let ids =
            site.start_in(&line.middle, &format!("ids --rules $a.rules {ports} --alerts $eve"))?;
        for (earlier, server) in Line::B.into_iter().enumerate() {
            let (mut client, mut server) = transfer::connect(&line.a, &line.b, server)?;
            transfer::tcp(&client, &server, 8 << 20).and(transfer::tcp(
                &server,
                &client,
                8 << 20,
            ))?;
            client.write_all(b"an evil ")?;
            server.read_exact(&mut [0; 8])?;
            client.write_all(b"signature")?;
            wait_until("the alert", || events(&site.path("eve")).len() == earlier + 1)?;
            let blocked =
                |stats: &netslice::Summary| stats.account.dropped.get("flow_blocked").copied();
            let before = blocked(&site.stats(&ids)?);
            site.await_stats(&ids, "a retransmission", |stats| blocked(stats) > before)?;
            server.set_nonblocking(true)?;
            assert_eq!(
                server.read(&mut [0]).map_err(|error| error.kind()),
                Err(io::ErrorKind::WouldBlock)
            );
            // A FIN would be repeated and blocked too, and pass for the next flow's retransmission.
            for end in [client, server] {
                rustix::net::sockopt::set_socket_linger(end, Some(Duration::ZERO))?;
            }
        }
        assert_eq!((stop(ids)?.account.dropped["rule"], events(&site.path("eve")).len()), (2, 2));
        assert!(
            events(&site.path("eve")).iter().all(|event| event["alert"]["action"] == "blocked")
        );
    }
    Ok(())
}

#[test]
fn sighup_swaps_the_rules_and_the_log_without_losing_a_packet() -> Test {
    needs_root!();
    let site = Site::new();
    let line = Line::new()?.address_hosts()?;
    fs::write(site.path("a.rules"), rule("alert", "a signature", 1))?;
    let mut ids = site.start_in(
        &line.middle,
        "ids --rules $a.rules packet:left,ring=65536 right --alerts $eve",
    )?;
    let sink = start(&line.b, "sink packet:eth0,ring=65536")?;
    let sender = start(&line.a, "gen packet:eth0 --rate 10kpps")?;
    let [near, _far] = transfer::udp_pair([(&line.a, Line::A[0]), (&line.b, Line::B[0])])?;
    for sid in 2..12 {
        site.await_traffic(&ids, 200)?;
        fs::write(site.path("a.rules"), rule("alert", "a signature", sid))?;
        fs::rename(site.path("eve"), site.path("old"))?;
        ids.signal(Signal::HUP)?;
        wait_until("the reload", || {
            ids.stderr().matches("reloaded the rules").count() == sid as usize - 1
                && fs::metadata(site.path("eve")).is_ok()
        })?;
        near.send(b"a signature")?;
        await_alert(&site.path("eve"), sid)?;
    }
    fs::write(site.path("a.rules"), "nonsense")?;
    ids.signal(Signal::HUP)?;
    wait_until("the refusal", || ids.stderr().contains("not reloaded"))?;
    let sent = stop(sender)?.account.sent;
    near.send(b"a signature")?;
    wait_until("the old rule", || events(&site.path("eve")).len() == 2)?;
    assert_eq!((stop(ids)?.account.total_dropped(), faultless(sink.stop()?)?), (0, sent));
    Ok(())
}

#[test]
fn watching_sees_both_directions_and_never_stalls_the_host() -> Test {
    needs_root!("ip", "tcpdump");
    let site = Site::new();
    let line = Line::new()?.address_subnets()?;
    fs::write(site.path("a.rules"), rule("alert", "question", 1) + &rule("alert", "answer", 2))?;
    let mut recorder = line.middle.command("tcpdump");
    recorder.args([
        "-Z",
        "root",
        "-U",
        "--immediate-mode",
        "-i",
        "left",
        "-w",
        &site.path("in.pcap"),
        "tcp",
    ]);
    let recorder = netslice_lab::Process::spawn(&mut recorder)?.saying("listening")?;
    let mut ids =
        site.start_in(&line.middle, "ids --rules $a.rules left --alerts $eve --verify-checksums")?;
    let (mut client, mut server) = transfer::connect(&line.a, &line.middle, Line::A[0])?;
    client.write_all(b"question").and(server.read_exact(&mut [0; 8]))?;
    server.write_all(b"answer").and(client.read_exact(&mut [0; 6]))?;
    await_alert(&site.path("eve"), 1).and(await_alert(&site.path("eve"), 2))?;
    wait_until("the capture", || {
        fs::read(site.path("in.pcap")).is_ok_and(|it| it.windows(6).any(|it| it == b"answer"))
    })?;
    recorder.stop()?.success()?;
    for (flags, expected) in [("", 2), ("--verify-checksums", 0)] {
        let ended = site.start(&format!("ids --rules $a.rules pcap:$in.pcap {flags}"))?.wait()?;
        assert_eq!(ended.json()?["alerts_written"], expected);
    }
    for _ in 0..2 {
        line.a.output("ip neigh flush all").and(line.middle.output("ip neigh flush all"))?;
        transfer::tcp(&client, &server, 4 << 20).and(transfer::tcp(&server, &client, 4 << 20))?;
        freeze(&mut ids)?;
    }
    Ok(())
}

fn health(site: &Site) -> io::Result<Value> {
    Ok(serde_json::from_str(&site.run("ctl health --json")?.stdout)?)
}

#[test]
fn a_reload_that_would_lose_a_drop_rule_changes_nothing_and_says_so() -> Test {
    needs_root!();
    let site = Site::new();
    let line = Line::new()?.address_hosts()?;
    let drop = rule("drop", "evil", 1);
    let other = rule("alert", "other", 2);
    fs::write(site.path("a.rules"), &drop)?;
    let mut ids = site.start_in(&line.middle, "ids --rules $a.rules left right --alerts $eve")?;
    assert_eq!(health(&site)?["health"], "healthy");

    fs::write(site.path("a.rules"), other.clone() + &drop.replace("content", "contnet"))?;
    ids.signal(Signal::HUP)?;
    wait_until("the refusal", || ids.stderr().contains("error: not reloaded"))?;
    let answer = health(&site)?;
    assert_eq!(answer["health"], "degraded");
    assert_has(&answer["reasons"].to_string(), "a.rules:2: contnet");
    let [near, far] = transfer::udp_pair([(&line.a, Line::A[0]), (&line.b, Line::B[0])])?;
    near.send(b"evil").and(near.send(b"benign"))?;
    assert_eq!(far.recv(&mut [0; 9])?, b"benign".len());

    fs::write(site.path("a.rules"), other + &drop)?;
    ids.signal(Signal::HUP)?;
    wait_until("recovery", || health(&site).is_ok_and(|answer| answer["health"] == "healthy"))?;
    assert_has(&site.run("ctl rules --json")?.json()?.to_string(), r#""loaded":2"#);
    assert_eq!(stop(ids)?.account.dropped["rule"], 1);
    Ok(())
}

#[test]
fn a_watcher_that_cannot_write_its_alerts_has_failed() -> Test {
    needs_root!();
    let site = Site::new();
    let line = Line::new()?;
    fs::write(site.path("a.rules"), "alert udp any any -> any any (sid:1;)")?;
    let flags = "--rules $a.rules --alerts /dev/full --max-flows 10";
    let ids = site.start_in(&line.middle, &format!("ids left {flags}"))?;
    run(&line.a, "gen packet:eth0 --count 500 --flows 500")?;
    wait_until("the failure", || health(&site).is_ok_and(|answer| answer["health"] == "failed"))?;
    assert_has(&health(&site)?["reasons"].to_string(), "write alerts");
    wait_until("a warning", || ids.stderr().contains("warning: the flow table is full"))?;
    Ok(())
}

#[test]
fn fail_open_passes_a_head_that_is_too_long() -> Test {
    let site = Site::new();
    let head =
        format!("GET / HTTP/1.1\r\nCookie: {}\r\nUser-Agent: evil\r\n\r\n", "c".repeat(33_000));
    let segment = |(index, bytes): (usize, &[u8])| {
        let builder =
            Builder::tcp(([198, 18, 0, 1], 2000).into(), ([198, 19, 0, 1], 80).into(), Tcp::ACK);
        builder.sequence(1000 * index as u32, 1).payload(bytes).build()
    };
    let frames: Vec<_> = head.as_bytes().chunks(1000).enumerate().map(segment).collect();
    fs::write(site.path("in.pcap"), ethernet_recording(Format::Pcap, &frames))?;
    let rule = r#"drop http any any -> any any (http.user_agent; content:"evil"; sid:1;)"#;
    fs::write(site.path("a.rules"), rule)?;
    for (flag, passed) in [("", 32), ("--fail-open", 34)] {
        let ids = format!("ids --rules $a.rules pcap:$in.pcap pcap:$out.pcap,write {flag}");
        let account = summary(site.start(&ids)?.wait()?)?.account;
        assert_eq!([account.sent, account.counters["heads_too_long"]], [passed, 1]);
    }
    Ok(())
}

#[test]
fn a_variable_holds_for_the_files_before_its_own() -> Test {
    let site = site_with_capture()?;
    fs::write(site.path("a.rules"), rule("alert", "evil", 1).replace("-> any", "-> $HOME_NET"))?;
    fs::write(site.path("variables.rules"), "ipvar HOME_NET 198.19.0.0/16")?;
    let ended = site.start("ids --rules $ pcap:$in.pcap --alerts $eve")?.wait()?;
    assert_eq!(ended.json()?["alerts_written"], 600);
    Ok(())
}

#[test]
fn a_rule_file_in_utf16_is_read() -> Test {
    let site = Site::new();
    let text = format!("\u{feff}{}", rule("alert", "evil", 1));
    let bytes: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(site.path("a.rules"), bytes)?;
    let checked = site.run("ids --rules $a.rules --check --json")?;
    assert_eq!(checked.json()?["rules_loaded"], 1);
    Ok(())
}

#[test]
fn checking_a_graph_refuses_a_log_that_a_start_would() -> Test {
    let site = site_with_capture()?;
    let stages =
        ["decode", "reassemble", "detect", "log"].map(|it| format!("stages.{it}.type = '{it}'\n"));
    let check = |alerts: &str| {
        let graph = format!(
            "links = ['in -> decode -> reassemble -> detect -> log', 'decode.1 -> log']\n\
             ports.in = 'pcap:{}'\n{}\
             [services.ids]\ntype = 'ids'\nmode = 'offline'\nrules = 'a.rules'\nalerts = '{alerts}'\n",
            site.path("in.pcap"),
            stages.concat()
        );
        fs::write(site.path("g.toml"), graph)?;
        site.run("run $g.toml --check")
    };
    assert_has(&refusal(check("absent/eve")?), "no such file");
    assert_has(&refusal(check("g.toml")?), "the same file");
    check("eve")?.success()?;
    assert!(!fs::exists(site.path("eve"))?);
    Ok(())
}

/// Each flow begins a body that inflates without end, or a certificate that never ends.
#[test]
fn bodies_and_certificates_stay_within_the_memory_cap() -> Test {
    needs_root!("prlimit");
    const FLOWS: u16 = 6000;
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packer.write_all(&[0; 99_000])?;
    packer.flush()?;
    let body =
        [b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n", &packer.get_ref()[..]].concat();
    let certificate = [&[22, 3, 3, 0xff, 0xff, 11, 0xff, 0xff, 0xff][..], &[1; 30_000]].concat();
    let flow = |port: u16| {
        let ends = [([198, 19, 0, 1], 80).into(), ([198, 18, 0, 1], 1024 + port).into()];
        let payload = if port.is_multiple_of(8) { &certificate } else { &body };
        Builder::tcp(ends[0], ends[1], Tcp::ACK).payload(payload).build()
    };
    let site = Site::new();
    let frames: Vec<_> = (0..FLOWS).map(flow).collect();
    fs::write(site.path("in.pcap"), ethernet_recording(Format::Pcap, &frames))?;
    let rules = r#"alert http any any -> any any (file.data; content:"evil"; sid:1;)
        alert tls any any -> any any (tls.cert_subject; content:"evil"; sid:2;)"#;
    fs::write(site.path("a.rules"), rules)?;
    // Without the cap, these flows would take 800 MB.
    let mut limited = std::process::Command::new("prlimit");
    limited.args(["--data=200000000", NETSLICE]);
    let arguments = "ids --rules $a.rules pcap:$in.pcap --stream-memory 32MiB --json";
    let account = summary(site.spawn(limited, arguments)?.wait()?)?.account;
    assert!(account.counters["stream_memory_full"] > u64::from(FLOWS) / 2, "{account}");
    Ok(())
}
