//! The NAT over a restart, and with forwards that change while it runs.

mod common;

use common::*;
use netslice::Harness;
use netslice::wire::Builder;
use netslice::wire::header::Tcp;
use netslice_apps::nat::{Nat, Settings};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

const HOST: &str = "198.18.1.1:1000";
const PEER: &str = "198.19.1.1:53";
const STRANGER: &str = "198.19.2.2:9";
const HOST_6: &str = "[2001:db8::2]:1000";
const PEER_6: &str = "[2001:db8:1::2]:53";

struct Rig(Harness<Nat>);

impl Rig {
    fn new(set: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::default();
        settings.addresses = vec!["198.19.0.100".parse().unwrap()];
        set(&mut settings);
        Rig(Harness::new(Nat::new(&settings, &routing("")).unwrap(), 2))
    }

    /// The source that a packet has outside.
    fn out(&mut self, packet: Builder) -> Option<String> {
        self.0.push(0, &packet.build());
        self.0.take(1).pop().map(|frame| sound(&frame).flow().source().to_string())
    }

    /// The destination that a packet has inside.
    fn back(&mut self, packet: Builder) -> Option<String> {
        self.0.push(1, &packet.build());
        self.0.take(0).pop().map(|frame| sound(&frame).flow().destination().to_string())
    }

    fn ctl(&mut self, line: &str) -> netslice::Result<String> {
        self.0.command(&line.split(' ').collect::<Vec<_>>())
    }

    fn stop(mut self) {
        self.0.finish();
        assert!(self.0.failure().is_none(), "{:?}", self.0.failure());
    }
}

struct Stored {
    path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Stored {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Stored { path: folder.path().join("sessions"), _folder: folder }
    }

    fn with(bytes: &[u8]) -> Self {
        let stored = Self::new();
        fs::write(&stored.path, bytes).unwrap();
        stored
    }

    fn start(&self, set: impl FnOnce(&mut Settings)) -> Rig {
        Rig::new(|settings| {
            settings.state_file = Some(self.path.clone());
            set(settings);
        })
    }
}

fn tcp(from: &str, to: &str, flags: u8) -> Builder {
    Builder::tcp(from.parse().unwrap(), to.parse().unwrap(), flags)
}

/// A file of version 1, written without the product's code. It has an established TCP session from
/// `HOST` to `PEER`, a UDP one, and a UDP connection from `HOST_6` to `PEER_6`.
fn version_1(seconds_ago: u64) -> Vec<u8> {
    const ENTRIES: &str = "00000002 00000001
        06 04c6120101 03e8 04c6130064 07d0 04c6130101 c3d41f81 00001d10
        11 04c6120101 03e8 04c6130064 07d2 04c6130101 00000001 0000012c
        11 1020010db8000000000000000000000002 03e8 1020010db8000100000000000000000002 0035
            0001 0000012c";
    let digits: String = ENTRIES.split_whitespace().collect();
    let saved_at = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() - seconds_ago;
    let mut bytes = b"netslice NAT sessions, version 1\n".to_vec();
    bytes.extend(saved_at.to_be_bytes());
    for at in (0..digits.len()).step_by(2) {
        bytes.push(u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
    }
    let mut crc = flate2::Crc::new();
    crc.update(&bytes);
    bytes.extend(crc.sum().to_be_bytes());
    bytes
}

#[test]
fn sessions_peers_and_ipv6_connections_outlast_a_restart() {
    let stored = Stored::new();
    let addresses = |it: &mut Settings| it.addresses = vec!["198.19.0.100-103".parse().unwrap()];
    let mut nat = stored.start(addresses);
    let hosts: Vec<_> = (0..500).map(|n| format!("198.18.1.{}:{}", 2 + n % 50, 2000 + n)).collect();
    let mapped: Vec<_> = hosts.iter().map(|host| nat.out(udp(host, PEER)).unwrap()).collect();
    nat.out(udp(&hosts[0], "198.19.1.2:53")).unwrap();
    nat.out(udp(HOST_6, PEER_6)).unwrap();
    let outside = nat.out(tcp(HOST, PEER, Tcp::SYN)).unwrap();
    nat.back(tcp(PEER, &outside, Tcp::SYN | Tcp::ACK)).unwrap();
    nat.stop();
    assert_eq!(fs::metadata(&stored.path).unwrap().permissions().mode() & 0o777, 0o600);

    let mut nat = stored.start(addresses);
    for (host, outside) in hosts.iter().zip(&mapped) {
        assert_eq!(nat.back(udp(PEER, outside)).as_ref(), Some(host));
        assert_eq!(nat.back(udp(STRANGER, outside)), None);
        assert_eq!(nat.out(udp(host, PEER)).as_ref(), Some(outside));
    }
    assert_eq!(nat.back(udp("198.19.1.2:53", &mapped[0])).as_ref(), Some(&hosts[0]));
    assert_eq!(nat.back(udp(PEER_6, HOST_6)).unwrap(), HOST_6);
    assert_eq!(nat.out(tcp(HOST, PEER, Tcp::ACK)), Some(outside));
    // A host's new sessions are on the address that it had.
    let address_of = |end: &str| end.split_once(':').unwrap().0.to_owned();
    let new = nat.out(udp("198.18.1.4:9", PEER)).unwrap();
    assert_eq!(address_of(&new), address_of(&mapped[2]));

    nat.0.advance(Duration::from_secs(8000));
    assert_eq!(nat.0.stage().sessions(), 0);
    nat.stop();
    assert!(!stored.path.exists());
}

#[test]
fn a_stored_file_is_read_and_its_entries_have_aged_by_the_downtime() {
    let stored = Stored::with(&version_1(200));
    let mut nat = stored.start(|_| {});
    let listed = nat.ctl("sessions").unwrap();
    assert!(listed.contains("tcp 198.18.1.1:1000 198.19.0.100:2000 established 72"), "{listed}");
    assert_eq!(nat.back(udp(PEER, "198.19.0.100:2002")).unwrap(), HOST);
    assert!(nat.ctl("connections").unwrap().contains(HOST_6));
    nat.0.advance(Duration::from_secs(110));
    assert_eq!(nat.back(udp(PEER, "198.19.0.100:2002")), None);
    assert_eq!(nat.back(udp(PEER_6, HOST_6)), None);
    // The session still knows its peer, who alone can close it.
    nat.back(tcp(PEER, "198.19.0.100:2000", Tcp::RST)).unwrap();
    assert!(nat.ctl("sessions").unwrap().contains("closed"));

    for (seconds_ago, sessions) in [(0, 2), (301, 1), (8000, 0)] {
        let stored = Stored::with(&version_1(seconds_ago));
        assert_eq!(stored.start(|_| {}).0.stage().sessions(), sessions);
    }
}

#[test]
fn sessions_that_the_new_settings_have_no_place_for_are_left_out() {
    let left = |set: fn(&mut Settings)| Stored::with(&version_1(0)).start(set).0.stage().sessions();
    assert_eq!(left(|it| it.addresses = vec!["198.19.0.101".parse().unwrap()]), 0);
    assert_eq!(left(|it| it.addresses = vec!["198.19.0.99-101".parse().unwrap()]), 2);
    assert_eq!(left(|it| it.ports = Some(2001..=3000)), 1);
    assert_eq!(left(|it| it.max_sessions = 1), 1);
    assert_eq!(left(|it| it.max_per_host = 1), 1);
    assert_eq!(left(|it| it.forwards = vec!["tcp:2000=198.18.1.9".parse().unwrap()]), 1);
    assert_eq!(left(|it| it.forwards = vec!["udp:53=198.18.1.1:1000".parse().unwrap()]), 1);
}

#[test]
fn a_damaged_file_gives_no_session_and_another_kind_of_file_is_not_overwritten() {
    let whole = version_1(0);
    let small = |it: &mut Settings| {
        it.ports = Some(2000..=2009);
        it.max_connections = 8;
    };
    for at in "netslice NAT sessions, version ".len()..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x84;
        for bytes in [&flipped, &whole[..at]] {
            let mut nat = Stored::with(bytes).start(small);
            assert!(nat.0.failure().is_none() && nat.0.stage().sessions() == 0, "{at}");
        }
    }
    let stored = Stored::with(b"links = []\n");
    let mut nat = stored.start(small);
    assert!(nat.0.failure().unwrap().to_string().contains("it is not a state file of the NAT"));
    nat.0.finish();
    assert_eq!(fs::read(&stored.path).unwrap(), b"links = []\n");
}

