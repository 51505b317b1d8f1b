//! Loss repair, the rate limit and deduplication, in virtual time.

mod common;
mod pair;

use common::Random;
use netslice_apps::gateway::*;
use pair::long::*;
use pair::{datagram, path};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
const HOLD: Duration = Duration::from_millis(100);

fn fec(code: &str) -> Features {
    features(|it| it.fec = Some(code.parse().unwrap()))
}

fn with_hold(code: &str, hold: Duration) -> Features {
    let mut features = fec(code);
    features.hold = Some(hold);
    features
}

/// A datagram that ends in `number`. Its length varies unless `len` is given.
fn numbered(number: u32, len: Option<usize>) -> Vec<u8> {
    let filling = vec![number as u8; len.unwrap_or(number as usize * 7 % 90)];
    datagram(0).payload(&[&filling[..], &number.to_be_bytes()].concat()).build()
}

fn number(frame: &[u8]) -> u32 {
    u32::from_be_bytes(*frame.last_chunk().unwrap())
}

/// Sends 8,000 packets a second. Returns the numbers of those that are delivered, each whole.
fn stream(pair: &mut LongPair, numbers: Range<u32>, len: Option<usize>) -> Vec<u32> {
    pair.ends[1].delivered.clear();
    for number in numbers {
        pair.send(0, &numbered(number, len));
        pair.step();
    }
    pair.run(SECOND / 2);
    let checked = |(_, frame): &(_, Vec<u8>)| {
        assert_eq!(frame[26..], numbered(number(frame), len)[26..]);
        number(frame)
    };
    pair.ends[1].delivered.iter().map(checked).collect()
}

/// The data packets that came over the link, with their times.
fn originals(pair: &LongPair) -> HashMap<u32, netslice::Time> {
    let data = pair.ends[1].opened.iter().filter(|(_, frame)| frame[14] == 0x21);
    data.map(|(time, frame)| (number(frame), *time)).collect()
}

#[test]
fn random_losses_and_bursts_are_repaired_in_order() {
    for (burst, least) in [(1, 0.999), (20, 0.95)] {
        let mut pair = LongPair::joined(fec("8,3"), &format!("delay=50ms loss=1% burst={burst}"));
        let delivered = stream(&mut pair, 0..300_000, None);
        assert!(delivered.is_sorted_by(|a, b| a < b));
        let arrived = originals(&pair).len();
        let lost = 300_000 - arrived;
        let repaired = delivered.len() - arrived;
        println!("bursts of {burst}: {repaired} of {lost} repaired");
        assert!(lost > 2400 && repaired as f64 >= least * lost as f64);
        let counted = ["repaired", "unrepaired"].map(|name| pair.ends[1].counter(name) as usize);
        assert_eq!(counted, [repaired, lost - repaired]);
    }
}

#[test]
fn every_code_has_its_overhead_evenly_spread_and_repairs() {
    for (packets, layers) in [(2, 1), (2, 4), (3, 3), (8, 3), (11, 4), (19, 2), (30, 3), (32, 4)] {
        let mut pair = LongPair::joined(fec(&format!("{packets},{layers}")), "delay=1ms");
        stream(&mut pair, 0..4000, None);
        let kinds: Vec<_> = pair.ends[1].opened.iter().map(|(_, frame)| frame[14]).collect();
        for period in kinds[100..3000].windows(packets + layers) {
            assert_eq!(period.iter().filter(|&&kind| kind == 0x22).count(), layers);
        }
        pair.set("loss=0.3%");
        assert!(stream(&mut pair, 4000..12_000, None).len() >= 7998, "{packets},{layers}");
        assert!(pair.ends[1].counter("repaired") > 10);
    }
}

#[test]
fn a_lone_packet_is_not_delayed_and_is_repaired_after_a_pause() {
    let mut pair = LongPair::joined(fec("8,3"), "delay=20ms");
    for (number, fate) in ["arrives", "is lost", "arrives", "is lost for good", "arrives"]
        .repeat(4)
        .iter()
        .enumerate()
    {
        let sent = pair.link.now();
        let bytes = pair.ends[0].bytes_sent;
        pair.set(if *fate == "arrives" { "loss=0" } else { "loss=100%" });
        pair.send(0, &numbered(number as u32, Some(1000)));
        pair.set(if *fate == "is lost" { "loss=0" } else { "" });
        pair.run(SECOND / 20);
        let taken = pair.ends[1].delivered.drain(..).map(|(time, _)| time.since(sent).as_millis());
        let expected = [("arrives", 20), ("is lost", 30)].into_iter().filter(|it| it.0 == *fate);
        assert_eq!(
            taken.collect::<Vec<_>>(),
            expected.map(|it| it.1).collect::<Vec<_>>(),
            "{number}"
        );
        assert!((2000..2600).contains(&(pair.ends[0].bytes_sent - bytes)));
    }
}

