//! The run-to-completion loop of one thread. A slice has queues; any other thread has none.

use super::control::{Allowance, Answer, Congestion, Control, Request};
use super::edge::Doorbell;
use super::floor::Floor;
use super::meeting::{Meeting, Progress};
use super::pacer::Pacer;
use super::remap::Handover;
use super::summary::Sample;
use super::wiring::Wiring;
use super::{Clocks, clocks};
use crate::graph::Layout;
use crate::{Batch, Error, Frame, Result, Slice, Time};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::Duration;

/// How long a remap waits for the frames between the threads, before it gives up.
const DRAIN_WAIT: Duration = Duration::from_secs(5);
/// Frames that stages still get after the ports have closed, if they keep them going in circles.
const LAST_FRAMES: u64 = 20_000_000;

pub struct Worker {
    pub thread: usize,
    pub slice: Slice,
    pub floor: Floor,
    pub layout: Arc<Layout>,
    pub bell: Arc<Doorbell>,
    pub control: Arc<Control>,
    pub requests: Receiver<Request>,
    pub allowance: Option<Arc<Allowance>>,
    pub unhurried: bool,
    /// For each port, what a wire brought while the graph stood still.
    pub stash: Vec<VecDeque<Frame>>,
    pub batch: Batch,
    pub congestion: Congestion,
}

impl Worker {
    pub fn start(&mut self) -> Option<Error> {
        self.slice.tick();
        for index in 0..self.floor.instances.len() {
            self.floor.instances[index].call(&mut self.slice.cx, |stage, cx| stage.start(cx));
            self.floor.collect(index, &mut self.slice.cx);
        }
        self.slice.cx.failure.clone()
    }

    /// Returns the clocks as they stood when the last frame had left.
    pub fn run(&mut self, end: Time) -> Clocks {
        let mut pacer = Pacer::new(self.unhurried);
        let mut requests = u64::MAX;
        let meeting = loop {
            let now = self.slice.tick();
            if self.is_over(now, end) {
                self.report_failure();
                if now >= end || self.slice.has_failed() {
                    self.control.stop()
                } else {
                    self.control.conclude()
                }
            }
            if self.control.requests() != requests {
                requests = self.control.requests();
                if let Some(meeting) = self.serve_requests() {
                    break meeting;
                }
            }
            if self.turn() {
                self.slice.last_moved = now;
                pacer.worked(now);
            } else if let Some(until) =
                pacer.idled(now, self.floor.next_wake(&self.slice.cx).min(end))
            {
                self.sleep(until, end);
            } else {
                std::hint::spin_loop();
            }
        };
        self.wind_down(&meeting, end);
        self.report_failure();
        let stopped = clocks();
        self.slice.shut();
        stopped
    }

    fn report_failure(&mut self) {
        if let Some(error) = self.slice.cx.failure.take() {
            self.control.signals.fail(error);
        }
    }

    #[inline]
    fn is_over(&self, now: Time, end: Time) -> bool {
        let input_is_over = (self.is_counted_out() || self.slice.has_ended())
            && self.thread < self.slice.slices()
            && !self.slice.owes_frames();
        now >= end || self.slice.cx.failure.is_some() || self.slice.has_failed() || input_is_over
    }

    fn is_counted_out(&self) -> bool {
        self.allowance.as_deref().is_some_and(Allowance::is_spent)
    }

    /// Returns whether any frame moved.
    #[inline]
    fn turn(&mut self) -> bool {
        let mut moved = false;
        for port in 0..self.stash.len() {
            moved |= self.serve_port(port) > 0;
        }
        self.floor.fire_timers(self.allowance.as_deref(), &mut self.slice.cx);
        moved |= self.move_on();
        if self.thread >= self.slice.slices()
            && self.is_counted_out()
            && self.allowance.as_ref().is_some_and(|left| left.announce())
        {
            self.control.signals.wake_all();
        }
        for instance in self.floor.instances.iter_mut().filter(|one| one.desk.done && !one.reported)
        {
            instance.reported = true;
            self.control.instance_done(&self.layout, instance.node, instance.desk.replicas);
        }
        moved
    }

