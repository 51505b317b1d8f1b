//! A learning Ethernet switch with VLANs.

mod stations;
mod vlans;

pub use vlans::PortVlans;

use crate::router::find_port;
use netslice::wire::ether_type;
use netslice::wire::header::{Ethernet, Vlan};
use netslice::{Batch, Context, Error, Frame, Needs, Offloads, Result, Stage};
use stations::{Hashed, Key, Stations};
use std::sync::Arc;
use std::time::Duration;
use vlans::Membership;

const MAX_STATIONS: usize = 1 << 24;
const ADDRESSES: usize = 12;

/// How a switch behaves. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// How many stations the table is to have room for.
    pub stations: usize,
    /// A station that has been silent for this long is forgotten.
    pub ageing: Duration,
    /// A port that is not named here carries every VLAN, and VLAN 1 untagged.
    pub vlans: Vec<PortVlans>,
}

impl Default for Settings {
    fn default() -> Self {
        Settings { stations: 65_536, ageing: Duration::from_secs(300), vlans: Vec::new() }
    }
}

/// Switches between its ports. Clone it for each replica; the clones share what they learn.
#[derive(Clone)]
pub struct Switch {
    stations: Arc<Stations>,
    vlans: Vec<PortVlans>,
    ports: Vec<Membership>,
    /// For each frame of a batch: its VLAN, sender and receiver.
    looked_up: Vec<Result<(u16, Hashed, Hashed), &'static str>>,
}

impl Switch {
    /// Checks the settings, and makes the table.
    pub fn new(Settings { stations, ageing, vlans }: Settings) -> Result<Self> {
        if !(1..=MAX_STATIONS).contains(&stations) {
            return Err(
                Error::new("stations", "out of range").fix(format!("use 1 to {MAX_STATIONS}"))
            );
        }
        let ageing = ageing.as_secs_f64().ceil().min(1e9) as u32;
        Ok(Switch {
            stations: Arc::new(Stations::new(stations, ageing)),
            vlans,
            ports: Vec::new(),
            looked_up: Vec::new(),
        })
    }

    #[inline]
    fn classify(
        stations: &Stations,
        frame: &[u8],
        port: &Membership,
    ) -> Result<(u16, Hashed, Hashed), &'static str> {
        let link = Ethernet::view(frame).ok_or("too_short")?;
        let vlan = match link.ether_type() {
            ether_type::VLAN => {
                match Vlan::view(&frame[Ethernet::LEN..]).ok_or("too_short")?.control() & 0xfff {
                    0 => port.untagged,
                    vlan => Some(vlan).filter(|&vlan| port.has(vlan)),
                }
            }
            _ => port.untagged,
        };
        let (vlan, from, to) = (vlan.ok_or("other_vlan")?, link.source(), link.destination());
        if from.is_group() || from.0 == [0; 6] {
            return Err("bad_source");
        }
        Ok((vlan, stations.locate(Key::new(from.0, vlan)), stations.locate(Key::new(to.0, vlan))))
    }

    /// Sends a frame with the tag that `output` has for `vlan`.
    #[inline]
    fn send(&self, output: usize, vlan: u16, mut frame: Frame, cx: &mut Context) {
        let is_tagged = frame[ADDRESSES..Ethernet::LEN] == ether_type::VLAN.to_be_bytes();
        if is_tagged || self.ports[output].untagged != Some(vlan) {
            let wanted = (self.ports[output].untagged != Some(vlan)).then_some(vlan);
            if retag(&mut frame, is_tagged, wanted).is_none() {
                return cx.discard(frame, "too_long");
            }
        }
        cx.send(output, frame);
    }

    #[inline(never)]
    fn flood(&self, vlan: u16, frame: Frame, cx: &mut Context) {
        // LACP, pause frames, LLDP and 802.1X end at the first bridge. Spanning tree has to cross
        // one that takes no part in it, or it would not find a loop.
        if matches!(frame[..6], [1, 0x80, 0xc2, 0, 0, 1..=0x0f]) {
            return cx.discard(frame, "link_local");
        }
        let input = cx.input();
        let mut outputs =
            (0..self.ports.len()).filter(|&port| port != input && self.ports[port].has(vlan));
        let Some(last) = outputs.next_back() else { return cx.discard(frame, "no_other_port") };
        cx.count("flooded", 1);
        for output in outputs {
            match cx.duplicate(&frame) {
                Some(copy) => self.send(output, vlan, copy, cx),
                None => cx.count_lost_copy(),
            }
        }
        self.send(last, vlan, frame, cx);
    }
}

