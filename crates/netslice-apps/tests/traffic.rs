//! The generator and the sink, in virtual time.

use netslice::Harness;
use netslice::wire::{Builder, Packet};
use netslice_apps::generator::{Addresses, Generator, Size, Traffic};
use netslice_apps::sink::{Report, Sink};
use std::collections::HashMap;
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

fn traffic(set: impl FnOnce(&mut Traffic)) -> Traffic {
    let mut traffic = Traffic::default();
    set(&mut traffic);
    traffic
}

fn generator(set: impl FnOnce(&mut Traffic)) -> Harness<Generator> {
    Harness::new(Generator::new(traffic(set)).unwrap(), 1)
}

fn generate(set: impl FnOnce(&mut Traffic)) -> Vec<Vec<u8>> {
    let mut harness = generator(set);
    harness.advance(SECOND);
    assert!(harness.is_done() && harness.account().balanced());
    harness.take(0)
}

#[test]
fn every_tuple_appears_equally_often_with_right_checksums() {
    for addresses in ["198.18.5.0/24", "2001:db8::ffff:ff80-2001:db8::1:0:7d"] {
        let frames = generate(|traffic| {
            traffic.source = addresses.parse().ok();
            traffic.destination_ports = "1000-1015".parse().ok();
            traffic.tags = vec!["100:5".parse().unwrap()];
            traffic.size = Some(Size::Imix);
            traffic.count = Some(3 * 254 * 16);
        });
        let mut tuples = HashMap::<_, u32>::new();
        for packet in frames.iter().map(|frame| Packet::parse(frame).unwrap()) {
            assert!(packet.checksums_are_valid() && packet.udp().unwrap().checksum() != 0);
            *tuples.entry(packet.flow()).or_default() += 1;
        }
        assert_eq!(tuples.len(), 254 * 16);
        assert!(tuples.values().all(|&count| count == 3));
        assert_eq!(frames[0][12..16], [0x81, 0, 0xa0, 100]);
    }
}

#[test]
fn sizes_count_the_fcs_and_imix_keeps_its_ratio() {
    assert_eq!(generate(|traffic| traffic.count = Some(1))[0].len(), 60);
    let frames = generate(|traffic| {
        traffic.size = Some(Size::Imix);
        traffic.count = Some(120);
    });
    let count = |len| frames.iter().filter(|frame| frame.len() == len).count();
    assert_eq!([60, 590, 1514].map(count), [70, 40, 10]);
}

#[test]
fn more_flows_than_ports_spill_into_addresses() {
    let frames = generate(|traffic| {
        traffic.flows = Some(70_000);
        traffic.count = Some(70_001);
    });
    let source = |n: usize| Packet::parse(&frames[n]).unwrap().flow().source().to_string();
    assert_eq!(
        [64_511, 64_512, 70_000].map(source),
        ["198.18.0.1:65535", "198.18.0.2:1024", "198.18.0.1:1024"]
    );
}

#[test]
fn a_rate_spaces_frames_evenly() {
    for (rate, gap) in [("20kpps", 50_000), ("5.12Mbit", 100_000)] {
        let mut harness = generator(|traffic| traffic.rate = rate.parse().ok());
        harness.advance(SECOND);
        let times: Vec<_> = harness.take_timed(0).iter().map(|(time, _)| time.as_nanos()).collect();
        assert_eq!(times.len() as u64, 1_000_000_000 / gap + 1);
        assert!(times.windows(2).all(|pair| pair[1].abs_diff(pair[0] + gap) <= 1), "{rate}");
    }
}

#[test]
fn a_blocked_port_is_waited_for_and_no_burst_follows() {
    let mut harness = generator(|traffic| traffic.rate = "1000pps".parse().ok());
    for _ in 0..2 {
        harness.set_carrier(0, false);
        harness.advance(10 * SECOND);
        assert!(harness.take(0).is_empty());
        harness.set_carrier(0, true);
        harness.advance(SECOND);
        assert_eq!(harness.take(0).len(), 1001);
    }
}

#[test]
fn impossible_traffic_is_refused_with_the_fix() {
    let refusal = |set: fn(&mut Traffic)| Generator::new(traffic(set)).unwrap_err().to_string();
    assert!(
        refusal(|all| (all.ipv6, all.size) = (true, Some(Size::Fixed(64)))).contains("use 80 to")
    );
    assert!(
        refusal(|all| (all.ipv6, all.source) = (true, "198.18.0.1".parse().ok())).contains("mixed")
    );
    assert!(refusal(|all| all.source = "2001:db8::/0".parse().ok()).contains("narrow them"));
    assert!(
        refusal(|all| (all.flows, all.source) = (Some(9), "198.18.0.1-8".parse().ok()))
            .contains("1 to 8")
    );
    assert!(refusal(|all| all.flows = Some(0)).contains("out of range"));
    for text in ["198.18.0.9-1", "198.18.0.0/33", "198.18.0.1-::9", "host"] {
        assert!(text.parse::<Addresses>().is_err(), "{text}");
    }
    let jumbo = generator(|traffic| traffic.size = Some(Size::Fixed(1519)));
    assert!(jumbo.failure().unwrap().to_string().contains("use 1518 or less"));
}

