//! The link emulator, in virtual time.

use netslice::wire::{Builder, Offload};
use netslice::{Harness, Time};
use netslice_apps::wan::{Settings, Wan};
use std::time::Duration;

const GAP: Duration = Duration::from_micros(50);

fn link(seed: u64, text: &str) -> Harness<Wan> {
    let mut settings = Settings::default();
    settings.seed = seed;
    text.split(' ')
        .filter_map(|it| it.split_once('='))
        .for_each(|(key, value)| settings.set(key, value).unwrap());
    Harness::new(Wan::new(settings).unwrap(), 2)
}

/// Sends 20,000 frames a second. Returns the number and the delay of each that arrives.
fn carry(link: &mut Harness<Wan>, from: usize, count: u32) -> Vec<(u32, Duration)> {
    let start = link.now();
    for number in 0..count {
        link.push(from, &[&[0; 992][..], &number.to_be_bytes()].concat());
        link.advance(GAP);
    }
    link.advance(Duration::from_secs(2));
    let arrival = |(time, frame): (Time, Vec<u8>)| {
        let number = u32::from_be_bytes(*frame.last_chunk().unwrap());
        (number, time.since(start).saturating_sub(GAP.saturating_mul(number)))
    };
    assert!(link.account().balanced());
    link.take_timed(1 - from).into_iter().map(arrival).collect()
}

fn numbers(link: &mut Harness<Wan>, count: u32) -> Vec<u32> {
    carry(link, 0, count).into_iter().map(|(number, _)| number).collect()
}

#[test]
fn a_second_of_delay_loses_nothing_and_each_direction_has_its_own() {
    let mut link = link(1, "delay=1s,10ms");
    for (from, delay) in [(0, 1_000_000), (1, 10_000)] {
        let arrivals = carry(&mut link, from, 60_000);
        assert!(arrivals.iter().map(|it| it.0).eq(0..60_000));
        assert!(
            arrivals.iter().all(|it| (delay..=delay + delay / 200).contains(&it.1.as_micros()))
        );
    }
}

#[test]
fn jitter_keeps_order_unless_told_otherwise() {
    for unordered in [false, true] {
        let arrivals =
            carry(&mut link(1, &format!("delay=10ms jitter=4ms unordered={unordered}")), 0, 10_000);
        assert_eq!((arrivals.len(), arrivals.is_sorted_by_key(|it| it.0)), (10_000, !unordered));
        let mut delays: Vec<_> = arrivals.iter().map(|it| it.1.as_micros()).collect();
        delays.sort();
        assert!(delays[0] >= 6000 && (13_900..=14_050).contains(&delays[9999]));
        assert!(!unordered || delays[0] < 6100 && delays[5000].abs_diff(10_000) < 150);
    }
}

#[test]
fn one_seed_gives_one_pattern_whatever_else_is_set() {
    let all = "loss=3% reorder=2% duplicate=2% jitter=1ms delay=2ms unordered=on";
    let [first, again, other] = [5, 5, 6].map(|seed| numbers(&mut link(seed, all), 5000));
    assert!(first == again && first != other);
    let mut survivors = first;
    survivors.sort();
    survivors.dedup();
    assert_eq!(survivors, numbers(&mut link(5, "loss=3%"), 5000));
}

#[test]
fn loss_applies_to_segments() {
    let mut link = link(1, "loss=10%");
    let ends = ["198.18.0.1:1", "198.19.0.1:2"].map(|it| it.parse().unwrap());
    let (frame, offload): (_, Offload) =
        Builder::tcp(ends[0], ends[1], 16).payload(&[7; 40_000]).build_unfinished();
    for _ in 0..100 {
        link.push_offloaded(0, &frame, offload.with_segment_size(1000));
        assert!((25..=40).contains(&link.take(1).len()));
    }
    assert!((330..470).contains(&link.dropped("lost")));
}

#[test]
fn bursts_have_their_length_and_their_share() {
    let numbers = numbers(&mut link(1, "loss=10% burst=20"), 200_000);
    assert!(numbers.windows(2).all(|pair| (pair[1] - pair[0] - 1) % 20 == 0));
    assert!((178_000..182_000).contains(&numbers.len()), "{}", numbers.len());
}

