//! Gateways with loss repair, deduplication and split TCP, over the emulator.

use crate::gateway::{every_size, narrow_the_path};
use crate::offloads::exchange_between;
use crate::support::*;
use crate::tunnels::*;
use netslice_lab::{Line, Process, Signal, Sites, transfer, wait_until};
use ring::digest::{Context, SHA256};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

const FEATURES: [&str; 4] = ["fec = '8,3'", "dedup = '8MiB'", "split_tcp = true", "rate = '2Gbit'"];

#[test]
fn the_features_work_in_any_combination_and_with_any_keys() -> Test {
    needs_root!("ip");
    for set in 1..16 {
        let lab = Lab::new(Sites::bridged(2)?)?;
        let _link = lab.emulate("--delay 1ms --loss 0.2% --reorder 0.1% --reorder-by 1ms")?;
        let chosen = FEATURES.iter().enumerate().filter(|(bit, _)| set >> bit & 1 != 0);
        let keys = ["", "encryption = 'none'", "manual"][set % 3];
        let more = chosen.map(|(_, line)| *line).chain([keys]).collect::<Vec<_>>().join("\n");
        lab.configure([PORTS, XDP_PORTS][set / 4 % 2], set / 2 % 2, &more)?;
        let gateways = lab.join([2, 1 + set % 2])?;
        lab.transfer(3 << 20).map_err(|error| format!("{more}: {error}"))?;
        let top = lab.folder.run("ctl -i side0 stats")?.stdout;
        assert_eq!(
            [top.contains("before repair"), top.contains("saved ")],
            [set & 1 != 0, set & 2 != 0],
            "{top}"
        );
        for gateway in gateways {
            let account = stop(gateway)?.account;
            let faults = [
                "mismatch",
                "malformed",
                "not_cached",
                "bad_header",
                "outside_selectors",
                "no_buffer",
            ];
            assert!(
                faults.iter().all(|it| !account.dropped.contains_key(*it)),
                "{more}: {account}"
            );
        }
    }
    Ok(())
}

#[test]
fn every_size_and_offload_crosses_with_all_features() -> Test {
    needs_root!("ip");
    for (family, is_narrow) in [(0, false), (1, true)] {
        let lab = Lab::new(Sites::routed(1)?)?;
        let Sites { line, gateways, .. } = &lab.sites;
        if is_narrow {
            narrow_the_path(&line.middle, 1280)?;
            gateways.iter().try_for_each(|it| it.output("ip link set wan mtu 1280").map(drop))?;
        }
        lab.configure(PORTS, family, &FEATURES.join("\n"))?;
        let _gateways = lab.join([1, 1])?;
        for (inner, dont_fragment) in [(0, false), (0, true), (1, true), (1, false)] {
            every_size(line, inner, dont_fragment)?;
        }
        if is_narrow {
            lab.transfer(4 << 20)?;
        } else {
            exchange_between(line, [Line::B, Line::FAR], true)?;
            // Repairs are the longest packets, and they fit too.
            assert_eq!(snmp(&line.middle, "Ip", "FragCreates")?, 0);
            assert_has(&lab.tunnels(0), "mtu 1412");
        }
    }
    Ok(())
}

#[test]
fn split_tcp_follows_a_path_that_turns_out_narrow() -> Test {
    needs_root!("ip", "nft");
    let lab = Lab::new(Sites::routed(1)?)?;
    let middle = &lab.sites.line.middle;
    narrow_the_path(middle, 1280)?;
    middle.output("nft add table inet it")?;
    middle.output("nft add chain inet it rules { type filter hook output priority 0 ; }")?;
    middle.output("nft add rule inet it rules icmpv6 type packet-too-big drop")?;
    lab.configure(PORTS, 1, "fec = 'auto'\nsplit_tcp = true")?;
    let _gateways = lab.join([1, 1])?;
    Ok(lab.transfer(4 << 20)?)
}

const BLOCK: usize = 1 << 16;
const GIGABYTE: usize = 1 << 30;

/// Of every 512 blocks, the second half repeats the first. That is 67 ms later at the tunnel's rate,
/// so on any CPU the receiver has reported the original.
fn block(index: usize) -> Vec<u8> {
    let first = (index & !256) as u64 * BLOCK as u64;
    let word = |at: u64| {
        ((first + at) ^ (first + at) >> 13).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()
    };
    let mut bytes = vec![0; BLOCK];
    bytes.as_chunks_mut().0.iter_mut().zip(0..).for_each(|(bytes, at)| *bytes = word(at));
    bytes
}