#[test]
fn the_tail_of_a_transfer_is_covered() {
    let mut pair = LongPair::joined(fec("8,3"), "delay=5ms");
    for (len, lost) in [(3, 1), (9, 1), (30, 3), (100, 10), (500, 20)] {
        pair.ends[1].delivered.clear();
        for number in 0..len {
            pair.set(if number < len - lost { "loss=0" } else { "loss=100%" });
            pair.send(0, &numbered(number, None));
        }
        pair.set("loss=0");
        pair.run(SECOND / 40);
        assert!(pair.ends[1].delivered.iter().map(|(_, frame)| number(frame)).eq(0..len), "{len}");
    }
}

#[test]
fn where_repair_fails_every_original_still_comes_once_and_within_the_hold() {
    let links = [
        "loss=30%",
        "loss=20% burst=300",
        "loss=60% burst=3000",
        "loss=9% reorder=9% reorder_by=150ms duplicate=5%",
    ];
    for (link, code) in links.into_iter().flat_map(|link| [(link, "8,3"), (link, "auto")]) {
        let mut pair = LongPair::joined(with_hold(code, HOLD), &format!("delay=10ms {link}"));
        let numbers = stream(&mut pair, 0..15_000, None);
        let delivered: HashMap<_, _> =
            pair.ends[1].delivered.iter().map(|(time, frame)| (number(frame), *time)).collect();
        assert!(
            numbers.len() == delivered.len() && (link.contains("reorder") || numbers.is_sorted()),
            "{link}"
        );
        let originals = originals(&pair);
        assert!((1000..14_000).contains(&originals.len()), "{link}");
        for (number, arrival) in originals {
            assert!(delivered[&number].since(arrival) <= HOLD + STEP, "{link} {code} {number}");
        }
        assert!(pair.ends[1].accelerate.account().balanced());
    }
}

#[test]
fn auto_follows_the_loss_with_its_code_where_a_round_trip_is_too_long_to_hold() {
    let mut pair = LongPair::joined(with_hold("auto", HOLD), "delay=60ms");
    for (loss, packets, code) in
        [("0", 4000, "idle"), ("1%", 20_000, "12,3"), ("8%", 30_000, "4,3"), ("0", 180_000, "idle")]
    {
        pair.set(&format!("loss={loss}"));
        let delivered = stream(&mut pair, 0..packets, None).len();
        let status = pair.ends[0].side.status();
        assert!(
            status.contains(&format!("fec {code}"))
                && !status.contains("backed-off")
                && !status.contains("resend"),
            "{status}"
        );
        assert!(delivered as f64 > 0.995 * f64::from(packets), "{loss} {delivered}");
    }
    let before = pair.ends[0].counter("overhead_bytes");
    stream(&mut pair, 0..1000, Some(1388));
    assert_eq!(pair.ends[0].counter("overhead_bytes") - before, 18 * 1000);
}

#[test]
fn auto_resends_what_is_lost_and_little_more() {
    const LEN: usize = 1300;
    const COUNT: u32 = 80_000;
    // The last column is the most that may be sent beyond the headers, in percent.
    for (link, most) in
        [("loss=0", 0.1), ("loss=1%", 1.4), ("loss=1% burst=20", 1.8), ("loss=5%", 11.5)]
    {
        let mut pair = LongPair::joined(fec("auto"), &format!("delay=50ms {link}"));
        let mut overhead_before = 0;
        for number in 0..2 * COUNT {
            if number == COUNT {
                overhead_before = pair.ends[0].counter("overhead_bytes");
            }
            pair.send(0, &numbered(number, Some(LEN)));
            pair.step();
        }
        let overhead = pair.ends[0].counter("overhead_bytes") - overhead_before;
        let percent = 100.0 * (overhead as f64 / f64::from(COUNT) - 18.0) / (LEN + 130) as f64;
        pair.run(SECOND);
        let delivered = pair.ends[1].delivered.iter().map(|(_, frame)| number(frame));
        assert!(delivered.eq(0..2 * COUNT), "{link}");
        assert!(percent <= most, "{link}: {percent}");
        assert!(!pair.ends[0].side.status().contains("backed-off"), "{link}");
    }
}

