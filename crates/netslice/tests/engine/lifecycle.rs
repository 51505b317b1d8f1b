//! Starting, timers, commands, and the ways in which a run ends.

use crate::support::*;
use netslice::{Error, Result};

/// Holds each frame for a second, or until the run ends.
#[derive(Default)]
struct Delay(Batch);

impl Stage for Delay {
    fn needs(&self) -> Needs {
        Needs::new().holds(1000).command("held", "Count the frames that are held")
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.0.append(batch);
        cx.wake_at(cx.now() + Duration::from_secs(1));
    }

    fn timer(&mut self, cx: &mut Context) {
        cx.send_all(0, &mut self.0);
    }

    fn command(&mut self, _: &[&str], cx: &mut Context) -> Result<String> {
        Ok(format!("{}: {}", cx.replica(), self.0.len()))
    }

    fn finish(&mut self, cx: &mut Context) {
        self.timer(cx);
    }
}

/// The stages are named against the flow of the frames, and each has a thread of its own.
fn two_delays() -> Result<Harness> {
    let graph = Graph::new()
        .port("in", "eth0".parse()?)
        .port("out", "eth1".parse()?)
        .stage("second", |_| Delay::default())
        .stage("first", |_| Delay::default())
        .link("in -> first -> second -> out")
        .map("first", Mapping::new().replicas(1))
        .map("second", Mapping::new().replicas(1));
    Harness::for_graph(graph, &options(1), &[])
}

#[test]
fn timers_fire_on_time_on_every_thread() -> Test {
    let mut harness = two_delays()?;
    let arrival = harness.now();
    harness.push(IN, &numbered(1, 1));
    harness.advance(Duration::from_secs(3600));
    assert_eq!(harness.take_timed(OUT), [(arrival + Duration::from_secs(2), numbered(1, 1))]);
    Ok(())
}

#[test]
fn stages_finish_in_the_order_of_the_flow_so_that_what_they_held_still_leaves() -> Test {
    let mut harness = two_delays()?;
    harness.push_batch(IN, &traffic(0..100, 7));
    assert_eq!(harness.account().held, 100);
    harness.finish();
    assert!(harness.has_ended() && harness.account().held == 0);
    assert!(numbers(harness.take(OUT)).into_iter().eq(0..100));
    assert_eq!(harness.command_stage("first", &["held"]).unwrap_err().kind(), ErrorKind::Stopped);
    Ok(())
}

#[test]
fn a_command_reaches_every_replica_of_the_stage_that_is_meant() -> Test {
    let mut harness = two_delays()?;
    harness.push_batch(IN, &traffic(0..5, 1));
    harness.remap("first", Mapping::new().replicas(2))?;
    assert_eq!(harness.command_stage("first", &["held"])?, "0: 5\n1: 0");
    assert_has(harness.command(&["held"]).unwrap_err(), "several stages have that command");
    assert_has(harness.command(&["flush"]).unwrap_err(), "no stage has such a command");
    Ok(())
}

#[test]
fn the_count_is_exact_over_all_slices() -> Test {
    let mut options = options(3);
    options.count = Some(1003);
    let mut harness = Harness::for_graph(line("wire", |_| Wire), &options, &[])?;
    harness.push_batch(IN, &traffic(0..5000, 64));
    assert!(harness.has_ended());
    assert_eq!(harness.take(OUT).len(), 1003);
    assert_eq!(harness.account().missed, 5000 - 1003);
    Ok(())
}

#[test]
fn the_duration_ends_the_run() -> Test {
    let mut options = options(2);
    options.duration = Some(Duration::from_secs(60));
    let mut harness = Harness::for_graph(line("wire", |_| Wire), &options, &[])?;
    harness.advance(Duration::from_secs(59));
    assert!(!harness.has_ended());
    harness.advance(Duration::from_secs(10));
    assert!(harness.has_ended());
    assert_eq!(harness.summary().seconds, 60.0);
    Ok(())
}

#[test]
fn a_stop_waits_one_second_for_an_output_that_is_stuck() {
    let mut harness = Harness::new(Wire, 2);
    harness.set_stalled(1, true);
    harness.push_batch(0, &traffic(0..10, 1));
    let stopped = harness.now();
    harness.finish();
    assert_eq!(harness.now().since(stopped), Duration::from_secs(1));
    assert_eq!(harness.dropped("tx_full"), 10);
}

#[test]
fn the_end_of_the_input_waits_for_a_slow_output_however_long_it_takes() -> Test {
    let graph = Graph::new().stage("gen", |_| Generator::new(100)).port("out", "eth1".parse()?);
    let mut harness = Harness::for_graph(graph.link("gen -> out"), &options(1), &[])?;
    harness.set_stalled(harness.port("out"), true);
    harness.advance(Duration::from_secs(10));
    assert!(!harness.has_ended());
    harness.set_stalled(harness.port("out"), false);
    assert!(harness.has_ended() && harness.take(harness.port("out")).len() == 100);
    Ok(())
}

struct Refuses;

impl Stage for Refuses {
    fn start(&mut self, cx: &mut Context) {
        cx.fail(Error::new("the table", "it is missing"));
    }

    fn process(&mut self, _: &mut Batch, _: &mut Context) {}
}

#[test]
fn a_stage_that_refuses_to_start_says_why() {
    assert_has(Harness::new(Refuses, 1).failure().unwrap(), "it is missing");
    assert_has(start_lossless(line("refuses", |_| Refuses), 2).err().unwrap(), "it is missing");
}
