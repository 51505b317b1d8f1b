//! Incremental edits and segments must equal what building the packet afresh gives, and no input
//! may cause a panic.

use netslice_wire::header::Tcp;
use netslice_wire::{Builder, FlowKey, Mac, Offload, Packet, Segments, neighbour};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Debug)]
struct Shape {
    ipv6: bool,
    tcp: bool,
    tags: u16,
}

fn shape() -> impl Strategy<Value = Shape> {
    (any::<bool>(), any::<bool>(), 0..3u16).prop_map(|(ipv6, tcp, tags)| Shape { ipv6, tcp, tags })
}

impl Shape {
    fn endpoint(&self, seed: u128) -> SocketAddr {
        let ip = if self.ipv6 {
            IpAddr::from(seed.to_be_bytes())
        } else {
            IpAddr::from((seed as u32).to_be_bytes())
        };
        SocketAddr::new(ip, (seed >> 40) as u16)
    }

    fn builder(&self, [from, to]: [u128; 2], flags: u8) -> Builder {
        let from = self.endpoint(from);
        let to = self.endpoint(to);
        let builder = if self.tcp { Builder::tcp(from, to, flags) } else { Builder::udp(from, to) };
        (0..self.tags).fold(builder, |builder, id| builder.vlan(100 + id, 5))
    }
}

fn exercise(mut frame: Vec<u8>, offload: Offload) {
    neighbour::answer(&frame);
    offload.longest_packet(&frame);
    for offload in [offload, Offload::recognise(&frame, 100)] {
        if let Ok(segments) = Segments::new(&frame, offload) {
            for index in 0..segments.count() {
                segments.write(index, &mut vec![0; segments.len_of(index)]);
            }
        }
    }
    if let Ok(mut packet) = Packet::parse_offloaded(&mut frame[..], offload) {
        let flow = packet.flow();
        packet.checksums_are_valid();
        packet.set_source(flow.destination().ip()).unwrap();
        packet.set_destination(flow.source().ip()).unwrap();
        packet.set_source_port(1);
        packet.set_ttl(1);
        let _ = packet.write_payload(1, b"xyz");
        packet.recompute_checksums();
        assert_eq!(packet.flow().hosts(), flow.hosts().reversed());
    }
    let _ = offload.finish(&mut frame);
}

