//! Cases that need several tunnels, or a peer that behaves as another maker's does.

use super::Connection;
use crate::gateway::ike::{self, Endpoints, Ike, PORT, Responder, SelectorPair};
use crate::gateway::messages::{Outgoing, PollContext};
use crate::gateway::tunnel::MAX_REKEY_BYTES;
use crate::gateway::{Control, DEFAULT_PORT, Keying, Path, Tunnel};
use netslice::Time;
use netslice::wire::Prefix;
use std::net::IpAddr;

type Datagram = (Endpoints, Vec<u8>);

fn host(number: u8) -> IpAddr {
    [198, 18, 1, number].into()
}

fn nets(side: usize) -> Vec<Prefix> {
    [0, 1].map(|net| format!("198.{}.{}.0/24", 18 + side, 10 + net).parse().unwrap()).into()
}

/// A connection with bare ESP, which calls between the two `hosts` if there are any.
fn connection(side: usize, hosts: Option<[u8; 2]>, adjust: impl FnOnce(&mut Ike)) -> Connection {
    let mut settings = Ike::new(b"only for a test".to_vec().into()).unwrap();
    adjust(&mut settings);
    let mut tunnel = Tunnel::new("it", nets(side), nets(1 - side), Keying::Ike(settings.clone()));
    tunnel.in_udp = false;
    let mut connection = Connection::new(&tunnel, &settings);
    let path = |[local, remote]: [u8; 2]| Path {
        local: host(local),
        remote: (host(remote), DEFAULT_PORT).into(),
    };
    connection.set_configured(hosts.map(path), Time::default());
    connection
}

#[derive(Default)]
struct End {
    connections: Vec<Connection>,
    responder: Responder,
    now: Time,
    last_spi: u32,
}

impl End {
    fn of(connections: impl Into<Vec<Connection>>) -> Self {
        End { connections: connections.into(), ..End::default() }
    }

    /// Takes what the other end has sent, and returns what this one sends.
    fn step(&mut self, datagrams: Vec<Datagram>) -> Vec<Datagram> {
        self.now += Control::TICK;
        let mut context = PollContext {
            now: self.now,
            port: DEFAULT_PORT,
            slices: 4,
            new_spi: &mut || {
                self.last_spi += 256;
                self.last_spi
            },
            outgoing: Vec::new(),
            changed: false,
        };
        let mut connections: Vec<_> = self.connections.iter_mut().collect();
        for (Endpoints { local, remote }, datagram) in datagrams {
            let message = ike::message_in(&datagram, remote.port()).unwrap();
            let from = Endpoints { local: remote, remote: local };
            ike::receive(message, from, &mut self.responder, &mut connections, &mut context);
        }
        connections.iter_mut().for_each(|connection| connection.tick(&mut context));
        let datagram = |message| match message {
            Outgoing::Ike(ends, datagram) => Some((ends, datagram)),
            _ => None,
        };
        context.outgoing.into_iter().filter_map(datagram).collect()
    }
}

fn run([near, far]: &mut [End; 2], seconds: u32) {
    let mut answers = Vec::new();
    for _ in 0..10 * seconds {
        answers = far.step(near.step(answers));
    }
    far.step(near.step(answers));
}

#[test]
fn a_second_tunnel_between_two_identities_does_not_end_the_first() {
    let named = |side: usize| {
        move |ike: &mut Ike| {
            ike.local_id = ["near", "far"][side].parse().ok();
            ike.remote_id = ["far", "near"][side].parse().ok();
        }
    };
    let mut ends = [
        End::of([connection(0, Some([1, 9]), named(0))]),
        End::of([connection(1, None, named(1))]),
    ];
    run(&mut ends, 2);
    ends[0].connections.push(connection(0, Some([2, 9]), named(0)));
    run(&mut ends, 100);
    assert!(ends[0].connections.iter().all(|it| it.ike_sas_made == 1 && it.path().is_some()));
}

#[test]
fn a_call_goes_to_the_tunnel_that_has_the_called_address() {
    let key = |number: u8| move |ike: &mut Ike| ike.psk = vec![number; 16].into();
    let mut far = End::of([8, 9].map(|own| connection(1, Some([own, 1]), key(own))));
    far.connections.iter_mut().for_each(|it| it.next_initiation = Time::from_nanos(u64::MAX));
    let mut ends = [End::of([connection(0, Some([1, 9]), key(9))]), far];
    run(&mut ends, 2);
    assert_eq!(ends[1].connections[1].path().map(|path| path.local), Some(host(9)));
}

fn joined(adjust: impl Fn(&mut Ike)) -> [End; 2] {
    let mut ends =
        [End::of([connection(0, Some([1, 9]), &adjust)]), End::of([connection(1, None, &adjust)])];
    run(&mut ends, 2);
    ends
}

#[test]
fn a_copy_of_a_message_from_elsewhere_does_not_move_an_sa_without_a_nat() {
    for (source, moves) in [(66, false), (1, true)] {
        let [mut near, mut far] = joined(|_| {});
        let (ends, message) =
            std::iter::repeat_with(|| near.step(Vec::new())).flatten().next().unwrap();
        assert_eq!(ends.local.port(), PORT);
        let local = (host(source), DEFAULT_PORT).into();
        let copy = Endpoints { local, remote: (host(9), DEFAULT_PORT).into() };
        far.step(vec![(copy, [&[0; 4], &message[..]].concat())]);
        let expected = if moves { local } else { ends.local };
        assert_eq!(far.connections[0].path().unwrap().remote, expected);
    }
}

#[test]
fn networks_that_only_another_path_serves_get_a_child_on_the_path_in_use() {
    let [near, far] = joined(|_| {});
    // The peer calls from another address too, and asks for only one pair of networks there.
    let mut second = connection(0, Some([2, 9]), |ike| ike.local_id = Some(host(1).into()));
    second.selectors = SelectorPair::of(&nets(0)[..1], &nets(1)[..1]);
    let mut ends = [near, far];
    ends[0].connections.push(second);
    ends[1].connections[0].settings.remote_id = Some(host(1).into());
    run(&mut ends, 3);
    ends[0].connections[1].selectors = SelectorPair::of(&nets(0), &nets(1));
    assert_eq!(ends[1].connections[0].path().unwrap().remote.ip(), host(2));
    run(&mut ends, 40);
    assert_eq!(ends[1].connections[0].sending().count(), 4);
}

#[test]
fn a_child_is_rekeyed_before_one_slice_reaches_its_hard_limit() {
    let [near, _] = joined(|ike| ike.rekey_bytes = MAX_REKEY_BYTES);
    let session = near.connections[0].sending().next().unwrap();
    assert!(session.soft_byte_limit < session.hard_byte_limit());
}

#[test]
fn strangers_that_fill_the_table_of_half_open_sas_lock_nobody_out() {
    let mut far = End::of([connection(1, None, |_| {})]);
    let mut get_keys = |source: u8, count: usize| {
        let calling = |_| connection(0, Some([source, 9]), |_| {});
        let mut near = End::of((0..count).map(calling).collect::<Vec<_>>());
        let mut answers = Vec::new();
        // The first answer may be a cookie. No `IKE_AUTH` is delivered.
        for _ in 0..2 {
            let mut requests = near.step(answers);
            requests.retain(|(_, message)| message[18] == 34);
            answers = far.step(requests);
        }
        near.step(answers);
        near.connections.iter().filter(|it| !it.sas.is_empty()).count()
    };
    assert!((100..133).map(|source| get_keys(source, 8)).sum::<usize>() >= 256);
    assert_eq!(get_keys(1, 1), 1);
}