#[test]
fn the_sink_finds_each_fault_in_its_flow_and_times_the_path() {
    let mut frames = generate(|traffic| {
        traffic.flows = Some(3);
        traffic.count = Some(30);
    });
    frames.swap(10, 13);
    frames.push(frames[29].clone());
    frames.remove(6);
    frames.extend(generate(|traffic| {
        traffic.run = 1;
        traffic.count = Some(5);
    }));
    frames.push(vec![0; 60]);

    let mut sink = Harness::new(Sink::new("9".parse().unwrap(), 4), 1);
    sink.advance(SECOND);
    for frame in &frames {
        sink.push(0, frame);
        sink.advance(Duration::from_micros(10));
    }
    assert_eq!(sink.account().consumed, 36);
    let report = Report::of([&*sink.stage()]);
    let flows = report.per_flow.iter().map(|flow| (flow.source.port(), flow.faults.to_string()));
    assert_eq!(
        flows.collect::<Vec<_>>(),
        [
            (1024, "lost 1, reordered 0, duplicates 0".into()),
            (1025, "lost 0, reordered 1, duplicates 0".into()),
            (1026, "lost 0, reordered 0, duplicates 1".into()),
            (1024, "lost 0, reordered 0, duplicates 0".into()),
        ]
    );
    assert_eq!((report.test_packets, report.untracked), (35, 0));
    assert!(report.latency_ns.unwrap().p50.abs_diff(1_000_000_000) < 10_000_000);
    assert!(report.inter_arrival_ns.unwrap().p99.abs_diff(10_000) < 100);
}

#[test]
fn a_burst_of_one_flow_is_intact_and_measures_the_same_in_batches() {
    let mut frames = generate(|traffic| traffic.count = Some(70_000));
    assert!(frames.iter().all(|frame| Packet::parse(&frame[..]).unwrap().checksums_are_valid()));
    frames.swap(100, 130);
    frames.insert(700, frames[690].clone());
    frames.drain(1000..1003);
    frames[2000][23] = 6;
    frames[3000].truncate(50);
    let [single, batched] = [1, 200].map(|size| {
        let mut sink = Harness::new(Sink::new("9".parse().unwrap(), 4), 1);
        for some in frames.chunks(size) {
            sink.push_batch(0, some);
        }
        Report::of([&*sink.stage()])
    });
    assert_eq!(format!("{single:?}"), format!("{batched:?}"));
    assert_eq!(batched.faults.to_string(), "lost 5, reordered 30, duplicates 1");
}

fn measure(sink: Sink, frames: &[Vec<u8>]) -> Report {
    let mut harness = Harness::new(sink, 1);
    harness.push_batch(0, frames);
    Report::of([&*harness.stage()])
}

#[test]
fn no_flipped_bit_passes_for_an_intact_packet_even_within_a_burst() {
    for (ipv6, first_checked) in [(false, 14), (true, 22)] {
        let frames = generate(|traffic| {
            traffic.ipv6 = ipv6;
            traffic.size = Some(Size::Fixed(100));
            traffic.count = Some(5);
        });
        let stamp = Packet::parse(&frames[0]).unwrap().payload_offset();
        for bit in 8 * first_checked..8 * frames[0].len() {
            let mut frames = frames.clone();
            frames[3][bit / 8] ^= 1 << (bit % 8);
            let report = measure(Sink::new("9".parse().unwrap(), 4), &frames);
            assert_eq!([report.test_packets, report.faults.lost], [4, 1], "bit {bit}");
            assert!(report.corrupted == 1 || bit / 8 < stamp + 2, "bit {bit}");
        }
    }
}

#[test]
fn a_payload_that_was_changed_under_right_checksums_is_corrupted() {
    let describe = |traffic: &mut Traffic| {
        traffic.size = Some(Size::Fixed(100));
        traffic.count = Some(4);
    };
    let mut frames = generate(describe);
    Packet::parse(&mut frames[1][..]).unwrap().write_payload(30, b"x").unwrap();
    let packet = Packet::parse(&frames[2]).unwrap();
    let shorter = Builder::udp(packet.flow().source(), packet.flow().destination());
    frames[2] = shorter.payload(&packet.payload()[..20]).build();
    let report =
        measure(Sink::expecting(&Generator::new(traffic(describe)).unwrap().plan(), 4), &frames);
    assert_eq!([report.test_packets, report.corrupted], [2, 2]);
}
