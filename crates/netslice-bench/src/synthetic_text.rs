//! The detector's input: text in a made-up language, patterns from its words, and a capture of TCP
//! flows that carry the text.

use crate::random::Random;
use crate::scratch::CaptureWriter;
use netslice::wire::Builder;
use netslice::wire::header::Tcp;
use std::collections::HashSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

const WORDS: usize = 100_000;
/// Each letter stands here about as often as it does in English.
const LETTERS: &[u8] = b"eeeeeeeeeeeetttttttttaaaaaaaaoooooooiiiiiiinnnnnnnsssssshhhhhhrrrrrrddddllllcccuuummwwffggyyppbvkjxqz";
/// The length of the text that payloads are cut from.
const TEXT_LEN: usize = 32 << 20;

const CLIENT: usize = 0;
const SERVER: usize = 1;

struct Segment {
    sender: usize,
    flags: u8,
    payload_len: usize,
}

const fn empty(sender: usize, flags: u8) -> Segment {
    Segment { sender, flags, payload_len: 0 }
}

const REQUEST: Segment = Segment { sender: CLIENT, flags: Tcp::ACK, payload_len: 300 };
const DATA: Segment = Segment { sender: SERVER, flags: Tcp::ACK, payload_len: 1400 };
const ACK: Segment = empty(CLIENT, Tcp::ACK);

/// Every flow is a handshake, a request, a response and a close.
#[rustfmt::skip]
const FLOW: [Segment; 18] = [
    empty(CLIENT, Tcp::SYN), empty(SERVER, Tcp::SYN | Tcp::ACK), ACK,
    REQUEST,
    DATA, DATA, ACK, DATA, DATA, ACK, DATA, DATA, ACK, DATA, DATA,
    empty(SERVER, Tcp::FIN | Tcp::ACK), empty(CLIENT, Tcp::FIN | Tcp::ACK), empty(SERVER, Tcp::ACK),
];

pub const PACKETS_OF_A_FLOW: usize = FLOW.len();

pub fn payload_of_a_flow() -> usize {
    FLOW.iter().map(|segment| segment.payload_len).sum()
}

/// Distinct words of 2 to 12 letters. A word's index is its rank by frequency.
fn vocabulary() -> Vec<Vec<u8>> {
    let mut random = Random(1);
    let mut seen = HashSet::new();
    let mut words = Vec::new();
    while words.len() < WORDS {
        let len = 2 + random.below(6) + random.below(6);
        let word: Vec<_> =
            (0..len).map(|_| LETTERS[random.below(LETTERS.len() as u64) as usize]).collect();
        if seen.insert(word.clone()) {
            words.push(word);
        }
    }
    words
}

/// Words with spaces between them, cut to `len` bytes. `pick` gives each word's index.
fn phrase(words: &[Vec<u8>], len: usize, mut pick: impl FnMut() -> usize) -> Vec<u8> {
    let mut text = Vec::new();
    while text.len() < len {
        text.extend(&words[pick()]);
        text.push(b' ');
    }
    text.truncate(len);
    text
}

/// Distinct patterns of 4 to 32 bytes. A shorter list is the start of a longer one.
pub fn patterns(count: usize) -> Vec<String> {
    let words = vocabulary();
    let mut random = Random(2);
    let mut seen = HashSet::new();
    let mut patterns = Vec::new();
    for len in (4..=32).cycle() {
        if patterns.len() == count {
            break;
        }
        let pattern = phrase(&words, len, || random.below(WORDS as u64) as usize);
        if seen.insert(pattern.clone()) {
            patterns.push(pattern.into_iter().map(char::from).collect());
        }
    }
    patterns
}

/// A rank by Zipf's law, under which a word's frequency is one over its rank.
fn zipf_rank(random: &mut Random) -> usize {
    let fraction = random.below(1 << 30) as f64 / f64::from(1 << 30);
    (WORDS as f64).powf(fraction) as usize - 1
}

/// The client's and the server's address.
fn endpoints(flow: u32) -> [SocketAddr; 2] {
    let host = Ipv4Addr::from(Ipv4Addr::new(198, 18, 0, 0).to_bits() + flow % 50_000);
    let port = 2000 + (flow / 50_000) as u16;
    [(host, port).into(), ([198, 19, 0, flow as u8], 80).into()]
}

/// Writes `flows` flows. All are open at once, and they take turns
/// in a new order for each segment.
pub fn write_capture(path: &Path, flows: u32) -> io::Result<()> {
    let mut random = Random(3);
    let text = phrase(&vocabulary(), TEXT_LEN, || zipf_rank(&mut random));
    let mut capture = CaptureWriter::create(path)?;
    let mut order = Vec::from_iter(0..flows);
    let mut next_sequence = [0, 1 << 20];
    let mut unix_nanos = 1_700_000_000_000_000_000;
    for Segment { sender, flags, payload_len } in FLOW {
        let receiver = 1 - sender;
        random.shuffle(&mut order);
        for &flow in &order {
            let offset = random.below((TEXT_LEN - payload_len) as u64) as usize;
            unix_nanos += 1000;
            let ends = endpoints(flow);
            let frame = Builder::tcp(ends[sender], ends[receiver], flags)
                .sequence(next_sequence[sender], next_sequence[receiver])
                .payload(&text[offset..offset + payload_len])
                .build();
            capture.write(unix_nanos, &frame)?;
        }
        let is_syn_or_fin = flags & (Tcp::SYN | Tcp::FIN) != 0;
        next_sequence[sender] += payload_len as u32 + u32::from(is_syn_or_fin);
    }
    capture.finish()
}
