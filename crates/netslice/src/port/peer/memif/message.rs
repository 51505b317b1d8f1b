//! The messages on memif's control socket, version 2.0. Each is 128 bytes, with packed fields.

pub const VERSION: u16 = 0x0200;
pub const LEN: usize = 128;

/// A control message, as `memif_msg_t` in DPDK's `memif.h`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    Ack,
    /// The server's limits: the highest indices, and log2 of the largest ring size.
    Hello {
        versions: [u16; 2],
        max_region: u16,
        max_rings: [u16; 2],
        max_size: u8,
    },
    Init {
        version: u16,
        id: u32,
        mode: u8,
        secret: String,
    },
    /// This comes with the region's memfd.
    AddRegion {
        index: u16,
        size: u64,
    },
    /// This comes with the ring's eventfd. `size` is log2 of the number of slots.
    AddRing {
        to_server: bool,
        index: u16,
        region: u16,
        offset: u32,
        size: u8,
    },
    Connect,
    Connected,
    Disconnect(String),
}

/// `text` in a field of `len` bytes that ends with a NUL.
fn padded(text: &str, len: usize) -> Vec<u8> {
    text.bytes().take(len - 1).chain(std::iter::repeat(0)).take(len).collect()
}

/// What a peer says ends up on a terminal, so only plain characters are kept.
fn text(bytes: &[u8]) -> String {
    let plain = |&byte: &u8| if (b' '..=b'~').contains(&byte) { char::from(byte) } else { '?' };
    bytes.iter().take_while(|&&byte| byte != 0).map(plain).collect()
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let name = padded("netslice", 32);
        let halves =
            |halves: &[u16]| halves.iter().flat_map(|half| half.to_le_bytes()).collect::<Vec<_>>();
        let (kind, fields): (u16, Vec<Vec<u8>>) = match self {
            Message::Ack => (1, vec![]),
            Message::Hello { versions, max_region, max_rings, max_size } => (
                2,
                vec![
                    name,
                    halves(versions),
                    halves(&[*max_region]),
                    halves(max_rings),
                    vec![*max_size],
                ],
            ),
            Message::Init { version, id, mode, secret } => (
                3,
                vec![
                    halves(&[*version]),
                    id.to_le_bytes().into(),
                    vec![*mode],
                    padded(secret, 24),
                    name,
                ],
            ),
            Message::AddRegion { index, size } => {
                (4, vec![halves(&[*index]), size.to_le_bytes().into()])
            }
            Message::AddRing { to_server, index, region, offset, size } => (
                5,
                vec![
                    halves(&[(*to_server).into(), *index, *region]),
                    offset.to_le_bytes().into(),
                    vec![*size],
                ],
            ),
            Message::Connect => (6, vec![name]),
            Message::Connected => (7, vec![name]),
            Message::Disconnect(reason) => (8, vec![vec![0; 4], padded(reason, 96)]),
        };
        let mut bytes = [halves(&[kind]), fields.concat()].concat();
        bytes.resize(LEN, 0);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let bytes: &[u8; LEN] = bytes.try_into().ok()?;
        let number = |at: usize, len: usize| {
            bytes[at..at + len].iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte))
        };
        let half = |at| number(at, 2) as u16;
        Some(match half(0) {
            1 => Message::Ack,
            2 => Message::Hello {
                versions: [half(34), half(36)],
                max_region: half(38),
                max_rings: [half(40), half(42)],
                max_size: bytes[44],
            },
            3 => {
                let secret = bytes[9..33].split(|&byte| byte == 0).next()?;
                Message::Init {
                    version: half(2),
                    id: number(4, 4) as u32,
                    mode: bytes[8],
                    secret: String::from_utf8_lossy(secret).into(),
                }
            }
            4 => Message::AddRegion { index: half(2), size: number(4, 8) },
            // A private header would move the descriptors.
            5 if half(13) == 0 => Message::AddRing {
                to_server: half(2) & 1 != 0,
                index: half(4),
                region: half(6),
                offset: number(8, 4) as u32,
                size: bytes[12],
            },
            6 => Message::Connect,
            7 => Message::Connected,
            8 => Message::Disconnect(text(&bytes[6..102])),
            _ => return None,
        })
    }
}
