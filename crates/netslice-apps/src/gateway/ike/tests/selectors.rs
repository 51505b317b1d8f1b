//! Traffic selectors: their narrowing, and the packets that they allow.

use super::*;
use crate::gateway::ike::message::payload;
use crate::gateway::ike::selector::Selector;
use crate::gateway::ike::{INITIATOR, SelectorPair};
use netslice::wire::{Builder, Prefix};
use std::net::{IpAddr, SocketAddr};

fn pair(local: &[&str], remote: &[&str]) -> SelectorPair {
    let nets = |texts: &[&str]| texts.iter().map(|it| it.parse().unwrap()).collect::<Vec<Prefix>>();
    SelectorPair::of(&nets(local), &nets(remote))
}

/// One selector for the network `198.SITE.0.0/24`, and one for `2001:db8:SITE::/112`.
fn selectors(site: u8, protocol: u8, [first, last]: [u16; 2]) -> Option<Vec<Selector>> {
    let ports = format!("{first:04x}{last:04x}");
    let ipv4 = format!("07{protocol:02x} 0010 {ports} c6{site:02x}0000 c6{site:02x}00ff");
    let net = format!("20010db8 00{site} {:016}", 0);
    let ipv6 = format!("08{protocol:02x} 0028 {ports} {net}0000 {net}ffff");
    let [selectors, _] =
        parse(payload::TS_INITIATOR, &bytes(&format!("02000000 {ipv4} {ipv6}")))?.selectors;
    selectors
}

/// From any port of our network to these of the peer's.
fn to_ports(protocol: u8, ports: [u16; 2]) -> SelectorPair {
    let both = [selectors(18, protocol, [0, 65_535]), selectors(19, protocol, ports)];
    SelectorPair::from_payloads(&both, INITIATOR).unwrap()
}

#[test]
fn narrowing_keeps_what_both_allow_once_and_in_families_that_both_sides_have() {
    let allowed = pair(&["198.18.0.0/24", "2001:db8::/64"], &["198.19.0.0/24", "2001:db8:1::/64"]);
    let narrowed = |local, remote| pair(local, remote).narrowed(&allowed);
    let of_ipv4 = Some(pair(&["198.18.0.0/24"], &["198.19.0.0/24"]));
    // A packet's own addresses may come before the networks (§2.9).
    assert_eq!(narrowed(&["198.18.0.7", "0.0.0.0/0", "198.18.0.8"], &["0.0.0.0/0"]), of_ipv4);
    assert_eq!(narrowed(&["0.0.0.0/0", "::/0"], &["0.0.0.0/0"]), of_ipv4);
    assert_eq!(narrowed(&["0.0.0.0/0"], &["0.0.0.0/0", "::/0"]), of_ipv4);
    assert_eq!(narrowed(&["0.0.0.0/0"], &["::/0"]), None);
    assert_eq!(
        to_ports(6, [443, 443]).narrowed(&to_ports(6, [0, 1023])),
        Some(to_ports(6, [443, 443]))
    );
    assert_eq!(to_ports(6, [443, 443]).narrowed(&to_ports(17, [443, 443])), None);
    assert_eq!(to_ports(6, [443, 443]).narrowed(&to_ports(6, [80, 80])), None);
}

#[test]
fn a_pair_covers_or_overlaps_another_only_on_both_sides() {
    let ours = pair(&["198.18.0.0/24"], &["198.19.0.0/24"]);
    for (local, remote, covers, overlaps) in [
        ("198.18.0.0/25", "198.19.0.0/25", true, true),
        ("198.18.0.0/23", "198.19.0.0/25", false, true),
        ("198.18.0.0/25", "198.19.0.0/23", false, true),
        ("198.18.1.0/24", "198.19.0.0/24", false, false),
        ("198.18.0.0/24", "198.19.1.0/24", false, false),
    ] {
        let other = pair(&[local], &[remote]);
        assert_eq!([ours.covers(&other), ours.overlaps(&other)], [covers, overlaps], "{other}");
    }
    assert_eq!(to_ports(0, [0, 65_535]).single_pairs().count(), 2);
}

