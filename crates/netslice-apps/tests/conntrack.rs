//! The connection tracker, for both families, in virtual time.

use netslice::Time;
use netslice::wire::Builder;
use netslice::wire::header::Tcp;
use netslice_apps::conntrack::Class::{self, Established, Invalid, New, Related};
use netslice_apps::conntrack::Direction::{Original, Reply};
use netslice_apps::conntrack::{Headers, Settings, Tracker};
use std::net::SocketAddr;
use std::time::Duration;

struct Rig {
    tracker: Tracker,
    now: Time,
    client: SocketAddr,
    server: SocketAddr,
}

fn rigs(set: impl Fn(&mut Settings)) -> [Rig; 2] {
    let ends = [["198.18.0.2:1000", "198.19.0.2:80"], ["[2001:db8::2]:1000", "[2001:db8:1::2]:80"]];
    ends.map(|ends| {
        let mut settings = Settings::default();
        settings.max_connections = 128;
        set(&mut settings);
        let [client, server] = ends.map(|end| end.parse().unwrap());
        Rig {
            tracker: Tracker::new(&settings).unwrap(),
            now: Time::from_nanos(1 << 60),
            client,
            server,
        }
    })
}

impl Rig {
    fn class(&self, packet: Builder) -> Class {
        self.tracker.classify(&Headers::read(&packet.build()).unwrap(), self.now).class
    }

    fn pass(&self, packet: Builder) -> Result<Class, &'static str> {
        let headers = Headers::read(&packet.build()).unwrap();
        let lookup = self.tracker.classify(&headers, self.now);
        self.tracker.record(&headers, lookup, self.now).map(|()| lookup.class)
    }

    /// How many connections are left.
    fn after(&mut self, seconds: u64) -> usize {
        self.now += Duration::from_secs(seconds);
        self.tracker.sweep(self.now, 1);
        self.tracker.len()
    }

    fn tcp(&self, from_client: bool, flags: u8) -> Builder {
        if from_client {
            Builder::tcp(self.client, self.server, flags)
        } else {
            Builder::tcp(self.server, self.client, flags)
        }
    }

    fn icmp_kind(&self, ipv4: u8, ipv6: u8) -> u8 {
        if self.client.is_ipv6() { ipv6 } else { ipv4 }
    }
}

#[test]
fn each_tcp_state_has_its_timeout() {
    let opening = [(true, Tcp::SYN)];
    let established = [(true, Tcp::SYN), (false, Tcp::SYN | Tcp::ACK), (true, Tcp::ACK)];
    let closing = [&established[..], &[(true, Tcp::FIN | Tcp::ACK)]].concat();
    let closed = [&closing[..], &[(false, Tcp::FIN | Tcp::ACK)]].concat();
    let reset = [&established[..], &[(false, Tcp::RST)]].concat();
    let ignored_reset = [&reset[..], &[(true, Tcp::ACK)]].concat();
    for (packets, state, lasts) in [
        (&opening[..], "opening", 240),
        (&established, "established", 7440),
        (&closing, "closing", 240),
        (&closed, "closed", 10),
        (&reset, "closed", 10),
        (&ignored_reset, "established", 7440),
    ] {
        for mut rig in rigs(|_| {}) {
            for &(from_client, flags) in packets {
                rig.pass(rig.tcp(from_client, flags)).unwrap();
            }
            assert_eq!(rig.tracker.connections(rig.now).next().unwrap().state, state);
            assert_eq!([rig.after(lasts), rig.after(9)], [1, 0], "{state}");
        }
    }
}

#[test]
fn a_closed_connection_is_not_reopened_by_the_other_side() {
    for rig in rigs(|_| {}) {
        assert_eq!(rig.pass(rig.tcp(true, Tcp::RST)), Ok(Invalid));
        assert_eq!(rig.pass(rig.tcp(true, Tcp::SYN)), Ok(New));
        assert_eq!(rig.pass(rig.tcp(false, Tcp::RST)), Ok(Established(Reply)));
        assert_eq!(rig.class(rig.tcp(false, Tcp::SYN)), New);
        assert_eq!(rig.pass(rig.tcp(true, Tcp::SYN)), Ok(New));
        assert_eq!(rig.class(rig.tcp(false, Tcp::SYN | Tcp::ACK)), Established(Reply));
        assert_eq!(rig.tracker.len(), 1);
    }
}

#[test]
fn a_connection_that_has_timed_out_lets_nothing_in_before_it_is_swept() {
    for mut rig in rigs(|_| {}) {
        rig.pass(Builder::udp(rig.client, rig.server)).unwrap();
        rig.now += Duration::from_secs(130);
        assert_eq!(rig.class(Builder::udp(rig.server, rig.client)), New);
    }
}

#[test]
fn an_echo_request_lets_in_its_replies_and_no_request() {
    for rig in rigs(|_| {}) {
        let client = rig.client.ip();
        let server = rig.server.ip();
        let request = rig.icmp_kind(8, 128);
        let reply = rig.icmp_kind(0, 129);
        assert_eq!(rig.class(Builder::icmp(server, client, reply, 0, 7 << 16)), Invalid);
        assert_eq!(rig.pass(Builder::icmp(client, server, request, 0, 7 << 16)), Ok(New));
        assert_eq!(rig.class(Builder::icmp(server, client, reply, 0, 7 << 16)), Established(Reply));
        assert_eq!(rig.class(Builder::icmp(server, client, reply, 0, 8 << 16)), Invalid);
        assert_eq!(rig.class(Builder::icmp(server, client, request, 0, 7 << 16)), New);
    }
}

#[test]
fn an_error_is_related_only_if_it_goes_to_the_sender_of_a_known_packet() {
    for rig in rigs(|_| {}) {
        let client = rig.client.ip();
        let server = rig.server.ip();
        let error = |to, about: Builder| {
            let packet = about.build();
            // The IP header and eight bytes.
            let quote = &packet[14..packet.len().min(if client.is_ipv6() { 62 } else { 42 })];
            rig.class(Builder::icmp(server, to, rig.icmp_kind(11, 2), 0, 0).payload(quote))
        };
        assert_eq!(error(client, rig.tcp(true, Tcp::SYN)), Invalid);
        rig.pass(rig.tcp(true, Tcp::SYN)).unwrap();
        assert_eq!(error(client, rig.tcp(true, Tcp::SYN)), Related(Reply));
        assert_eq!(error(server, rig.tcp(false, Tcp::ACK)), Related(Original));
        assert_eq!(error(server, rig.tcp(true, Tcp::SYN)), Invalid);
        assert_eq!(error(client, Builder::udp(rig.client, rig.server)), Invalid);
    }
}

#[test]
fn a_host_that_has_filled_the_table_is_evicted_for_another() {
    for rig in rigs(|_| {}) {
        let from = |host: SocketAddr, port| Builder::udp((host.ip(), port).into(), rig.server);
        let outcomes: Vec<_> = (0..130).map(|port| rig.pass(from(rig.client, port))).collect();
        assert_eq!(outcomes[127..], [Ok(New), Err("table_full"), Err("table_full")]);
        assert!(rig.tracker.is_full(rig.now));
        let admitted = (0..128).filter(|&port| rig.pass(from(rig.server, 1000 + port)).is_ok());
        assert_eq!(admitted.count(), 64);
    }
}