fn send_from(mut client: &TcpStream, offset: usize) -> io::Result<()> {
    let skipped = |index: usize| offset.saturating_sub(index * BLOCK);
    (offset / BLOCK..GIGABYTE / BLOCK)
        .try_for_each(|index| client.write_all(&block(index)[skipped(index)..]))?;
    client.shutdown(Shutdown::Write)
}

#[test]
fn a_gigabyte_crosses_loss_disorder_and_restarts_with_its_hash() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::bridged(1)?)?;
    let _link =
        lab.emulate("--delay 2ms --loss 1% --reorder 1% --duplicate 0.1% --duration 900s")?;
    lab.configure(PORTS, 0, &FEATURES.join("\n").replace("8MiB", "64MiB"))?;
    let start = |side| {
        lab.folder.start_in(
            &lab.sites.gateways[side],
            &format!("gateway ${side}.toml --slices 1 --name side{side} --duration 900s"),
        )
    };
    let mut gateways: [Process; 2] = [start(0)?, start(1)?];
    let mut hash = Context::new(&SHA256);
    let mut received = 0;
    let mut buffer = vec![0; 1 << 18];
    for mut restart in [Some((0, GIGABYTE / 3)), Some((1, GIGABYTE * 2 / 3)), None] {
        lab.await_tunnel()?;
        let (client, mut server) =
            transfer::connect(&lab.sites.line.a, &lab.sites.line.b, Line::FAR[0])?;
        let expected = restart.map(|_| ErrorKind::ConnectionReset);
        let sender = std::thread::spawn(move || send_from(&client, received));
        let ending = loop {
            match server.read(&mut buffer) {
                Ok(0) => break None,
                Ok(len) => {
                    received += len;
                    () = hash.update(&buffer[..len]);
                }
                Err(error) => break Some(error.kind()),
            }
            if let Some((side, _)) = restart.take_if(|(_, at)| received >= *at) {
                gateways[side].signal(Signal::KILL)?;
                wait_until("its end", || gateways[side].has_ended())?;
                gateways[side] = start(side)?;
            }
        };
        assert_eq!(
            (ending, sender.join().unwrap().err().map(|it| it.kind())),
            (expected, expected)
        );
    }
    let mut sent = Context::new(&SHA256);
    (0..GIGABYTE / BLOCK).for_each(|index| sent.update(&block(index)));
    assert_eq!((received, hash.finish().as_ref()), (GIGABYTE, sent.finish().as_ref()));
    let [near, far] = gateways.map(|gateway| stop(gateway).unwrap().account.counters);
    assert!(near["saved_bytes"] > 200 << 20 && far["repaired"] > 1000, "{near:?} {far:?}");
    Ok(())
}

#[test]
fn mistakes_and_mismatches_are_named() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::cabled(1)?)?;
    for (line, expected) in [
        ("fec = '8'", "as in \"8,3\""),
        ("fec = '64,3'", "2 to 32 packets"),
        ("dedup = 1024", "1MB to 64GiB"),
        ("rate = '1Mpps'", "in bits"),
        ("hold = '1min'", "1ms to 2s"),
        ("encryption = 'off'", "use esp or none"),
        ("encryption = 'none'\ncipher = 'aes256-gcm'", "`cipher`"),
    ] {
        lab.configure(PORTS, 0, line)?;
        assert_has(&lab.refusal(0)?, expected);
    }
    // Manual keys have no handshake to find it out.
    lab.configure(PORTS, 0, "manual")?;
    let mut far = lab.start(1, 1)?;
    lab.configure(PORTS, 0, "fec = 'auto'\nmanual")?;
    let _near = lab.start(0, 1)?;
    let Line { a, b, .. } = &lab.sites.line;
    let mut hosts = [(a, Line::B[0]), (b, Line::FAR[0])];
    for side in [1, 0] {
        wait_until("the mismatch", || {
            !answers(hosts) && lab.tunnels(side).contains("another version, fec or dedup")
        })?;
        hosts.reverse();
    }
    far.signal(Signal::HUP)?;
    far.saying("the gateway started without")?;
    Ok(())
}

#[test]
fn the_demo_shows_one_transfer_both_ways() -> Test {
    needs_root!();
    let output = std::process::Command::new(NETSLICE).args(["demo", "wan", "--json"]).output()?;
    assert!(output.status.success(), "{output:?}");
    let report: serde_json::Value =
        serde_json::from_str(str::from_utf8(&output.stdout)?.lines().last().unwrap())?;
    assert!(report["gateways"][1]["counters"]["repaired"].as_u64() > Some(100), "{report}");
    Ok(())
}