proptest! {
    #![proptest_config(Config {
        cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn setters_give_what_building_afresh_gives(
        shape in shape(), old: [u128; 2], new: [u128; 2], ttl: u8, unfinished: bool,
        payload in vec(any::<u8>(), 8..200), at in 0..4usize, patch in vec(any::<u8>(), 0..5),
    ) {
        let builder = shape.builder(old, Tcp::ACK).payload(&payload);
        let (mut frame, offload) =
            if unfinished { builder.build_unfinished() } else { (builder.build(), Offload::NONE) };
        let [from, to] = new.map(|seed| shape.endpoint(seed));
        let mut packet = Packet::parse_offloaded(&mut frame[..], offload).unwrap();
        packet.set_source(from.ip()).unwrap();
        packet.set_destination(to.ip()).unwrap();
        packet.set_source_port(from.port());
        packet.set_destination_port(to.port());
        packet.set_ttl(ttl);
        packet.write_payload(at, &patch).unwrap();
        offload.finish(&mut frame).unwrap();

        let mut patched = payload;
        patched[at..at + patch.len()].copy_from_slice(&patch);
        prop_assert_eq!(&frame, &shape.builder(new, Tcp::ACK).ttl(ttl).payload(&patched).build());

        let mut packet = Packet::parse(&mut frame[..]).unwrap();
        packet.set_traffic_class(ttl);
        prop_assert_eq!(packet.traffic_class(), ttl);
        prop_assert!(packet.checksums_are_valid());
    }

    #[test]
    fn segments_are_the_packets_that_a_host_would_have_built(
        shape in shape(), ends: [u128; 2], sequence: u32, len in 0..9000usize, size in 50..1500u16,
    ) {
        let payload: Vec<u8> = (0..len).map(|n| (n * 31 / 7) as u8).collect();
        let all = Tcp::ACK | Tcp::CWR | Tcp::PSH | Tcp::FIN;
        let whole = shape.builder(ends, all).sequence(sequence, 7).payload(&payload);
        let (frame, offload) = whole.build_unfinished();
        let segments = Segments::new(&frame, offload.with_segment_size(size)).unwrap();
        let size = usize::from(size);
        prop_assert_eq!(segments.count(), len.div_ceil(size).max(1));

        for (index, chunk) in payload.chunks(size).enumerate() {
            let first = if index == 0 { Tcp::CWR } else { 0 };
            let last = if index + 1 == segments.count() { Tcp::PSH | Tcp::FIN } else { 0 };
            let mut expected = shape.builder(ends, Tcp::ACK | first | last)
                .sequence(sequence.wrapping_add((index * size) as u32), 7)
                .payload(chunk)
                .build();
            if !shape.ipv6 {
                expected[14 + 4 * usize::from(shape.tags) + 5] = index as u8;
                Packet::parse(&mut expected[..]).unwrap().recompute_checksums();
            }
            let mut segment = vec![0; segments.len_of(index)];
            segments.write(index, &mut segment);
            prop_assert_eq!(segment, expected);
        }
    }

    #[test]
    fn only_an_unfinished_checksum_is_recognised(shape in shape(), ends: [u128; 2], flip in 1..=255u8) {
        let (mut frame, offload) = shape.builder(ends, Tcp::ACK).payload(b"abc").build_unfinished();
        prop_assert_eq!(Offload::recognise(&frame, 1500), offload);
        let (start, offset) = offload.checksum().unwrap();
        frame[start + offset] ^= flip;
        prop_assert_eq!(Offload::recognise(&frame, 1500), Offload::NONE);
    }

    #[test]
    fn damaged_frames_cause_no_panic(
        shape in shape(), ends: [u128; 2], keep in 0..400usize, start in 0..140u16, size in 0..90u16,
        damage in vec((12..90usize, prop_oneof![any::<u8>(), Just(0), Just(43), Just(44), Just(60)]), 0..5),
    ) {
        let (mut frame, offload) = shape.builder(ends, 0).min_len(200).build_unfinished();
        damage.into_iter().for_each(|(at, byte)| frame[at] = byte);
        frame.truncate(keep);
        exercise(frame.clone(), offload.with_segment_size(size));
        exercise(frame, Offload::unfinished(start, 16).with_segment_size(size));
    }
}

fn udp() -> Builder {
    Builder::udp("198.18.0.1:1000".parse().unwrap(), "198.19.0.1:4789".parse().unwrap())
}

#[test]
fn an_absent_udp_checksum_stays_absent_and_a_wrong_one_wrong() {
    for (field, valid) in [([0, 0], true), ([0x12, 0x34], false)] {
        let mut frame = udp().build();
        frame[40..42].copy_from_slice(&field);
        let mut packet = Packet::parse(&mut frame[..]).unwrap();
        packet.set_source("198.18.7.7".parse().unwrap()).unwrap();
        assert_eq!(packet.checksums_are_valid(), valid);
        assert_eq!(packet.udp().unwrap().checksum() == 0, valid);
    }
}

#[test]
fn a_zero_udp_checksum_is_invalid_over_ipv6() {
    let ends = ["[2001:db8::1]:1", "[2001:db8::2]:2"].map(|end| end.parse().unwrap());
    let mut frame = Builder::udp(ends[0], ends[1]).payload(b"data").build();
    frame[60..62].fill(0);
    let mut packet = Packet::parse(&mut frame[..]).unwrap();
    assert!(!packet.checksums_are_valid());
    packet.recompute_checksums();
    assert!(packet.checksums_are_valid());
}

