//! Capture files are read as they come, and what we write can be read.

use crate::captures::*;
use crate::support::*;
use netslice::wire::capture::Format;
use netslice_lab::{Line, Signal, wait_until};
use std::io::Write;

fn frames(count: usize) -> Vec<Vec<u8>> {
    (0..count)
        .map(|n| {
            udp("198.18.0.1:1", "198.19.0.1:2")
                .payload(&n.to_be_bytes())
                .min_len(60 + n % 7)
                .build()
        })
        .collect()
}

#[test]
fn every_corpus_capture_gives_the_packets_that_tshark_gives() -> Test {
    needs_root!("tshark");
    const FIELDS: &str = "frame.encap_type frame.len frame.cap_len frame.md5_hash frame.time_epoch";
    let folder = Folder::new();
    for input in corpus().iter().map(|path| path.display().to_string()) {
        let expected = tshark(&input, FIELDS)?;
        // Not every pcapng file fits the pcap format.
        let outputs: &[&str] =
            if input.ends_with("ng") { &["out.pcapng"] } else { &["out.pcapng", "out.pcap"] };
        for name in outputs {
            let summary = summary(shell(&format!(
                "netslice capture pcap:{input} -w {} --json",
                folder.file(name)
            ))?)?;
            assert_eq!(
                (summary.account.sent, &summary.ports[0].warning),
                (expected.len() as u64, &None),
                "{input}"
            );
            // A simple packet block has no time, which we write as zero.
            let plain = |rows: &[String]| {
                rows.iter()
                    .map(|row| row.trim_end_matches("\t0.000000000").trim_end().to_owned())
                    .collect::<Vec<_>>()
            };
            assert_eq!(plain(&tshark(&folder.file(name), FIELDS)?), plain(&expected), "{input}");
        }
    }
    Ok(())
}

