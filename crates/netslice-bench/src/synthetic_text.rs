//! Text from a made-up language, signatures from its words, and a capture of flows that carry it.

use crate::bgp_table::Random;
use netslice::wire::Builder;
use netslice::wire::capture::{Format, LinkType, Record};
use netslice::wire::header::Tcp;
use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

const WORDS: usize = 100_000;
/// Each about as often as in English.
const LETTERS: &[u8] = b"eeeeeeeeeeeetttttttttaaaaaaaaoooooooiiiiiiinnnnnnnsssssshhhhhhrrrrrrddddllllcccuuummwwffggyyppbvkjxqz";
const TEXT: usize = 32 << 20;
const ACK: (usize, u8, usize) = (0, Tcp::ACK, 0);
const DATA: (usize, u8, usize) = (1, Tcp::ACK, 1400);
/// The side, the flags and the payload's length of each packet of a flow.
#[rustfmt::skip]
const STEPS: [(usize, u8, usize); 18] = [
    (0, Tcp::SYN, 0), (1, Tcp::SYN | Tcp::ACK, 0), ACK, (0, Tcp::ACK, 300),
    DATA, DATA, ACK, DATA, DATA, ACK, DATA, DATA, ACK, DATA, DATA,
    (1, Tcp::FIN | Tcp::ACK, 0), (0, Tcp::FIN | Tcp::ACK, 0), (1, Tcp::ACK, 0),
];

pub fn payload_of_a_flow() -> usize {
    STEPS.iter().map(|step| step.2).sum()
}

pub const PACKETS_OF_A_FLOW: usize = STEPS.len();

/// Of 2 to 12 letters, and the most common ones first.
fn vocabulary() -> Vec<Vec<u8>> {
    let mut random = Random(1);
    let mut known = std::collections::HashSet::new();
    let word = || {
        let len = 2 + random.below(6) + random.below(6);
        (0..len).map(|_| LETTERS[random.below(LETTERS.len() as u64) as usize]).collect::<Vec<_>>()
    };
    std::iter::repeat_with(word).filter(|word| known.insert(word.clone())).take(WORDS).collect()
}

/// Words and spaces, cut to `len`.
fn phrase(words: &[Vec<u8>], len: usize, mut pick: impl FnMut() -> usize) -> Vec<u8> {
    std::iter::repeat_with(|| words[pick()].iter().chain(b" "))
        .flatten()
        .copied()
        .take(len)
        .collect()
}

/// Of 4 to 32 bytes, and all different. A shorter list is the start of a longer one.
pub fn patterns(count: usize) -> Vec<String> {
    let words = vocabulary();
    let mut random = Random(2);
    let mut known = std::collections::HashSet::new();
    let pattern =
        |index: usize| phrase(&words, 4 + index % 29, || random.below(WORDS as u64) as usize);
    let all = (0..).map(pattern).filter(|pattern| known.insert(pattern.clone()));
    all.take(count).map(|bytes| bytes.into_iter().map(char::from).collect()).collect()
}

/// Writes those of `flows` flows that are `wanted`. All are open at once, and take turns in a new order
/// for each packet.
pub fn write_capture(path: &Path, flows: u32, wanted: impl Fn(u32) -> bool) -> io::Result<()> {
    let mut random = Random(3);
    // Zipf's law: a word is as common as one over its rank.
    let rank =
        || (WORDS as f64).powf(random.below(1 << 30) as f64 / f64::from(1 << 30)) as usize - 1;
    let text = phrase(&vocabulary(), TEXT, rank);
    let mut file = File::create(path)?;
    let mut bytes = Vec::new();
    let mut record = Record::default();
    let mut order = Vec::from_iter(0..flows);
    let mut next = [0, 1 << 20];
    Format::Pcap.interface(LinkType::ETHERNET, 65_535, &mut bytes);
    record.unix_nanos = 1_700_000_000_000_000_000;
    for (side, flags, len) in STEPS {
        random.shuffle(&mut order);
        for &flow in &order {
            let at = random.below((TEXT - len) as u64) as usize;
            record.unix_nanos += 1000;
            if wanted(flow) {
                let client =
                    (Ipv4Addr::from(0xc612_0000 + flow % 50_000), 2000 + (flow / 50_000) as u16);
                let ends: [SocketAddr; 2] = [client.into(), ([198, 19, 0, flow as u8], 80).into()];
                let segment = Builder::tcp(ends[side], ends[1 - side], flags)
                    .sequence(next[side], next[1 - side]);
                Format::Pcap.record(
                    0,
                    record,
                    &segment.payload(&text[at..at + len]).build(),
                    &mut bytes,
                );
            }
            if bytes.len() > 1 << 20 {
                file.write_all(&std::mem::take(&mut bytes))?;
            }
        }
        next[side] += len as u32 + u32::from(flags & (Tcp::SYN | Tcp::FIN) != 0);
    }
    file.write_all(&bytes).and_then(|()| file.sync_all())
}
