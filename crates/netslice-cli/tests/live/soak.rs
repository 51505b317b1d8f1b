//! Each appliance under seeded abuse. `NETSLICE_SOAK=10min` is the long form.
//!
//! ```text
//!  a ──veth──[ the appliance ]──veth── b       both hosts send good and damaged frames;
//!                   └── a channel's program    links flap, peers are killed, and it is reloaded and remapped
//! ```

use crate::site::Site;
use crate::support::*;
use crate::tunnels::Lab;
use netslice::port::Intake;
use netslice::wire::{Builder, Mac, checksum};
use netslice_lab::{Line, Namespace, Process, Signal, Sites, transfer, wait_until};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, io};

/// Resident memory may grow this much, as tables are first touched and the allocator's use varies.
const MEMORY_SLACK_KIB: u64 = 4096;
/// The first round does the one-time allocations, so a leak shows only in later ones.
const MIN_ROUNDS: u64 = 3;

/// A seeded linear congruential generator.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    /// One frame in four is damaged, but never in its addresses, which stay those of the lab.
    fn frame(&mut self, hosts: [IpAddr; 2], next_hop: Mac) -> Vec<u8> {
        let from = SocketAddr::new(hosts[0], 2000 + self.below(200) as u16);
        let to = SocketAddr::new(hosts[1], 5000);
        let builder = match self.below(4) {
            0 => Builder::tcp(from, to, self.below(64) as u8).sequence(self.below(5000) as u32, 1),
            _ => Builder::udp(from, to),
        };
        let len = [60, 60, 590, 1514, 60 + self.below(1454)][self.below(5)];
        let mut frame = builder.macs(Mac([2, 0, 0, 0, 0, 9]), next_hop).min_len(len).build();
        let addresses = if from.is_ipv4() { 26..34 } else { 22..54 };
        match self.below(8) {
            0 => frame.truncate(14 + self.below(len - 14)),
            1 => {
                for _ in 0..3 {
                    let offset = 12 + self.below(48);
                    let byte = self.below(256) as u8;
                    if !addresses.contains(&offset) {
                        frame[offset] = byte;
                    }
                }
            }
            _ => {}
        }
        if let Some([8, 0, header @ ..]) = frame.get_mut(12..34) {
            header[10..12].fill(0);
            let sum = !checksum::sum(header);
            header[10..12].copy_from_slice(&sum.to_be_bytes());
        }
        frame
    }
}

/// A host that sends frames into the appliance.
#[derive(Clone, Copy)]
struct Sender<'a> {
    host: &'a Namespace,
    next_hop: Mac,
    /// The source and the destination, for IPv4 and for IPv6.
    addresses: [[IpAddr; 2]; 2],
}

impl<'a> Sender<'a> {
    fn new(host: &'a Namespace, next_hop: Mac, from: [IpAddr; 2], to: [IpAddr; 2]) -> Self {
        Sender { host, next_hop, addresses: [0, 1].map(|family| [from[family], to[family]]) }
    }
}

struct Soak<'a> {
    site: &'a Site,
    tool: Process,
    inside: &'a Namespace,
    /// The device whose link goes down and up.
    device: &'a str,
    hosts: [Sender<'a>; 2],
    /// The stage that is remapped, unless the appliance has to stay in its slices.
    remapped: Option<&'a str>,
    /// How many frames the appliance may hold while it is idle.
    max_held: u64,
    reload: &'a dyn Fn(&mut Process, u64) -> io::Result<()>,
}

fn mac(inside: &Namespace, device: &str) -> Mac {
    let link = inside.output(&format!("ip -br link show {device}")).unwrap();
    link.split_whitespace().nth(2).unwrap().parse().unwrap()
}