#[test]
fn auto_resends_the_last_packets_before_a_pause_although_the_reports_are_lost_too() {
    let mut pair = LongPair::joined(fec("auto"), "delay=5ms loss=1%");
    stream(&mut pair, 0..8000, Some(1300));
    pair.ends[1].delivered.clear();
    pair.set("loss=100%");
    (0..50).for_each(|number| pair.send(0, &numbered(number, Some(1300))));
    pair.run(SECOND / 50);
    pair.set("loss=0");
    pair.run(SECOND / 10);
    assert!(pair.ends[1].delivered.iter().map(|(_, frame)| number(frame)).eq(0..50));
}

#[test]
fn auto_repairs_thin_traffic_without_waiting_for_a_round_trip() {
    let mut pair = LongPair::joined(fec("auto"), "delay=50ms loss=2%");
    let mut sent_at = Vec::new();
    for number in 0..2000 {
        sent_at.push(pair.link.now());
        pair.send(0, &numbered(number, Some(200)));
        pair.run(SECOND / 50);
    }
    pair.run(SECOND);
    let delivered = pair.ends[1].delivered.iter();
    let mut delays: Vec<_> =
        delivered.map(|(time, frame)| time.since(sent_at[number(frame) as usize])).collect();
    delays.sort();
    assert_eq!(delays.len(), 2000);
    assert!(delays[1980] < Duration::from_millis(65), "{:?}", delays[1980]);
}

#[test]
fn auto_lets_congestion_reach_the_sender() {
    for loss in ["0", "1%"] {
        let mut pair =
            LongPair::joined(fec("auto"), &format!("delay=20ms rate=30Mbit loss={loss}"));
        stream(&mut pair, 0..16_000, Some(1300));
        let overflow = pair.link.dropped("queue_full");
        // Three times what the link takes is offered, and the excess is dropped before the link.
        let delivered = stream(&mut pair, 0..80_000, Some(1300));
        let full = 10.0 * 30e6 / (8.0 * 1430.0);
        assert!(
            (0.88..1.03).contains(&(delivered.len() as f64 / full)),
            "{loss} {}",
            delivered.len()
        );
        assert!(
            delivered.is_sorted() && pair.link.dropped("queue_full") - overflow < 1000,
            "{loss}"
        );
        assert!(pair.ends[0].accelerate.dropped("over_rate") > 50_000);
    }
}

/// A link of 30 Mbit/s without loss, on which `auto` has stopped repairing.
fn idle_on_a_clean_link() -> LongPair {
    let mut pair = LongPair::joined(fec("auto"), "delay=20ms rate=30Mbit");
    stream(&mut pair, 0..4000, None);
    assert!(pair.ends[0].side.status().contains("fec idle"));
    pair
}

fn assert_idle_after_overflow(pair: &mut LongPair) {
    let status = pair.ends[0].side.status();
    assert!(pair.link.dropped("queue_full") > 0 && status.contains("fec idle"), "{status}");
}

#[test]
fn auto_does_not_blame_the_path_for_an_overflow_that_shows_after_a_pause() {
    let mut pair = idle_on_a_clean_link();
    (0..250).for_each(|number| pair.send(0, &numbered(number, Some(1300))));
    pair.run(SECOND / 2);
    stream(&mut pair, 0..1000, None);
    assert_idle_after_overflow(&mut pair);
}

#[test]
fn auto_knows_a_full_queue_after_a_hiccup_that_was_longer() {
    let mut pair = idle_on_a_clean_link();
    pair.set("delay=200ms");
    stream(&mut pair, 0..20, None);
    pair.set("delay=20ms");
    stream(&mut pair, 0..1000, None);
    stream(&mut pair, 0..8000, Some(1300));
    assert_idle_after_overflow(&mut pair);
}

#[test]
fn the_rate_counts_repairs_and_drops_before_encoding() {
    for mut features in [fec("8,3"), Features::default()] {
        features.rate = Some(20_000_000);
        let mut pair = LongPair::joined(features, "delay=10ms rate=20Mbit queue=3ms");
        let delivered = stream(&mut pair, 0..40_000, Some(1300));
        let rate = 8.0 * pair.ends[0].bytes_sent as f64 / 5.0;
        assert!((19.9e6..20.4e6).contains(&rate), "{rate}");
        assert_eq!(pair.link.dropped("queue_full"), 0);
        assert_eq!(delivered.len() as u64 + pair.ends[0].accelerate.dropped("over_rate"), 40_000);
        assert!(delivered.is_sorted() && pair.ends[1].counter("repaired") == 0);
    }
}

