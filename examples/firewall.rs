//! A small stateful firewall between a device and the host's own stack. The host may start any
//! conversation; from outside come only replies, ICMP, and TCP to the ports that are allowed.
//!
//!     cargo run --release --example firewall -- eth0 --allow 22 --allow 443

use netslice::cli::{self, Flags, Nothing, clap};
use netslice::wire::{FlowKey, Malformed, protocol};
use netslice::{Batch, Context, Frame, Needs, Offloads, Replication, Result, Stage};
use std::collections::HashSet;
use std::time::Duration;

const WIRE: usize = 0;
const MAX_FLOWS: usize = 100_000;
/// A flow is forgotten after one to two of these without a packet from the host.
const GENERATION: Duration = Duration::from_secs(300);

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

#[derive(Default)]
struct Firewall {
    allowed: Vec<u16>,
    /// The replies that are expected: from this generation, and from the last.
    expected: [HashSet<FlowKey>; 2],
}

impl Firewall {
    fn admits(&self, frame: &Frame) -> bool {
        let flow = match frame.packet() {
            Ok(packet) => packet.flow(),
            Err(fault) => return fault == Malformed::NotIp,
        };
        let is_icmp = matches!(flow.protocol(), protocol::ICMP | protocol::ICMPV6);
        let is_allowed =
            flow.protocol() == protocol::TCP && self.allowed.contains(&flow.destination().port());
        is_icmp || is_allowed || self.expected.iter().any(|flows| flows.contains(&flow))
    }
}

impl Stage for Firewall {
    fn needs(&self) -> Needs {
        let by_hosts = Replication::ByFlow(Frame::flow_hash);
        Needs::new().offloads(Offloads::SuperFrames).replication(by_hosts)
    }

    fn start(&mut self, cx: &mut Context) {
        for flows in &mut self.expected {
            flows.reserve(MAX_FLOWS);
        }
        cx.wake_at(cx.now() + GENERATION);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if cx.input() == WIRE {
            for frame in batch.extract(|frame| !self.admits(frame)) {
                cx.discard(frame, "denied");
            }
        } else {
            let room = MAX_FLOWS - self.expected[0].len();
            let replies =
                batch.iter().filter_map(|frame| Some(frame.packet().ok()?.flow().reversed()));
            for reply in replies.take(room) {
                self.expected[0].insert(reply);
            }
        }
        cx.send_all(cx.opposite(), batch);
    }

    fn timer(&mut self, cx: &mut Context) {
        self.expected.swap(0, 1);
        self.expected[0].clear();
        cx.wake_at(cx.now() + GENERATION);
    }
}

fn run(Args { device, allow, flags }: Args) -> Result<()> {
    let ports = [device.parse()?, format!("host:{device}").parse()?];
    let finished =
        flags.run(&ports, move |_| Firewall { allowed: allow.clone(), ..Firewall::default() })?;
    flags.report(&finished, &Nothing {})
}

fn main() -> std::process::ExitCode {
    cli::exit_code(run(clap::Parser::parse()))
}

#[test]
fn only_allowed_ports_and_recent_replies_come_in() {
    use netslice::wire::Builder;
    let host = |port| ([198, 18, 0, 1], port).into();
    let peer = ([198, 19, 0, 1], 53).into();
    let ssh = Builder::tcp(peer, host(22), 0).build();
    let reply = Builder::udp(peer, host(5000)).build();
    let mut harness =
        netslice::Harness::new(Firewall { allowed: vec![22], ..Firewall::default() }, 2);
    harness.push_batch(WIRE, &[&ssh, &reply, &Builder::tcp(peer, host(23), 0).build()]);
    harness.push(1, &Builder::udp(host(5000), peer).build());
    for _ in 0..2 {
        harness.advance(GENERATION);
        harness.push(WIRE, &reply);
    }
    assert_eq!((harness.take(1), harness.take(WIRE).len()), (vec![ssh, reply], 1));
    assert_eq!(harness.dropped("denied"), 3);
}
