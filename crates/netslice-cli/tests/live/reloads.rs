//! SIGHUP gives a running graph the settings of its file.

use crate::nat_changes::{dial, is_refused};
use crate::site::Site;
use crate::support::*;
use crate::translation::line;
use netslice_lab::{Line, Process, Signal, transfer, wait_until};
use std::net::TcpListener;
use std::{fs, io};

const NAT: &str = "links = ['left <-> nat <-> right']
ports = { left = 'left', right = 'right' }
[stages.nat]
type = 'nat'
";

const CHAIN: &str = "links = ['in -> pick -> limit -> link -> out']
ports = { in = 'packet:left', out = 'packet:right' }
stages.pick = { type = 'filter', match = 'udp port 1', replicas = 1 }
stages.limit = { type = 'rate_limit', rate = '1Mpps' }
stages.link = { type = 'wan' }
";

/// Writes the file, sends SIGHUP, and waits for a new line that has `expected`.
fn reload(site: &Site, tool: &mut Process, text: &str, expected: &str) -> io::Result<()> {
    let before = tool.stderr().len();
    fs::write(site.path("graph.toml"), text)?;
    tool.signal(Signal::HUP)?;
    wait_until(expected, || tool.stderr()[before..].contains(expected))
        .map_err(|error| io::Error::other(format!("{error}: {}", tool.stderr())))
}

#[test]
fn a_nat_gets_new_rules_and_keeps_its_connections_and_the_forwards_from_ctl() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = line()?;
    fs::write(site.path("graph.toml"), format!("{NAT}forward = 'tcp:81=198.18.0.2'"))?;
    let mut nat = site.start_in(&line.middle, "run $graph.toml --slices 2")?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::FAR[0])?;
    let _servers =
        line.a.run(|| Ok([TcpListener::bind("[::]:81")?, TcpListener::bind("[::]:82")?]))?;
    dial(&line.b, "198.19.0.1:81")?;
    site.run("ctl forward add tcp:83=198.18.0.3:81")?.success()?;

    let new = format!("{NAT}forward = ['tcp:82=198.18.0.2']\nallow-inbound = 'tcp:82'");
    reload(&site, &mut nat, &new, "new settings for nat")?;
    assert!(is_refused(&line.b, "198.19.0.1:81"));
    for address in ["198.19.0.1:82", "198.19.0.1:83", "[2001:db8::2]:82"] {
        dial(&line.b, address)?;
    }
    let clashing = format!("{NAT}forward = 'tcp:83=198.18.0.2'");
    reload(&site, &mut nat, &clashing, "in another forward too, tcp:83=198.18.0.3:81")?;
    dial(&line.b, "[2001:db8::2]:82")?;
    transfer::tcp(&server, &client, 1 << 20)?;
    stop(nat)?;
    Ok(())
}

#[test]
fn a_file_is_taken_whole_or_not_at_all() -> Test {
    needs_root!("ip");
    let site = Site::new();
    let line = Line::new()?;
    fs::write(site.path("graph.toml"), CHAIN)?;
    let mut tool = site.start_in(&line.middle, "run $graph.toml")?;
    let mut sender = Probe::on(&line.a)?;
    let datagram = udp("198.18.0.1:9", "198.18.0.2:2").build();
    let await_drops = |tool: &Process, reason: &str, count| {
        site.await_stats(tool, reason, |stats| stats.account.dropped.get(reason) == Some(&count))
    };

    // Each of these has a valid change too, which must not be applied.
    let new = CHAIN.replace("port 1", "port 2");
    let mistakes = [
        ("'1Mpps'", "'fast'", "`fast`"),
        ("'wan' }", "'wan', seed = 2 }", "link: a reload cannot change `seed`"),
        ("'wan' }", "'bridge' }", "a reload cannot change `type`"),
        (", replicas = 1", "", "netslice ctl map pick"),
        ("packet:right", "xdp:right", "the port `out`"),
        ("limit -> link", "link -> limit", "its links have changed"),
        ("stages.link", "stages.more.type = 'count'\nstages.link", "the stage `more`"),
        ("]\n", "\n", "the graph keeps its settings"),
    ];
    for (count, (from, to, expected)) in (1..).zip(mistakes) {
        reload(&site, &mut tool, &new.replace(from, to), expected)?;
        sender.send(&datagram);
        await_drops(&tool, "filtered", count)?;
        let health = site.run("ctl health")?;
        assert_eq!(health.status.code(), Some(3));
        assert_has(&health.stdout, "the settings are not those of the graph's file");
    }

    let lossy = new.replace("'wan' }", "'wan', loss = '100%' }");
    reload(&site, &mut tool, &lossy, "new settings for pick, link")?;
    site.run("ctl health")?.success()?;
    // Replicas that are made later have the new settings too.
    site.run("ctl map pick --replicas 2 --spread ordered")?.success()?;
    for count in 1..=2 {
        sender.send(&datagram);
        await_drops(&tool, "lost", count)?;
    }

    reload(&site, &mut tool, &new.replace("1Mpps", "0.01pps"), "new settings for limit, link")?;
    sender.send_all(&vec![datagram; 10]);
    await_drops(&tool, "over_rate", 9)?;
    await_arrival(&line.b, 1)?;
    stop(tool)?;
    Ok(())
}
