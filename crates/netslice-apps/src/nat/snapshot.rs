//! Sessions and tracked connections in a form that outlasts the process, and its encoding.
//!
//! Numbers are big-endian. An address is its length in one byte, followed by its bytes.
//!
//! | Part | Has |
//! |---|---|
//! | Heading | the line `netslice NAT sessions, version 1` |
//! | Header | the Unix time of saving (8 bytes), and the numbers of sessions (4) and of connections (4) |
//! | Each session | IP protocol (1), inside address and port, outside address and port, first peer's address, state (4), seconds left (4) |
//! | Each connection | IP protocol (1), source address and port, destination address and port, state (2), seconds left (4) |
//! | Trailer | the CRC-32 of all before it (4) |

use super::lifetime::SessionState;
use super::sessions::{Outside, Session};
use super::settings::Protocol;
use super::translate::Translator;
use crate::common::conntrack::{SavedConnection, Tracker};
use netslice::Time;
use netslice::wire::FlowKey;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

const HEADING: &str = "netslice NAT sessions, version ";
const VERSION: u32 = 1;

/// Why bytes are no snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// They never were one.
    Foreign,
    Damaged,
    LaterVersion,
}

#[derive(Clone, Copy)]
struct SavedSession {
    protocol: Protocol,
    inside: SocketAddrV4,
    outside: SocketAddrV4,
    first_peer: Ipv4Addr,
    /// The high half of a [`SessionState`].
    state: u32,
    seconds_left: u32,
}

#[derive(Default)]
pub struct Snapshot {
    /// In seconds, by the wall clock. A run's own clock does not follow that when it is set.
    saved_at: u64,
    sessions: Vec<SavedSession>,
    connections: Vec<SavedConnection>,
}

/// What became of the entries of a snapshot that have not timed out.
#[derive(Default)]
pub struct Restored {
    pub sessions: usize,
    pub connections: usize,
    /// Sessions on an outside address or port that the NAT no longer uses, and the first of them.
    pub elsewhere: usize,
    pub first_elsewhere: Option<SocketAddrV4>,
    /// Entries beyond a limit, or in the way of a forward.
    pub without_room: usize,
}

impl Snapshot {
    pub fn take(translator: &Translator, tracker: &Tracker, now: Time, unix_time: u64) -> Self {
        let live = translator.sessions.list().filter(|it| it.state.expires() > translator.now);
        let save = |Session { protocol, inside, outside, first_peer, state }| {
            let address = translator.addresses.get(outside.address).copied();
            SavedSession {
                protocol,
                inside,
                outside: SocketAddrV4::new(address.unwrap_or(Ipv4Addr::UNSPECIFIED), outside.port),
                first_peer,
                state: (state.0 >> 32) as u32,
                seconds_left: state.expires() - translator.now,
            }
        };
        Snapshot {
            saved_at: unix_time,
            sessions: live.map(save).collect(),
            connections: tracker.save(now).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty() && self.connections.is_empty()
    }

    /// Puts the entries in the tables, older by the time since they were saved.
    pub fn restore(
        &self,
        translator: &Translator,
        tracker: &Tracker,
        now: Time,
        unix_time: u64,
    ) -> Restored {
        let downtime = unix_time.saturating_sub(self.saved_at).try_into().unwrap_or(u32::MAX);
        let mut restored = Restored::default();
        for saved in self.sessions.iter().filter(|saved| saved.seconds_left > downtime) {
            let Some(outside) = saved.place_in(translator) else {
                restored.elsewhere += 1;
                restored.first_elsewhere.get_or_insert(saved.outside);
                continue;
            };
            let SavedSession { protocol, inside, first_peer, .. } = *saved;
            let expires = translator.now.saturating_add(saved.seconds_left - downtime);
            let state = SessionState(u64::from(saved.state) << 32 | u64::from(expires));
            let session = Session { protocol, inside, outside, first_peer, state };
            if !translator.is_forwarded(protocol, inside) && translator.sessions.restore(&session) {
                restored.sessions += 1;
            } else {
                restored.without_room += 1;
            }
        }
        for saved in self.connections.iter().filter(|saved| saved.seconds_left > downtime) {
            let aged = SavedConnection { seconds_left: saved.seconds_left - downtime, ..*saved };
            match tracker.restore(&aged, now) {
                Ok(()) => restored.connections += 1,
                Err(_) => restored.without_room += 1,
            }
        }
        restored
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = format!("{HEADING}{VERSION}\n").into_bytes();
        bytes.extend(self.saved_at.to_be_bytes());
        bytes.extend((self.sessions.len() as u32).to_be_bytes());
        bytes.extend((self.connections.len() as u32).to_be_bytes());
        for session in &self.sessions {
            bytes.push(session.protocol.number());
            put_end(&mut bytes, session.inside.into());
            put_end(&mut bytes, session.outside.into());
            put_address(&mut bytes, session.first_peer.into());
            bytes.extend(session.state.to_be_bytes());
            bytes.extend(session.seconds_left.to_be_bytes());
        }
        for connection in &self.connections {
            bytes.push(connection.flow.protocol());
            put_end(&mut bytes, connection.flow.source());
            put_end(&mut bytes, connection.flow.destination());
            bytes.extend(connection.state.to_be_bytes());
            bytes.extend(connection.seconds_left.to_be_bytes());
        }
        bytes.extend(crc32(&bytes));
        bytes
    }

    /// No bytes at all are an empty snapshot.
    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        if bytes.is_empty() {
            return Ok(Snapshot::default());
        }
        let Some(rest) = bytes.strip_prefix(HEADING.as_bytes()) else {
            let is_cut_short = HEADING.as_bytes().starts_with(bytes);
            return Err(if is_cut_short { Unreadable::Damaged } else { Unreadable::Foreign });
        };
        let mut reader = Reader(rest);
        // The version comes first, since a later one may have another trailer.
        match reader.version() {
            Some(VERSION) => {}
            Some(version) if version > VERSION => return Err(Unreadable::LaterVersion),
            _ => return Err(Unreadable::Damaged),
        }
        let snapshot = reader.snapshot().ok_or(Unreadable::Damaged)?;
        let body = &bytes[..bytes.len() - reader.0.len()];
        if reader.0 == crc32(body) { Ok(snapshot) } else { Err(Unreadable::Damaged) }
    }
}

