//! A loop of the user's own, on real devices.

use crate::support::*;
use netslice::Batch;
use netslice::port::Intake;
use netslice_lab::Line;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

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

#[test]
fn a_loop_of_the_user_s_own_answers_arp_within_the_call_that_receives_it() -> Test {
    needs_root!();
    let line = Line::new()?;
    let mut asker = Probe::on(&line.a)?;
    let Probe(mut slice) = Probe::open(
        &line.middle,
        "packet:left,addr=198.18.0.9",
        netslice::port::Intake::transit(),
    )?;
    let mac = netslice::wire::Mac([2, 0, 0, 0, 0, 1]);
    asker.send(&netslice::wire::neighbour::request(
        mac,
        Some(Line::A[0]),
        [198, 18, 0, 9].into(),
        None,
    ));
    netslice_lab::wait_until("the request", || {
        assert_eq!(slice.receive(0, &mut netslice::Batch::default()).unwrap(), 0);
        slice.account().received > 0
    })?;
    assert!(netslice::wire::neighbour::answer(&asker.receive(1)?[0]).is_some());
    Ok(())
}