impl Soak<'_> {
    /// Memory in KiB, and descriptors, once no more frames are held than may be, and no buffer is lent.
    fn at_rest(&self) -> io::Result<[u64; 2]> {
        self.site.await_stats(&self.tool, "rest", |stats| {
            let mut peers = stats.ports.iter().filter_map(|port| port.peers);
            stats.account.balanced()
                && stats.account.held <= self.max_held
                && peers.all(|it| it.lent == 0 && it.links == 0)
        })?;
        Ok([self.tool.status("VmRSS")?, self.descriptors()])
    }

    fn descriptors(&self) -> u64 {
        fs::read_dir(format!("/proc/{}/fd", self.tool.id())).map_or(0, |all| all.count() as u64)
    }

    fn round(
        &mut self,
        round: u64,
        random: &mut Random,
        probes: &mut [Probe; 2],
    ) -> io::Result<()> {
        let hosts = self.hosts;
        let mut flood = || {
            for n in 0..200 {
                let Sender { next_hop, addresses, .. } = hosts[n % 2];
                probes[n % 2].send(&random.frame(addresses[usize::from(n % 5 == 0)], next_hop));
            }
        };
        let mut peer = self.site.start("sink channel:$s,filter=udp~src~portrange~2000-2019")?;
        flood();
        (self.reload)(&mut self.tool, round)?;
        flood();
        peer.signal(Signal::KILL)?;
        for how in ["--replicas 2", ""] {
            flood();
            if let Some(stage) = self.remapped {
                self.site
                    .run(&format!("ctl -i {} map {stage} {how}", self.tool.id()))?
                    .success()?;
            }
        }
        for state in ["down", "up"] {
            flood();
            self.inside.output(&format!("ip link set {} {state}", self.device))?;
        }
        Ok(())
    }

    /// `between` comes after each round, and `works` has to hold in the end.
    fn run(
        mut self,
        mut between: impl FnMut() -> io::Result<()>,
        works: impl Fn() -> bool,
    ) -> Test {
        let length = length();
        let started = Instant::now();
        let open =
            |host: usize| Probe::open(self.hosts[host].host, "packet:eth0", Intake::nothing());
        let mut probes = [open(0)?, open(1)?];
        let mut random = Random(10);
        let mut rounds = 0;
        let mut early = None;
        while rounds < MIN_ROUNDS || started.elapsed() < length {
            self.round(rounds, &mut random, &mut probes)?;
            between()?;
            rounds += 1;
            if early.is_none() && started.elapsed() >= length / 4 {
                early = Some(self.at_rest()?);
            }
        }
        wait_until("it to work", works)?;
        let [memory, descriptors] = self.at_rest()?;
        let [early_memory, early_descriptors] = early.unwrap();
        // The control thread closes its copies of past clients' sockets when the next one comes.
        wait_until(&format!("{descriptors} descriptors to be {early_descriptors}"), || {
            self.site.stats(&self.tool).is_ok() && self.descriptors() <= early_descriptors
        })?;
        let account = stop(self.tool)?.account;
        println!(
            "{rounds} rounds, from {early_memory} to {memory} KiB, {early_descriptors} descriptors; {account}"
        );
        assert!(
            memory <= early_memory + MEMORY_SLACK_KIB
                && account.received > 300 * rounds
                && account.sent > 0
        );
        Ok(())
    }
}

fn length() -> Duration {
    std::env::var("NETSLICE_SOAK")
        .map_or(Duration::ZERO, |text| netslice::units::seconds(&text).unwrap())
}

fn time_limit() -> String {
    format!("--duration {}s", length().as_secs() + 300)
}

