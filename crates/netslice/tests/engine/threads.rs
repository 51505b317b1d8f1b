//! The engine on real threads, mostly more than the machine has CPUs. These tests look for races.

use crate::mappings::{mappings, sieve_graph};
use crate::support::*;
use netslice::slice::CpuSet;
use netslice::{PortSpec, Running};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Like [`traffic`], as a source. No frame is sent until `allowed` is above its number.
fn gated_source(count: u32, flows: u32, allowed: Arc<AtomicU64>) -> PortSpec {
    PortSpec::source("numbers", move |feed| {
        let mut frames = traffic(0..flows, flows);
        for number in 0..count {
            while allowed.load(Relaxed) <= number.into() && !feed.has_ended() {
                std::thread::yield_now();
            }
            let frame = &mut frames[(number % flows) as usize];
            frame[56..].copy_from_slice(&number.to_be_bytes());
            feed.send(frame)?;
        }
        Ok(())
    })
}

fn source(count: u32, flows: u32) -> PortSpec {
    gated_source(count, flows, Arc::new(u64::MAX.into()))
}

/// The run's duration bounds the wait.
fn await_received(running: &Running, count: u64) {
    while running.sample().is_none_or(|summary| summary.account.received <= count) {
        assert!(!running.has_ended(Duration::from_millis(1)));
    }
}

#[test]
fn every_mapping_keeps_the_order_that_it_promises() -> Test {
    const COUNT: u32 = 100_000;
    for (mapping, slices, order) in mappings() {
        let finished = sieve_graph(source(COUNT, 64), &mapping).start(&options(slices))?.wait()?;
        let account = &finished.summary.account;
        assert!(account.balanced() && account.held == 0, "{mapping}: {account}");
        for (output, name) in ["most", "sevens"].into_iter().enumerate() {
            let seen = finished.replicas::<Recorder>(name).next().unwrap().0.clone();
            let expected = Sieve::expected(COUNT, output);
            assert!(order.normalise(seen) == order.normalise(expected), "{mapping}: {name}");
        }
    }
    Ok(())
}

#[test]
fn ten_million_packets_of_25_000_flows_are_counted_exactly_and_in_order_across_100_remaps() -> Test
{
    let allowed = Arc::new(AtomicU64::new(0));
    let graph = Graph::new()
        .port("in", gated_source(10_000_000, 25_000, Arc::clone(&allowed)))
        .port("out", "null:".parse()?)
        .stage("first", |_| Meter::new(25_000))
        .stage("second", |_| Meter::new(25_000))
        .link("in -> first -> second -> out");
    let mut options = options(2);
    options.duration = Some(Duration::from_secs(600));
    let running = graph.start(&options)?;
    let cpus: Vec<_> = CpuSet::allowed()?.iter().collect();
    let mut moved = 0;
    for remap in 0..100 {
        // Each remap comes in the middle of 99,000 packets.
        allowed.store((remap as u64 + 1) * 99_000, Relaxed);
        await_received(&running, remap as u64 * 99_000);
        let mapping = match remap % 7 {
            0 => Mapping::new(),
            1 => Mapping::new().cpus(CpuSet::from_iter([cpus[remap % cpus.len()]])),
            _ => Mapping::new().replicas(1 + remap * 3 % 5),
        };
        moved += running.remap(["first", "second", "first"][remap % 3], mapping)?.moved_buckets;
    }
    allowed.store(u64::MAX, Relaxed);
    let finished = running.wait()?;
    let account = &finished.summary.account;
    assert_eq!(finished.failure, None);
    assert!(account.balanced() && account.sent == 10_000_000, "{account}");
    assert!(moved > 20_000, "{moved}");
    for stage in ["first", "second"] {
        let counts: Vec<_> = finished.replicas::<Meter>(stage).flat_map(Meter::counts).collect();
        assert!(counts == [400; 25_000]);
    }
    Ok(())
}

/// Takes far longer over a frame than its source does.
struct Slow;

impl Stage for Slow {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        std::thread::sleep(Duration::from_micros(100) * batch.len() as u32);
        cx.send_all(0, batch);
    }
}

