//! A learning Ethernet switch with VLANs.

mod fdb;
mod offload;
mod settings;
mod vlans;

pub use settings::Settings;
pub use vlans::PortVlans;

use crate::common::listing::Listing;
use crate::common::offload::{MIN_TIMEOUT, OffloadMode, Offloader, process};
use crate::common::port_name::find_port;
use crate::common::tool::Tool;
use fdb::{Fdb, Hashed, Key, Learning};
use netslice::flow_offload::Report;
use netslice::wire::ether_type;
use netslice::wire::header::{Ethernet, Vlan};
use netslice::{Batch, Context, Error, Frame, Needs, Offloads, Result, Stage, Status};
use std::sync::Arc;
use vlans::Membership;

/// How long health shows that the table was full.
const DEGRADED_SECONDS: u32 = 30;
const MAX_STATIONS: usize = 1 << 24;
/// The length of the two MAC addresses that a VLAN tag follows.
const ADDRESSES: usize = 12;

/// Switches between its ports. Clone it for each replica; the clones share what they learn.
#[derive(Clone)]
pub struct Switch {
    fdb: Arc<Fdb>,
    vlans: Vec<PortVlans>,
    /// Each port's VLANs, once the ports' names are known.
    ports: Vec<Membership>,
    /// For each frame of a batch: its decision, and the keys of its source and destination.
    located: Vec<(Decision, [Hashed; 2])>,
    /// When an address last could not be learned, in seconds.
    last_full: Option<u32>,
    offloader: Offloader,
}

/// A frame's VLAN, whether it has a tag, and its output. They are packed into one word, so that it
/// is cheap to see whether all frames of a batch are treated alike.
#[derive(Clone, Copy, PartialEq)]
struct Decision(u32);

impl Decision {
    /// No admitted frame is in VLAN 0.
    const DROP: Decision = Decision(0);
    const TAGGED: u32 = 1 << 15;
    /// The output of a frame whose destination is unknown.
    const FLOOD: usize = 0xffff;

    #[inline(always)]
    fn new(vlan: u16, is_tagged: bool) -> Self {
        Decision((u32::from(is_tagged) * Self::TAGGED) | u32::from(vlan))
    }

    #[inline(always)]
    fn set_output(&mut self, output: Option<usize>) {
        self.0 |= (output.unwrap_or(Self::FLOOD) as u32) << 16;
    }

    #[inline(always)]
    fn vlan(self) -> u16 {
        self.0 as u16 & 0xfff
    }

    #[inline(always)]
    fn is_tagged(self) -> bool {
        self.0 & Self::TAGGED != 0
    }

    #[inline(always)]
    fn output(self) -> usize {
        (self.0 >> 16) as usize
    }
}

impl Switch {
    /// Checks the settings, and makes the table.
    pub fn new(Settings { stations, ageing, vlans, offload }: Settings) -> Result<Self> {
        if !(1..=MAX_STATIONS).contains(&stations) {
            return Err(
                Error::new("stations", "out of range").fix(format!("use 1 to {MAX_STATIONS}"))
            );
        }
        let offload = if ageing < MIN_TIMEOUT { OffloadMode::Off } else { offload };
        let ageing = ageing.as_secs_f64().ceil().min(1e9) as u32;
        Ok(Switch {
            fdb: Arc::new(Fdb::new(stations, ageing)?),
            vlans,
            ports: Vec::new(),
            located: Vec::new(),
            last_full: None,
            offloader: Offloader::new(offload),
        })
    }

