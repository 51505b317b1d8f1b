//! Files that the tools write are neither overwritten nor exposed.

use crate::captures::*;
use crate::ids::site_with_capture;
use crate::site::Site;
use crate::support::*;
use netslice::wire::capture::Format;
use netslice_lab::{Line, Signal, wait_until};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

fn numbered(numbers: std::ops::Range<u32>) -> Vec<Vec<u8>> {
    let frame =
        |n: u32| udp("198.18.0.1:1", "198.19.0.1:2").payload(&n.to_be_bytes()).min_len(60).build();
    numbers.map(frame).collect()
}

/// Builds pcapng by the specification, without the product's writer.
struct Pcapng {
    bytes: Vec<u8>,
    is_big_endian: bool,
}

type Options<'a> = &'a [(u16, &'a [u8])];

impl Pcapng {
    fn new(is_big_endian: bool, options: Options<'_>) -> Self {
        let mut file = Pcapng { bytes: Vec::new(), is_big_endian };
        let fields = [0x1a2b_3c4d, file.pair(1, 0), u32::MAX, u32::MAX];
        file.block(0x0a0d_0d0a, &fields, &[], options);
        file
    }

    /// The word that is stored as these two halves.
    fn pair(&self, first: u16, second: u16) -> u32 {
        let [high, low] = if self.is_big_endian { [first, second] } else { [second, first] };
        (u32::from(high) << 16) | u32::from(low)
    }

    fn block(&mut self, kind: u32, fields: &[u32], data: &[u8], options: Options<'_>) {
        let order = if self.is_big_endian { u32::to_be_bytes } else { u32::to_le_bytes };
        let padded = |bytes: &[u8]| [bytes, &[0; 3][..bytes.len().wrapping_neg() % 4]].concat();
        let mut body: Vec<u8> =
            fields.iter().copied().flat_map(order).chain(padded(data)).collect();
        for &(code, value) in options {
            body.extend(order(self.pair(code, value.len() as u16)));
            body.extend(padded(value));
        }
        let len = order(body.len() as u32 + 12);
        self.bytes.extend([&order(kind), &len, &body[..], &len].concat());
    }

    fn interface(&mut self, options: Options<'_>) {
        self.block(1, &[self.pair(1, 0), 0], &[], options);
    }

    fn packet(&mut self, interface: u32, micros: u64, frame: &[u8], options: Options<'_>) {
        let len = frame.len() as u32;
        self.block(6, &[interface, (micros >> 32) as u32, micros as u32, len, len], frame, options);
    }
}

const COMMENT: u16 = 1;
const IF_NAME: u16 = 2;
const EPB_FLAGS: u16 = 2;
const IF_FCSLEN: u16 = 13;
const IN_2023: u64 = 1_700_000_000_000_000;

#[test]
fn a_restarted_rotation_goes_on_from_the_last_number() -> Test {
    let folder = Folder::new();
    let capture = |numbers, flags: &str| {
        let input = folder.put("in", &ethernet_recording(Format::Pcap, &numbered(numbers)));
        let output = folder.file("o.pcap");
        shell(&format!("netslice capture pcap:{input} -w {output} --rotate-count 10 {flags}"))?
            .success()
    };
    let stored = || folder.list("o_0").into_iter().flat_map(packets).collect::<Vec<_>>();
    let bystander = folder.put("o_1.pcap", b"not of the series");
    capture(0..20, "")?;
    capture(20..40, "")?;
    assert_eq!(stored(), numbered(0..40));
    capture(40..50, "--keep 2")?;
    assert_eq!(folder.list("o_0"), ["o_00004.pcap", "o_00005.pcap"].map(|name| folder.file(name)));
    assert_eq!(stored(), numbered(30..50));
    assert!(fs::exists(bystander)?);
    Ok(())
}

#[test]
fn keep_deletes_no_capture_that_only_resembles_the_series() -> Test {
    let folder = Folder::new();
    let input = folder.put("o_20251225.pcap", &ethernet_recording(Format::Pcap, &numbered(0..30)));
    let capture = || {
        let output = folder.file("o.pcap");
        shell(&format!("netslice capture pcap:{input} -w {output} --rotate-count 10 --keep 2"))?
            .success()
    };
    let dated = ["o_20251224.pcap", "o_251224.pcap"].map(|name| folder.put(name, b"a day"));
    capture()?;
    assert_eq!(folder.list("o_0"), ["o_00002.pcap", "o_00003.pcap"].map(|name| folder.file(name)));

    // The series outgrows five digits, and is still known when only longer numbers are left.
    fs::rename(folder.file("o_00003.pcap"), folder.file("o_99999.pcap"))?;
    capture()?;
    capture()?;
    assert_eq!(folder.list("o_1"), ["o_100004.pcap", "o_100005.pcap"].map(|it| folder.file(it)));
    assert!(folder.list("o_0").is_empty());
    assert!(dated.iter().chain([&input]).all(|path| fs::exists(path).unwrap()));
    Ok(())
}

#[test]
fn keep_deletes_no_file_that_only_resembles_an_alert_log() -> Test {
    for format in ["eve", "text"] {
        let site = site_with_capture()?;
        let others = ["log.2", "log.4", "log.20251224"];
        for name in others {
            fs::write(site.path(name), name)?;
        }
        let flags = format!("--alerts $log --format {format} --rotate-size 5kB --keep 2");
        site.run(&format!("ids --rules $a.rules pcap:$in.pcap {flags}"))?.success()?;
        assert_eq!(others.map(|name| fs::read_to_string(site.path(name)).unwrap()), others);
        let exists = ["log.1", "log.3", "log.5"].map(|name| fs::exists(site.path(name)).unwrap());
        assert_eq!(exists, [true, true, false]);
    }
    Ok(())
}

#[test]
fn a_test_packet_that_the_capture_cut_short_is_not_corrupted() -> Test {
    let site = Site::new();
    site.run("gen pcap:$whole.pcap,write --count 200 --size 200")?.success()?;
    for (snap, expected) in [(50, [0, 0, 200]), (56, [0, 200, 0]), (96, [0, 200, 0])] {
        site.run(&format!("capture pcap:$whole.pcap -w $cut.pcap --snap {snap}"))?.success()?;
        let report = site.run("sink pcap:$cut.pcap --json")?.json()?;
        let counts = ["corrupted", "test_packets", "cut_short"].map(|name| report[name].as_u64());
        assert_eq!(counts, expected.map(Some), "{snap}");
    }
    Ok(())
}

#[test]
fn sighup_flushes_a_capture_and_a_second_one_cannot_take_its_file() -> Test {
    needs_root!();
    for (flags, name) in [("", "o.pcap"), ("--rotate-count 5000", "o_00001.pcap")] {
        let line = Line::new()?;
        let site = Site::new();
        let mut capture =
            site.start_in(&line.middle, &format!("capture left -w $o.pcap {flags} udp"))?;
        wait_until("the file", || fs::metadata(site.path(name)).is_ok_and(|file| file.len() > 0))?;
        let second = site.run(&format!("capture null: --count 1 -w $o.pcap {flags}"))?;
        assert_has(&refusal(second), "another program is writing");
        run(&line.a, "gen eth0 --count 1000")?;
        capture.signal(Signal::HUP)?;
        assert_eq!(summary(capture.wait()?)?.account.sent, 1000);
        assert_eq!(packets(site.path(name)).len(), 1000);
    }
    Ok(())
}

#[test]
fn no_output_overwrites_another_file_of_the_run_under_any_name() -> Test {
    let site = site_with_capture()?;
    fs::hard_link(site.path("in.pcap"), site.path("hard"))?;
    symlink("in.pcap", site.path("soft"))?;
    symlink("o.pcap", site.path("dangling"))?;
    fs::copy(site.path("in.pcap"), site.path("log.1"))?;
    let contents =
        || ["in.pcap", "a.rules", "log.1"].map(|name| fs::read(site.path(name)).unwrap());
    let before = contents();
    for command in [
        "switch pcap:$in.pcap pcap:$o.pcap,write pcap:$./o.pcap,write",
        "switch pcap:$in.pcap pcap:$o.pcap,write pcap:$dangling,write",
        "switch pcap:$in.pcap pcap:$o.pcap,write,rotate-count=9 pcap:$./o_00002.pcap,write",
        "capture pcap:$in.pcap -w $hard",
        "sink pcap:$in.pcap --plot $soft",
        "gen null: --count 1 --sink pcap:$in.pcap --plot $hard",
        "gen pcap:$soft,write --count 1 --sink pcap:$in.pcap",
        "ids --rules $a.rules pcap:$in.pcap --alerts $hard",
        "ids --rules $ pcap:$in.pcap --alerts $./a.rules",
        "ids --rules $a.rules pcap:$log.1 --alerts $log --rotate-size 1kB --keep 1",
    ] {
        assert_has(&refusal(site.run(command)?), "the same file");
        assert!(contents() == before && !fs::exists(site.path("o.pcap"))?, "{command}");
    }
    site.run("switch pcap:$in.pcap pcap:/dev/null,write pcap:/dev/null,write")?.success()?;
    Ok(())
}

#[test]
fn new_captures_and_alert_logs_are_not_world_readable() -> Test {
    let site = site_with_capture()?;
    fs::write(site.path("old.pcap"), "")?;
    fs::set_permissions(site.path("old.pcap"), PermissionsExt::from_mode(0o644))?;
    let commands = [
        "capture pcap:in.pcap -w new.pcap",
        "capture pcap:in.pcap -w old.pcap",
        "capture pcap:in.pcap -w ring.pcap --rotate-count 1000",
        "ids --rules a.rules pcap:in.pcap --alerts eve --rotate-size 50kB",
    ];
    for command in commands {
        shell(&format!("cd {} && umask 0 && netslice {command}", site.path("")))?.success()?;
    }
    let source = site.start("gen null: --rate 1kpps")?;
    site.run(&format!("ctl -i {} capture drops -w $ctl.pcapng --duration 50ms", source.id()))?
        .success()?;
    for (name, mode) in [
        ("ctl.pcapng", 0o600),
        ("new.pcap", 0o600),
        ("old.pcap", 0o640),
        ("ring_00002.pcap", 0o600),
        ("eve", 0o640),
        ("eve.1", 0o640),
    ] {
        assert_eq!(fs::metadata(site.path(name))?.permissions().mode() & 0o777, mode, "{name}");
    }
    site.run("ids --rules $a.rules pcap:$in.pcap --alerts $eve --rotate-size 50kB --keep 1")?
        .success()?;
    assert_eq!(["eve.1", "eve.2"].map(|name| fs::exists(site.path(name)).unwrap()), [true, false]);
    Ok(())
}

#[test]
fn a_declared_fcs_is_not_replayed_and_a_copy_still_declares_it() -> Test {
    needs_root!();
    let line = Line::new()?;
    let folder = Folder::new();
    let frames = [60, 1514].map(|len| udp("198.18.0.1:1", "198.19.0.1:2").min_len(len).build());
    let with_fcs = frames.clone().map(|frame| [&frame[..], b"FCS!"].concat());
    let mut pcap = ethernet_recording(Format::Pcap, &with_fcs);
    pcap[20..24].copy_from_slice(&0x2400_0001u32.to_le_bytes());
    let pcapng = |of_interface: Options<'_>, of_packets: Options<'_>| {
        let mut file = Pcapng::new(false, &[]);
        file.interface(of_interface);
        for frame in &with_fcs {
            file.packet(0, IN_2023, frame, of_packets);
        }
        file.bytes
    };
    for bytes in [
        pcap,
        pcapng(&[(IF_FCSLEN, &[4])], &[]),
        pcapng(&[(IF_FCSLEN, &[32])], &[]),
        pcapng(&[], &[(EPB_FLAGS, &(4u32 << 5).to_le_bytes())]),
    ] {
        let files =
            [folder.put("in", &bytes), folder.file("copy.pcap"), folder.file("copy.pcapng")];
        for copy in &files[1..] {
            shell(&format!("netslice capture pcap:{} -w {copy}", files[0]))?.success()?;
            assert_eq!(packets(copy), with_fcs);
        }
        for file in files {
            let mut receiver =
                Probe::open(&line.middle, "packet:left", netslice::port::Intake::copies())?;
            assert_eq!(run(&line.a, &format!("replay {file} packet:eth0"))?.account.sent, 2);
            assert_eq!(receiver.receive(2)?, frames);
        }
    }
    Ok(())
}

#[test]
fn a_copied_pcapng_keeps_its_interfaces_names_and_comments() -> Test {
    needs_root!("tshark", "capinfos");
    const FIELDS: &str = "frame.interface_id frame.interface_name frame.comment frame.md5_hash";
    let folder = Folder::new();
    for is_big_endian in [false, true] {
        let mut file = Pcapng::new(is_big_endian, &[(COMMENT, b"of the section")]);
        file.interface(&[(IF_NAME, b"lan0")]);
        file.interface(&[(IF_NAME, b"wan0"), (COMMENT, b"of the uplink")]);
        for (n, frame) in (0..).zip(numbered(0..20_000)) {
            let note = format!("note {n}");
            let comment = [(COMMENT, note.as_bytes())];
            file.packet((n + 1) % 2, IN_2023, &frame, if n % 7 == 1 { &[] } else { &comment });
        }
        let input = folder.put("in", &file.bytes);
        let copy = folder.file("copy.pcapng");
        shell(&format!("netslice capture pcap:{input} -w {copy}"))?.success()?;
        let rows = tshark(&copy, FIELDS)?;
        assert_has(&rows[0], "1\twan0\tnote 0\t");
        assert!(rows == tshark(&input, FIELDS)?);
        let about = shell(&format!("capinfos {copy}"))?.success()?.stdout;
        assert_has(&about, "of the section");
        assert_has(&about, "of the uplink");

        let filtered =
            format!("netslice capture pcap:{input} -w {copy} --rotate-count 1 'udp[8:4] < 2'");
        shell(&filtered)?.success()?;
        let last = folder.list("copy_").pop().unwrap();
        assert_eq!(tshark(&last, FIELDS)?, rows[1..2]);
    }
    Ok(())
}

#[test]
fn a_time_that_pcap_cannot_hold_is_an_error() -> Test {
    let folder = Folder::new();
    let frames = numbered(0..2);
    let in_2109 = 4_400_000_000_000_000;
    let mut file = Pcapng::new(false, &[]);
    file.interface(&[]);
    file.packet(0, IN_2023, &frames[0], &[]);
    file.packet(0, in_2109, &frames[1], &[]);
    let input = folder.put("in", &file.bytes);
    let copy = |name| shell(&format!("netslice capture pcap:{input} -w {}", folder.file(name)));
    let error = refusal(copy("out.pcap")?);
    assert_has(&error, "2109-06-06T22:13:20Z");
    assert_has(&error, "write pcapng");
    assert_eq!(packets(folder.file("out.pcap")), frames[..1]);
    copy("out.pcapng")?.success()?;
    assert_eq!(records(folder.file("out.pcapng"))[1].0.unix_nanos, 1000 * in_2109);
    Ok(())
}

#[test]
fn packets_that_were_cut_by_the_snap_length_are_counted() -> Test {
    let folder = Folder::new();
    let frame = numbered(0..1).remove(0);
    let cut = [(1, 10, frame[..50].to_vec()), (1, 0, frame)];
    let input = folder.put("in", &recording(Format::Pcap, &cut));
    let account = summary(shell(&format!("netslice replay {input} null: --json"))?)?.account;
    assert_eq!(account.counters["padded_with_zeros"], 1);
    Ok(())
}
