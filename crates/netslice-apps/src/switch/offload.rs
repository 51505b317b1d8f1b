//! Giving the flows between two known stations to the kernel. Only untagged ones can go there.

use super::fdb::{Hashed, Key};
use super::{Switch, seconds};
use crate::common::offload::{Offloader, Offloading, forwarding};
use crate::common::routing::Forwarder;
use netslice::flow_offload::{Action, Flow, Forward, Report};
use netslice::wire::Mac;
use netslice::{Batch, Context};

/// Takes back the flows from and to a station that has moved.
#[cold]
pub fn take_back_station(station: Mac, cx: &Context) {
    if let Some(flows) = cx.offloaded_flows().filter(|flows| flows.may_have_station(station)) {
        flows
            .take_back_if(|flow, _| [flow.source_mac(), flow.destination_mac()].contains(&station));
    }
}

impl Switch {
    /// The station with this address in the VLAN of the untagged frames of `input`.
    fn station(&self, mac: Mac, input: usize) -> Option<Hashed> {
        Some(self.fdb.locate(Key::of(mac, self.ports.get(input)?.untagged?)))
    }

    /// Whether the table leads to the output of `forward`, so that the flow is not being flooded.
    fn leads_to(&self, flow: &Flow, input: usize, forward: &Forward, cx: &Context) -> bool {
        let destination = self.station(flow.destination_mac(), input);
        destination.and_then(|it| self.fdb.find(it, seconds(cx))) == Some(forward.output())
    }

    /// A flow's note is its input.
    pub(super) fn follow_report(&mut self, report: &Report, cx: &mut Context) {
        let flow = &report.flow;
        let input = flow.note() as usize;
        // The sender of a flow that has been taken back may have moved.
        let Some(forward) = forwarding(report).filter(|_| cx.is_offloaded(flow)) else { return };
        if let Some(sender) = self.station(flow.source_mac(), input) {
            self.fdb.learn(sender, input, seconds(cx));
        }
        if !self.leads_to(flow, input, &forward, cx) {
            cx.take_back(flow);
        }
    }
}

impl Offloading for Switch {
    fn offloader(&mut self) -> &mut Offloader {
        &mut self.offloader
    }

    #[inline]
    fn pass(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.switch(batch, cx);
    }

    fn forwarder(&mut self) -> Option<&mut Forwarder> {
        None
    }

    fn offer(&mut self, flow: Flow, forward: Forward, cx: &mut Context) -> bool {
        let input = cx.input();
        let is_offloaded = self.leads_to(&flow, input, &forward, cx)
            && cx.offload(flow.with_note(input as u64), Action::Forward(forward));
        // Another slice may have seen the station move since, and found no flow to take back.
        if is_offloaded && !self.leads_to(&flow, input, &forward, cx) {
            cx.take_back(&flow);
        }
        is_offloaded
    }

    fn follows_tcp(&mut self) -> bool {
        false
    }
}
