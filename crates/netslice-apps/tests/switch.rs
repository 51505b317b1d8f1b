//! The switch, in virtual time.

mod common;

use common::*;
use netslice::Harness;
use netslice::wire::{Builder, Mac};
use netslice_apps::switch::{Settings, Switch};
use std::time::Duration;

const NOWHERE: [usize; 0] = [];

fn switch(set: impl FnOnce(&mut Settings)) -> Harness<Switch> {
    let mut settings = Settings::default();
    set(&mut settings);
    Harness::new(Switch::new(settings).unwrap(), 4)
}

fn between(from: u16, to: u16) -> Builder {
    let mac = |station: u16| Mac([2, 0, 0, 0, (station >> 8) as u8, station as u8]);
    udp("198.18.0.1:1", "198.18.0.2:2").macs(mac(from), mac(to))
}

/// The ports that a frame comes out of.
fn reach(harness: &mut Harness<Switch>, port: usize, frame: &[u8]) -> Vec<usize> {
    harness.push(port, frame);
    (0..4).filter(|&port| !harness.take(port).is_empty()).collect()
}

#[test]
fn stations_are_learned_followed_and_forgotten() {
    let harness = &mut switch(|_| {});
    assert_eq!(reach(harness, 0, &between(1, 2).build()), [1, 2, 3]);
    assert_eq!(reach(harness, 2, &between(2, 1).build()), [0]);
    assert_eq!(reach(harness, 0, &between(1, 2).build()), [2]);
    assert_eq!(reach(harness, 2, &between(3, 2).build()), NOWHERE);
    assert_eq!(reach(harness, 3, &between(2, 1).build()), [0]);
    harness.advance(Duration::from_secs(299));
    assert_eq!(reach(harness, 0, &between(1, 2).build()), [3]);
    harness.advance(Duration::from_secs(2));
    assert_eq!(reach(harness, 0, &between(1, 2).build()), [1, 2, 3]);
    assert_eq!(harness.command(&["stations"]).unwrap(), "02:00:00:00:00:01 vlan 1 dev 0 age 0\n");
    harness.command(&["stations", "flush"]).unwrap();
    assert_eq!(reach(harness, 1, &between(2, 1).build()), [0, 2, 3]);
}

#[test]
fn group_addresses_follow_the_bridge_rules() {
    let harness = &mut switch(|_| {});
    let frame = between(1, 2).build();
    assert_eq!(reach(harness, 0, &patched(frame.clone(), 0, &[0xff; 6])), [1, 2, 3]);
    assert_eq!(reach(harness, 0, &patched(frame.clone(), 0, &[1, 0x80, 0xc2, 0, 0, 0])), [1, 2, 3]);
    assert_eq!(
        reach(harness, 0, &patched(frame.clone(), 0, &[1, 0x80, 0xc2, 0, 0, 0x0e])),
        NOWHERE
    );
    assert_eq!(reach(harness, 0, &patched(frame, 6, &[0xff; 6])), NOWHERE);
    assert_eq!([harness.dropped("link_local"), harness.dropped("bad_source")], [1, 1]);
}

#[test]
fn vlans_are_kept_apart_and_tagged_as_each_port_wants() {
    let vlans = ["0=10", "1=20", "2=10,20t"].map(|text| text.parse().unwrap());
    let harness = &mut switch(|settings| settings.vlans = vlans.into());
    let sent = |harness: &mut Harness<Switch>| [0, 1, 2, 3].map(|port| harness.take(port));
    let bare = between(1, 2).build();
    let tagged = |id, priority| between(1, 2).vlan(id, priority).build();
    harness.push(0, &bare);
    assert_eq!(sent(harness), [vec![], vec![], vec![bare.clone()], vec![tagged(10, 0)]]);
    harness.push(3, &tagged(20, 5));
    assert_eq!(sent(harness), [vec![], vec![bare.clone()], vec![tagged(20, 5)], vec![]]);
    harness.push(1, &tagged(0, 3));
    assert_eq!(sent(harness), [vec![], vec![], vec![tagged(20, 3)], vec![tagged(20, 3)]]);
    assert_eq!(reach(harness, 0, &tagged(20, 0)), NOWHERE);
    // Station 1 is behind port 0 in one VLAN, and behind port 1 in the other.
    assert_eq!(reach(harness, 2, &between(2, 1).build()), [0]);
    assert_eq!(reach(harness, 2, &between(2, 1).vlan(20, 0).build()), [1]);

    let (unfinished, offload) = between(1, 9).payload(b"odd").build_unfinished();
    harness.push_offloaded(0, &unfinished, offload);
    assert_eq!(harness.take(3), [between(1, 9).payload(b"odd").vlan(10, 0).build()]);
    assert!(switch(|settings| settings.vlans = vec!["9=1".parse().unwrap()]).failure().is_some());
}

#[test]
fn a_flood_of_addresses_is_bounded_and_pushes_out_no_live_station() {
    let harness = &mut switch(|settings| settings.stations = 100);
    reach(harness, 1, &between(1, 2).build());
    for station in 2..5000 {
        assert_eq!(reach(harness, 0, &between(station, 1).build()), [1]);
    }
    let known = harness.command(&["stations"]).unwrap().lines().count() as u64;
    assert!(
        (100..300).contains(&known) && harness.account().counters["not_learned"] == 4999 - known
    );
    assert_eq!(harness.status().health(), netslice::Health::Degraded);
    harness.advance(Duration::from_secs(301));
    assert_eq!(harness.status().health(), netslice::Health::Healthy);
    reach(harness, 3, &between(6000, 1).build());
    assert_eq!(reach(harness, 0, &between(1, 6000).build()), [3]);
}

#[test]
fn a_batch_does_what_its_frames_would_do_one_by_one() {
    let [mut batched, mut single] =
        [(); 2].map(|()| switch(|settings| settings.vlans = vec!["1=7".parse().unwrap()]));
    let mut random = Random(1);
    for _ in 0..3000 {
        let port = random.below(4);
        let stations = 1 + random.below(6);
        let frames: Vec<_> = (0..1 + random.below(4))
            .map(|_| {
                let frame = between(
                    10 * port as u16 + random.below(2) as u16,
                    random.below(stations) as u16 * 10,
                );
                let frame = if random.below(4) == 0 { frame.vlan(7, 0) } else { frame }.build();
                random.damage(frame)
            })
            .collect();
        batched.push_batch(port, &frames);
        for frame in frames.iter() {
            single.push(port, frame);
        }
        for port in 0..4 {
            assert_eq!(batched.take(port), single.take(port));
        }
    }
    assert!(batched.account() == single.account() && single.account().balanced());
}
