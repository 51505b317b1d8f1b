//! Nothing stays stuck in a ring, and nothing leaves one uncounted.

use crate::support::*;
use netslice::{Batch, Context, Frame, Needs, Result, Stage};
use netslice_lab::{Line, Signal, transfer, wait_until};
use std::time::Duration;

#[test]
fn any_count_arrives_whether_the_sender_exits_or_idles() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let line = Line::new()?;
        let mut total = 0;
        let bridge = bridge(&line.middle, &format!("{backend},ring=4096"))?;
        for count in [1, 17, 33, 1023, 1024, 1025, 2047, 2049] {
            let sent = run(&line.a, &format!("gen {} --count {count}", port(backend, "eth0")))?;
            total += count;
            assert_eq!(sent.account.sent, count);
            await_arrival(&line.b, total)?;
        }
        assert_eq!(stop(bridge)?.account.sent, total);
    }
    Ok(())
}

#[test]
fn no_reply_waits_for_a_later_packet() -> Test {
    needs_root!();
    for backend in BACKENDS.into_iter().chain(["xdp:{},busy-poll"]) {
        let line = Line::new()?.address_hosts()?;
        let bridge = start(
            &line.middle,
            &format!("bridge {} {} --quiet", port(backend, "left"), port(backend, "right")),
        )?;
        let sockets = transfer::udp_pair([(&line.a, Line::A[0]), (&line.b, Line::B[0])])?;
        // The gaps fall on both sides of the point where the bridge goes to sleep.
        for (number, gap) in (0..).zip(transfer::pattern(10_000)) {
            transfer::round_trip(&sockets, number)?;
            std::thread::sleep(Duration::from_micros(gap.saturating_sub(128).into()));
        }
        assert_eq!(stop(bridge)?.account.total_dropped(), 0);
    }
    Ok(())
}

/// Drops, keeps or forwards, as it was last told.
#[derive(Default)]
struct Commanded {
    action: String,
    kept: Vec<Frame>,
}

impl Stage for Commanded {
    fn needs(&self) -> Needs {
        Needs::new().holds(100)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        match self.action.as_str() {
            "drop" => cx.discard_all(batch, "told_to"),
            "keep" => self.kept.extend(batch.drain()),
            _ => cx.send_all(cx.opposite(), batch),
        }
    }

    fn command(&mut self, words: &[&str], _: &mut Context) -> Result<String> {
        self.action = words[0].into();
        let kept = std::mem::take(&mut self.kept);
        std::thread::spawn(|| drop(kept));
        Ok(String::new())
    }
}

#[test]
fn receiving_resumes_after_dropping_all_or_holding_every_buffer() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let line = Line::new()?;
        let running = run_stage(&line.middle, backend, 1, |_| Commanded::default())?;
        let account = || running.sample().unwrap_or_default().account;
        running.command(&["drop"])?;
        run(&line.a, "gen packet:eth0 --count 1000")?;
        wait_until("the drops", || account().dropped.get("told_to") == Some(&1000))?;

        running.command(&["keep"])?;
        let flood = start(&line.a, "gen packet:eth0 --rate 50kpps")?;
        let mut before = account();
        wait_until("the pool to run dry", || {
            std::thread::sleep(Duration::from_millis(100));
            let now = account();
            let then = std::mem::replace(&mut before, now.clone());
            now.held > 2000 && now.received == then.received && now.missed > then.missed
        })?;
        assert!(account().balanced());

        running.command(&["forward"])?;
        wait_until("traffic", || line.b.counters("eth0").is_ok_and(|b| b.received > 10_000))?;
        let sent = 1000 + stop(flood)?.account.sent;
        wait_until("the kept frames", || account().held == 0)?;
        let account = running.stop()?.summary.account;
        assert!(account.balanced() && account.held == 0, "{account}");
        assert_eq!(account.received + account.missed, sent);
    }
    Ok(())
}