#[test]
fn an_automatic_stage_is_replicated_under_load_and_fused_after_it() -> Test {
    let allowed = Arc::new(AtomicU64::new(u64::MAX));
    let graph = Graph::new()
        .port("in", gated_source(u32::MAX, 1000, Arc::clone(&allowed)))
        .port("out", "null:".parse()?)
        .stage("slow", |_| Slow)
        .stage("meter", |_| Meter::new(1000))
        .link("in -> slow -> meter -> out")
        .map("slow", Mapping::new().auto());
    let mut options = options(2);
    options.duration = Some(Duration::from_secs(120));
    let running = graph.start(&options)?;
    let await_reason = |part: &str| loop {
        let stage = running.sample().map(|mut summary| summary.stages.remove(0));
        let reason = stage.as_ref().and_then(|stage| stage.auto.clone()?.reason);
        if reason.is_some_and(|reason| reason.contains(part)) {
            return stage.unwrap();
        }
        assert!(!running.has_ended(Duration::from_millis(20)), "never `{part}`");
    };
    assert_eq!(await_reason("saturated").spread, Some(Spread::Flow));
    allowed.store(0, Relaxed);
    assert_eq!(await_reason("needs only").spread, None);
    let finished = running.stop()?;
    let account = &finished.summary.account;
    let counts = finished.replicas::<Meter>("meter").flat_map(Meter::counts);
    assert_eq!(finished.failure, None);
    assert!(account.balanced() && counts.map(u64::from).sum::<u64>() == account.sent, "{account}");
    Ok(())
}

#[test]
fn remapping_an_ordered_stage_under_load_keeps_the_whole_order() -> Test {
    let allowed = Arc::new(AtomicU64::new(0));
    let graph = Graph::new()
        .port("in", gated_source(600_000, 64, Arc::clone(&allowed)))
        .stage("wire", |_| Wire)
        .stage("all", |_| Recorder::default())
        .link("in -> wire -> all");
    let running = graph.start(&options(1))?;
    for remap in 1..30 {
        allowed.store(remap as u64 * 20_000, Relaxed);
        running.remap("wire", Mapping::new().replicas(1 + remap % 4).spread(Spread::Ordered))?;
        let recorder = if remap % 3 == 0 { Mapping::new() } else { Mapping::new().replicas(1) };
        running.remap("all", recorder)?;
    }
    allowed.store(u64::MAX, Relaxed);
    let finished = running.wait()?;
    let Recorder(seen) = finished.replicas("all").next().unwrap();
    assert!(seen.iter().copied().eq(0..600_000));
    Ok(())
}

#[test]
fn generators_on_two_slices_wait_for_their_rings_and_obey_the_count() -> Test {
    let graph = Graph::new()
        .stage("gen", |_| Generator::new(u32::MAX))
        .port("out", "null:".parse()?)
        .stage("wire", |_| Wire)
        .link("gen -> wire -> out")
        .map("wire", Mapping::new().replicas(3));
    let mut options = options(2);
    options.count = Some(300_001);
    let account = graph.start(&options)?.wait()?.summary.account;
    assert!(
        account.balanced() && account.sent == 300_001 && account.created == 300_001,
        "{account}"
    );
    Ok(())
}

#[test]
fn a_panic_on_a_worker_names_its_stage_and_the_account_still_closes() -> Test {
    let graph = Graph::new()
        .port("in", source(1_000_000, 7))
        .port("out", "null:".parse()?)
        .stage("fussy", |_| Meter::new(8))
        .link("in -> fussy -> out")
        .map("fussy", Mapping::new().replicas(4));
    let finished = graph.start(&options(1))?.wait()?;
    let failure = finished.failure.unwrap();
    assert_eq!(failure.kind(), ErrorKind::Panicked);
    assert_has(failure, "the stage fussy: it panicked on ");
    assert!(finished.summary.account.balanced() && finished.summary.account.held == 0);
    Ok(())
}

#[test]
fn frames_that_go_in_circles_do_not_keep_a_run_from_ending() -> Test {
    let graph = Graph::new().port("in", source(2000, 1)).stage("wire", |_| Wire);
    let account = graph.link("in -> wire -> wire").start(&options(1))?.wait()?.summary.account;
    assert!(account.balanced() && account.dropped["stopping"] == 2000, "{account}");
    Ok(())
}

#[test]
fn a_null_port_goes_round_its_list_in_order() -> Test {
    for lens in [[60, 60, 60], [60, 20, 3000]] {
        let list: Vec<_> = (1..).zip(lens).map(|(byte, len)| vec![byte; len]).collect();
        let mut ports =
            netslice::Ports::open(&[PortSpec::null(list.clone())], &options(1), &Needs::new())?;
        let mut slice = ports.slice(0)?;
        let mut batch = Batch::default();
        for _ in 0..3 {
            slice.receive(0, &mut batch)?;
        }
        assert!(batch.len() > 20);
        assert!(batch.iter().zip(list.iter().cycle()).all(|(frame, listed)| frame[..] == *listed));
    }
    Ok(())
}
