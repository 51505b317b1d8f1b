//! Unmodified libpcap programs, under `netslice exec`.

use crate::c_library::{ROOT, STRICT};
use crate::captures::{ethernet_recording, packets, records, shell};
use crate::site::Site;
use crate::support::*;
use netslice::wire::Builder;
use netslice::wire::capture::Format;
use netslice_lab::{Ended, Line, Namespace, Process, transfer, wait_until};
use std::process::Command;
use std::{fs, io};

pub const DROP_IN: &str = netslice_artifact::shared_library!(netslice_pcap);

fn exec(site: &Site, inside: &Namespace, words: &str) -> io::Result<Process> {
    site.spawn(inside.command(NETSLICE), &format!("exec --summary -- {words}"))
}

/// 240 frames of many sizes, with and without VLAN tags, also in `$in.pcap`.
fn site_with_frames() -> io::Result<(Site, Vec<Vec<u8>>)> {
    let frame = |n: usize| {
        let from = [198, 18, 1, n as u8];
        let port = [22, 9][n % 2];
        let from = (from, 999).into();
        let to = ([198, 19, 0, 9], port).into();
        let builder =
            if n.is_multiple_of(3) { Builder::tcp(from, to, 2) } else { Builder::udp(from, to) };
        let builder = if n % 5 < 2 { builder.vlan(100 + n as u16 % 5, 0) } else { builder };
        builder.min_len(64 + 6 * n).build()
    };
    let site = Site::new();
    let frames = (0..240).map(frame).collect::<Vec<_>>();
    fs::write(site.path("in.pcap"), ethernet_recording(Format::Pcap, &frames))?;
    Ok((site, frames))
}

fn replay(site: &Site, inside: &Namespace, port: &str) -> io::Result<Ended> {
    site.start_in(inside, &format!("replay $in.pcap {port} --speed 0.01"))?.wait()?.success()
}

