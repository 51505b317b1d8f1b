//! What the kernel's programs do with a packet, in software, for the harness.

use super::flow::map_key;
use super::layout::{Rule, entry, flag, ring, tally, window};
use super::table::Table;
use super::windows::{Window, is_after};
use super::{Action, Flow};
use netslice_wire::header::{Ethernet, Ipv4, Ipv6, Tcp};
use netslice_wire::{FlowKey, Offload, Packet, checksum};
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::transmute;

const ECE: u8 = 0x40;
/// Two NOPs and the start of a timestamp, as nearly all stacks send them (RFC 7323 appendix A).
const ONLY_TIMESTAMP: [u8; 4] = [1, 1, 8, 10];

/// What has become of a frame.
pub enum Modelled {
    ToStage,
    /// It was dropped, or left to the host.
    Ended,
    /// It has been changed, and leaves by this port.
    Sent(usize),
}

impl Table {
    /// Handles a frame that arrives on `port` for the ring `ring_index`.
    pub fn model(
        &self,
        port: usize,
        ring_index: u32,
        frame: &mut Vec<u8>,
        offload: Offload,
    ) -> Modelled {
        let ring = &self.rings.elements()[ring_index as usize];
        let offer = || ring[ring::OFFERED].fetch_add(1, Relaxed) + 1;
        let packet = Packet::parse_offloaded(&frame[..], offload).ok();
        let mut state = self.state();
        let find = |packet: &Packet<&[u8]>| {
            let (from, to) = packet.ports().filter(|_| packet.network_offset() == Ethernet::LEN)?;
            let ends = [(packet.source(), from), (packet.destination(), to)].map(Into::into);
            state
                .slots
                .get(&map_key(port, FlowKey::new(packet.protocol(), ends[0], ends[1])))
                .copied()
        };
        let (Some(slot), Some(packet)) = (packet.as_ref().and_then(find), packet) else {
            offer();
            return Modelled::ToStage;
        };
        let words = self.entry(slot);
        let record = &state.records[slot as usize];
        let rule: [u64; entry::WORDS - entry::RULE] =
            std::array::from_fn(|word| words[entry::RULE + word].load(Relaxed));
        let rule: Rule = transmute!(rule);
        let is_handled = Flow::read(port, frame, &packet).is_some_and(|flow| record.is_for(&flow))
            && is_ordinary(&packet, frame)
            && match record.action {
                Action::Drop(_) => true,
                Action::Host => self.is_through(slot),
                Action::Forward(_) => {
                    self.is_through(slot) && self.may_forward(&rule, &packet, frame, offload)
                }
            };
        if !is_handled {
            let position = offer();
            ring[ring::AWAITED].store(position, Relaxed);
            words[entry::AWAITED_POSITION].store(position, Relaxed);
            // The later fragments have no ports, so the flow also waits for what follows them.
            let awaited = if packet.is_fragment() { entry::NEXT_PACKET } else { ring_index.into() };
            words[entry::AWAITED_RING].store(awaited, Relaxed);
            return Modelled::ToStage;
        }

        let received = frame.len();
        let unpadded = packet.payload_offset() + packet.payload().len();
        words[entry::PACKETS].fetch_add(1, Relaxed);
        words[entry::BYTES].fetch_add(unpadded as u64, Relaxed);
        let mut outcome = Modelled::Ended;
        if let Action::Forward(forward) = record.action {
            let is_routed = rule.flags & flag::ROUTED != 0;
            frame.truncate(if is_routed { unpadded } else { received });
            rewrite(frame, offload, &forward.apply(&record.flow), is_routed);
            outcome = Modelled::Sent(rule.device as usize);
        }
        let counts = &mut state.tallies.modelled[usize::from(rule.tally)];
        counts[tally::PACKETS] += 1;
        counts[tally::RECEIVED_BYTES] += received as u64;
        counts[tally::SENT_BYTES] += frame.len() as u64;
        outcome
    }