/// `LEFT` and `RIGHT` in `tool` stand for the two ports.
fn soak(tool: &str, kind: &str, remapped: Option<&str>) -> Test {
    let routes = ["router", "nat", "relay"].iter().any(|name| tool.starts_with(name));
    let site = Site::new();
    let line = Line::with_queues(2, 2)?;
    let line = if routes { line.address_subnets()? } else { line.address_hosts()? };
    line.middle.sysctl("ipv6/conf/all/keep_addr_on_down", "1")?;
    let rules = |sid| {
        fs::write(
            site.path("a.rules"),
            format!("drop tcp any 2007 -> any any (flags:S; sid:{sid};)"),
        )
    };
    rules(1)?;
    let arguments = tool
        .replace("LEFT", &format!("{kind}left,share=$s"))
        .replace("RIGHT", &format!("{kind}right"));
    let process = site.start_in(&line.middle, &format!("{arguments} {}", time_limit()))?;
    let reload = |process: &mut Process, round: u64| -> io::Result<()> {
        if tool.starts_with("ids") {
            rules(round + 2)?;
            process.signal(Signal::HUP)?;
        } else if routes {
            let verb = ["add", "delete"][round as usize % 2];
            line.middle.output(&format!("ip route {verb} 198.18.9.0/25 via 198.18.0.2"))?;
        } else {
            line.middle.output(&format!("ip link set right mtu {}", 1500 + round % 2))?;
        }
        Ok(())
    };
    let own = if routes { Line::B } else { Line::A };
    let far = if routes { Line::FAR } else { Line::B };
    let destination = if tool.starts_with("relay") { Line::A } else { far };
    let hosts = [
        Sender::new(&line.a, mac(&line.middle, "left"), own, destination),
        Sender::new(&line.b, mac(&line.middle, "right"), far, own),
    ];
    let deliver = || -> io::Result<usize> {
        let receiver = line.b.run(|| UdpSocket::bind((far[0], 5000)))?;
        line.a.run(|| UdpSocket::bind((own[0], 0))?.send_to(b"alive", (destination[0], 5000)))?;
        receiver.set_read_timeout(Some(Duration::from_millis(200)))?;
        receiver.recv(&mut [0; 9])
    };
    let works = || deliver().is_ok_and(|len| len == 5);
    // Segments that came early wait for as long as their flow lasts.
    let max_held = if tool.starts_with("ids") { 8192 } else { 0 };
    Soak {
        max_held,
        site: &site,
        tool: process,
        inside: &line.middle,
        device: "right",
        hosts,
        remapped,
        reload: &reload,
    }
    .run(|| Ok(()), works)
}

macro_rules! soaks {
    ($($name:ident: $tool:literal, $kind:literal, $remapped:expr;)*) => {$(
        #[test]
        fn $name() -> Test {
            needs_root!("ip");
            soak($tool, $kind, $remapped)
        }
    )*};
}

soaks! {
    bridge: "bridge LEFT RIGHT", "xdp:", Some("bridge");
    switch: "switch LEFT RIGHT", "", Some("switch");
    router: "router LEFT RIGHT", "xdp:", Some("router");
    nat: "nat --inside LEFT --outside RIGHT --max-sessions 2000", "", Some("nat");
    relay: "relay LEFT RIGHT --listen 198.18.0.1:5000 --to 198.19.0.2:5000", "", Some("relay");
    wan: "wan LEFT RIGHT --delay 2ms --loss 1%", "", None;
    ids: "ids --rules $a.rules LEFT RIGHT --alerts /dev/null --max-flows 2000", "", Some("detect");
}

#[test]
fn gateway() -> Test {
    needs_root!("ip");
    let lab = Lab::new(Sites::cabled(2)?)?;
    let Sites { line, gateways, .. } = &lab.sites;
    let tunnel = "fec = '8,3'\ndedup = '1MiB'\nrekey_time = '2s'";
    lab.configure("lan = 'lan'\nwan = 'wan'", 0, tunnel)?;
    let file = fs::read_to_string(lab.folder.path("0.toml"))?;
    lab.write(0, &file.replace("'lan'", &format!("'lan,share={}'", lab.folder.path("s"))))?;
    let start = |side: usize| {
        lab.folder.start_in(
            &gateways[side],
            &format!("gateway ${side}.toml --name side{side} {}", time_limit()),
        )
    };
    let tool = start(0)?;
    let mut far = Some(start(1)?);
    lab.await_tunnel()?;
    let hosts = [
        Sender::new(&line.a, mac(&gateways[0], "lan"), Line::B, Line::FAR),
        Sender::new(&line.b, mac(&gateways[1], "lan"), Line::FAR, Line::B),
    ];
    let kill_the_far_end = || {
        drop(far.take());
        far = Some(start(1)?);
        lab.await_tunnel()
    };
    let reload = |tool: &mut Process, _| tool.signal(Signal::HUP);
    let works = || transfer::connect(&line.a, &line.b, Line::FAR[0]).is_ok();
    let soak = Soak {
        max_held: 0,
        site: &lab.folder,
        tool,
        inside: &gateways[0],
        device: "lan",
        hosts,
        remapped: Some("esp"),
        reload: &reload,
    };
    soak.run(kill_the_far_end, works)
}