#[test]
fn a_dead_output_does_not_stall_the_other_direction() -> Test {
    needs_root!("tc");
    // AF_XDP goes around the queueing discipline, so only the packet port can be choked.
    let line = Line::new()?;
    line.middle.output("tc qdisc add dev right root tbf rate 8bit burst 2000 limit 1000000000")?;
    let bridge = start(&line.middle, "bridge xdp:left packet:right --interval 50ms")?;
    let flood = start(&line.a, "gen packet:eth0 --size 1500 --rate 50kpps")?;
    wait_until("the output to fill", || bridge.stdout().contains("tx_full"))?;
    run(&line.b, "gen packet:eth0 --count 2000 --rate 20kpps")?;
    await_arrival(&line.a, 2000)?;
    stop(flood)?;
    assert_eq!(stop(bridge)?.ports[0].counts.sent, 2000);
    Ok(())
}

#[test]
fn every_queue_is_served_by_any_number_of_slices() -> Test {
    needs_root!();
    for backend in BACKENDS {
        for (right_queues, flags) in
            [(4, ""), (4, "--slices 1"), (4, "--slices 3"), (1, ""), (4, "--slices 5")]
        {
            let line = Line::with_queues(4, right_queues)?;
            let sink = start(&line.b, "sink eth0,ring=2048")?;
            let ports = ["left", "right"].map(|device| port(backend, device)).join(" ");
            let ports = ports.replace("generic", "generic,ring=2048");
            let bridge = start(&line.middle, &format!("bridge {ports} {flags}"))?;
            run(&line.a, "gen xdp:eth0 --slices 4 --flows 1024 --count 2048")?;
            assert_eq!(stop(bridge)?.account.sent, 2048, "{backend} {flags}");
            await_arrival(&line.b, 2048)?;
            let report = sink.stop()?.json()?;
            let seen = ["test_packets", "flows", "lost", "reordered", "duplicates"]
                .map(|field| report[field].as_u64().unwrap());
            assert_eq!(seen, [2048, 1024, 0, 0, 0], "{backend} {flags}");
        }
    }
    Ok(())
}

#[test]
fn a_slice_sends_on_its_own_queue() -> Test {
    needs_root!();
    let line = Line::with_queues(4, 4)?;
    let sink = start(&line.b, "sink xdp:eth0 --slices 4 --interval 10ms")?;
    let _bridge = start(&line.middle, "bridge xdp:left xdp:right --slices 4")?;
    run(&line.a, "gen xdp:eth0 --slices 4 --flows 4 --count 403")?;
    wait_until("each slice's share", || {
        let output = sink.stdout();
        let samples =
            output.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        let mut received = [0; 4];
        for sample in samples {
            let slice = sample["slice"].as_u64().unwrap() as usize;
            received[slice] = sample["received"].as_u64().unwrap();
        }
        received == [101, 101, 101, 100]
    })?;
    Ok(())
}

#[test]
fn what_a_stopped_receiver_missed_is_counted_exactly() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let line = Line::new()?;
        let mut bridge = bridge(&line.middle, backend)?;
        freeze(&mut bridge)?;
        let sent = run(&line.a, "gen xdp:eth0 --count 100000")?.account.sent;
        bridge.signal(Signal::CONT)?;
        await_arrival(&line.b, 2048)?;
        run(&line.a, "gen xdp:eth0 --count 500")?;
        await_arrival(&line.b, 2548)?;
        let account = stop(bridge)?.account;
        assert_eq!((sent, account.received + account.missed), (100_000, 100_500), "{backend}");
    }
    Ok(())
}

#[test]
fn a_tool_never_receives_what_it_sent() -> Test {
    needs_root!();
    for backend in BACKENDS {
        let line = Line::with_queues(2, 2)?;
        let bridge = start(
            &line.middle,
            &format!("bridge {} {} --slices 2", port(backend, "left"), port(backend, "right")),
        )?;
        run(&line.a, "gen packet:eth0 --flows 10 --count 100")?;
        run(
            &line.a,
            "gen packet:eth0 --dst 255.255.255.255 --dst-mac ff:ff:ff:ff:ff:ff --count 100",
        )?;
        await_arrival(&line.b, 200)?;
        let summary = stop(bridge)?;
        assert_eq!([0, 1].map(|port| summary.ports[port].counts.received), [200, 0], "{backend}");
        assert_eq!(line.a.counters("eth0")?.received, 0);
    }
    Ok(())
}
