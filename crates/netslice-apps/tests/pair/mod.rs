//! Two gateways that are joined in memory, in virtual time. The fuzz targets use it too.
#![allow(dead_code, reason = "each user takes its own part")]

pub mod ike;
pub mod long;
pub mod reference;

use netslice::wire::{Builder, Packet, checksum};
use netslice::{Harness, TestPort, Time};
use netslice_apps::gateway::*;
use netslice_apps::router::{Interface, Routes, Routing};
use std::sync::LazyLock;
use std::time::Duration;

pub const HOSTS: [&str; 2] = ["198.18.0.2:1000", "198.19.0.2:2000"];
const ENDS: [[u8; 4]; 2] = [[198, 18, 1, 1], [198, 18, 1, 2]];

pub static ROUTING: LazyLock<[Routing; 2]> = LazyLock::new(|| {
    [18, 19].map(|site| {
        let mut routes = Routes::new(vec![Interface::new("port", None, 1500); 2]).unwrap();
        let file = format!(
            "address 198.{site}.0.1/24 dev 0\nneigh 198.{site}.0.2 dev 0 lladdr 02:00:00:00:00:0a
             default via 198.18.1.254 dev 1\nneigh 198.18.1.254 dev 1 lladdr 02:00:00:00:00:0b
             ::/0 via 2001:db8::fe dev 1\nneigh 2001:db8::fe dev 1 lladdr 02:00:00:00:00:0b"
        );
        routes.load("routes", &file).map(|()| Routing::with_routes(routes)).unwrap()
    })
});

pub fn key(side: usize) -> PrivateKey {
    format!("{}A=", ["B", "C", "D"][side].repeat(42)).parse().unwrap()
}

pub fn tunnel(side: usize, adjust: impl FnOnce(&mut Negotiated)) -> Tunnel {
    let nets = |side: usize| vec![["198.18.0.0/24", "198.19.0.0/24"][side].parse().unwrap()];
    let mut keys = Negotiated::new(key(side), key(1 - side).public());
    adjust(&mut keys);
    Tunnel::new("it", nets(side), nets(1 - side), Keying::Negotiated(keys))
}

pub fn path(side: usize) -> Path {
    Path { local: ENDS[side].into(), remote: (ENDS[1 - side], DEFAULT_PORT).into() }
}

pub struct Side {
    pub selectors: Harness<Selectors>,
    pub protect: Harness<Protect>,
    pub control: Control,
    pub id: TunnelId,
    pub gateway: Gateway,
}

impl Side {
    pub fn new(side: usize, tunnel: Tunnel, calls: bool) -> Self {
        Self::on(TestPort::new(), side, tunnel, calls)
    }

    /// The ESP stage has ports like `port`.
    pub fn on(port: TestPort, side: usize, tunnel: Tunnel, calls: bool) -> Self {
        let (gateway, mut control) = Gateway::new(DEFAULT_PORT, &ROUTING[side]);
        let id = control.configure(&[tunnel]).unwrap()[0];
        control.set_path(id, calls.then(|| path(side)));
        let selectors = Harness::new(Selectors::new(&gateway), 2);
        let protect = Harness::with_ports(Protect::new(&gateway), [port.clone(), port]);
        Side { selectors, protect, control, id, gateway }
    }

    /// What goes to the WAN for a frame from the LAN.
    pub fn seal(&mut self, frame: &[u8]) -> Vec<Vec<u8>> {
        self.selectors.push(LAN, frame);
        self.pass_out()
    }

    fn pass_out(&mut self) -> Vec<Vec<u8>> {
        for frame in self.selectors.take(WAN) {
            self.protect.push_with(LAN, &frame, |frame| frame.set_mark(self.id.mark()));
        }
        self.protect.take(WAN)
    }

    /// What goes to the LAN for a frame from the WAN.
    pub fn open(&mut self, frame: &[u8]) -> Vec<Vec<u8>> {
        self.protect.push(WAN, frame);
        for frame in self.protect.take(LAN) {
            self.selectors.push_with(WAN, &frame, |frame| frame.set_mark(self.id.mark()));
        }
        self.selectors.take(LAN)
    }

    pub fn status(&mut self) -> String {
        self.protect.command(&["tunnels"]).unwrap()
    }
}

pub struct Pair {
    pub sides: [Side; 2],
    pub now: Time,
    /// How many nanoseconds each side's clock is behind that.
    pub lags: [u64; 2],
    /// The control plane's packets that each side has sent.
    pub log: [Vec<Vec<u8>>; 2],
}

pub fn datagram(from: usize) -> Builder {
    Builder::udp(HOSTS[from].parse().unwrap(), HOSTS[1 - from].parse().unwrap())
}

/// Repairs the IPv4 checksum, so that a damaged frame gets past the first check.
pub fn with_header_checksum(mut frame: Vec<u8>) -> Vec<u8> {
    if let Some([8, 0, header @ ..]) = frame.get_mut(12..34) {
        header[10..12].fill(0);
        let sum = !checksum::sum(header);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
    }
    frame
}

pub fn is_handshake(frame: &[u8]) -> bool {
    Packet::parse(frame).is_ok_and(|packet| packet.payload().starts_with(&[0; 4]))
}

impl Pair {
    /// Only the first side knows where the other is.
    pub fn of(tunnels: [Tunnel; 2]) -> Self {
        Self::on(TestPort::new(), tunnels)
    }

    pub fn on(port: TestPort, [near, far]: [Tunnel; 2]) -> Self {
        let sides = [Side::on(port.clone(), 0, near, true), Side::on(port, 1, far, false)];
        Pair { sides, now: Time::from_nanos(1 << 60), lags: [0; 2], log: Default::default() }
    }

    pub fn joined(adjust: impl Fn(&mut Negotiated)) -> Self {
        let mut pair = Self::of([0, 1].map(|side| tunnel(side, &adjust)));
        pair.run(Duration::from_secs(1));
        pair
    }

    /// Advances one tick. `passes` decides which of the control plane's packets arrive.
    pub fn tick(&mut self, mut passes: impl FnMut(&[u8]) -> bool) {
        self.now += Control::TICK;
        for side in 0..2 {
            self.sides[side].control.poll(Time::from_nanos(self.now.as_nanos() - self.lags[side]));
            self.sides[side].protect.advance(Control::TICK);
            for frame in self.sides[side].pass_out() {
                if passes(&frame) {
                    self.sides[1 - side].open(&frame);
                }
                self.log[side].push(frame);
            }
        }
    }

    pub fn run(&mut self, time: Duration) {
        (0..time.as_millis() / Control::TICK.as_millis()).for_each(|_| self.tick(|_| true));
    }

    pub fn cross(&mut self, from: usize, frame: &[u8]) -> Vec<Vec<u8>> {
        let sealed = self.sides[from].seal(frame);
        sealed.iter().flat_map(|frame| self.sides[1 - from].open(frame)).collect()
    }

    /// Whether a datagram gets through in each direction.
    pub fn carries(&mut self) -> [bool; 2] {
        [0, 1].map(|from| self.cross(from, &datagram(from).build()).len() == 1)
    }
}