    /// Whether none of the flow's packets is with the stage.
    fn is_through(&self, slot: u32) -> bool {
        let words = self.entry(slot);
        let awaited = self.rings.elements().get(words[entry::AWAITED_RING].load(Relaxed) as usize);
        let position = words[entry::AWAITED_POSITION].load(Relaxed);
        awaited.is_some_and(|ring| ring[ring::DONE].load(Relaxed) >= position)
    }

    fn may_forward(
        &self,
        rule: &Rule,
        packet: &Packet<&[u8]>,
        frame: &[u8],
        offload: Offload,
    ) -> bool {
        let has = |flag| rule.flags & flag != 0;
        let may_fragment = packet.ipv4().is_some_and(|ip| ip.fragment() & Ipv4::DONT_FRAGMENT == 0);
        let is_refused = (has(flag::ROUTED) && packet.ttl() <= 1)
            || (has(flag::NEEDS_DF) && may_fragment)
            || (packet.udp().is_some() && offload.segment_size().is_some())
            || offload.longest_packet(frame) > rule.mtu.into()
            || (has(flag::VERIFIES_CHECKSUM) && offload.is_none() && !packet.checksums_are_valid());
        !is_refused && (!has(flag::CHECKS_WINDOW) || self.follows_window(rule, packet, frame))
    }

    /// Whether a segment may pass. One that is within both windows moves them on.
    fn follows_window(&self, rule: &Rule, packet: &Packet<&[u8]>, frame: &[u8]) -> bool {
        let Some(tcp) = packet.tcp() else { return true };
        let options = &frame[packet.transport_offset() + Tcp::LEN..packet.payload_offset()];
        let windows = self.windows.elements();
        let [sender, receiver] =
            [0, 1].map(|side| Window::read(&windows[rule.window as usize ^ side]));
        let end = tcp.sequence().wrapping_add(packet.payload().len() as u32);
        let acknowledged = tcp.acknowledgment();
        let largest_lag = sender.largest.max(window::MIN_ACK_LAG);
        let has_no_sack =
            options.is_empty() || options.len() == 12 && options[..4] == ONLY_TIMESTAMP;
        if !has_no_sack || windows[rule.window as usize][window::IS_CLOSED].load(Relaxed) != 0 {
            return false;
        }
        let is_over = is_after(end, receiver.limit);
        let is_far_over = is_after(tcp.sequence(), receiver.limit.wrapping_add(receiver.largest));
        let is_outside = (is_over && is_far_over)
            || is_after(sender.end.wrapping_sub(receiver.largest), end)
            || is_after(acknowledged, receiver.end)
            || is_after(receiver.end.wrapping_sub(largest_lag), acknowledged);
        if is_outside || is_over {
            return is_outside && rule.flags & flag::IS_LIBERAL != 0;
        }
        let largest = u32::from(tcp.window()) << rule.window_scale;
        let limit = acknowledged.wrapping_add(largest.max(1));
        Window { end, limit, acknowledged, largest }.raise(&windows[rule.window as usize]);
        for (side, last) in [(0, window::IS_LAST | u64::from(end)), (1, 0)] {
            windows[rule.window as usize ^ side][window::LAST].store(last, Relaxed);
        }
        true
    }
}

/// Whether a packet has sound headers, and neither opens nor closes a connection.
fn is_ordinary(packet: &Packet<&[u8]>, frame: &[u8]) -> bool {
    let header = &frame[Ethernet::LEN..packet.transport_offset()];
    (header.len() == Ipv6::LEN || checksum::sum(header) == 0xffff)
        && packet.tcp().is_none_or(|tcp| tcp.flags() & !(Tcp::PSH | ECE | Tcp::CWR) == Tcp::ACK)
}

fn rewrite(frame: &mut [u8], offload: Offload, new: &Flow, lowers_ttl: bool) {
    frame[..12].copy_from_slice(&new.macs);
    let Ok(mut packet) = Packet::parse_offloaded(frame, offload) else { return };
    if packet.flow() != new.key {
        let _ = packet.set_source(new.key.source().ip());
        let _ = packet.set_destination(new.key.destination().ip());
        packet.set_source_port(new.key.source().port());
        packet.set_destination_port(new.key.destination().port());
    }
    if lowers_ttl {
        packet.set_ttl(packet.ttl() - 1);
    }
}
