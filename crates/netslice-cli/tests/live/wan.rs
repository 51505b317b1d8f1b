//! The link emulator between real hosts.

use crate::site::{Site, faultless};
use crate::support::*;
use netslice_lab::{Line, transfer};
use std::time::Duration;

#[test]
fn a_second_of_delay_at_20000_packets_a_second_loses_nothing() -> Test {
    needs_root!();
    let line = Line::new()?;
    let link = start(&line.middle, "wan packet:left,ring=65536 right --delay 1s")?;
    let sink = start(&line.b, "sink packet:eth0,ring=65536 --count 40000")?;
    run(&line.a, "gen packet:eth0 --rate 20kpps --count 40000")?;
    let ended = sink.wait()?;
    let report: serde_json::Value = serde_json::from_str(ended.stdout.lines().last().unwrap())?;
    assert!(report["latency_ns"]["p50"].as_u64() > Some(990_000_000), "{report}");
    assert_eq!((faultless(ended)?, stop(link)?.account.total_dropped()), (40_000, 0));
    Ok(())
}

#[test]
fn loss_hits_segments_and_ctl_changes_the_link() -> Test {
    needs_root!();
    let site = Site::new();
    let line = Line::new()?.address_hosts()?;
    let link = site.start_in(&line.middle, "wan left right")?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::B[0])?;
    let pair = transfer::udp_pair([(&line.a, Line::A[0]), (&line.b, Line::B[0])])?;
    site.run("ctl set delay 30ms,10ms")?.success()?;
    // The median, since a stall of the emulator's thread moves single frames either way.
    let mut trips =
        (0..5).map(|_| transfer::round_trip(&pair, 0)).collect::<Result<Vec<_>, _>>()?;
    trips.sort();
    assert!(trips[2] >= Duration::from_millis(40), "{trips:?}");
    assert_has(&refusal(site.run("ctl set loss much")?), "much");
    site.run("ctl set delay 0")?.success()?;
    site.run("ctl set loss 2%,0")?.success()?;
    assert_has(&site.run("ctl settings")?.stdout, "loss 2%,0%\n");
    // That is 11,600 segments, in a few hundred super-frames.
    transfer::tcp(&client, &server, 16 << 20)?;
    let lost = stop(link)?.account.dropped["lost"];
    assert!(lost > 150, "{lost}");
    Ok(())
}

#[test]
fn a_capture_is_impaired_in_its_own_time() -> Test {
    let site = Site::new();
    site.start("gen pcap:$in.pcap,write --rate 10kpps --count 1000 --slices 1")?
        .wait()?
        .success()?;
    let graph = "links = ['in -> link -> out']\n[ports]\nin = 'pcap:IN'\nout = 'pcap:OUT,write'\n\
        [stages.link]\ntype = 'wan'\ndelay = '10min'\nloss = '10%'\nseed = 3\n";
    std::fs::write(
        site.path("g.toml"),
        graph.replace("IN", &site.path("in.pcap")).replace("OUT", &site.path("out.pcap")),
    )?;
    let account = summary(site.start("run $g.toml")?.wait()?)?.account;
    assert!((850..950).contains(&account.sent) && account.dropped["lost"] == 1000 - account.sent);
    let first_second = |name| {
        std::fs::read(site.path(name)).map(|it| u32::from_ne_bytes(it[24..28].try_into().unwrap()))
    };
    assert!((600..=601).contains(&(first_second("out.pcap")? - first_second("in.pcap")?)));
    Ok(())
}

#[test]
fn a_verdict_fails_for_corruption_duplicates_and_reordering() -> Test {
    needs_root!();
    for (fault, count, failing, passing) in [
        ("--corrupt 100%", "corrupted", "--max-loss 2%", "--max-reordered 0"),
        ("--duplicate 1%", "duplicates", "--max-loss 2%", "--max-loss 0 --max-duplicates 5%"),
        ("--reorder 10% --reorder-by 20ms", "reordered", "--max-reordered 1%", "--max-loss 0"),
    ] {
        let line = Line::new()?;
        line.middle.veth("out", &line.a, "eth1", 1)?;
        let _link = start(&line.middle, &format!("wan packet:left,ring=4096 packet:out {fault}"))?;
        for (limits, code) in [(failing, 3), (passing, 0)] {
            let test =
                format!("gen packet:eth0 --sink packet:eth1,ring=4096 --count 1000 {limits}");
            let ended = spawn_under(&line.a, "", &test)?.wait()?;
            let report: serde_json::Value = serde_json::from_str(&ended.stdout)?;
            assert_eq!(ended.status.code(), Some(code), "{fault} {limits}: {report}");
            assert!(report[count].as_u64() > Some(0), "{report}");
            assert_eq!(report["delivered"], if count == "corrupted" { 0 } else { 1000 });
        }
    }
    Ok(())
}

#[test]
fn a_ping_of_two_fragments_crosses_a_link_of_64_kbit() -> Test {
    needs_root!("ping");
    let line = Line::new()?.address_hosts()?;
    let link = start(&line.middle, "wan left right --rate 64kbit")?;
    line.a.output("ping -c 1 -W 20 -s 2000 198.18.0.2")?;
    assert_eq!(stop(link)?.account.total_dropped(), 0);
    Ok(())
}