#[test]
fn a_growing_delay_makes_it_back_off_and_it_comes_back() {
    for loss in ["0", "1%"] {
        let mut pair = LongPair::joined(fec("8,3"), &format!("delay=20ms rate=30Mbit loss={loss}"));
        stream(&mut pair, 0..16_000, Some(1300));
        let overflow = pair.link.dropped("queue_full");
        // Four times what the link takes is offered.
        let delivered = stream(&mut pair, 0..80_000, Some(1300)).len();
        assert!(pair.link.dropped("queue_full") - overflow < 1000, "{loss}");
        let full = 10.0 * 30e6 / (8.0 * 1430.0 * 11.0 / 8.0);
        assert!(delivered as f64 > 0.9 * full, "{loss} {delivered}");
        pair.set("rate=off");
        stream(&mut pair, 0..120_000, Some(1300));
        assert!(stream(&mut pair, 0..8000, Some(1300)).len() > 7990);
    }
}

/// A stream that mixes fresh bytes, zeros and repeats of earlier bytes.
fn repetitive(random: &mut Random, len: usize) -> Vec<u8> {
    let mut bytes: Vec<u8> = Vec::new();
    while bytes.len() < len {
        let piece = 1 + random.below(20_000);
        let back = random.below(1_500_000);
        match (random.below(8), bytes.len().checked_sub(piece + back)) {
            (0, _) => bytes.resize(bytes.len() + piece, 0),
            (3.., Some(start)) => bytes.extend_from_within(start..start + piece),
            _ => bytes.extend((0..piece).map(|_| random.below(256) as u8)),
        }
    }
    bytes
}

#[test]
fn dedup_brings_no_wrong_byte_and_stalls_nothing_under_loss_disorder_and_restarts() {
    for (code, link) in [
        (None, "loss=5% reorder=5% reorder_by=30ms duplicate=1% corrupt=1%"),
        (Some("8,3"), "loss=5% burst=9 reorder=2%"),
    ] {
        let features = features(|it| {
            it.dedup = Some(2_000_000);
            it.fec = code.map(|code| code.parse().unwrap());
        });
        let mut pair = LongPair::joined(features, &format!("delay=5ms {link}"));
        let mut random = Random(7);
        let bytes = repetitive(&mut random, 45 << 20);
        let mut sent = HashSet::new();
        for (restarted, start) in
            [None, Some(1), Some(0), None].into_iter().zip((0..).step_by(11 << 20))
        {
            if let Some(side) = restarted {
                pair.ends[side] = End::new(side, tunnel_with(side, features));
                pair.set("loss=0 corrupt=0");
                pair.run(SECOND / 2);
                pair.set(link);
            }
            // A round begins with what the last ended with, so a cache that is lost is still asked for.
            let mut rest = &bytes[start..][..12 << 20];
            let mut count = 0;
            let saved = pair.ends[0].counter("saved_bytes");
            while let Some(payload) = rest.split_off(..(1 + random.below(3000)).min(1380)) {
                pair.send(0, &datagram(0).payload(payload).build());
                _ = sent.insert(payload);
                count += 1;
                pair.run(2 * STEP);
            }
            let delivered = std::mem::take(&mut pair.ends[1].delivered);
            assert!(
                delivered.iter().all(|(_, frame)| sent.contains(&common::sound(frame).payload()))
            );
            assert!(delivered.len() > count * 90 / 100, "{link} {restarted:?}");
            assert!(pair.ends[0].counter("saved_bytes") - saved > 3 << 20, "{link} {restarted:?}");
        }
    }
}

#[test]
fn dedup_removes_a_shifted_repeat_and_hardly_grows_the_rest() {
    for (loss, least) in [("0", 0.95), ("1%", 0.90)] {
        let features = features(|it| it.dedup = Some(16 << 20));
        let mut pair = LongPair::joined(features, &format!("delay=50ms loss={loss}"));
        let mut random = Random(3);
        let bytes: Vec<_> = (0..8 << 20).map(|_| random.below(256) as u8).collect();
        let [first, second] = [0, 777].map(|shift| {
            let before = pair.ends[1].opened.len();
            let packets = bytes[shift..].chunks_exact(1396);
            for payload in packets {
                pair.send(0, &datagram(0).payload(payload).build());
                pair.step();
            }
            pair.run(SECOND / 10);
            let opened = &pair.ends[1].opened[before..];
            opened.iter().map(|(_, frame)| frame.len() - 14).sum::<usize>() as f64
                / opened.len() as f64
        });
        assert!(
            first <= 1.01 * 1424.0 && second - 28.0 <= (1.0 - least) * 1396.0,
            "{first} {second}"
        );
        assert_eq!(pair.ends[1].accelerate.dropped("not_cached"), 0);
    }
}

