//! A stateful firewall between a device and the host's own stack. The host may start any conversation.
//! From outside come only replies, ICMP errors about them, ICMP queries, and TCP to the ports that are allowed.
//! Fragments are judged by their whole datagram.
//!
//!     cargo run --release --example firewall -- eth0 --allow 22 --allow 443

use netslice::cli::{self, Flags, Nothing, clap};
use netslice::wire::{FlowKey, protocol};
use netslice::{Batch, Buckets, Context, Needs, Result, Stage};
use netslice_apps::Reassembler;
use netslice_apps::conntrack::{Settings, Tracker};

const HOST: usize = 1;

#[derive(clap::Parser)]
struct Args {
    /// The device to guard
    device: String,
    /// A TCP port that may be reached from outside
    #[arg(long, value_name = "PORT", default_value = "22")]
    allow: Vec<u16>,
    #[command(flatten)]
    flags: Flags,
}

struct Firewall {
    allowed: Vec<u16>,
    tracker: Tracker,
    reassembler: Reassembler,
}

impl Stage for Firewall {
    fn needs(&self) -> Needs {
        Reassembler::needs()
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.reassembler)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let is_outbound = cx.input() == HOST;
        let may_begin = |flow: FlowKey| match flow.protocol() {
            protocol::TCP => is_outbound || self.allowed.contains(&flow.destination().port()),
            protocol::ICMP | protocol::ICMPV6 => true,
            _ => is_outbound,
        };
        self.reassembler.filter(batch, cx, |it, cx| self.tracker.admit(it, cx.now(), may_begin));
        cx.send_all(cx.opposite(), batch);
        cx.wake_at(cx.now() + std::time::Duration::from_secs(1));
    }

    fn timer(&mut self, cx: &mut Context) {
        self.reassembler.expire(cx);
        if !self.tracker.is_empty() {
            cx.wake_at(self.tracker.sweep(cx.now(), cx.replicas()));
        }
    }

    fn finish(&mut self, cx: &mut Context) {
        self.reassembler.clear(cx);
    }
}

/// What makes each replica. They all share one table of connections.
fn replicas(allowed: Vec<u16>) -> Result<impl FnMut(usize) -> Firewall> {
    let tracker = Tracker::new(&Settings::default())?;
    Ok(move |_| Firewall {
        allowed: allowed.clone(),
        tracker: tracker.clone(),
        reassembler: Reassembler::default(),
    })
}

fn run(Args { device, allow, flags }: Args) -> Result<()> {
    let ports = [device.parse()?, format!("host:{device}").parse()?];
    flags.report(&flags.run(&ports, replicas(allow)?)?, &Nothing {})
}

fn main() -> std::process::ExitCode {
    cli::exit_code(run(clap::Parser::parse()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use netslice::wire::{Builder, Fragments, header::Tcp};
    use netslice::{Graph, Harness, Options, graph::Mapping};
    use std::net::SocketAddr;
    use std::time::Duration;

    const WIRE: usize = 0;
    const HOSTS: [[&str; 3]; 2] = [
        ["198.18.0.1", "198.19.0.1", "198.18.0.254"],
        ["2001:db8::1", "2001:db8:1::1", "2001:db8::fe"],
    ];

    fn at(address: &str, port: u16) -> SocketAddr {
        SocketAddr::new(address.parse().unwrap(), port)
    }

    fn harness() -> Result<Harness> {
        let graph = Graph::new().port("wire", "eth0".parse()?).port("host", "eth1".parse()?);
        let graph = graph.stage("firewall", replicas(vec![22])?).link("wire <-> firewall <-> host");
        Harness::for_graph(
            graph.map("firewall", Mapping::new().replicas(2)),
            &Options::default(),
            &[],
        )
    }

    fn fragments(whole: &[u8]) -> Vec<Vec<u8>> {
        let plan = Fragments::of_ipv6(whole, 1280, 1).or(Fragments::new(whole, 1280)).unwrap();
        let write = |index| {
            let mut fragment = vec![0; plan.len_of(index)];
            plan.write(index, &mut fragment);
            fragment
        };
        (0..plan.count()).map(write).collect()
    }

    #[test]
    fn only_allowed_ports_and_recent_replies_come_in() -> Result<()> {
        for [host, peer, _] in HOSTS {
            let mut harness = harness()?;
            let [ssh, telnet] =
                [22, 23].map(|port| Builder::tcp(at(peer, 999), at(host, port), Tcp::SYN).build());
            let reply = Builder::udp(at(peer, 53), at(host, 5000)).build();
            harness.push_batch(WIRE, &[&ssh, &reply, &telnet]);
            harness.push(HOST, &Builder::udp(at(host, 5000), at(peer, 53)).build());
            harness.push(WIRE, &reply);
            harness.advance(Duration::from_secs(600));
            harness.push(WIRE, &reply);
            assert_eq!(harness.take(HOST), [ssh, reply]);
            assert_eq!(harness.take(WIRE).len(), 1);
            assert_eq!(harness.dropped("denied"), 3);
        }
        Ok(())
    }

    #[test]
    fn fragments_share_their_datagram_s_verdict_in_any_order_and_across_a_remap() -> Result<()> {
        for [host, peer, _] in HOSTS {
            let mut harness = harness()?;
            harness.push(HOST, &Builder::udp(at(host, 5000), at(peer, 53)).build());
            let to = |port| {
                fragments(&Builder::udp(at(peer, 53), at(host, port)).payload(&[7; 3000]).build())
            };
            let mut reply = to(5000);
            reply.reverse();
            harness.push_batch(WIRE, &reply[..2]);
            harness.remap("firewall", Mapping::new().replicas(3))?;
            harness.push_batch(WIRE, &reply[2..]);
            let mut passed = harness.take(HOST);
            passed.sort();
            reply.sort();
            assert_eq!(passed, reply);

            harness.push_batch(WIRE, &to(5001));
            harness.push_batch(WIRE, &to(5000)[1..]);
            harness.advance(Duration::from_secs(31));
            assert!(harness.take(HOST).is_empty());
            assert_eq!([harness.dropped("denied"), harness.dropped("incomplete")], [3, 2]);
        }
        Ok(())
    }

    #[test]
    fn an_icmp_error_comes_in_only_if_it_is_about_a_connection() -> Result<()> {
        for ([host, peer, router], unreachable) in HOSTS.into_iter().zip([3, 1]) {
            let mut harness = harness()?;
            let request = |port| Builder::udp(at(host, port), at(peer, 53)).build();
            let error = |port| {
                let error = Builder::icmp(at(router, 0).ip(), at(host, 0).ip(), unreachable, 0, 0);
                error.payload(&request(port)[14..]).build()
            };
            harness.push(HOST, &request(5000));
            harness.push_batch(WIRE, &[error(5000), error(5001)]);
            assert_eq!(harness.take(HOST), [error(5000)]);
            assert_eq!(harness.dropped("invalid"), 1);
        }
        Ok(())
    }
}
