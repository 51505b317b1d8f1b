//! Finds the bottleneck stage, and suggests how to replicate it.

use netslice::{ReplicaSummary, StageSummary, Summary};

/// A thread whose stages take this share of its time has little left for more.
const SATURATED: f64 = 0.75;

/// The share of the time between two samples that a replica ran for.
pub fn busy(before: &Summary, now: &Summary, stage: usize, replica: usize) -> f64 {
    let seconds = |all: &Summary| Some(all.stages.get(stage)?.replicas.get(replica)?.busy_seconds);
    let share = (seconds(now).unwrap_or(0.0) - seconds(before).unwrap_or(0.0))
        / (now.seconds - before.seconds);
    if share.is_finite() { share.clamp(0.0, 1.0) } else { 0.0 }
}

/// One replica, with the share of the time for which it ran.
struct Load<'a> {
    stage: &'a StageSummary,
    replica: &'a ReplicaSummary,
    busy: f64,
}

/// Names the costliest stage on the busiest thread, if that is saturated or has a queue building up.
pub fn bottleneck(process: u32, before: &Summary, now: &Summary) -> Option<String> {
    let mut loads = Vec::new();
    for (index, stage) in now.stages.iter().enumerate() {
        for (number, replica) in stage.replicas.iter().enumerate() {
            loads.push(Load { stage, replica, busy: busy(before, now, index, number) });
        }
    }
    let on_thread = |name: &str| -> f64 {
        loads.iter().filter(|load| load.replica.thread == name).map(|load| load.busy).sum()
    };
    let Load { stage, replica, busy } = loads.iter().max_by(|one, other| {
        let by_thread = on_thread(&one.replica.thread).total_cmp(&on_thread(&other.replica.thread));
        by_thread.then(one.busy.total_cmp(&other.busy))
    })?;
    if on_thread(&replica.thread) < SATURATED && 2 * replica.queued <= replica.queue_size {
        return None;
    }
    let finding =
        format!("bottleneck: {} takes {:.0}% of {}", stage.name, 100.0 * busy, replica.thread);
    let active = stage.replicas.iter().filter(|replica| replica.active).count();
    let spread = stage.spread.map_or(String::new(), |spread| format!(" --spread {spread}"));
    Some(match &stage.fixed {
        Some(why) => format!("{finding}, but {why}"),
        None if stage.auto.is_some() => format!("{finding}, and is mapped automatically"),
        None => format!(
            "{finding}; to replicate it:\n  netslice ctl -i {process} map {} --replicas {}{spread}",
            stage.name,
            active + 1
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_a_second(stages: &[(&str, &str, f64)]) -> Option<String> {
        let mut now = Summary::default();
        now.seconds = 1.0;
        for &(name, thread, busy) in stages {
            let mut stage = StageSummary::default();
            let mut replica = ReplicaSummary::default();
            replica.thread = thread.into();
            replica.busy_seconds = busy;
            replica.active = true;
            stage.name = name.into();
            stage.replicas = vec![replica];
            now.stages.push(stage);
        }
        bottleneck(7, &Summary::default(), &now)
    }

    #[test]
    fn the_costliest_stage_of_a_saturated_thread_is_named() {
        let advice =
            after_a_second(&[("a", "slice 0", 0.4), ("b", "slice 0", 0.5), ("c", "worker 0", 0.7)]);
        assert!(advice.unwrap().ends_with("netslice ctl -i 7 map b --replicas 2"));
        assert_eq!(after_a_second(&[("a", "slice 0", 0.4), ("c", "worker 0", 0.7)]), None);
    }
}
