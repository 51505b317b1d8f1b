//! Replay and rewriting, in virtual time.

use netslice::wire::Builder;
use netslice::{Harness, Time};
use netslice_apps::replay::{Pace, Replay};
use netslice_apps::rewrite::Rewrite;
use std::time::Duration;

/// When frames that were recorded at these microseconds leave, as a file would hand them over.
fn departures(pace: Pace, recorded: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let mut harness = Harness::new(Replay::new(pace, Rewrite::default()), 2);
    let start = harness.now();
    for micros in recorded {
        harness
            .push_with(0, &[0; 60], |frame| frame.set_timestamp(Time::from_nanos(1000 * micros)));
        while harness.is_paused(0) {
            harness.advance(Duration::from_micros(7));
        }
    }
    assert!(harness.account().balanced());
    harness.take_timed(1).iter().map(|(time, _)| time.since(start).as_micros() as u64).collect()
}

#[test]
fn a_hundred_thousand_gaps_of_50_microseconds_take_five_seconds() {
    let left = departures(Pace::Speed(1.0), (0..=100_000).map(|n| 50 * n));
    assert!(left.into_iter().eq((0..=100_000).map(|n| 50 * n)));
}

#[test]
fn a_backward_or_absent_timestamp_shifts_nothing() {
    let recorded =
        [0, 1000, 1070, 3, 0, 1700].map(|micros| if micros == 0 { 0 } else { micros + (1 << 50) });
    assert_eq!(departures(Pace::Speed(1.0), recorded), [0, 0, 70, 70, 70, 700]);
    assert_eq!(departures("2x".parse().unwrap(), recorded), [0, 0, 35, 35, 35, 350]);
    assert_eq!(
        departures(Pace::Rate("10kpps".parse().unwrap()), recorded),
        [0, 100, 200, 300, 400, 500]
    );
    assert_eq!(departures(Pace::Max, recorded), [0; 6]);
}

fn udp(from: &str, to: &str) -> Builder {
    Builder::udp(from.parse().unwrap(), to.parse().unwrap()).payload(b"data")
}

#[test]
fn prefixes_vlans_and_rounds_are_rewritten_with_right_checksums() {
    let mut rewrite = Rewrite::default();
    let maps =
        ["198.18.0.0/16=198.19.5.0/24", "198.18.7.7=198.19.0.1", "2001:db8::/64=2001:db8:9::/64"];
    rewrite.prefixes = maps.map(|map| map.parse().unwrap()).into();
    rewrite.vlans = ["100=200", "7=none", "none=5"].map(|map| map.parse().unwrap()).into();
    rewrite.vary = true;
    let mut harness = Harness::new(rewrite, 2);
    for (round, before, after) in [
        (
            0,
            udp("198.18.3.4:1", "198.18.7.7:2").vlan(100, 5),
            udp("198.19.5.4:1", "198.19.0.1:2").vlan(200, 5),
        ),
        (3, udp("198.18.3.254:1", "198.19.9.9:2").vlan(7, 0), udp("198.19.5.1:1", "198.19.9.12:2")),
        (
            1,
            udp("[2001:db8::5]:1", "[ff02::1]:2"),
            udp("[2001:db8:9::6]:1", "[ff02::1]:2").vlan(5, 0),
        ),
    ] {
        let (unfinished, offload) = before.build_unfinished();
        harness.push_with(0, &before.build(), |frame| frame.set_mark(round));
        harness.push_with(0, &unfinished, |frame| {
            frame.set_mark(round);
            frame.set_offload(offload);
        });
        assert_eq!(harness.take(1), [after.build(), after.build()]);
    }
}

fn mapping(maps: &[&str]) -> Harness<Rewrite> {
    let mut rewrite = Rewrite::default();
    rewrite.prefixes = maps.iter().map(|map| map.parse().unwrap()).collect();
    Harness::new(rewrite, 2)
}

fn not_rewritten(harness: &mut Harness<Rewrite>) -> u64 {
    harness.account().counters.get("not_rewritten").copied().unwrap_or(0)
}