    /// Moves the frames that are in the graph already.
    #[inline]
    fn move_on(&mut self) -> bool {
        let mut moved = self.floor.run(&mut self.slice.cx);
        let crosses = self.floor.wiring.crosses_threads();
        if crosses {
            moved |= self.floor.exchange(&mut self.slice.cx);
        }
        self.slice.cx.stock.reclaim();
        moved |= self.slice.flush();
        if crosses || self.slice.congestion != Congestion::default() {
            let edges = self.floor.wiring.has_backlog();
            let own = Congestion { edges, ports: crosses && self.slice.has_patient_backlog() };
            let before = std::mem::replace(&mut self.congestion, own);
            self.slice.set_congestion(self.control.congestion(before, own));
        }
        moved
    }

    #[inline]
    fn receive(&mut self, port: usize) -> usize {
        let allowance = self.allowance.as_deref();
        let limit = allowance.map_or(self.slice.batch, |left| left.draw(self.slice.batch));
        let received = self.slice.pull(port, limit, &mut self.batch);
        allowance.inspect(|left| left.settle(limit, received));
        received
    }

    /// Takes one batch from `port` through the graph and out again, while it is still in the cache.
    #[inline]
    fn serve_port(&mut self, port: usize) -> usize {
        let Some(edge) = self.layout.ports[port].1 else { return 0 };
        let received =
            if self.stash[port].is_empty() { self.receive(port) } else { self.unstash(port) };
        if !self.batch.is_empty() {
            self.floor.enter(edge, &mut self.batch, &mut self.slice.cx);
            self.slice.flush();
        }
        received
    }

    /// Makes room in the ring of a wire, which does not wait.
    fn stash(&mut self, port: usize) {
        if self.slice.is_wire(port) && !self.slice.cx.stock.pool.is_low() {
            self.receive(port);
            self.stash[port].extend(self.batch.drain());
        }
    }

    #[cold]
    fn unstash(&mut self, port: usize) -> usize {
        self.stash(port);
        let count = if self.slice.congestion.edges {
            0
        } else {
            self.slice.batch.min(self.stash[port].len())
        };
        self.batch.0.extend(self.stash[port].drain(..count));
        count
    }

    fn sleep(&mut self, until: Time, end: Time) {
        let crosses = self.floor.wiring.crosses_threads();
        if crosses {
            self.bell.doze();
        }
        if !self.floor.wiring.has_news() && !self.is_over(self.slice.cx.now, end) {
            self.slice.sleep(until);
        }
        if crosses {
            self.bell.woke();
        }
    }

    pub fn sample(&mut self) -> Sample {
        Sample::take(&mut self.slice, &self.floor)
    }

    /// Returns the meeting at which the run ends, once that is asked for.
    fn serve_requests(&mut self) -> Option<Arc<Meeting>> {
        while let Ok(request) = self.requests.try_recv() {
            match request {
                Request::Sample(reply) => _ = reply.send(self.sample()),
                Request::Status(reply) => _ = reply.send(self.status()),
                Request::Command { node, all, words, reply } => {
                    _ = reply.send(self.command(node, all, &words))
                }
                Request::Watch(probe) => self.slice.cx.stock.set_probe(probe),
                Request::Prepare(cpus, mut instance, reply) => {
                    if self.thread >= self.slice.slices() {
                        let _ = cpus.pin();
                    }
                    if let Some(instance) = &mut instance {
                        instance.call(&mut self.slice.cx, |stage, cx| stage.start(cx));
                    }
                    let _ = reply.send(instance);
                }
                Request::Remap(handover, wiring, reply) => {
                    _ = reply.send(self.remap(&handover, wiring))
                }
                Request::Stop(meeting) => return Some(meeting),
            }
        }
        None
    }

    fn command(
        &mut self,
        node: usize,
        all: bool,
        words: &[String],
    ) -> Vec<(usize, Result<Answer>)> {
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let mut answers = Vec::new();
        for index in 0..self.floor.instances.len() {
            let instance = &mut self.floor.instances[index];
            if instance.node == node && (all || instance.desk.replica == 0) {
                let answer =
                    instance.call(&mut self.slice.cx, |stage, cx| stage.command(&words, cx));
                let broken = || Err(Error::new(&self.layout.nodes[node].name, "it has panicked"));
                let fields = self.slice.cx.answer.take();
                let answer = answer.unwrap_or_else(broken).map(|text| Answer { text, fields });
                answers.push((instance.desk.replica, answer));
                self.floor.collect(index, &mut self.slice.cx);
            }
        }
        answers
    }