#[test]
fn two_nats_cannot_share_a_file() {
    let stored = Stored::new();
    let _first = stored.start(|_| {});
    assert!(stored.start(|_| {}).0.failure().unwrap().to_string().contains("another NAT"));
}

#[test]
fn a_new_forward_takes_its_ports_from_sessions_and_gives_them_back() {
    let mut nat = Rig::new(|it| it.ports = Some(2000..=2001));
    let server = "198.18.1.9:53";
    let taken = nat.out(udp(HOST, PEER)).unwrap();
    nat.out(udp(server, PEER)).unwrap();
    let port = taken.split_once(':').unwrap().1;

    nat.ctl(&format!("forward add udp:{port}={server}")).unwrap();
    assert_eq!(nat.0.stage().sessions(), 0);
    assert_eq!(nat.back(udp(STRANGER, &taken)).unwrap(), server);
    assert_eq!(nat.out(udp(server, STRANGER)).unwrap(), taken);
    assert_ne!(nat.out(udp(HOST, PEER)).unwrap(), taken);

    nat.ctl(&format!("forward delete udp:{port}")).unwrap();
    assert_eq!(nat.back(udp(STRANGER, &taken)), None);
    assert_eq!(nat.out(udp("198.18.1.2:7", PEER)).unwrap(), taken);
    assert_eq!(nat.0.stage().sessions(), 2);
}

#[test]
fn a_mistaken_change_of_forwards_is_named_and_changes_nothing() {
    let mut nat = Rig::new(|it| it.forwards = vec!["udp:5000-5009=198.18.1.9".parse().unwrap()]);
    let listed = "udp:5000-5009=198.18.1.9:5000-5009\n";
    for (line, expected) in [
        ("forward add udp:5003=198.18.1.8", "in another forward too, udp:5000-5009"),
        ("forward add sctp:1=198.18.1.8", "that is no port forward"),
        ("forward delete udp:5003", "there is no such forward"),
        ("forward delete tcp:5000-5009", "there is no such forward"),
        ("forward delete udp:5000-5009=198.18.1.8", "there is no such forward"),
        ("forward", "it takes add or delete"),
    ] {
        let error = nat.ctl(line).unwrap_err().to_string();
        assert!(error.contains(expected), "{line}: {error}");
        assert_eq!(nat.ctl("forwards").unwrap(), listed);
    }
    nat.ctl(&format!("forward delete {}", listed.trim())).unwrap();
    assert_eq!(nat.ctl("forwards").unwrap(), "");
}
