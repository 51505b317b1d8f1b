//! What a run did.

use crate::port::PortInfo;
use crate::slice::Shared;
use crate::{Account, PortCounts};
use serde::{Deserialize, Serialize};
use std::sync::atomic::Ordering::Relaxed;

/// What a run has done, as `--json` prints it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The time since it was ready.
    pub seconds: f64,
    /// The CPU time that the whole process used in that time.
    pub cpu_seconds: f64,
    /// Where every packet went.
    #[serde(flatten)]
    pub account: Account,
    /// The ports, in the order that they were named.
    pub ports: Vec<PortSummary>,
}

/// The path that a port got, and what went through it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortSummary {
    /// The path.
    #[serde(flatten)]
    pub info: PortInfo,
    /// The traffic.
    #[serde(flatten)]
    pub counts: PortCounts,
    /// Frames that went on to the host, where a program of ours counts them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub passed: Option<u64>,
    /// Whether the link is up and has carrier.
    pub carrier: bool,
    /// For a file of known length: the share of it that has been received, from 0 to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<f64>,
    /// For a file that was cut short: where.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

impl Summary {
    /// The summary of one slice.
    pub(super) fn of_slice(
        shared: &Shared,
        times: (f64, f64),
        counts: (Account, Vec<PortCounts>),
    ) -> Self {
        let ports = shared.ports.iter().zip(counts.1);
        let ports = ports.map(|(port, counts)| PortSummary {
            info: port.info.clone(),
            counts,
            ..PortSummary::default()
        });
        Summary {
            seconds: times.0,
            cpu_seconds: times.1,
            account: counts.0,
            ports: ports.collect(),
        }
    }

    /// Adds up the slices, and what only the devices know.
    pub(super) fn total(shared: &Shared, slices: &[Summary]) -> Self {
        let mut total = slices.first().cloned().unwrap_or_default();
        for slice in slices.iter().skip(1) {
            total.account += &slice.account;
            total
                .ports
                .iter_mut()
                .zip(&slice.ports)
                .for_each(|(sum, port)| sum.counts += port.counts);
        }
        for (sum, port) in total.ports.iter_mut().zip(&*shared.ports) {
            let missed = shared.missed_by_device(port);
            sum.counts.missed += missed;
            total.account.missed += missed;
            (sum.passed, sum.carrier) = (port.passed(), port.state.running());
            if let Some(file) = &port.file {
                sum.progress =
                    file.progress.get().map(|share| f64::from(share.load(Relaxed)) / 1e6);
                sum.warning = file.warning.get().cloned();
            }
        }
        total
    }
}