#[test]
fn gzip_and_pipes_fed_a_byte_at_a_time_read_the_same() -> Test {
    let folder = Folder::new();
    let frames = frames(20);
    let fifo = folder.file("fifo");
    let out = folder.file("out.pcap");
    shell(&format!("mkfifo {fifo}"))?.success()?;
    for format in [Format::Pcap, Format::Pcapng] {
        let plain = ethernet_recording(format, &frames);
        let mut zipped = Vec::new();
        // In two members, as `cat a.gz b.gz` gives.
        for half in [&plain[..100], &plain[100..]] {
            flate2::write::GzEncoder::new(&mut zipped, flate2::Compression::fast())
                .write_all(half)?;
        }
        for bytes in [plain, zipped] {
            let file = folder.put("in", &bytes);
            let drip = format!("dd if={file} bs=1 status=none");
            for script in [
                format!("netslice capture pcap:{file} -w {out}"),
                format!("{drip} | netslice capture pcap:- -w - >{out}"),
                format!("{drip} of={fifo} & netslice capture pcap:{fifo} -w {out}"),
            ] {
                shell(&format!("rm -f {out}; {script}"))?.success()?;
                assert_eq!(packets(&out), frames, "{script}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_records_and_one_warning() -> Test {
    let folder = Folder::new();
    let frames = frames(2);
    for (format, ends) in
        [(Format::Pcap, &[24, 100, 177][..]), (Format::Pcapng, &[28, 60, 152, 248])]
    {
        let bytes = ethernet_recording(format, &frames);
        assert_eq!(Some(&bytes.len()), ends.last());
        for cut in (0..=bytes.len())
            .filter(|cut| cut % 9 == 0 || ends.iter().any(|end| end.abs_diff(*cut) < 2))
        {
            let ended = shell(&format!(
                "netslice capture pcap:{} -w {}",
                folder.put("in", &bytes[..cut]),
                folder.file("out")
            ))?
            .success()?;
            let whole = ends[ends.len() - 2..].iter().filter(|&&end| end <= cut).count();
            assert_eq!(packets(folder.file("out")), frames[..whole], "cut at {cut}");
            let warnings: Vec<_> =
                ended.stderr.lines().filter(|line| line.starts_with("warning")).collect();
            assert_eq!(warnings.len(), usize::from(!ends.contains(&cut)), "cut at {cut}");
            let offset = ends.iter().rfind(|&&end| end <= cut).unwrap_or(&0);
            for warning in warnings {
                assert_has(warning, &format!("offset {offset} "));
            }
        }
    }
    Ok(())
}

#[test]
fn a_run_that_cannot_start_leaves_an_old_file_alone() -> Test {
    let folder = Folder::new();
    let old = folder.put("old.pcap", b"precious");
    let good = ethernet_recording(Format::Pcap, &frames(1));
    let text = folder.put("text", b"not a capture at all");
    let input = folder.put("in", &good);
    let huge_record =
        folder.put("record", &[&good[..32], &[0xff, 0xff, 0xff, 0x7f], &good[36..]].concat());
    let huge_block = folder.put(
        "block",
        &[&ethernet_recording(Format::Pcapng, &[])[..], &[6, 0, 0, 0, 0, 0, 0, 0x70, 0, 0, 0, 0]]
            .concat(),
    );
    for (source, expected) in [
        (format!("pcap:{text}"), "neither pcap nor pcapng"),
        (format!("pcap:- <{text}"), "neither pcap nor pcapng"),
        (
            format!("pcap:{huge_record}"),
            "at offset 24, a packet of 2147483647 bytes is over the limit of 262144",
        ),
        (format!("pcap:{huge_block}"), "over the limit of 16777216"),
        (format!("pcap:{input} port nonsense"), "the filter `port nonsense`"),
        (format!("pcap:{}", folder.file("absent")), "no such file"),
        (format!("pcap:{old}"), "the same file"),
        (format!("pcap:{input} --keep 2"), "needs rotation"),
        (format!("pcap:{input} --cpus 1023"), "may not run there"),
    ] {
        assert_has(&refusal(shell(&format!("netslice capture {source} -w {old}"))?), expected);
        assert_eq!(std::fs::read(&old)?, b"precious", "{source}");
    }
    let second = folder.put("a_00002.pcap", &good);
    let base = folder.file("a.pcap");
    assert_has(
        &refusal(shell(&format!("netslice capture pcap:{second} -w {base} --rotate-count 1"))?),
        "the same file",
    );
    Ok(())
}

#[test]
fn a_full_disk_fails_and_leaves_a_readable_file() -> Test {
    needs_root!("tshark", "unshare");
    let folder = Folder::new();
    let input = folder.put("in", &ethernet_recording(Format::Pcap, &frames(20_000)));
    let disk = folder.file("disk");
    std::fs::create_dir(&disk)?;
    for name in ["out.pcap", "out.pcapng"] {
        let capture = format!("{NETSLICE} capture pcap:{input} -w {disk}/{name} --json");
        let copy = folder.file(name);
        let script = format!(
            "mount -t tmpfs -o size=100k none {disk} && {capture}; code=$?; cp {disk}/{name} {copy}; exit $code"
        );
        let ended = shell(&format!("unshare --mount sh -c '{script}'"))?;
        let account = serde_json::from_str::<netslice::Summary>(&ended.stdout)?.account;
        assert_has(&refusal(ended), "no space left");
        assert!(
            account.balanced() && account.sent > 1000 && account.dropped["write_failed"] > 0,
            "{account}"
        );
        assert_eq!(tshark(&copy, "frame.len")?.len() as u64, account.sent);
    }
    Ok(())
}

#[test]
fn rotation_by_size_count_and_time_hold_together() -> Test {
    needs_root!();
    let line = Line::new()?;
    let folder = Folder::new();
    let limits = "--rotate-size 20kB --rotate-count 100 --rotate-time 200ms";
    let capture =
        start(&line.middle, &format!("capture left -w {} {limits}", folder.file("all.pcapng")))?;
    wait_until("files on a silent link", || folder.list("all").len() >= 3)?;
    run(&line.a, "gen eth0 --count 1000")?;
    run(&line.a, "gen eth0 --count 100 --size 1500")?;
    assert_eq!(stop(capture)?.account.sent, 1100);
    let files = folder.list("all");
    let sizes: Vec<_> = files.iter().map(|file| std::fs::metadata(file).unwrap().len()).collect();
    let counts: Vec<_> = files.iter().map(|file| packets(file).len()).collect();
    assert!((18_001..=20_000).contains(sizes.iter().max().unwrap()), "{sizes:?}");
    assert_eq!(counts.iter().max(), Some(&100), "{counts:?}");
    assert_eq!(counts.iter().sum::<usize>(), 1100);

    let input = folder.put("in", &ethernet_recording(Format::Pcap, &frames(50)));
    shell(&format!(
        "netslice capture pcap:{input} -w {} --rotate-count 10 --keep 2",
        folder.file("few.pcap")
    ))?
    .success()?;
    assert_eq!(
        folder.list("few"),
        ["few_00004.pcap", "few_00005.pcap"].map(|name| folder.file(name))
    );
    assert_eq!(packets(folder.file("few_00005.pcap")), frames(50)[40..]);
    Ok(())
}

#[test]
fn capture_sees_both_directions_cuts_to_length_and_takes_nothing() -> Test {
    needs_root!("tshark");
    let line = Line::new()?.address_hosts()?;
    let folder = Folder::new();
    line.middle.add_address("left", Line::addresses(3)[0], 24)?;
    let sockets = netslice_lab::transfer::udp_pair([
        (&line.a, Line::A[0]),
        (&line.middle, Line::addresses(3)[0]),
    ])?;
    for (flags, expected) in [
        ("udp", &["0x00000001\t50", "0x00000002\t50"][..]),
        ("-Q out --snap 20 udp", &["0x00000002\t20"]),
    ] {
        let file = folder.file("out.pcapng");
        let capture = start(&line.middle, &format!("capture left -w {file} {flags}"))?;
        assert_has(&capture.stderr(), "timestamps: by the kernel");
        netslice_lab::transfer::round_trip(&sockets, 1)?;
        stop(capture)?;
        assert_eq!(tshark(&file, "frame.packet_flags_direction frame.cap_len")?, expected);
    }
    let (client, server) =
        netslice_lab::transfer::connect(&line.a, &line.middle, Line::addresses(3)[0])?;
    let capture = start(
        &line.middle,
        &format!("capture left -w {} -Q in --snap 96", folder.file("tcp.pcap")),
    )?;
    netslice_lab::transfer::tcp(&client, &server, 8 << 20)?;
    stop(capture)?;
    let records = records(folder.file("tcp.pcap"));
    assert!(records.iter().all(|(_, packet)| packet.len() <= 96));
    assert!(
        records
            .iter()
            .map(|(record, packet)| record.missing as usize + packet.len())
            .sum::<usize>()
            > 8 << 20
    );
    Ok(())
}

#[test]
fn a_capture_goes_on_past_a_frame_that_the_kernel_cannot_describe() -> Test {
    needs_root!("python3");
    for port in ["guest", "packet:guest,ring=off"] {
        let host = netslice_lab::Namespace::new()?;
        let folder = Folder::new();
        host.output("ip tuntap add guest mode tap vnet_hdr")?;
        host.set_up("guest", true)?;
        let file = folder.file("out.pcap");
        let capture = start(&host, &format!("capture {port} --snap 60 --count 2 -w {file} udp"))?;
        let mut guest = host.command("python3");
        guest.args(["-c", include_str!("guest_ufo.py")]);
        netslice_lab::Process::spawn(&mut guest)?.wait()?.success()?;
        assert_eq!(summary(capture.wait()?)?.account.missed, 1, "{port}");
        let lens = records(file).into_iter().map(|(record, bytes)| (bytes.len(), record.missing));
        assert_eq!(lens.collect::<Vec<_>>(), [(60, 40), (60, 140)], "{port}");
    }
    Ok(())
}

#[test]
fn what_a_capture_missed_is_in_its_file() -> Test {
    needs_root!();
    let line = Line::new()?;
    let folder = Folder::new();
    let mut capture =
        start(&line.middle, &format!("capture left,ring=512 -w {}", folder.file("out.pcapng")))?;
    freeze(&mut capture)?;
    let sent = run(&line.a, "gen eth0 --count 30000")?.account.sent;
    capture.signal(Signal::CONT)?;
    let account = stop(capture)?.account;
    assert!(account.missed > 0 && account.sent + account.missed == sent, "{account}");
    let bytes = std::fs::read(folder.file("out.pcapng"))?;
    // The last block's first option: `isb_ifdrop`.
    assert_eq!(
        bytes[bytes.len() - 32..][..12],
        [&[5, 0, 8, 0], &account.missed.to_le_bytes()[..]].concat()
    );
    Ok(())
}

#[test]
fn tags_cross_and_are_captured_byte_for_byte() -> Test {
    needs_root!();
    let plain = || udp("198.18.0.1:1", "198.19.0.1:2").min_len(100);
    let frames = [
        plain().vlan(100, 5),
        plain().vlan(0, 0),
        plain().vlan(0, 3),
        plain().vlan(10, 1).vlan(20, 2),
        plain(),
    ]
    .map(|frame| frame.build());
    for backend in BACKENDS.into_iter().chain(["packet:{},ring=off"]) {
        let line = Line::new()?;
        let folder = Folder::new();
        let _bridge = bridge(&line.middle, backend)?;
        let capture = start(
            &line.b,
            &format!("capture {} -w {} --count 5", port(backend, "eth0"), folder.file("out")),
        )?;
        let mut sender = Probe::on(&line.a)?;
        sender.send_all(&frames);
        summary(capture.wait()?)?;
        assert_eq!(packets(folder.file("out")), frames, "{backend}");
    }
    Ok(())
}
