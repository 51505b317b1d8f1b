//! Capture files survive writing, cutting and damage.

mod common;

use common::{exercise_file, read, write_pcapng};
use netslice_wire::capture::{Direction, Format, LinkType, Record};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

fn packets() -> impl Strategy<Value = Vec<(Record, Vec<u8>)>> {
    let ways = select(vec![None, Some(Direction::In), Some(Direction::Out)]);
    let about = (
        0..u64::from(u32::MAX) * 1_000_000_000,
        0..2000u32,
        select(vec![0, 1, 101, 113, 276]),
        ways,
    );
    let record = about.prop_map(|(nanos, missing, link_type, direction)| {
        let mut record = Record::default();
        record.unix_nanos = nanos;
        record.missing = missing;
        record.link_type = LinkType(link_type);
        record.direction = direction;
        record
    });
    vec((record, vec(any::<u8>(), 0..70)), 0..6)
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_file_cut_anywhere_gives_the_records_before_the_cut(packets in packets(), cut: Index) {
        let bytes = write_pcapng(&packets);
        prop_assert_eq!(read(&bytes, false), (packets.clone(), None));
        let cut = cut.index(bytes.len());
        let whole = (1..=packets.len()).filter(|&count| write_pcapng(&packets[..count]).len() <= cut).count();
        prop_assert_eq!(read(&bytes[..cut], true), (packets[..whole].to_vec(), None));
    }

    #[test]
    fn pcap_reads_the_same_in_both_byte_orders_and_resolutions(mut packets in packets(), big_endian: bool, micros: bool) {
        let word = |word: u32| if big_endian { word.to_be_bytes() } else { word.to_le_bytes() };
        let (magic, version) = (if micros { 0xa1b2_c3d4 } else { 0xa1b2_3c4d }, if big_endian { 2 << 16 | 4 } else { 4 << 16 | 2 });
        let mut bytes = [magic, version, 0, 0, 9, 1].map(word).concat();
        let mut written = Vec::new();
        Format::Pcap.interface(LinkType::ETHERNET, 9, &mut written);
        for (record, packet) in &mut packets {
            let (tick, len) = (if micros { 1000 } else { 1 }, packet.len() as u32);
            (record.unix_nanos, record.link_type, record.direction) = (record.unix_nanos / tick * tick, LinkType::ETHERNET, None);
            let (seconds, ticks) = (record.unix_nanos / 1_000_000_000, record.unix_nanos % 1_000_000_000 / tick);
            bytes.extend([seconds as u32, ticks as u32, len, len + record.missing].map(word).concat().iter().chain(&*packet));
            Format::Pcap.record(0, *record, packet, &mut written);
        }
        prop_assert_eq!(read(&bytes, true), (packets, None));
        prop_assert!(big_endian || micros || written == bytes);
    }

    #[test]
    fn damage_causes_no_panic(packets in packets(), damage in vec(any::<(Index, u8)>(), 0..4)) {
        let mut bytes = write_pcapng(&packets);
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        exercise_file(&bytes);
    }
}

#[test]
fn an_interfaces_resolution_and_offset_count() {
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    for (resolution, nanos) in [(3, 3_048_000_000), (0x8a, 3_000_000_000), (12, 1_000_000_002)] {
        let interface = words(&[1, 44, 1, 0, 9 | 1 << 16, resolution, 14 | 8 << 16, 1, 0, 0, 44]);
        let file = [write_pcapng(&[]), interface, words(&[6, 32, 0, 0, 2048, 0, 0, 32])].concat();
        assert_eq!(read(&file, false).0[0].0.unix_nanos, nanos);
    }
}
