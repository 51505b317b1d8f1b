//! The health of a run: what its stages report, and the state of its links.

use super::control::Request;
use super::worker::Worker;
use super::{ANSWER_WAIT, Engine};
use crate::Status;
use std::collections::BTreeSet;

impl Worker {
    /// Asks the active instances on this thread.
    pub(super) fn status(&mut self) -> Status {
        self.slice.refresh_carrier();
        let mut all = Status::default();
        for index in 0..self.floor.instances.len() {
            let instance = &mut self.floor.instances[index];
            if instance.desk.replica >= instance.desk.replicas {
                continue;
            }
            let mut status = Status::default();
            instance.call(&mut self.slice.cx, |stage, cx| stage.status(&mut status, cx));
            let port_of = |&output: &usize| Some(instance.desk.outputs.get(output)?.port);
            status.redundant = status.redundant.iter().filter_map(port_of).collect();
            for gauge in &mut status.gauges {
                gauge.labels.insert(0, ("stage".into(), instance.name.clone()));
            }
            all.merge(status);
            self.floor.collect(index, &mut self.slice.cx);
        }
        all
    }
}

impl Engine {
    pub fn status(&self) -> Status {
        let mut status = Status::default();
        match self.ask(&self.state(), ANSWER_WAIT, |_, reply| Request::Status(reply)) {
            Ok(threads) => threads.into_iter().for_each(|thread| status.merge(thread)),
            Err(error) => status.failed(error),
        }
        let mut seen = BTreeSet::new();
        status.gauges.retain(|gauge| seen.insert((gauge.name.clone(), gauge.labels.clone())));
        self.judge_links(&mut status);
        status
    }

    /// A lost link is a failure if it leaves nothing to forward between, unless a stage has said
    /// that the remaining one stands in for it.
    fn judge_links(&self, status: &mut Status) {
        let named = &self.shared.ports[..self.shared.named];
        let links = named.iter().filter(|port| port.file.is_none());
        let working = links.filter(|port| port.state.running()).count();
        for (index, port) in named.iter().enumerate() {
            if port.state.running() {
                continue;
            }
            let reason = format!("{}: it has no carrier", port.info.port);
            let needed = if status.redundant.contains(&index) { 1 } else { 2 };
            if working >= needed {
                status.degraded(reason);
            } else {
                status.failed(reason);
            }
        }
    }
}