#[test]
fn the_bottleneck_has_its_rate_and_a_bounded_queue() {
    for rate in ["80Mbit", "10kpps"] {
        let mut link = link(1, &format!("rate={rate} queue=20ms"));
        let arrivals = carry(&mut link, 0, 20_000);
        assert!(arrivals.len().abs_diff(10_200) <= 1, "{}", arrivals.len());
        assert_eq!(arrivals.iter().map(|it| it.1.as_micros()).max(), Some(20_100));
        assert_eq!(link.dropped("queue_full") as usize, 20_000 - arrivals.len());
    }
}

#[test]
fn a_link_reorders_duplicates_and_flips_single_bits() {
    let mut link = link(1, "reorder=5% reorder_by=1ms duplicate=10%");
    let arrivals = carry(&mut link, 0, 10_000);
    let late = arrivals.iter().filter(|it| it.1 >= Duration::from_millis(1)).count();
    assert!((10_900..11_100).contains(&arrivals.len()) && (450..650).contains(&late));
    ["reorder", "duplicate"]
        .into_iter()
        .for_each(|key| drop(link.command(&["set", key, "0"]).unwrap()));
    link.command(&["set", "corrupt", "100%"]).unwrap();
    for _ in 0..1000 {
        link.push(0, &[0; 60]);
    }
    let has_one_bit = |it: &Vec<u8>| {
        it[..14] == [0; 14] && it.iter().map(|byte| byte.count_ones()).sum::<u32>() == 1
    };
    assert_eq!(link.take(1).into_iter().filter(has_one_bit).count(), 1000);
}

#[test]
fn settings_read_back_and_a_bad_one_changes_nothing() {
    let mut link = link(1, "delay=1.5ms,1s loss=0.1% rate=100Mbit,off Reorder-By=7ms");
    let shown = link.command(&["settings"]).unwrap();
    assert!(
        shown.contains("delay 1.5ms,1000ms\n")
            && shown.contains("rate 100Mbit,off\n")
            && shown.contains("loss 0.1%\n"),
        "{shown}"
    );
    for (key, value) in [
        ("loss", "5%,7"),
        ("loss", "1,5%"),
        ("loss", "101%"),
        ("delay", "50"),
        ("burst", "0"),
        ("burst", "1,000"),
        ("speed", "1"),
    ] {
        assert!(link.command(&["set", key, value]).is_err(), "{key} {value}");
    }
    for (key, value) in shown.lines().filter_map(|line| line.split_once(' ')) {
        link.command(&["set", key, value]).unwrap();
    }
    assert_eq!(link.command(&["settings"]).unwrap(), shown);
}

#[test]
fn what_is_beyond_the_limit_is_counted_and_the_rest_leaves_at_the_end() {
    let mut link = link(1, "delay=1min");
    assert!(carry(&mut link, 0, 26_000).is_empty());
    link.finish();
    assert_eq!((link.take(1).len(), link.dropped("over_limit")), (25_000, 1000));
}

#[test]
fn a_setting_that_is_corrected_holds_nothing_up() {
    let mut link = link(1, "delay=50min rate=10bit");
    assert!(carry(&mut link, 0, 1).is_empty());
    link.command(&["set", "delay", "1ms"]).and(link.command(&["set", "rate", "1Gbit"])).unwrap();
    assert_eq!(numbers(&mut link, 100).len(), 100);
}

#[test]
fn loss_that_was_not_asked_for_degrades_health_for_a_while() {
    let mut settings = Settings::default();
    settings.limit = 100;
    settings.set("delay", "1s").unwrap();
    let mut link = Harness::new(Wan::new(settings).unwrap(), 2);
    assert_eq!(numbers(&mut link, 100).len(), 100);
    assert_eq!(link.status().health(), netslice::Health::Healthy);
    assert_eq!(numbers(&mut link, 101).len(), 100);
    assert_eq!(link.status().health(), netslice::Health::Degraded);
    link.advance(Duration::from_secs(30));
    assert_eq!(link.status().health(), netslice::Health::Healthy);
}
