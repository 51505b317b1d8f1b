//! The run-to-completion loop of one slice.

use super::control::{Allowance, Control, Request};
use super::handoff::Exchange;
use super::pacer::Pacer;
use super::{Clocks, clocks};
use crate::stage::{deliver, deliver_handed, fire_timer};
use crate::{Batch, Frame, Replication, Slice, Stage, Time};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

/// Flow keys map to this many buckets, and each bucket to a slice.
const BUCKETS: usize = 1024;

pub struct Worker<S> {
    pub stage: S,
    pub slice: Slice,
    pub replication: Replication,
    pub unhurried: bool,
    pub exchange: Option<Exchange>,
    pub allowance: Option<Arc<Allowance>>,
    pub control: Arc<Control>,
    pub requests: Receiver<Request>,
    pub batch: Batch,
    pub handed: Batch,
}

impl<S: Stage> Worker<S> {
    pub fn start(&mut self) {
        self.slice.tick();
        self.stage.start(&mut self.slice.cx);
    }

    /// Returns the clocks as they stood when the last frame had left.
    pub fn run(&mut self, end: Time) -> Clocks {
        let (mut pacer, mut requests, mut done) = (Pacer::new(self.unhurried), 0, false);
        loop {
            let now = self.slice.tick();
            if self.control.is_stopping() || now >= end || self.slice.check().is_err() {
                break;
            }
            if self.control.requests() != requests {
                requests = self.control.requests();
                self.serve_requests();
            }
            let moved = self.turn();
            if self.slice.cx.done && !std::mem::replace(&mut done, true) {
                self.control.stage_done();
            }
            if self.slice.cx.failure.is_some() || self.input_is_over() {
                break;
            } else if moved {
                pacer.worked(now);
            } else if let Some(until) = pacer.idled(now, self.slice.cx.next_wake().min(end)) {
                self.sleep(until);
            } else {
                std::hint::spin_loop();
            }
        }
        self.control.stop();
        self.wind_down();
        if let Some(error) = self.slice.cx.failure.take() {
            self.control.signals.fail(error);
        }
        let stopped = clocks();
        self.slice.shut();
        stopped
    }

    #[inline]
    fn input_is_over(&self) -> bool {
        (self.is_counted_out() || self.slice.has_ended()) && !self.slice.owes_frames()
    }

    fn is_counted_out(&self) -> bool {
        self.allowance.as_deref().is_some_and(Allowance::is_spent)
    }

    /// Returns whether any frame moved.
    #[inline]
    fn turn(&mut self) -> bool {
        let mut moved = false;
        for port in 0..self.slice.cx.outputs() {
            moved |= self.serve_port(port) > 0;
        }
        fire_timer(&mut self.stage, &mut self.slice.cx);
        moved |= self.exchange();
        self.slice.cx.stock.pool.reclaim();
        moved | self.slice.flush()
    }

    /// Takes one batch from `port` through the stage and out again, while it is still in the cache.
    #[inline]
    fn serve_port(&mut self, port: usize) -> usize {
        let allowance = self.allowance.as_deref();
        let limit = allowance.map_or(self.slice.batch, |left| left.draw(self.slice.batch));
        let received = self.slice.pull(port, limit, &mut self.batch);
        allowance.inspect(|left| left.settle(limit, received));
        if let Replication::ByFlow(key) = self.replication {
            self.steer(key);
        }
        if !self.batch.is_empty() {
            deliver(S::process, &mut self.stage, port, &mut self.batch, &mut self.slice.cx);
            self.slice.flush();
        }
        received
    }

    /// Hands off the frames whose bucket belongs to another slice.
    fn steer(&mut self, key: fn(&mut Frame) -> u32) {
        let cx = &mut self.slice.cx;
        if cx.slices() > 1 {
            for mut frame in self.batch.drain() {
                match key(&mut frame) as usize % BUCKETS % cx.slices() {
                    owner if owner == cx.slice() => self.handed.push(frame),
                    owner => cx.hand_to(owner, frame),
                }
            }
            std::mem::swap(&mut self.batch, &mut self.handed);
        }
    }

    #[inline]
    fn exchange(&mut self) -> bool {
        let Some(exchange) = &mut self.exchange else { return false };
        exchange.send(&mut self.slice.cx);
        exchange.receive(self.slice.batch, &mut self.handed);
        let any = !self.handed.is_empty();
        deliver_handed(&mut self.stage, &mut self.handed, &mut self.batch, &mut self.slice.cx);
        any
    }

    fn sleep(&mut self, until: Time) {
        if self.exchange.as_ref().is_none_or(Exchange::may_sleep) {
            self.slice.sleep(until);
        }
        self.exchange.iter().for_each(Exchange::woke);
    }

    fn serve_requests(&mut self) {
        while let Ok(request) = self.requests.try_recv() {
            match request {
                Request::Counts(reply) => _ = reply.send(self.slice.counts()),
                Request::Command(words, reply) => {
                    let words: Vec<_> = words.iter().map(String::as_str).collect();
                    let _ = reply.send(self.stage.command(&words, &mut self.slice.cx));
                }
            }
        }
    }

    /// Finishes the frames that are in our rings already, and those on their way from other slices.
    fn wind_down(&mut self) {
        if !self.is_counted_out() {
            std::thread::sleep(self.slice.delay());
        }
        for port in 0..self.slice.cx.outputs() {
            let mut left = self.slice.capacity(port);
            while left > 0 {
                if self.slice.holds_back(port) {
                    self.slice.linger();
                }
                self.slice.tick();
                let received = self.serve_port(port);
                self.exchange();
                left = if received == 0 { 0 } else { left.saturating_sub(received) };
            }
        }
        self.exchange();
        self.exchange.iter_mut().for_each(Exchange::hang_up);
        while self.exchange.as_ref().is_some_and(|exchange| !exchange.is_finished()) {
            self.slice.tick();
            if !(self.exchange() | self.slice.flush()) {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        self.slice.tick();
        self.stage.finish(&mut self.slice.cx);
        self.exchange();
        self.slice.linger();
    }
}