#[test]
fn a_list_has_at_most_255_selectors_and_shows_eight() {
    let many: Vec<Prefix> =
        (0..=255).map(|it| format!("198.18.{it}.0/24").parse().unwrap()).collect();
    let narrowed =
        SelectorPair::of(&many, &many).narrowed(&SelectorPair::of(&many, &many)).unwrap();
    assert_eq!(narrowed, SelectorPair::of(&many[..255], &many[..255]));
    assert!(narrowed.to_string().ends_with("198.18.7.0/24,..."));
    assert_eq!(Selector::write_all(&many.iter().map(|&it| it.into()).collect::<Vec<_>>())[0], 255);
    let shown = to_ports(0, [1, 2]).narrowed(&to_ports(0, [0, 9])).unwrap().to_string();
    assert!(shown.contains("<-> 198.19.0.0/24[protocol 0 ports 1-2],"), "{shown}");
    assert!(to_ports(6, [0, 65_535]).to_string().starts_with("198.18.0.0/24[protocol 6 "));
}

#[test]
fn a_selector_of_an_unknown_type_is_left_out() {
    let body = bytes("02000000  0a00 0005 ff  0700 0010 0000ffff c6120000 c61200ff");
    let [parsed, _] = parse(payload::TS_INITIATOR, &body).unwrap().selectors;
    assert_eq!(parsed, Some(vec!["198.18.0.0/24".parse::<Prefix>().unwrap().into()]));
}

/// Our host, the peer's host and a router, in each family.
fn hosts() -> [[IpAddr; 3]; 2] {
    [
        ["198.18.0.2", "198.19.0.2", "198.19.7.7"],
        ["2001:db8:18::2", "2001:db8:19::2", "2001:db8::7"],
    ]
    .map(|family| family.map(|it| it.parse().unwrap()))
}

fn tcp(from: IpAddr, from_port: u16, to: IpAddr, to_port: u16) -> Vec<u8> {
    Builder::tcp(SocketAddr::new(from, from_port), SocketAddr::new(to, to_port), 0).build()
}

#[test]
fn a_child_allows_its_addresses_protocol_and_ports_in_each_direction() {
    let https = to_ports(6, [443, 443]);
    for [ours, theirs, router] in hosts() {
        assert!(https.allow(&tcp(ours, 1000, theirs, 443), true));
        assert!(https.allow(&tcp(theirs, 443, ours, 1000), false));
        let udp = Builder::udp((ours, 1000).into(), (theirs, 443).into()).build();
        for refused in [
            udp,
            tcp(ours, 443, theirs, 80),
            tcp(router, 1, theirs, 443),
            tcp(ours, 1, router, 443),
        ] {
            assert!(!https.allow(&refused, true));
        }
        assert!(!https.allow(&tcp(theirs, 80, ours, 443), false));
        assert!(!https.allow(&tcp(ours, 1000, theirs, 443), false));
    }
}

/// Sets the flags and the offset of an IPv4 fragment.
fn fragment(mut frame: Vec<u8>, field: u16) -> Vec<u8> {
    frame[20..22].copy_from_slice(&field.to_be_bytes());
    frame
}

#[test]
fn a_later_fragment_needs_a_child_for_any_port_and_icmp_has_its_type_as_ports() {
    let [ours, theirs, _] = hosts()[0];
    let [first, later] = [0x2000, 1].map(|field| fragment(tcp(ours, 1000, theirs, 443), field));
    assert!(to_ports(6, [443, 443]).allow(&first, true));
    assert!(!to_ports(6, [443, 443]).allow(&later, true));
    assert!(to_ports(6, [0, 65_535]).allow(&later, true));
    let only_echo = to_ports(1, [0x0800, 0x08ff]);
    assert!(only_echo.allow(&Builder::icmp(ours, theirs, 8, 0, 0).build(), true));
    assert!(!only_echo.allow(&Builder::icmp(ours, theirs, 0, 0, 0).build(), true));
}

#[test]
fn an_icmp_error_belongs_to_the_child_that_allows_the_packet_that_it_quotes() {
    let https = to_ports(6, [443, 443]);
    for [ours, theirs, router] in hosts() {
        let is_allowed = |quoted: Vec<u8>| {
            let unreachable = if ours.is_ipv4() { 3 } else { 1 };
            let error = Builder::icmp(router, ours, unreachable, 0, 0).payload(&quoted[14..]);
            https.allow(&error.build(), false)
        };
        assert!(is_allowed(tcp(ours, 1000, theirs, 443)));
        assert!(!is_allowed(tcp(ours, 443, theirs, 80)));
        assert!(!is_allowed(tcp(ours, 1000, router, 443)));
        assert!(!is_allowed(Builder::udp((ours, 1000).into(), (theirs, 443).into()).build()));
        if ours.is_ipv4() {
            assert!(!is_allowed(fragment(tcp(ours, 1000, theirs, 443), 1)));
        }
    }
}
