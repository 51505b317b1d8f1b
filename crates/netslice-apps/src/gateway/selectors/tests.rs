//! Route-based tunnels behind a TAP.

use super::*;
use crate::gateway::tests::pair::ike::ike_tunnel;
use crate::gateway::tests::pair::{HOSTS, ROUTING, datagram};
use crate::gateway::{DEFAULT_PORT, Tunnel};
use netslice::wire::Builder;
use netslice::{Harness, TestPort};

const TAP_MTU: usize = 1300;

/// The stage as if its LAN were a TAP, and as if all that comes from the WAN came through the tunnel with `mark`.
struct BehindTap {
    selectors: Selectors,
    mark: u32,
}

impl Stage for BehindTap {
    fn needs(&self) -> Needs {
        self.selectors.needs()
    }

    fn start(&mut self, cx: &mut Context) {
        self.selectors.start(cx);
        self.selectors.lan.as_mut().unwrap().is_host = true;
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if cx.input() == WAN {
            batch.iter_mut().for_each(|frame| frame.set_mark(self.mark));
        }
        self.selectors.process(batch, cx);
    }
}

/// Two route-based tunnels for the same networks, and one that has `198.19.0.128/25` by its selectors.
struct Host {
    stage: Harness<BehindTap>,
    marks: Vec<u32>,
    next_hops: Vec<Mac>,
}

impl Host {
    fn new() -> Self {
        let named = |name: &str| Tunnel { name: name.into(), ..ike_tunnel(0, |_| {}) };
        Self::with(&[
            Tunnel { is_route_based: true, ..named("one") },
            Tunnel { is_route_based: true, ..named("two") },
            Tunnel { remote_nets: vec!["198.19.0.128/25".parse().unwrap()], ..named("three") },
        ])
    }

    fn with(tunnels: &[Tunnel]) -> Self {
        let (gateway, mut control) = Gateway::new(DEFAULT_PORT, &ROUTING[0]);
        let marks = control.configure(tunnels).unwrap().into_iter().map(|id| id.mark()).collect();
        let ports = [TestPort::new().mtu(TAP_MTU), TestPort::new()];
        let stage = BehindTap { selectors: Selectors::new(&gateway), mark: 0 };
        let stage = Harness::with_ports(stage, ports);
        Host { stage, marks, next_hops: tunnels.iter().filter_map(Tunnel::next_hop_mac).collect() }
    }

    /// The frame that the kernel makes for a route into `tunnel`.
    fn routed(&self, packet: Builder, tunnel: usize) -> Vec<u8> {
        packet.macs(Mac::default(), self.next_hops[tunnel]).build()
    }

    fn receive(&mut self, frames: &[Vec<u8>], tunnel: usize) {
        self.stage.stage().mark = self.marks[tunnel];
        self.stage.push_batch(WAN, frames);
    }

    fn marks_sent(&mut self) -> Vec<u32> {
        self.stage.take_marked(WAN).into_iter().map(|(mark, _)| mark).collect()
    }
}

#[test]
fn the_next_hop_chooses_the_tunnel_for_what_its_selectors_allow() {
    let mut host = Host::new();
    host.stage.push_batch(LAN, &[0, 1, 0].map(|tunnel| host.routed(datagram(0), tunnel)));
    assert_eq!(host.marks_sent(), [0, 1, 0].map(|tunnel| host.marks[tunnel]));
    let stray = Builder::udp("198.18.7.7:1".parse().unwrap(), HOSTS[1].parse().unwrap());
    host.stage.push_batch(LAN, &[host.routed(stray, 0), datagram(0).build()]);
    assert_eq!(host.stage.dropped("no_tunnel"), 2);
}

#[test]
fn a_route_based_tunnel_does_not_bring_the_networks_of_another() {
    let mut host = Host::new();
    let foreign = Builder::udp("198.19.0.200:1".parse().unwrap(), HOSTS[0].parse().unwrap());
    host.receive(&[datagram(1).build(), foreign.build()], 0);
    assert_eq!(host.stage.take(LAN).len(), 1);
    assert_eq!(host.stage.dropped("outside_selectors"), 1);
}

#[test]
fn link_local_inside_addresses_cross_in_both_directions() {
    let everything = vec!["0.0.0.0/0".parse().unwrap()];
    let mut host = Host::with(&[Tunnel {
        is_route_based: true,
        local_nets: everything.clone(),
        remote_nets: everything,
        ..ike_tunnel(0, |_| {})
    }]);
    let [ours, theirs] = ["169.254.10.2:179", "169.254.10.1:179"].map(|it| it.parse().unwrap());
    host.stage.push(LAN, &host.routed(Builder::tcp(ours, theirs, Tcp::SYN), 0));
    assert_eq!(host.marks_sent(), host.marks);
    host.receive(&[Builder::tcp(theirs, ours, Tcp::SYN).build()], 0);
    assert_eq!(host.stage.take(LAN).len(), 1);
}

#[test]
fn the_mss_fits_the_tap_in_both_directions() {
    let syn = |from: usize| {
        let [source, destination] = [from, 1 - from].map(|it| HOSTS[it].parse().unwrap());
        Builder::tcp(source, destination, Tcp::SYN).payload(&[2, 4, 0x05, 0xb4])
    };
    // This makes an option of the payload.
    let with_option = |mut frame: Vec<u8>| {
        frame[46] = 6 << 4;
        frame
    };
    let mut host = Host::new();
    host.stage.push(LAN, &with_option(host.routed(syn(0), 0)));
    host.receive(&[with_option(syn(1).build())], 0);
    for side in [WAN, LAN] {
        assert_eq!(host.stage.take(side)[0][56..], (TAP_MTU as u16 - 40).to_be_bytes());
    }
}

#[test]
fn an_error_about_a_packet_that_is_too_big_for_the_tap_goes_back_by_its_tunnel() {
    let mut host = Host::new();
    for tunnel in [1, 0] {
        host.receive(&[datagram(1).payload(&[0; TAP_MTU]).build()], tunnel);
        assert_eq!(host.marks_sent(), [host.marks[tunnel]]);
    }
    assert_eq!(host.stage.dropped("too_big"), 2);
}

#[test]
fn a_routers_error_takes_the_tunnel_that_it_is_routed_into() {
    let mut host = Host::new();
    let error = Builder::icmp([198, 18, 7, 7].into(), [198, 19, 0, 2].into(), 11, 0, 0);
    host.stage.push(LAN, &host.routed(error.payload(&datagram(1).build()[14..]), 1));
    assert_eq!(host.marks_sent(), [host.marks[1]]);
}