impl SavedSession {
    /// The session's outside end, if the NAT still uses that address and port.
    fn place_in(&self, translator: &Translator) -> Option<Outside> {
        // A shared address may wait for its DHCP lease, and sessions follow it as they always do.
        let is_unknown = translator.addresses.is_empty() || self.outside.ip().is_unspecified();
        let address = if is_unknown { 0 } else { translator.index_of(*self.outside.ip())? };
        let outside = Outside { address, port: self.outside.port() };
        translator.sessions.slot_of(self.protocol, outside).map(|_| outside)
    }
}

fn crc32(bytes: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum().to_be_bytes()
}

fn put_address(bytes: &mut Vec<u8>, address: IpAddr) {
    let octets: &[u8] = match address {
        IpAddr::V4(address) => &address.octets(),
        IpAddr::V6(address) => &address.octets(),
    };
    bytes.push(octets.len() as u8);
    bytes.extend(octets);
}

fn put_end(bytes: &mut Vec<u8>, end: SocketAddr) {
    put_address(bytes, end.ip());
    bytes.extend(end.port().to_be_bytes());
}

/// The bytes that are still to be read.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*first)
    }

    fn version(&mut self) -> Option<u32> {
        let line = self.0.split_inclusive(|&byte| byte == b'\n').next()?;
        self.0 = &self.0[line.len()..];
        str::from_utf8(line).ok()?.strip_suffix('\n')?.parse().ok()
    }

    fn address(&mut self) -> Option<IpAddr> {
        match self.take()? {
            [4] => self.take::<4>().map(IpAddr::from),
            [16] => self.take::<16>().map(IpAddr::from),
            _ => None,
        }
    }

    fn ipv4_address(&mut self) -> Option<Ipv4Addr> {
        let IpAddr::V4(address) = self.address()? else { return None };
        Some(address)
    }

    fn port(&mut self) -> Option<u16> {
        self.take().map(u16::from_be_bytes)
    }

    fn number(&mut self) -> Option<u32> {
        self.take().map(u32::from_be_bytes)
    }

    fn session(&mut self) -> Option<SavedSession> {
        let [number] = self.take()?;
        Some(SavedSession {
            protocol: Protocol::ALL.into_iter().find(|protocol| protocol.number() == number)?,
            inside: SocketAddrV4::new(self.ipv4_address()?, self.port()?),
            outside: SocketAddrV4::new(self.ipv4_address()?, self.port()?),
            first_peer: self.ipv4_address()?,
            state: self.number()?,
            seconds_left: self.number()?,
        })
    }

    fn connection(&mut self) -> Option<SavedConnection> {
        let [protocol] = self.take()?;
        let source = SocketAddr::new(self.address()?, self.port()?);
        let destination = SocketAddr::new(self.address()?, self.port()?);
        if source.is_ipv6() != destination.is_ipv6() {
            return None;
        }
        Some(SavedConnection {
            flow: FlowKey::new(protocol, source, destination),
            state: u16::from_be_bytes(self.take()?),
            seconds_left: self.number()?,
        })
    }

    fn snapshot(&mut self) -> Option<Snapshot> {
        let saved_at = u64::from_be_bytes(self.take()?);
        let sessions = self.number()?;
        let connections = self.number()?;
        Some(Snapshot {
            saved_at,
            sessions: (0..sessions).map(|_| self.session()).collect::<Option<_>>()?,
            connections: (0..connections).map(|_| self.connection()).collect::<Option<_>>()?,
        })
    }
}