    /// Moves frames on until none is left between the stages of any thread. `between` is called
    /// between turns, with the time so far. Returns false if the meeting was called off.
    fn drain(
        &mut self,
        meeting: &Meeting,
        round: usize,
        ports_too: bool,
        mut between: impl FnMut(&mut Self, Duration),
    ) -> bool {
        let started = self.slice.tick();
        let mut last_moved = started;
        loop {
            let now = self.slice.tick();
            let works = self.floor.has_work() || ports_too && self.slice.is_sending();
            if self.control.short_handed.load(Relaxed) {
                meeting.call_off(round);
            }
            match meeting.report(round, self.thread, (!works).then(|| self.floor.wiring.balance()))
            {
                Progress::Going => between(self, now.since(started)),
                progress => return progress == Progress::Over,
            }
            if if works { self.move_on() } else { self.slice.flush() } {
                last_moved = now;
            } else if now.since(last_moved) < Duration::from_millis(1) {
                std::thread::yield_now();
            } else {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }

    /// Returns for how long this thread took no new frames through the graph, or `None` if nothing
    /// was changed.
    fn remap(&mut self, handover: &Handover, wiring: Wiring) -> Option<Duration> {
        let meeting = &handover.meeting;
        let started = self.slice.tick();
        let keep_receiving =
            |worker: &mut Self| (0..worker.stash.len()).for_each(|port| worker.stash(port));
        // A flow may leave by another slice afterwards, and must not overtake what waits in this one.
        let drained = self.drain(meeting, 0, self.slice.slices() > 1, |worker, waited| {
            keep_receiving(worker);
            if waited > DRAIN_WAIT {
                meeting.call_off(0);
            }
        });
        if !drained {
            return None;
        }
        if let Err(error) = handover.give(&mut self.floor.instances) {
            self.control.signals.fail(error);
        }
        self.floor.rewire(Wiring::default());
        self.drain(meeting, 1, false, |worker, _| keep_receiving(worker));
        handover.take(self.thread, &mut self.floor.instances);
        self.floor.rewire(wiring);
        (0..self.floor.instances.len())
            .for_each(|index| self.floor.collect(index, &mut self.slice.cx));
        let before = std::mem::take(&mut self.congestion);
        self.slice.set_congestion(self.control.congestion(before, self.congestion));
        Some(self.slice.tick().since(started))
    }

    /// Finishes the frames that are in our rings already, and then each stage in turn.
    fn wind_down(&mut self, meeting: &Meeting, end: Time) {
        self.floor.steps_left = LAST_FRAMES;
        if !self.is_counted_out() {
            std::thread::sleep(self.slice.delay());
        }
        for port in 0..self.stash.len() {
            let mut left = self.slice.capacity(port) + self.stash[port].len();
            while left > 0 && !self.control.short_handed.load(Relaxed) {
                self.slice.tick();
                self.move_on();
                if self.congestion.edges {
                    std::thread::yield_now();
                    continue;
                }
                self.slice.set_congestion(Congestion::default());
                if self.slice.holds_back(port) {
                    self.slice.linger();
                }
                left = Some(self.serve_port(port))
                    .filter(|&n| n > 0)
                    .map_or(0, |n| left.saturating_sub(n));
            }
            self.slice
                .cx
                .stock
                .discard_all(self.stash[port].drain(..), crate::account::reason::STOPPING);
        }
        self.drain(meeting, 0, false, |_, _| {});
        for (round, node) in (1..).zip(Arc::clone(&self.layout).order.iter().copied()) {
            for index in 0..self.floor.instances.len() {
                if self.floor.instances[index].node == node {
                    self.floor.instances[index]
                        .call(&mut self.slice.cx, |stage, cx| stage.finish(cx));
                    self.floor.collect(index, &mut self.slice.cx);
                }
            }
            self.drain(meeting, round, false, |_, _| {});
        }
        // What a file or a generator has sent is waited for, however long its output takes.
        let control = &self.control;
        self.slice.linger_while(|now| {
            now < end && !control.hurried.load(Relaxed) && control.signals.failure.get().is_none()
        });
        // A slice that closes its link ends the whole connection, so all have to be done sending.
        self.drain(meeting, self.layout.order.len() + 1, false, |_, _| {});
    }
}
