//! The calls with which a stage gives flows to the kernel, and takes them back.

use crate::flow_offload::{Action, Flow, OffloadedFlows};
use crate::{Context, Frame};

impl Context {
    /// Whether flows that arrive on `port`, as [`Frame::port`] counts them, can be offloaded.
    ///
    /// That takes [`Needs::flow_offload`](crate::Needs::flow_offload), a device, and BPF. No other stage
    /// may get the port's frames before this one, unless it [may be bypassed](crate::Needs::may_be_bypassed).
    #[inline]
    pub fn can_offload(&self, port: usize) -> bool {
        self.io.offload_ports.contains(&port)
    }

    /// Has the kernel carry out `action` for the rest of `flow`, in the place of any earlier action.
    ///
    /// Returns whether it will. [`Stage::offloaded`](crate::Stage::offloaded) then hears of the flow
    /// until its end. Otherwise the flow has this action already, or its packets come to the stage and it may be
    /// tried again: the table is full, a trace is watching, something is changing, or the ports cannot do it.
    ///
    /// A flow stays in order as it moves, provided that the stage holds none of its frames.
    pub fn offload(&mut self, flow: Flow, action: Action) -> bool {
        let Some(OffloadedFlows(table)) =
            self.flows.as_ref().filter(|_| self.can_offload(flow.port()))
        else {
            return false;
        };
        let out_port = match action {
            Action::Forward(forward) => {
                let output = self.io.outputs.get(forward.output());
                output.filter(|output| output.is_direct).map(|output| output.port)
            }
            Action::Drop(_) | Action::Host => None,
        };
        let slot = table.add(flow, action, out_port, self.flows_version);
        slot.inspect(|&slot| self.io.flows.add(slot, self.now)).is_some()
    }

    /// Whether the kernel has an action for `flow`. Some of its packets may still come to the stage.
    pub fn is_offloaded(&self, flow: &Flow) -> bool {
        self.flows.as_ref().is_some_and(|flows| flows.0.has(flow))
    }

    /// Has the packets of `flow` come to the stage again, and returns whether it was offloaded.
    pub fn take_back(&mut self, flow: &Flow) -> bool {
        self.flows.as_ref().is_some_and(|flows| flows.take_back(flow.port(), flow.key()))
    }

    /// All offloaded flows of the run, if there can be any. A control thread may keep a clone.
    pub fn offloaded_flows(&self) -> Option<&OffloadedFlows> {
        self.flows.as_ref()
    }

    /// The last frame that this call of the stage has sent by `output`.
    #[doc(hidden)]
    pub fn last_sent(&self, output: usize) -> Option<&Frame> {
        self.io.outputs.get(output)?.frames.last()
    }
}