#[test]
fn an_outer_checksum_is_right_once_the_inner_one_is_finished() {
    // A tunnel header of odd length shifts the inner packet against the outer sum's words.
    for (ipv6, tcp, header_len) in [(false, true, 8), (true, false, 8), (true, true, 7)] {
        let shape = Shape { ipv6, tcp, tags: 0 };
        let (inner, offload) = shape.builder([1, 2], Tcp::ACK).payload(b"abcde").build_unfinished();
        let mut frame = udp().payload(&[&vec![8; header_len], &inner[..]].concat()).build();
        let offload = offload.shifted(42 + header_len as isize);
        let assert_right_on_the_wire = |frame: &[u8]| {
            let mut sent = frame.to_vec();
            offload.finish(&mut sent).unwrap();
            let outer = Packet::parse(&sent[..]).unwrap();
            assert!(outer.checksums_are_valid() && outer.udp().unwrap().checksum() != 0);
            assert!(Packet::parse(&outer.payload()[header_len..]).unwrap().checksums_are_valid());
        };
        Packet::parse_offloaded(&mut frame[..], offload).unwrap().recompute_checksums();
        assert_right_on_the_wire(&frame);

        let mut packet = Packet::parse_offloaded(&mut frame[..], offload).unwrap();
        packet.set_source_port(7);
        packet.write_payload(header_len + inner.len() - 3, b"xyz").unwrap();
        assert_right_on_the_wire(&frame);
    }
}

#[test]
fn tcp_inside_vxlan_is_recognised_and_segmented() {
    let shape = Shape { ipv6: true, tcp: true, tags: 0 };
    let (inner, _) = shape.builder([1, 2], Tcp::ACK).payload(&[7; 5000]).build_unfinished();
    let frame = udp().payload(&[&[8, 0, 0, 0, 0, 0, 1, 0], &inner[..]].concat()).build();
    let segments = Segments::new(&frame, Offload::recognise(&frame, 1500)).unwrap();
    assert_eq!((segments.count(), segments.len_of(0)), (4, 1514));
    let mut carried = 0;
    for index in 0..segments.count() {
        let mut segment = vec![0; segments.len_of(index)];
        segments.write(index, &mut segment);
        let outer = Packet::parse(&segment[..]).unwrap();
        let inner = Packet::parse(&outer.payload()[8..]).unwrap();
        assert!(outer.checksums_are_valid() && inner.checksums_are_valid());
        assert_eq!(inner.tcp().unwrap().sequence(), carried);
        carried += inner.payload().len() as u32;
    }
    assert_eq!(carried, 5000);
}

#[test]
fn the_flow_hash_is_symmetric_and_spreads_neighbouring_flows() {
    let mut buckets = [0; 16];
    for n in 0..16_000u16 {
        let source = SocketAddr::from(([198, 18, 0, (n % 250) as u8], 1024 + n / 250));
        let key = FlowKey::new(17, source, "198.19.0.1:9".parse().unwrap());
        assert_eq!(key.symmetric_hash(), key.reversed().symmetric_hash());
        buckets[key.symmetric_hash() as usize % 16] += 1;
    }
    assert!(buckets.iter().all(|count| (850..1150).contains(count)), "{buckets:?}");
}

#[test]
fn macs_are_read_as_people_write_them() {
    for text in ["02:00:5E:00:0a:01", "02-00-5e-00-0a-01", "0200.5e00.0a01", " 2:0:5e:0:a:1 "] {
        assert_eq!(text.parse(), Ok(Mac([2, 0, 0x5e, 0, 10, 1])), "{text}");
    }
    for text in ["", "02:00:5e:00:0a", "02:00:5e:00:0a:", "+2:00:5e:00:0a:01", "002:0:0:0:0:0"] {
        assert!(text.parse::<Mac>().is_err(), "{text}");
    }
}
