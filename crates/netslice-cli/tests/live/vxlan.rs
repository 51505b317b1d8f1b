//! `netslice vxlan` with the kernel's VXLAN as its far end.

use crate::support::*;
use netslice_lab::{Line, transfer, wait_until};
use std::io;
use std::net::IpAddr;

/// Our outer address and the far end's, with the latter's prefix length.
const OUTER: [(&str, &str, u8); 2] =
    [("198.19.0.1", "198.19.0.2", 24), ("2001:db8:1::1", "2001:db8:1::2", 64)];

/// `a` is on our LAN, and `b` has the kernel's end of the tunnel.
fn line(family: usize) -> io::Result<Line> {
    let (local, remote, prefix) = OUTER[family];
    let line = Line::new()?;
    line.b.add_address("eth0", remote.parse().unwrap(), prefix)?;
    line.b.output(&format!(
        "ip link add vx0 up mtu 1430 type vxlan id 42 remote {local} dstport 4789"
    ))?;
    for (ours, theirs, prefix) in [(Line::A[0], Line::B[0], 24), (Line::A[1], Line::B[1], 64)] {
        line.a.add_address("eth0", ours, prefix)?;
        line.b.add_address("vx0", theirs, prefix)?;
    }
    Ok(line)
}

fn command(backend: &str, family: usize, vni: u32) -> String {
    let (local, remote, _) = OUTER[family];
    let [lan, wan] = ["left", "right"].map(|device| port(backend, device));
    format!("vxlan {lan} {wan} --vni {vni} --local {local} --remote {remote}")
}

fn carries_tcp_and_long_pings(line: &Line, far: IpAddr) -> Test {
    let (client, server) = transfer::connect(&line.a, &line.b, far)?;
    transfer::tcp(&client, &server, 5_000_000)?;
    transfer::tcp(&server, &client, 5_000_000)?;
    line.a.output(&format!("ping -c 1 -W 10 -s 1450 {far}"))?;
    line.a.output(&format!("ping -c 1 -W 10 -s 5000 {far}"))?;
    Ok(())
}

#[test]
fn tcp_and_long_packets_cross_in_both_families_with_default_offloads() -> Test {
    needs_root!("ip", "ping");
    for (backend, family) in [("{}", 0), ("{}", 1), ("xdp:{}", 0), ("xdp:{}", 1)] {
        let line = line(family)?;
        let tool = start(&line.middle, &command(backend, family, 42))?;
        for far in Line::B {
            carries_tcp_and_long_pings(&line, far)
                .map_err(|it| format!("{backend} {family} {far}: {it}"))?;
        }
        line.b
            .output(&format!("ping -c 1 -W 10 {}", OUTER[family].0))
            .map_err(|it| format!("{backend} {family}: {it}"))?;
        let account = stop(tool)?.account;
        assert!(!account.dropped.contains_key("bad_checksum"), "{account}");
        for host in [&line.a, &line.b] {
            assert_eq!(snmp(host, "Tcp", "InCsumErrors")? + snmp(host, "Udp", "InCsumErrors")?, 0);
        }
    }
    Ok(())
}

#[test]
fn the_kernel_checks_every_checksum_when_offloads_are_off() -> Test {
    needs_root!("ip", "ping", "ethtool");
    let line = line(0)?;
    line.middle.output("ip address add 198.19.0.1/24 dev right")?;
    line.middle.output("ethtool -K right tx off")?;
    line.b.output("ethtool -K eth0 rx off tx off")?;
    let tool = start(&line.middle, &command("{}", 0, 42))?;
    carries_tcp_and_long_pings(&line, Line::B[0])?;
    stop(tool)?;
    assert_eq!(snmp(&line.b, "Tcp", "InCsumErrors")? + snmp(&line.b, "Udp", "InCsumErrors")?, 0);
    Ok(())
}

#[test]
fn another_network_s_frames_stay_out() -> Test {
    needs_root!("ip", "ping");
    let line = line(0)?;
    let tool = start(&line.middle, &command("{}", 0, 43))?;
    assert!(line.b.output("ping -c 1 -W 1 198.18.0.1").is_err());
    wait_until("VXLAN to be sent", || line.b.counters("vx0").is_ok_and(|it| it.sent > 0))?;
    assert!(stop(tool)?.account.dropped["other_vni"] > 0);
    Ok(())
}