#[test]
fn both_of_two_mismatched_ends_say_what_differs() {
    let cache = |size: u64| features(|it| it.dedup = Some(size << 20));
    for (both, trouble) in [
        ([fec("8,3"), Features::default()], "only one end has fec"),
        ([cache(1), cache(2)], "differ in dedup"),
        ([Features::default(), features(|it| it.split_tcp = true)], "only one end has split_tcp"),
    ] {
        // The second side only answers, so the first has to be told.
        let mut pair = pair::Pair::of([0, 1].map(|side| tunnel_with(side, both[side])));
        pair.run(3 * SECOND);
        assert!(pair.sides.iter_mut().all(|side| side.status().contains(trouble)), "{trouble}");
    }
    let mut pair = LongPair::of([tunnel_with(0, fec("4,1")), tunnel_with(1, fec("auto"))]);
    assert_eq!(stream(&mut pair, 0..100, None).len(), 100);
}

#[test]
fn without_encryption_packets_are_readable_damage_is_found_and_only_the_peer_is_heard() {
    let clear = |side| {
        let mut it = pair::tunnel(side, |_| {});
        it.keying = Keying::Negotiated(Negotiated::unencrypted(&it.local_nets, &it.remote_nets));
        it
    };
    let mut pair = LongPair::of([clear(0), clear(1)]);
    let sealed = pair.ends[0].side.seal(&datagram(0).payload(b"for all to see").build());
    assert!(sealed[0].windows(14).any(|it| it == b"for all to see"));
    pair.set("corrupt=50%");
    assert!((400..650).contains(&stream(&mut pair, 0..1000, Some(500)).len()));

    let mut pair = pair::Pair::of([clear(0), clear(1)]);
    let far = &mut pair.sides[1];
    let mut elsewhere = path(1);
    elsewhere.remote.set_ip([198, 18, 1, 77].into());
    far.control.set_path(far.id, Some(elsewhere));
    (0..50).for_each(|_| pair.tick(|frame| frame[33] != 77));
    assert_eq!(pair.carries(), [false; 2]);

    let mut pair = LongPair::of([clear(0), pair::tunnel(1, |_| {})]);
    pair.run(2 * SECOND);
    assert!(pair.ends.iter_mut().all(|end| end.side.status().contains("other keys")));
}

#[test]
fn nonsense_from_the_peer_breaks_nothing_for_long() {
    let features = features(|it| {
        it.dedup = Some(1 << 20);
        it.fec = Some("8,3".parse().unwrap());
    });
    let mut pair = LongPair::joined(features, "delay=1ms");
    let mut random = Random(5);
    for _ in 0..3 {
        stream(&mut pair, 0..300, Some(300));
    }
    for end in &mut pair.ends {
        let samples = std::mem::take(&mut end.opened);
        let mark = end.side.id.mark();
        for _ in 0..30_000 {
            let mut frame = samples[random.below(samples.len())].1.clone();
            for _ in 0..random.below(4) {
                let at = 14 + random.below(frame.len().min(100) - 14);
                frame[at] = [0, 1, 255, random.below(256) as u8][random.below(4)];
            }
            frame.truncate(14 + random.below(4 * frame.len()));
            end.accelerate.push_with(WAN, &frame, |frame| frame.set_mark(mark));
            end.accelerate.advance(STEP);
            (0..2).for_each(|side| drop(end.accelerate.take(side)));
        }
        assert!(end.accelerate.account().balanced());
    }
    pair.ends[0] = End::new(0, tunnel_with(0, features));
    pair.run(5 * SECOND);
    assert_eq!(stream(&mut pair, 0..1000, Some(300)).len(), 1000);
}

#[test]
fn reports_leave_most_of_a_narrow_way_back_to_data() {
    let mut narrow = fec("8,3");
    narrow.rate = Some(32_000);
    let mut pair = LongPair::of([tunnel_with(0, fec("8,3")), tunnel_with(1, narrow)]);
    for second in 0..10 {
        stream(&mut pair, 0..4000, None);
        pair.send(1, &datagram(1).build());
        pair.run(SECOND / 100);
        assert_eq!(pair.ends[0].delivered.len(), second + 1);
    }
    assert!(8 * pair.ends[1].bytes_sent < 10 * 8000, "{}", pair.ends[1].bytes_sent);
}
