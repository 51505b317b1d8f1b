//! Giving the flows of established sessions to the kernel, and keeping those sessions alive.

use super::packet::{End, FiveTuple};
use super::translate::Outcome;
use super::{Nat, OUTSIDE};
use crate::common::conntrack::{Headers, Kind};
use crate::common::offload::{Offloader, Offloading, forwarding};
use crate::common::routing::{Forwarder, Note};
use netslice::flow_offload::{Flow, Forward, Report};
use netslice::wire::header::{Ipv4, Tcp, Udp};
use netslice::wire::{FlowKey, protocol};
use netslice::{Batch, Context};
use std::net::SocketAddr;

/// An IPv4 header and a TCP header.
const SAMPLE_LEN: usize = Ipv4::LEN + Tcp::LEN;

/// A packet of `key` as the kernel forwards them, without its Ethernet header and its checksums.
fn sample_packet(key: &FlowKey) -> Option<[u8; SAMPLE_LEN]> {
    let (SocketAddr::V4(source), SocketAddr::V4(destination)) = (key.source(), key.destination())
    else {
        return None;
    };
    let mut packet = [0; SAMPLE_LEN];
    let (ip, transport) = packet.split_at_mut(Ipv4::LEN);
    let ip = Ipv4::view_mut(ip)?;
    ip.set_version_and_len(0x45).set_total_len(SAMPLE_LEN as u16).set_fragment(Ipv4::DONT_FRAGMENT);
    ip.set_protocol(key.protocol()).set_source(*source.ip()).set_destination(*destination.ip());
    // TCP has its ports where UDP does.
    let udp = Udp::view_mut(transport)?;
    udp.set_source_port(source.port()).set_destination_port(destination.port());
    udp.set_total_len(Tcp::LEN as u16);
    transport[12..14].copy_from_slice(&[5 << 4, Tcp::ACK]);
    Some(packet)
}

impl Nat {
    /// The slots of the sessions by which `flow` becomes `sent`. A hairpinned flow has two.
    fn slots_of(&self, flow: &FlowKey, sent: &FlowKey) -> impl Iterator<Item = usize> + use<> {
        let slot = |key: &FlowKey, end| {
            self.translator.slot_at(&FiveTuple::read(&sample_packet(key)?)?, end)
        };
        [slot(sent, End::Source), slot(flow, End::Destination)].into_iter().flatten()
    }

    /// Does to the sessions what a packet of `flow` would. Fails unless it would still become `sent`.
    fn renew(
        &mut self,
        flow: &FlowKey,
        sent: &FlowKey,
        sides: [usize; 2],
        cx: &Context,
    ) -> Outcome {
        let Some(mut packet) = sample_packet(flow) else { return self.renew_ipv6(flow, sides, cx) };
        let mut tuple = FiveTuple::read(&packet).ok_or("not_translatable")?;
        if sent.source() != flow.source() {
            self.translator.outbound(&mut tuple, None, &mut packet, None)?;
        }
        if sent.destination() != flow.destination() {
            let slot = self.translator.slot_at(&tuple, End::Destination);
            self.translator.inbound(&mut tuple, slot, sides[0] == OUTSIDE, &mut packet, None)?;
        }
        let ends = [End::Source, End::Destination].map(|end| SocketAddr::V4(tuple.get(end)));
        if ends == [sent.source(), sent.destination()] { Ok(()) } else { Err("no_session") }
    }

    fn renew_ipv6(&mut self, flow: &FlowKey, sides: [usize; 2], cx: &Context) -> Outcome {
        let kind =
            if flow.protocol() == protocol::TCP { Kind::Tcp(Tcp::ACK) } else { Kind::Datagram };
        let headers = Headers { flow: *flow, kind };
        match sides {
            [OUTSIDE, _] => self.filter.inbound(&headers, cx.now()),
            [_, OUTSIDE] => self.filter.outbound(&headers, cx.now()),
            _ => Ok(()),
        }
    }

    pub(super) fn follow_report(&mut self, report: &Report, cx: &mut Context) {
        let (Some(forwarder), Some(forward)) = (&mut self.forwarder, forwarding(report)) else {
            return;
        };
        forwarder.follow_report(report, cx);
        Self::refresh(&mut self.translator, self.shares_address, forwarder, cx);
        let flow = &report.flow;
        let sent = forward.apply(flow).key();
        // A flow that has been taken back may have been reset, which one more ACK would undo.
        if report.end.is_some() || !cx.is_offloaded(flow) {
            return;
        }
        self.mark_sessions(&flow.key(), &sent);
        if self.renew(&flow.key(), &sent, [Note::of(flow).input, forward.output()], cx).is_err() {
            cx.take_back(flow);
        }
    }

    fn mark_sessions(&self, flow: &FlowKey, sent: &FlowKey) {
        for slot in self.slots_of(flow, sent) {
            self.translator.sessions.mark_offloaded(slot, self.translator.now);
        }
    }
}

impl Offloading for Nat {
    fn offloader(&mut self) -> &mut Offloader {
        &mut self.offloader
    }

    #[inline]
    fn pass(&mut self, batch: &mut Batch, cx: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder {
            forwarder.admit(batch, cx);
        }
        self.pass_admitted(batch, false, cx);
    }

    fn forwarder(&mut self) -> Option<&mut Forwarder> {
        self.forwarder.as_mut()
    }

    fn offer(&mut self, flow: Flow, mut forward: Forward, cx: &mut Context) -> bool {
        let (key, sent) = (flow.key(), forward.apply(&flow).key());
        if sent.source() != key.source() {
            forward = forward.only_dont_fragment();
        }
        self.mark_sessions(&key, &sent);
        if !self.forwarder.as_mut().is_some_and(|it| it.offload(flow, forward, cx)) {
            return false;
        }
        // Another slice may have ended the session since the example, and found no flow to take back.
        let still_holds = self.renew(&key, &sent, [cx.input(), forward.output()], cx).is_ok();
        if !still_holds {
            cx.take_back(&flow);
        }
        still_holds
    }

    fn follows_tcp(&mut self) -> bool {
        true
    }
}
