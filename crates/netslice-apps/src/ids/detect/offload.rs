//! Giving the flows that are no longer inspected to the kernel: blocked ones, and with `--bypass` passed ones.

use super::flow::Flow;
use super::inspector::{FLOW_BLOCKED, Flows};
use crate::common::app_layer::App;
use crate::ids::mark;
use crate::ids::rules::Action;
use netslice::flow_offload::{self, Forward, Report};
use netslice::wire::header::Tcp;
use netslice::wire::{FlowKey, Packet};
use netslice::{Bucket, Context, Frame, Time};

/// After a refusal, this many packets pass before the next try.
const RETRY_PACKETS: u8 = 64;
/// The content type and the major version of a TLS record with application data (RFC 8446 §5.1).
const TLS_APPLICATION_DATA: [u8; 2] = [23, 3];

/// What the kernel has of one flow. Half 0 is the direction of its table key.
#[derive(Clone, Copy, Default)]
pub struct Offloaded {
    /// The port on which each half is offloaded.
    ports: [Option<u16>; 2],
    packets_until_retry: u8,
}

impl Offloaded {
    /// A SYN may begin another connection with the same ports, which has to be inspected.
    #[inline]
    pub fn take_back_for_syn(&mut self, packet: &Packet<&[u8]>, table_key: FlowKey, cx: &Context) {
        if self.ports == [None; 2] || packet.tcp().is_none_or(|tcp| tcp.flags() & Tcp::SYN == 0) {
            return;
        }
        let halves = [table_key, table_key.reversed()];
        for (port, key) in std::mem::take(&mut self.ports).into_iter().zip(halves) {
            if let Some((port, flows)) = port.zip(cx.offloaded_flows()) {
                flows.take_back(port.into(), key);
            }
        }
    }
}

/// Whether the client has finished a TLS handshake with this packet, which has passed inspection.
pub fn begins_encryption(flow: &Flow, frame: &Frame, packet: &Packet<&[u8]>) -> bool {
    const RELEVANT: u32 = mark::IN_STREAM | mark::ESTABLISHED | mark::TO_CLIENT | mark::OVERLAP_LEN;
    flow.state.phase.app == Some(App::Tls)
        && frame.mark() & RELEVANT == mark::IN_STREAM | mark::ESTABLISHED
        && packet.payload().starts_with(&TLS_APPLICATION_DATA)
}

/// Offloads the direction of `frame`, whose flow has an action for all its packets.
#[inline(never)]
pub fn offer(flow: &mut Flow, frame: &Frame, bucket: Bucket, bypasses: bool, cx: &mut Context) {
    let action = match flow.state.action {
        // The packets of a flow that could not be inspected are noted one by one, for `ctl health`.
        Some(Action::Drop) if !flow.state.is_uninspected => {
            flow_offload::Action::Drop(FLOW_BLOCKED)
        }
        Some(Action::Pass) if bypasses => {
            flow_offload::Action::Forward(Forward::by(mark::output_of(frame.mark())))
        }
        _ => return,
    };
    let is_real = frame.mark() & mark::PSEUDO == 0 && cx.can_offload(frame.port());
    if !is_real {
        return;
    }
    let Some(direction) = flow_offload::Flow::of(frame) else { return };
    let half = usize::from(direction.key() > direction.key().reversed());
    let offloaded = &mut flow.offloaded;
    if offloaded.ports[half].is_some() {
        return;
    }
    if offloaded.packets_until_retry > 0 {
        offloaded.packets_until_retry -= 1;
    } else if cx.offload(direction.with_note(bucket.index() as u64), action) {
        offloaded.ports[half] = Some(frame.port() as u16);
    } else {
        offloaded.packets_until_retry = RETRY_PACKETS;
    }
}

/// Keeps the flow of a report from timing out, and takes it back if its state has gone.
pub fn follow_report(flows: &mut Flows, report: &Report, now: Time, cx: &mut Context) {
    let key = report.flow.key();
    let table_key = key.min(key.reversed());
    let bucket = Bucket::of(report.flow.note() as u32);
    let Some(flow) = flows.get(bucket, &table_key, now).filter(|flow| flow.state.action.is_some())
    else {
        cx.take_back(&report.flow);
        return;
    };
    flow.last = flow.last.max(now);
    if !cx.is_offloaded(&report.flow) {
        flow.offloaded.ports[usize::from(key != table_key)] = None;
    }
}
