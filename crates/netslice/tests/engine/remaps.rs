//! Moving a stage while it runs.

use crate::support::*;

fn by_ports(frame: &mut Frame) -> u32 {
    frame.packet().map_or(0, |packet| packet.flow().symmetric_hash())
}

#[test]
fn state_follows_its_flows_whatever_the_flow_key() -> Test {
    const FLOWS: u32 = 3000;
    for key in [Frame::flow_hash, by_ports] {
        let mut harness =
            start_lossless(line("meter", move |_| Meter { key, ..Meter::new(FLOWS) }), 2)?;
        for (round, replicas) in (0..).zip([3, 1, 5, 4, 2]) {
            harness.push_batch(IN, &traffic(round * FLOWS..(round + 1) * FLOWS, FLOWS));
            assert!(harness.remap("meter", Mapping::new().replicas(replicas))?.moved_buckets > 0);
        }
        let counts: Vec<_> =
            harness.replicas::<Meter>("meter").iter().map(|meter| meter.counts()).collect();
        assert!(counts.iter().map(Vec::is_empty).eq([false, false, true, true, true]));
        assert!(counts.concat() == [5; FLOWS as usize]);
        assert_eq!(harness.take(OUT).len(), 5 * FLOWS as usize);
    }
    Ok(())
}

#[test]
fn a_remap_moves_only_the_buckets_that_even_out_the_load() -> Test {
    let graph = line("meter", |_| Meter::new(1)).map("meter", Mapping::new().cpus("8-10".parse()?));
    let mut harness = start_lossless(graph, 1)?;
    let remapped = harness.remap("meter", Mapping::new().cpus("8-11".parse()?))?;
    assert_eq!(remapped.moved_buckets, 256);
    assert_has(remapped.placement, "worker 3 (CPU 11); spread: flow");
    Ok(())
}

#[test]
fn frames_that_wait_for_an_output_are_not_overtaken_after_a_remap() -> Test {
    let mut harness = start_lossless(line("wire", |_| Wire), 1)?;
    for (round, replicas) in (0..).zip([3, 1, 4, 2]) {
        harness.set_stalled(OUT, true);
        harness.push_batch(IN, &traffic(round * 5000..(round + 1) * 5000, 64));
        harness.remap("wire", Mapping::new().replicas(replicas).spread(Spread::Ordered))?;
        harness.set_stalled(OUT, false);
    }
    assert!(numbers(harness.take(OUT)).into_iter().eq(0..20_000));
    Ok(())
}

#[test]
fn a_graph_that_does_not_drain_in_five_seconds_is_left_as_it_was() -> Test {
    let mut harness = start_lossless(line("meter", |_| Meter::new(64)), 2)?;
    harness.set_stalled(OUT, true);
    harness.push_batch(IN, &traffic(0..6400, 64));
    let started = harness.now();
    let refusal = harness.remap("meter", Mapping::new().replicas(4)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::TimedOut);
    assert_eq!(harness.now().since(started).as_secs(), 5);

    harness.set_stalled(OUT, false);
    let summary = harness.summary();
    assert_eq!(summary.stages[0].replicas.len(), 2);
    assert!(summary.account.balanced() && summary.account.sent == 6400, "{}", summary.account);
    harness.remap("meter", Mapping::new().replicas(4))?;
    Ok(())
}

#[test]
fn a_remap_that_the_stage_cannot_take_is_refused() -> Test {
    let graph = Graph::new()
        .port("in", "eth0".parse()?)
        .stage("meter", |_| Meter::new(1))
        .stage("all", |_| Recorder::default())
        .link("in -> meter -> all");
    let mut harness = start_lossless(graph, 1)?;
    for (stage, mapping, complaint) in [
        ("all", Mapping::new().replicas(2), "cannot be replicated"),
        ("meter", Mapping::new().spread(Spread::Ordered), "has to see whole flows"),
        ("meter", Mapping::new().replicas(257), "use 1 to 256"),
        ("metre", Mapping::new(), "choose from meter, all"),
    ] {
        assert_has(harness.remap(stage, mapping).unwrap_err(), complaint);
    }
    Ok(())
}

#[test]
fn a_stage_is_found_with_a_hyphen_for_its_underscore() -> Test {
    let mut harness = start_lossless(line("ttl_floor", |_| Wire), 1)?;
    assert_has(harness.remap("ttl-floor", Mapping::new())?.placement, "ttl_floor: fused");
    Ok(())
}
