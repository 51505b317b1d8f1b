//! The same packets go through two hosts, of which one offloads flows. Every byte that comes out has to
//! be the same, and so has the account.

use super::random::Random;
use super::traffic::{self, Shape};
use super::{Host, PACKETS, PORTS, Policy, host_mac};
use crate::support::*;
use netslice::wire::Packet;
use netslice::{Account, Batch, Running, Stage};
use netslice_apps::nat::{Nat, Settings};
use netslice_apps::router::{OffloadMode, Router, Routing};
use netslice_apps::switch::{self, Switch};
use netslice_lab::wait_until;
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

const STATEFUL: &str = "table inet t { chain c { type filter hook forward priority 0; policy drop;
    ct state established,related counter accept
    ct state new counter accept
}; }";

struct Side<S> {
    host: Host,
    running: Running<S>,
    /// By port.
    outputs: [Vec<Vec<u8>>; PORTS],
}

impl<S: Stage + Clone> Side<S> {
    fn new(policy: &Policy, backend: &str, make: impl FnOnce() -> S + Send) -> io::Result<Self> {
        let host = Host::new(policy, false, 0)?;
        let names = ["p0", "p1", "p2"].map(|name| port(backend, name));
        let ports = specs(&names.each_ref().map(String::as_str));
        let running = host.inside.run(|| {
            let stage = make();
            netslice::start(&ports, &options(1), move |_| stage.clone()).map_err(io::Error::other)
        })?;
        Ok(Side { host, running, outputs: Default::default() })
    }

    fn account(&self) -> Account {
        self.running.sample().unwrap().account
    }

    /// Sends a frame, and waits for all that it causes.
    fn send(&mut self, port: usize, frame: &[u8]) -> io::Result<()> {
        let before = self.account().received;
        self.host.probes[port].send(frame);
        while self.account().received == before {
            assert!(!self.running.has_ended(Duration::ZERO));
        }
        let sent = self.account().sent as usize;
        let mut batch = Batch::default();
        wait_until("the frames that were sent", || {
            for (port, probe) in self.host.probes.iter_mut().enumerate() {
                while probe.0.receive(0, &mut batch).unwrap() > 0 {
                    let is_ours = |frame: &Vec<u8>| frame[..5] == host_mac(0).0[..5];
                    self.outputs[port].extend(batch.drain().map(|it| it.to_vec()).filter(is_ours));
                }
            }
            self.outputs.iter().map(Vec::len).sum::<usize>() >= sent
        })
    }
}

/// Returns how many packets the kernel has forwarded. `adapt` gets each frame with its port, and the
/// last frame that has left by port 1.
fn compare<S: Stage + Clone>(
    seed: u64,
    shape: Shape,
    make: impl Fn(OffloadMode) -> S + Sync,
    mut adapt: impl FnMut(usize, &mut Vec<u8>, Option<&Vec<u8>>),
) -> io::Result<u64> {
    let backend = if seed.is_multiple_of(2) { "packet:{}" } else { "xdp:{}" };
    let policy = if seed % 4 < 2 { vec![] } else { vec![("nft -f", STATEFUL.to_owned())] };
    let mut off = Side::new(&policy, backend, || make(OffloadMode::Off))?;
    let mut on = Side::new(&policy, backend, || make(OffloadMode::On))?;
    for (port, mut frame) in traffic::generate(PACKETS, shape, &mut Random(seed)) {
        adapt(port, &mut frame, off.outputs[1].last());
        let before = off.outputs.each_ref().map(Vec::len);
        off.send(port, &frame)?;
        on.send(port, &frame)?;
        for (port, before) in before.into_iter().enumerate() {
            let [expected, found] = [&off, &on].map(|side| side.outputs[port].get(before..));
            let start = &frame[..frame.len().min(90)];
            assert!(
                found == expected,
                "seed {seed}, after {start:02x?}:\n{found:02x?}\n{expected:02x?}"
            );
            // Only an error has this TTL, and there may be a thousand of those in a second.
            let is_error =
                |frame: &Vec<u8>| Packet::parse(&frame[..]).is_ok_and(|it| it.ttl() == 64);
            if expected.into_iter().flatten().any(is_error) {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
    let [off, on] = [off, on].map(|side| side.running.stop().unwrap().summary);
    assert_eq!(off.account.offloaded.total(), 0);
    assert!(on.account.balanced());
    assert_eq!((on.account.sent, &on.account.dropped), (off.account.sent, &off.account.dropped));
    for (on, off) in on.ports.iter().zip(&off.ports) {
        assert_eq!(on.counts.sent_bytes, off.counts.sent_bytes);
    }
    Ok(on.account.offloaded.forwarded)
}

fn seeds() -> std::ops::Range<u64> {
    0..4 + std::env::var("NETSLICE_SEEDS").map_or(0, |count| count.parse().unwrap())
}

#[test]
fn the_router_sends_the_same_bytes_with_offload_on_and_off() -> Test {
    needs_root!("ip", "ethtool", "nft");
    for seed in seeds() {
        let router = |mode| Router::new(&Routing::new().offload(mode));
        let offloaded = compare(seed, Shape::Steady, router, |_, _, _| {})?;
        assert!(offloaded > 50 || seed > 3, "seed {seed}: {offloaded}");
    }
    Ok(())
}

#[test]
fn the_nat_sends_the_same_bytes_with_offload_on_and_off() -> Test {
    needs_root!("ip", "ethtool", "nft");
    // With an address for each host and a single port, both NATs choose alike.
    let mut settings = Settings::default();
    settings.addresses = vec!["198.18.1.100-103".parse()?];
    settings.ports = Some(3000..=3000);
    for seed in seeds() {
        let nat = |mode| Nat::new(&settings, &Routing::new().offload(mode)).unwrap();
        let mut outside_ends: HashMap<IpAddr, SocketAddr> = HashMap::new();
        let mut last_sent = None;
        let answer_the_nat = |port, frame: &mut Vec<u8>, last_out: Option<&Vec<u8>>| {
            if let Some((host, tag)) = last_sent.take()
                && let Some(out) = last_out.filter(|out| traffic::tag_of(&out[14..]) == tag)
            {
                outside_ends.insert(host, (Packet::parse(&out[..]).unwrap().source(), 3000).into());
            }
            let tag = traffic::tag_of(&frame[14..]);
            let Ok(mut packet) = Packet::parse(&mut frame[..]) else { return };
            if port == 0 && packet.source().is_ipv4() {
                last_sent = Some((packet.source(), tag));
            } else if let Some(outside) = outside_ends.get(&packet.destination()) {
                packet.set_destination(outside.ip()).unwrap();
                packet.set_destination_port(outside.port());
            }
        };
        let offloaded = compare(seed, Shape::Outbound, nat, answer_the_nat)?;
        assert!(offloaded > 50 || seed > 3, "seed {seed}: {offloaded}");
    }
    Ok(())
}

#[test]
fn the_switch_sends_the_same_bytes_with_offload_on_and_off() -> Test {
    needs_root!("ip", "ethtool");
    for seed in 0..2 {
        let switch = |mode| {
            let mut settings = switch::Settings::default();
            settings.offload = mode;
            Switch::new(settings).unwrap()
        };
        let to_the_other = |port: usize, frame: &mut Vec<u8>, _: Option<&Vec<u8>>| {
            frame[..6].copy_from_slice(&host_mac(1 - port).0);
        };
        assert!(compare(seed, Shape::Outbound, switch, to_the_other)? > 50);
    }
    Ok(())
}