#[test]
fn a_multicast_prefix_moves_groups_with_their_macs() {
    let mut harness = mapping(&[
        "239.1.1.0/24=239.130.2.0/24",
        "ff3e::/112=ff3e::7:0/112",
        "0.0.0.0/0=198.19.0.0/16",
    ]);
    for (from, before, after, mac) in [
        ("198.19.0.1:1", "239.1.1.1:2", "239.130.2.1:2", [1, 0, 0x5e, 2, 2, 1]),
        ("[2001:db8::1]:1", "[ff3e::9]:2", "[ff3e::7:9]:2", [0x33, 0x33, 0, 7, 0, 9]),
    ] {
        harness.push(0, &udp(from, before).build());
        assert_eq!(harness.take(1), [[&mac, &udp(from, after).build()[6..]].concat()]);
    }
    assert_eq!(not_rewritten(&mut harness), 0);

    let other_group = udp("198.19.0.1:1", "224.0.0.251:2").build();
    harness.push(0, &other_group);
    assert_eq!(harness.take(1), [other_group]);
    assert_eq!(not_rewritten(&mut harness), 1);
}

#[test]
fn ip_is_rewritten_in_every_encapsulation_and_the_rest_is_counted() {
    let mut harness = mapping(&["198.18.0.0/24=198.19.7.0/24", "2001:db8::/64=2001:db8:7::/64"]);
    let wrap = |headers: &[u8], frame: &[u8]| [&frame[..12], headers, &frame[14..]].concat();
    for (before, after, [high, low], ppp) in [
        (udp("198.18.0.1:1", "198.18.0.2:2"), udp("198.19.7.1:1", "198.19.7.2:2"), [8, 0], 0x21),
        (
            udp("[2001:db8::1]:1", "[2001:db8::2]:2"),
            udp("[2001:db8:7::1]:1", "[2001:db8:7::2]:2"),
            [0x86, 0xdd],
            0x57,
        ),
    ] {
        for headers in [
            &[0x91, 0, 0, 5, 0x81, 0, 0, 6, high, low][..],
            &[0x88, 0x47, 0, 1, 0, 64, 0, 2, 1, 64],
            &[0x81, 0, 0, 7, 0x88, 0x64, 0x11, 0, 0, 1, 0, 34, 0, ppp],
            &[0, 60, 0xaa, 0xaa, 3, 0, 0, 0, high, low],
        ] {
            harness.push(0, &wrap(headers, &before.build()));
            assert_eq!(harness.take(1), [wrap(headers, &after.build())], "{headers:x?}");
        }
    }
    assert_eq!(not_rewritten(&mut harness), 0);

    let plain = udp("198.18.0.1:1", "198.18.0.2:2").build();
    let pseudowire = wrap(&[0x88, 0x47, 0, 1, 1, 64, 0x45, 0, 0, 40, 0, 1], &plain);
    let others = [pseudowire, wrap(&[8, 6], &plain), plain[..30].to_vec()];
    harness.push_batch(0, &others);
    assert_eq!(harness.take(1), others);
    assert_eq!(not_rewritten(&mut harness), 3);
}

#[test]
fn fixing_checksums_finishes_the_one_inside_a_tunnel() {
    let inner = udp("198.18.0.1:1", "198.18.0.2:2");
    let in_vxlan = |frame: Vec<u8>| {
        let payload = [&[8, 0, 0, 0, 0, 0, 1, 0], &frame[..]].concat();
        udp("198.19.0.1:1", "198.19.0.2:4789").payload(&payload).build()
    };
    let mut rewrite = Rewrite::default();
    rewrite.fix_checksums = true;
    let mut harness = Harness::new(rewrite, 2);
    harness.push(0, &in_vxlan(inner.build_unfinished().0));
    assert_eq!(harness.take(1), [in_vxlan(inner.build())]);
}

#[test]
fn fixing_checksums_mends_the_ipv4_header_behind_mpls() {
    let mut rewrite = Rewrite::default();
    rewrite.fix_checksums = true;
    let mut harness = Harness::new(rewrite, 2);
    for payload in [&[1; 4][..], &[1; 200]] {
        let mut plain = udp("198.18.0.1:1", "198.18.0.2:2").payload(payload).build();
        plain.resize(plain.len().max(60), 0);
        let right = [&plain[..12], &[0x88, 0x47, 0, 1, 1, 64], &plain[14..]].concat();
        let mut wrong = right.clone();
        wrong[28..30].fill(0);
        harness.push(0, &wrong);
        assert_eq!(harness.take(1), [right]);
    }
}