    /// A frame's VLAN, and the keys of its source and destination. The error is the drop reason.
    #[inline(always)]
    fn classify(frame: &[u8], port: &Membership) -> Result<(u16, Key, Key), &'static str> {
        let link = Ethernet::view(frame).ok_or("too_short")?;
        let vlan = match link.ether_type() {
            ether_type::VLAN => {
                match Vlan::view(&frame[Ethernet::LEN..]).ok_or("too_short")?.control() & 0xfff {
                    // A priority tag names no VLAN.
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
        let is_group = from & 1 != 0;
        let is_zero = from << 16 == 0;
        if is_group || is_zero {
            return Err("bad_source");
        }
        Ok((vlan, Key::new(from, vlan), Key::new(to, vlan)))
    }

    #[inline]
    fn switch(&mut self, batch: &mut Batch, cx: &mut Context) {
        let input = cx.input();
        let now = seconds(cx);
        let fdb = &*self.fdb;
        let Some(port) = self.ports.get(input) else {
            return cx.discard_all(batch, "no_such_output");
        };
        self.located.clear();
        self.located.extend(batch.iter().map(|frame| match Self::classify(frame, port) {
            Ok((vlan, from, to)) => {
                (Decision::new(vlan, is_tagged(frame)), [fdb.locate(from), fdb.locate(to)])
            }
            Err(_) => (Decision::DROP, Default::default()),
        }));
        // The AND and the OR of all decisions are equal if the whole batch is treated alike.
        let mut all = u32::MAX;
        let mut any = 0;
        for (decision, [from, to]) in &mut self.located {
            if *decision != Decision::DROP {
                match fdb.learn(*from, input, now) {
                    Learning::Done => {}
                    Learning::HasMoved => offload::take_back_station(from.mac(), cx),
                    Learning::NoRoom => {
                        cx.count("not_learned", 1);
                        self.last_full = Some(now);
                    }
                }
                decision.set_output(fdb.find(*to, now));
            }
            all &= decision.0;
            any |= decision.0;
        }
        let common = Decision(all);
        if all == any
            && !common.is_tagged()
            && common.output() != input
            && let Some(output) = self.ports.get(common.output())
            && output.untagged == Some(common.vlan())
        {
            return cx.send_all(common.output(), batch);
        }
        for (frame, &(decision, _)) in batch.drain().zip(&self.located) {
            if decision == Decision::DROP {
                let reason = Self::classify(&frame, port).err().unwrap_or_default();
                cx.discard(frame, reason);
            } else if decision.output() == input {
                cx.discard(frame, "same_port");
            } else if decision.output() < self.ports.len() {
                self.send(decision.output(), decision.vlan(), frame, cx);
            } else {
                self.flood(decision.vlan(), frame, cx);
            }
        }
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
        // LACP, pause frames, LLDP and 802.1X end at the first bridge. BPDUs (…:00) must cross a
        // bridge that takes no part in spanning tree, or the other bridges would not find a loop.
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

/// Pushes, pops or rewrites the tag, so that it is `wanted`. Fails if there is no room for one.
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
        self.offloader
            .mode()
            .add_to(Needs::new())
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
        self.offloader.start(cx);
        for PortVlans { port, membership } in &self.vlans {
            match find_port(names.iter().map(String::as_str), port) {
                Ok(port) => self.ports[port] = membership.clone(),
                Err(error) => cx.fail(error),
            }
        }
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        process(self, batch, cx);
    }

    fn offloaded(&mut self, report: &Report, cx: &mut Context) {
        self.follow_report(report, cx);
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        if self.last_full.is_some_and(|last| seconds(cx).saturating_sub(last) < DEGRADED_SECONDS) {
            status.degraded("the table of stations is full, so frames are flooded");
        }
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        match words {
            ["stations"] => {
                let listed = self.fdb.list(seconds(cx)).take(crate::common::MAX_LISTED);
                let stations = listed.map(|learned| FdbLine {
                    mac: learned.mac.to_string(),
                    vlan: learned.vlan,
                    dev: port_name(cx, learned.port),
                    age: learned.age,
                });
                let listing = Listing::new("stations", stations);
                cx.answer(&listing)
            }
            ["stations", "flush"] => {
                self.fdb.clear();
                if let Some(flows) = cx.offloaded_flows() {
                    flows.take_back_if(|_, _| true);
                }
                Ok(String::new())
            }
            _ => Err(crate::common::no_such_command(words)),
        }
    }
}

impl Tool for Switch {
    const NAME: &str = "switch";
    const ABOUT: &str = "Switch Ethernet between ports, with learning and VLANs";
    type Ports = settings::SwitchPorts;
    type Settings = Settings;

    fn from_settings(settings: Settings) -> Result<Self> {
        Switch::new(settings)
    }
}

/// A line of `ctl stations`.
#[derive(serde::Serialize)]
struct FdbLine {
    mac: String,
    vlan: u16,
    dev: String,
    /// In seconds.
    age: u32,
}

impl std::fmt::Display for FdbLine {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} vlan {} dev {} age {}", self.mac, self.vlan, self.dev, self.age)
    }
}