fn retag(frame: &mut Frame, is_tagged: bool, wanted: Option<u16>) -> Option<()> {
    match (is_tagged, wanted) {
        (true, None) => {
            frame.copy_within(..ADDRESSES, Vlan::LEN);
            frame.trim_front(Vlan::LEN);
        }
        (false, Some(_)) => {
            frame.prepend(Vlan::LEN).ok()?;
            frame.copy_within(Vlan::LEN..Vlan::LEN + ADDRESSES, 0);
            frame[ADDRESSES..ADDRESSES + Vlan::LEN].copy_from_slice(&[0x81, 0, 0, 0]);
        }
        _ => {}
    }
    if let Some(vlan) = wanted {
        let tag = Vlan::view_mut(&mut frame[Ethernet::LEN..])?;
        tag.set_control(tag.control() & 0xf000 | vlan);
    }
    Some(())
}

fn seconds(cx: &Context) -> u32 {
    (cx.now().as_nanos() / 1_000_000_000) as u32
}

fn port_name(cx: &Context, port: usize) -> String {
    cx.port(port).map_or(port.to_string(), |info| info.port.clone())
}

impl Stage for Switch {
    fn needs(&self) -> Needs {
        Needs::new()
            .offloads(Offloads::SuperFrames)
            .never_waits()
            .outputs(1..=usize::MAX)
            .shared_command("stations", "list the stations that are known")
            .shared_command("stations flush", "forget them all")
    }

    fn start(&mut self, cx: &mut Context) {
        let names: Vec<_> = (0..cx.outputs()).map(|port| port_name(cx, port)).collect();
        self.ports = vec![Membership::trunk(); names.len()];
        self.looked_up.reserve(8192);
        for PortVlans { port, membership } in &self.vlans {
            match find_port(names.iter().map(String::as_str), port) {
                Ok(port) => self.ports[port] = membership.clone(),
                Err(error) => cx.fail(error),
            }
        }
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let (input, now, stations) = (cx.input(), seconds(cx), &*self.stations);
        let Some(port) = self.ports.get(input) else {
            return cx.discard_all(batch, "no_such_output");
        };
        self.looked_up.clear();
        self.looked_up.extend(batch.iter().map(|frame| Self::classify(stations, frame, port)));
        for (frame, looked_up) in batch.drain().zip(&self.looked_up) {
            let (vlan, from, to) = match *looked_up {
                Ok(found) => found,
                Err(reason) => {
                    cx.discard(frame, reason);
                    continue;
                }
            };
            if !stations.learn(from, input, now) {
                cx.count("not_learned", 1);
            }
            match stations.find(to, now).filter(|&output| output < self.ports.len()) {
                Some(output) if output == input => cx.discard(frame, "same_port"),
                Some(output) => self.send(output, vlan, frame, cx),
                None => self.flood(vlan, frame, cx),
            }
        }
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        match words {
            ["stations"] => {
                let line = |(mac, vlan, port, age)| {
                    format!("{mac} vlan {vlan} dev {} age {age}\n", port_name(cx, port))
                };
                Ok(self.stations.list(seconds(cx)).take(crate::MAX_LISTED).map(line).collect())
            }
            ["stations", "flush"] => {
                self.stations.clear();
                Ok(String::new())
            }
            _ => Err(crate::no_such_command(words)),
        }
    }
}
