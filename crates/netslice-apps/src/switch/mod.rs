//! A learning Ethernet switch with VLANs.

mod stations;
mod vlans;

pub use vlans::PortVlans;

use crate::common::listing::Listing;
use crate::common::routing::find_port;
use netslice::wire::ether_type;
use netslice::wire::header::{Ethernet, Vlan};
use netslice::{Batch, Context, Error, Frame, Needs, Offloads, Result, Stage, Status};
use stations::{Hashed, Key, Stations};
use std::sync::Arc;
use std::time::Duration;
use vlans::Membership;

/// How long health shows that the table was full.
const DEGRADED_SECONDS: u32 = 30;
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
    /// For each frame of a batch: its sender and its receiver, and then where it goes.
    located: Vec<(Verdict, [Hashed; 2])>,
    /// When a station last found no place, in seconds.
    last_full: Option<u32>,
}

/// A frame's VLAN, whether it has a tag, and its output, in one word to be quick to compare.
#[derive(Clone, Copy, PartialEq)]
struct Verdict(u32);

impl Verdict {
    const REFUSED: Verdict = Verdict(0);

    #[inline(always)]
    fn new(vlan: u16, is_tagged: bool) -> Self {
        Verdict(u32::from(is_tagged) << 15 | u32::from(vlan))
    }

    #[inline(always)]
    fn set_output(&mut self, output: Option<usize>) {
        self.0 |= (output.unwrap_or(0xffff) as u32) << 16;
    }

    #[inline(always)]
    fn parts(self) -> (u16, bool, usize) {
        (self.0 as u16 & 0xfff, self.0 & 1 << 15 != 0, (self.0 >> 16) as usize)
    }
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
            stations: Arc::new(Stations::new(stations, ageing)?),
            vlans,
            ports: Vec::new(),
            located: Vec::new(),
            last_full: None,
        })
    }

    /// A frame's VLAN, sender and receiver. The error is the reason to drop it.
    #[inline(always)]
    fn classify(frame: &[u8], port: &Membership) -> Result<(u16, Key, Key), &'static str> {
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
        let mac = |at: usize| frame[at..].first_chunk().map_or(0, |mac| u64::from_le_bytes(*mac));
        let vlan = vlan.ok_or("other_vlan")?;
        let from = mac(6);
        let to = mac(0);
        if from & 1 != 0 || from << 16 == 0 {
            return Err("bad_source");
        }
        Ok((vlan, Key::new(from, vlan), Key::new(to, vlan)))
    }

    /// Sends a frame with the tag that `output` has for `vlan`.
    #[inline(always)]
    fn send(&self, output: usize, vlan: u16, mut frame: Frame, cx: &mut Context) {
        let is_tagged = is_tagged(&frame);
        let wanted = (self.ports[output].untagged != Some(vlan)).then_some(vlan);
        if (is_tagged || wanted.is_some()) && retag(&mut frame, is_tagged, wanted).is_none() {
            return cx.discard(frame, "too_long");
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

#[inline(always)]
fn is_tagged(frame: &[u8]) -> bool {
    Ethernet::view(frame).is_some_and(|link| link.ether_type() == ether_type::VLAN)
}

#[inline(never)]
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
        self.located.reserve(8192);
        for PortVlans { port, membership } in &self.vlans {
            match find_port(names.iter().map(String::as_str), port) {
                Ok(port) => self.ports[port] = membership.clone(),
                Err(error) => cx.fail(error),
            }
        }
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let input = cx.input();
        let now = seconds(cx);
        let stations = &*self.stations;
        let Some(port) = self.ports.get(input) else {
            return cx.discard_all(batch, "no_such_output");
        };
        self.located.clear();
        self.located.extend(batch.iter().map(|frame| match Self::classify(frame, port) {
            Ok((vlan, from, to)) => {
                (Verdict::new(vlan, is_tagged(frame)), [stations.locate(from), stations.locate(to)])
            }
            Err(_) => (Verdict::REFUSED, Default::default()),
        }));
        let mut all = u32::MAX;
        let mut any = 0;
        for (verdict, [from, to]) in &mut self.located {
            if *verdict != Verdict::REFUSED {
                if !stations.learn(*from, input, now) {
                    cx.count("not_learned", 1);
                    self.last_full = Some(now);
                }
                verdict.set_output(stations.find(*to, now));
            }
            all &= verdict.0;
            any |= verdict.0;
        }
        if let (vlan, false, output) = Verdict(all).parts()
            && all == any
            && output != input
            && self.ports.get(output).is_some_and(|port| port.untagged == Some(vlan))
        {
            return cx.send_all(output, batch);
        }
        for (frame, (verdict, _)) in batch.drain().zip(&self.located) {
            match verdict.parts() {
                (0, ..) => {
                    let reason = Self::classify(&frame, port).err().unwrap_or_default();
                    cx.discard(frame, reason);
                }
                (_, _, output) if output == input => cx.discard(frame, "same_port"),
                (vlan, _, output) if output < self.ports.len() => {
                    self.send(output, vlan, frame, cx)
                }
                (vlan, ..) => self.flood(vlan, frame, cx),
            }
        }
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        if self.last_full.is_some_and(|last| seconds(cx).saturating_sub(last) < DEGRADED_SECONDS) {
            status.degraded("the table of stations is full, so frames are flooded");
        }
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        match words {
            ["stations"] => {
                let listed = self.stations.list(seconds(cx)).take(crate::common::MAX_LISTED);
                let stations = listed.map(|(mac, vlan, port, age)| Station {
                    mac: mac.to_string(),
                    vlan,
                    dev: port_name(cx, port),
                    age,
                });
                let listing = Listing::new("stations", stations);
                cx.answer(&listing)
            }
            ["stations", "flush"] => {
                self.stations.clear();
                Ok(String::new())
            }
            _ => Err(crate::common::no_such_command(words)),
        }
    }
}

/// A line of `ctl stations`.
#[derive(serde::Serialize)]
struct Station {
    mac: String,
    vlan: u16,
    dev: String,
    /// In seconds.
    age: u32,
}

impl std::fmt::Display for Station {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} vlan {} dev {} age {}", self.mac, self.vlan, self.dev, self.age)
    }
}
