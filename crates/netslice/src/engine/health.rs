//! The health of a run: what its stages report, and the state of its links.

use super::Engine;
use super::coordinator::Request;
use super::handle::ANSWER_TIMEOUT;
use super::worker::Worker;
use crate::{Result, Status};
use std::collections::BTreeSet;
use std::sync::PoisonError;

impl Worker {
    /// What the active replicas on this thread report.
    pub(super) fn status(&mut self) -> Status {
        self.io.refresh_carrier();
        let mut all = Status::default();
        for index in 0..self.dispatcher.replicas.len() {
            if !self.dispatcher.replicas[index].io.is_active() {
                continue;
            }
            let mut status = Status::default();
            self.call_stage(index, |stage, cx| stage.status(&mut status, cx));
            let replica = &self.dispatcher.replicas[index];
            let port_of = |&output: &usize| Some(replica.io.outputs.get(output)?.port);
            status.redundant = status.redundant.iter().filter_map(port_of).collect();
            for gauge in &mut status.gauges {
                gauge.labels.insert(0, ("stage".into(), replica.name.clone()));
            }
            all.merge(status);
        }
        all
    }
}

impl Engine {
    pub fn status(&self) -> Status {
        let answers =
            self.ask(&mut self.state(), ANSWER_TIMEOUT, |_, reply| Request::Status(reply));
        self.combine_status(answers)
    }

    /// The status of the run, from those of its threads.
    pub(super) fn combine_status(&self, threads: Result<Vec<Status>>) -> Status {
        let mut status = Status::default();
        match threads {
            Ok(threads) => threads.into_iter().for_each(|thread| status.merge(thread)),
            Err(error) => status.failed(error),
        }
        // Replicas that share their state all report the same gauges.
        let mut seen = BTreeSet::new();
        status.gauges.retain(|gauge| seen.insert((gauge.name.clone(), gauge.labels.clone())));
        self.check_links(&mut status);
        for error in self.port_set.ports.iter().filter_map(|port| port.hidden_by_xdp()) {
            status.degraded(error);
        }
        if let Some(error) = &*self.reload_error.lock().unwrap_or_else(PoisonError::into_inner) {
            // The rest of the message quotes the file.
            let cause = error.to_string().lines().next().unwrap_or_default().to_owned();
            status.degraded(format!("the settings are not those of the graph's file: {cause}"));
        }
        status
    }

    /// A lost link is a failure if it leaves nothing to forward between, unless a stage has said
    /// that the remaining one stands in for it.
    fn check_links(&self, status: &mut Status) {
        let named = &self.port_set.ports[..self.port_set.named];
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
