//! The parts of the library that no tool uses yet.

use crate::support::*;
use netslice::port::Intake;
use netslice::wire::Builder;
use netslice::{Batch, Context, Frame, Needs, Options, PortSpec, Replication, Stage};
use netslice_lab::Line;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::HashSet;
use std::net::IpAddr;

#[test]
fn a_loop_of_ones_own_polls_a_single_descriptor() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let line = Line::with_queues(4, 1)?;
        let mut slice = Probe::open(&line.middle, &port(backend, "left"), Intake::transit())?.0;
        let readable = |slice: &mut netslice::Slice, tv_sec| {
            let descriptor = slice.descriptor().unwrap();
            poll(
                &mut [PollFd::new(&descriptor, PollFlags::IN)],
                Some(&Timespec { tv_sec, tv_nsec: 0 }),
            ) == Ok(1)
        };
        let mut batch = Batch::default();
        run(&line.a, "gen xdp:eth0 --slices 4 --count 400")?;
        while slice.account().sent < 400 {
            assert!(readable(&mut slice, 30));
            slice.wait(Some(std::time::Duration::ZERO))?;
            slice.receive(0, &mut batch)?;
            slice.send(0, &mut batch);
        }
        netslice_lab::wait_until("the descriptor to rest", || {
            slice.wait(Some(std::time::Duration::ZERO)).is_ok() && !readable(&mut slice, 0)
        })?;
        await_arrival(&line.a, 400)?;
        assert!(!slice.plan().u_peer.is_empty() && slice.close().balanced());
    }
    Ok(())
}

struct Hosts(Replication, HashSet<[IpAddr; 2]>);

impl Stage for Hosts {
    fn needs(&self) -> Needs {
        Needs::new().replication(self.0)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            let packet = frame.packet().unwrap();
            let mut hosts = [packet.source(), packet.destination()];
            hosts.sort();
            self.1.insert(hosts);
            assert_eq!(frame.port(), cx.input());
            cx.consume(frame);
        }
    }
}

fn conversations() -> [PortSpec; 2] {
    let ends = |host| (([198, 18, 0, host], 1).into(), ([198, 19, 0, 1], 2).into());
    let there = (0..100).map(ends).map(|(client, server)| Builder::udp(client, server).build());
    let back = (0..100).map(ends).map(|(client, server)| Builder::udp(server, client).build());
    [PortSpec::null(there), PortSpec::null(back)]
}

#[test]
fn both_directions_of_a_flow_reach_one_replica_and_the_count_is_exact() -> Test {
    let mut options = options(3);
    options.count = Some(100_003);
    let by_flow = Replication::ByFlow(Frame::flow_hash);
    let finished =
        netslice::start(&conversations(), &options, move |_| Hosts(by_flow, HashSet::new()))?
            .wait()?;
    let account = finished.summary.account;
    assert!(account.balanced() && account.held == 0 && account.received == 100_003, "{account}");
    assert!(finished.stages.iter().all(|stage| stage.1.len() > 15));
    assert_eq!(finished.stages.iter().map(|stage| stage.1.len()).sum::<usize>(), 100);
    Ok(())
}

#[test]
fn a_stage_that_cannot_be_replicated_refuses_more_slices() {
    let refusal = netslice::start(&conversations(), &options(2), |_| {
        Hosts(Replication::Never, HashSet::new())
    });
    assert_has(&refusal.err().unwrap().to_string(), "cannot be replicated");
}

#[test]
fn a_panic_ends_the_run_and_names_the_stage() -> Test {
    let not_ip = [PortSpec::null([vec![0; 60]])];
    let running =
        netslice::start(&not_ip, &Options::default(), |_| Hosts(Replication::Any, HashSet::new()))?;
    assert_has(&running.wait()?.failure.unwrap().to_string(), "hosts: it panicked on slice 0");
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
        (0..3).try_for_each(|_| slice.receive(0, &mut batch).map(drop))?;
        assert!(
            batch.len() > 20
                && batch
                    .iter()
                    .zip(list.iter().cycle())
                    .all(|(frame, listed)| frame[..] == *listed)
        );
    }
    Ok(())
}