#[test]
fn tcpdump_and_dumpcap_get_the_same_packets_as_without() -> Test {
    needs_root!("tcpdump", "dumpcap");
    let (site, _) = site_with_frames()?;
    // On a device, libpcap looks past a tag by itself.
    for (filter, for_file) in
        [("port~22", "port~22~or~(vlan~and~port~22)"), ("vlan~100~and~udp", "vlan~100~and~udp")]
    {
        site.spawn(
            Command::new("tcpdump"),
            &format!("-Z root -r $in.pcap -w $expected {for_file}"),
        )?
        .wait()?
        .success()?;
        let expected = packets(site.path("expected"));
        assert!((30..=120).contains(&expected.len()));
        // tcpdump gives up root once it has the port, and before a pipe's other end has come.
        let tcpdump = format!("tcpdump -w $out/it -c {} {filter} -i", expected.len());
        let dumpcap = format!("dumpcap -P -w $out/it -c {} -f {filter} -i", expected.len());
        for (program, ready_text) in [(tcpdump, "listening on"), (dumpcap, "File: ")] {
            for port in ["", "left", "packet:left", "xdp:left", "pipe:a"] {
                shell(&format!("rm -rf {0}; mkdir -m 777 {0}", site.path("out")))?.success()?;
                let line = Line::new()?;
                // dumpcap gives up the privileges of XDP before it opens anything.
                let is_shared = port == "xdp:left" && program.starts_with("dumpcap");
                let _holder = if is_shared {
                    Some(site.start_in(&line.middle, "share xdp:left $s")?)
                } else {
                    None
                };
                let port = if is_shared { "channel:$s" } else { port };
                let reader = match port {
                    "" => site.spawn(line.middle.command("env"), &format!("{program} left"))?,
                    _ => exec(&site, &line.middle, &format!("{program} {port}"))?,
                };
                let reader = reader.saying(ready_text)?;
                let from = if port == "pipe:a" { port } else { "packet:eth0" };
                let _sender =
                    site.start_in(&line.a, &format!("replay $in.pcap {from} --speed 0.01"))?;
                let ended = reader
                    .wait()
                    .and_then(Ended::success)
                    .map_err(|error| format!("{program} {port}: {error}"))?;
                assert!(packets(site.path("out/it")) == expected, "{program} {port}");
                assert_eq!(ended.stderr.contains("\"backend\""), port.contains(':'), "{ended:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_deleted_device_ends_tcpdump_as_it_does_without() -> Test {
    needs_root!("ip", "tcpdump");
    let gone = "the device left is gone";
    for (port, words) in [("left", "disappeared"), ("packet:left", gone), ("xdp:left", gone)] {
        let site = Site::new();
        let line = Line::new()?;
        let tcpdump = exec(&site, &line.middle, &format!("tcpdump -n -i {port}"))?;
        let tcpdump = tcpdump.saying("listening on")?;
        line.middle.output("ip link delete left")?;
        let ended = tcpdump.wait()?;
        assert_has(&ended.stderr, words);
        assert!(ended.success().is_err(), "{port}");
    }
    Ok(())
}

#[test]
fn tcpreplay_sends_the_same_packets_as_without() -> Test {
    needs_root!("tcpreplay");
    let (site, frames) = site_with_frames()?;
    for port in ["eth0", "xdp:eth0", "packet:eth0"] {
        let line = Line::new()?;
        let mut far = Probe::open(
            &line.middle,
            "packet:left,filter=ip or vlan",
            netslice::port::Intake::copies(),
        )?;
        exec(&site, &line.a, &format!("tcpreplay -t -i {port} $in.pcap"))?.wait()?.success()?;
        assert!(far.receive(frames.len())? == frames, "{port}");
    }
    // tcpreplay starts first and outruns the capture. The pipe's name is longer than IFNAMSIZ.
    let inside = Namespace::new()?;
    let sender = exec(&site, &inside, "tcpreplay -t --loop 20 --intf1=pipe:$a-long-name $in.pcap")?;
    site.start("capture pipe:$a-long-name -w $out.pcap --count 4800")?.wait()?.success()?;
    // tcpreplay's libpcap handle, which only asks for the link type, shares the port with its socket.
    assert_eq!(sender.wait()?.success()?.stderr.matches("\"backend\"").count(), 1);
    assert!(packets(site.path("out.pcap")) == [&frames[..]; 20].concat());
    Ok(())
}

#[test]
fn preloading_leaves_files_and_other_names_alone() -> Test {
    needs_root!("tcpdump");
    let (site, _) = site_with_frames()?;
    let inside = Namespace::new()?;
    let tcpdump = |preload: &str, arguments: &str| {
        site.spawn(
            inside.command("env"),
            &format!("LD_PRELOAD={preload} tcpdump -Z root -n {arguments}"),
        )?
        .wait()
    };
    for arguments in
        ["-r $in.pcap -evx", "-i absent0", "-i lo:1 -d udp", "-i lo -d vlan", "-i lo -L"]
    {
        let [without, with] = [tcpdump("", arguments)?, tcpdump(DROP_IN, arguments)?];
        assert_eq!(
            (with.status, with.stdout, with.stderr),
            (without.status, without.stdout, without.stderr)
        );
    }
    tcpdump(DROP_IN, "-i pcap:$in.pcap -s 100 --nano -w $out.pcap")?.success()?;
    let cut = |(mut record, mut bytes): (netslice::wire::capture::Record, Vec<u8>)| {
        record.missing = bytes.len().saturating_sub(100) as u32;
        bytes.truncate(100);
        (record, bytes)
    };
    assert!(
        records(site.path("out.pcap"))
            .into_iter()
            .eq(records(site.path("in.pcap")).into_iter().map(cut))
    );
    assert_has(&tcpdump(DROP_IN, "-i xdp:absent0")?.stderr, "xdp:absent0: ");
    assert_has(&tcpdump(DROP_IN, "-i null: inbound")?.stderr, "pcap_setdirection");
    assert_has(&refusal(site.run("exec -- ./absent")?), "./absent: cannot run it");
    Ok(())
}

fn site_with_program() -> io::Result<Site> {
    let site = Site::new();
    let source = format!("{ROOT}/crates/netslice-cli/tests/live/c/libpcap.c");
    shell(&format!("cc {STRICT} {source} -lpcap -o {}", site.path("program")))?.success()?;
    Ok(site)
}

#[test]
fn timeouts_breakloop_epoll_and_stats() -> Test {
    needs_root!("cc");
    let site = site_with_program()?;
    for port in ["xdp:left", "packet:left", "pipe:a"] {
        let line = Line::new()?;
        let success = |program: Process| {
            program.wait().and_then(Ended::success).map_err(|error| format!("{port}: {error}"))
        };
        success(exec(&site, &line.middle, &format!("$program quiet {port}"))?)?;
        let reader = exec(&site, &line.middle, &format!("$program epoll {port} 500"))?.ready()?;
        let from = if port == "pipe:a" { port } else { "packet:eth0" };
        site.start_in(&line.a, &format!("gen {from} --count 500"))?.wait()?.success()?;
        success(reader)?;
    }
    exec(&site, &Line::new()?.middle, "$program afresh null:")?.wait()?.success()?;
    for port in ["xdp:left,ring=64", "packet:left,ring=64"] {
        let line = Line::new()?;
        let reader = exec(&site, &line.middle, &format!("$program overflow {port}"))?.ready()?;
        run(&line.a, "gen packet:eth0 --count 3000 --rate 10kpps")?;
        let stats = reader.stop()?.json()?;
        let [read, received, dropped] =
            ["read", "received", "dropped"].map(|it| stats[it].as_u64().unwrap());
        assert!(received == 3000 && read + dropped == 3000 && dropped > 1000, "{port} {stats}");
    }
    Ok(())
}

#[test]
fn a_forwarder_with_two_threads_carries_tcp() -> Test {
    needs_root!("cc");
    let site = site_with_program()?;
    let line = Line::with_queues(2, 2)?.address_hosts()?;
    let forwarder = exec(&site, &line.middle, "$program both xdp:left xdp:right")?.ready()?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::B[0])?;
    transfer::tcp(&client, &server, 4 << 20)?;
    transfer::tcp(&server, &client, 4 << 20)?;
    let ended = forwarder.stop()?.success()?;
    let ports = ended
        .stderr
        .lines()
        .filter_map(|line| serde_json::from_str::<netslice::Account>(line).ok());
    assert_eq!(
        ports.filter(|account| account.balanced() && account.sent > 2800).count(),
        2,
        "{ended:?}"
    );
    Ok(())
}

#[test]
fn copies_of_tcpdump_share_a_device_by_flow() -> Test {
    needs_root!("tcpdump");
    let (site, mut frames) = site_with_frames()?;
    let line = Line::new()?;
    let _holder = site.start_in(&line.middle, "share left $s")?;
    let start = |name| {
        exec(
            &site,
            &line.middle,
            &format!("tcpdump -Z root -U -i channel:$s -w ${name} ip or vlan"),
        )?
        .saying("listening")
    };
    let _readers = [start("0")?, start("1")?];
    replay(&site, &line.a, "packet:eth0")?;
    replay(&site, &line.a, "packet:eth0")?;
    let size = |name| fs::metadata(site.path(name)).map_or(0, |file| file.len());
    wait_until("all packets", || size("0") + size("1") == 2 * size("in.pcap"))?;
    let mut shares = ["0", "1"].map(|name| packets(site.path(name)));
    for share in &mut shares {
        share.sort();
        share.dedup();
        assert!(share.len() > 60);
    }
    let mut all = shares.concat();
    all.sort();
    frames.sort();
    assert!(all == frames);
    Ok(())
}

#[test]
fn after_a_fork_the_port_is_of_the_process_that_uses_it() -> Test {
    needs_root!("cc");
    let site = site_with_program()?;
    for port in ["xdp:left", "packet:left", "pipe:a"] {
        let line = Line::new()?;
        let refused = exec(&site, &line.middle, &format!("$program parent_first {port}"))?
            .wait()?
            .success()?;
        assert_has(&refused.stderr, &format!("netslice: {port}: "));

        let daemon = exec(&site, &line.middle, &format!("$program daemon {port} 500"))?;
        let has_said = |text| {
            wait_until(text, || daemon.stderr().contains(text))
                .map_err(|_| format!("{port}: {}", daemon.stderr()))
        };
        has_said("detached")?;
        let from = if port == "pipe:a" { port } else { "packet:eth0" };
        site.start_in(&line.a, &format!("gen {from} --count 500"))?.wait()?.success()?;
        has_said("read 500")?;
        has_said("\"received\":")?;
    }
    exec(&site, &Namespace::new()?, "$program helper_closes null:")?.wait()?.success()?;
    Ok(())
}

#[test]
fn an_alias_takes_a_device_s_place_for_libpcap_and_for_packet_sockets() -> Test {
    needs_root!("tcpdump", "tcpreplay");
    let (site, frames) = site_with_frames()?;
    let line = Line::new()?;
    let under = |words: &str| {
        site.spawn(line.a.command(NETSLICE), &format!("exec --port eth0=pipe:a -- {words}"))
    };
    let tcpdump = under("tcpdump -Z root -i eth0 -c 240 -w $out.pcap")?.saying("listening")?;
    let before = line.a.counters("eth0")?.sent;
    under("tcpreplay -t -i eth0 $in.pcap")?.wait()?.success()?;
    tcpdump.wait()?.success()?;
    assert_eq!(packets(site.path("out.pcap")), frames);
    assert!(line.a.counters("eth0")?.sent < before + 20);
    // netslice's own packet socket on that device is not the program's.
    under("tcpdump -Z root -i packet:eth0")?.saying("listening")?.stop()?.success()?;
    assert_has(&refusal(site.run("exec --port xdp:eth0 -- true")?), "eth0=xdp:eth0");
    Ok(())
}
