//! The part of a graph that is on one thread, and how frames move through it.
//!
//! What a stage sends waits at the inlet that its edge leads to, and inlets are served in the order
//! in which they filled. So a cycle needs no recursion, and a fused edge only swaps two vectors.

use super::control::Allowance;
use super::instance::{Instance, panic_error};
use super::ordered::Item;
use super::wiring::{Route, Way, Wiring};
use crate::account::reason;
use crate::graph::{Layout, Target};
use crate::{Batch, Bucket, Context, Frame, Time};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// What may wait for a full ring. Beyond it, frames that a wire may have sent are dropped.
const BACKLOG: usize = 512;
/// Batches taken from a ring in one turn. More than a port gets, so that work once begun is ended.
const BATCHES: usize = 4;
/// Inlets served in one go, in case frames go round a cycle for ever.
const STEPS: usize = 4096;

/// Frames between one stage and the next.
struct Inlets {
    layout: Arc<Layout>,
    waiting: Vec<Batch>,
    due: VecDeque<usize>,
}

impl Inlets {
    #[inline]
    fn open(&mut self, inlet: usize) -> &mut Batch {
        if self.waiting[inlet].is_empty() {
            self.due.push_back(inlet);
        }
        &mut self.waiting[inlet]
    }

    /// Sends `frames` along `edge`.
    #[inline]
    fn pass(&mut self, edge: usize, frames: &mut Batch, cx: &mut Context) {
        if let Some(probe) = &mut cx.stock.probe {
            probe.crossing(
                edge,
                self.layout.ports.iter().any(|(_, leaving)| *leaving == Some(edge)),
                frames,
            );
        }
        let inlet = self.layout.edges[edge].inlet;
        let adapts_to = self.layout.edges[edge].adapts_to;
        match adapts_to
            .filter(|_| frames.iter().filter(|frame| !frame.offload().is_none()).count() > 0)
        {
            None => self.open(inlet).append(frames),
            Some(taker) => {
                let out = self.open(inlet);
                frames.drain().for_each(|frame| cx.stock.adapt(frame, taker, &mut out.0));
            }
        }
    }
}

pub struct Floor {
    pub instances: Vec<Instance>,
    /// For each stage, the instance here that takes frames.
    active: Vec<Option<usize>>,
    /// For each instance, the one here that takes its first output as it is, and on which input.
    next_in_chain: Vec<Option<(usize, usize)>>,
    pub wiring: Wiring,
    inlets: Inlets,
    /// For each inlet, whether no wire feeds it, so that it can wait and never has to drop.
    patient: Vec<bool>,
    /// The frames in hand.
    batch: Batch,
    kept: Batch,
    limit: usize,
    /// How many more frames the stages are given. It runs out only if a run cannot end otherwise.
    pub steps_left: u64,
}

impl Floor {
    pub fn new(layout: &Arc<Layout>, patient: Vec<bool>, limit: usize, frames: usize) -> Self {
        let waiting = layout.inlets.iter().map(|_| Batch::with_capacity(frames)).collect();
        let due = VecDeque::with_capacity(2 * layout.inlets.len());
        Floor {
            instances: Vec::new(),
            active: vec![None; layout.nodes.len()],
            next_in_chain: Vec::new(),
            wiring: Wiring::default(),
            inlets: Inlets { layout: Arc::clone(layout), waiting, due },
            patient,
            batch: Batch::with_capacity(frames),
            kept: Batch::with_capacity(frames),
            limit,
            steps_left: u64::MAX,
        }
    }

    /// Call after the instances have changed. The old rings must be empty.
    pub fn rewire(&mut self, wiring: Wiring) {
        self.wiring = wiring;
        self.active.fill(None);
        for (index, Instance { node, desk, .. }) in self.instances.iter().enumerate() {
            if desk.replica < desk.replicas {
                self.active[*node] = Some(index);
            }
        }
        let layout = &self.inlets.layout;
        let next = |instance: &Instance| {
            let node = Some(&layout.nodes[instance.node]).filter(|node| !node.needs.hands_off)?;
            let edge = Some(&layout.edges[*node.edges.first()?])
                .filter(|edge| edge.adapts_to.is_none())?;
            match (self.wiring.routes.get(edge.inlet)?, layout.inlets[edge.inlet].target) {
                (Route::One(None), Target::Stage { node, input, handed: false }) => {
                    Some((self.active[node]?, input))
                }
                _ => None,
            }
        };
        self.next_in_chain = self.instances.iter().map(next).collect();
    }

    /// Takes frames from the start of `edge` as far as they get on this thread.
    #[inline]
    pub fn enter(&mut self, edge: usize, frames: &mut Batch, cx: &mut Context) {
        self.inlets.pass(edge, frames, cx);
        self.run(cx);
    }

    /// Serves the inlets that have frames, and returns whether any had.
    #[inline]
    pub fn run(&mut self, cx: &mut Context) -> bool {
        for step in 0..STEPS {
            let Some(inlet) = self.inlets.due.pop_front() else { return step > 0 };
            std::mem::swap(&mut self.batch, &mut self.inlets.waiting[inlet]);
            if !matches!(self.wiring.routes[inlet], Route::One(None) | Route::Handed(_)) {
                self.share_out(inlet, cx);
            }
            self.arrive(inlet, cx);
        }
        true
    }

    /// Sends those of the frames in hand that belong on other threads.
    fn share_out(&mut self, inlet: usize, cx: &mut Context) {
        let Wiring { routes, outboxes, callers, .. } = &mut self.wiring;
        let way = match &mut routes[inlet] {
            Route::One(way) => *way,
            Route::Handed(_) => None,
            Route::InTurn { ways, next } => {
                let is_free = |way: &Way| way.is_none_or(|way| outboxes[way].1.backlog.is_empty());
                let turns = (1..=ways.len()).map(|step| (*next + step) % ways.len());
                *next =
                    turns.clone().find(|&turn| is_free(&ways[turn])).or(turns.min()).unwrap_or(0);
                ways[*next]
            }
            Route::Ordered(caller) => {
                if callers[*caller].excess() > BACKLOG && !self.patient[inlet] {
                    cx.discard_all(&mut self.batch, reason::EDGE_FULL);
                } else if !self.batch.is_empty() {
                    callers[*caller].ask(&mut self.batch);
                }
                None
            }
            Route::ByFlow { key, classifier, owners, ways } => {
                let sort = || {
                    for mut frame in self.batch.drain() {
                        let key = match classifier {
                            Some(classifier) => classifier.0(&mut frame),
                            None => key(&mut frame),
                        };
                        match ways[usize::from(owners[Bucket::of(key).index()])] {
                            None => self.kept.push(frame),
                            Some(way) => outboxes[way].1.backlog.push(frame),
                        }
                    }
                };
                if let (Err(panic), Target::Stage { node, .. }) =
                    (catch_unwind(AssertUnwindSafe(sort)), self.inlets.layout.inlets[inlet].target)
                {
                    cx.failure
                        .get_or_insert(panic_error(&self.inlets.layout.nodes[node].name, &*panic));
                }
                std::mem::swap(&mut self.batch, &mut self.kept);
                ways.iter().flatten().for_each(|&way| _ = outboxes[way].1.push());
                None
            }
        };
        if let Some((_, outbox)) = way.map(|way| &mut outboxes[way]) {
            outbox.backlog.append(&mut self.batch.0);
            outbox.push();
        }
    }

    /// Gives the frames in hand to the port or the instance on this thread.
    #[inline(never)]
    fn arrive(&mut self, inlet: usize, cx: &mut Context) {
        let (node, mut input, mut handed) = match self.inlets.layout.inlets[inlet].target {
            _ if self.batch.is_empty() => return,
            Target::Port(port) => return cx.send_all(port, &mut self.batch),
            Target::Stage { node, input, handed } => (node, input, handed),
        };
        let Some(mut index) = self.active[node].filter(|_| self.steps_left > 0) else {
            return cx.discard_all(&mut self.batch, reason::STOPPING);
        };
        // Along a plain chain the frames stay in hand, if none wait that they could overtake.
        let mut hops =
            if self.inlets.due.is_empty() && cx.stock.probe.is_none() { STEPS } else { 0 };
        loop {
            self.steps_left = self.steps_left.saturating_sub(self.batch.len() as u64);
            let next = self.next_in_chain[index];
            let instance = &mut self.instances[index];
            instance.process(input, handed, &mut self.batch, cx);
            match (next.filter(|_| hops > 0 && self.steps_left > 0), &mut instance.desk.outputs[..])
            {
                (Some(next), [only]) if !only.frames.is_empty() => {
                    instance.sent += only.frames.len() as u64;
                    std::mem::swap(&mut self.batch, &mut only.frames);
                    (index, input) = next;
                    handed = false;
                    hops -= 1;
                }
                _ => return self.collect(index, cx),
            }
        }
    }

    /// Sends on what an instance has left on its desk.
    #[inline]
    pub fn collect(&mut self, index: usize, cx: &mut Context) {
        let Instance { node, desk, sent, .. } = &mut self.instances[index];
        for (number, output) in desk.outputs.iter_mut().enumerate() {
            if !output.frames.is_empty() {
                *sent += output.frames.len() as u64;
                let edge = self.inlets.layout.nodes[*node].edges[number];
                self.inlets.pass(edge, &mut output.frames, cx);
            }
        }
        for (replica, frames) in
            desk.handed.iter_mut().enumerate().filter(|(_, frames)| !frames.is_empty())
        {
            let inlet = self.inlets.layout.nodes[*node].handed + desk.input;
            let Route::Handed(ways) = &self.wiring.routes[inlet] else { continue };
            match ways[replica].map(|way| &mut self.wiring.outboxes[way].1) {
                Some(outbox) => outbox.backlog.append(&mut frames.0),
                None => self.inlets.open(inlet).append(frames),
            }
        }
    }

    #[inline]
    pub fn fire_timers(&mut self, allowance: Option<&Allowance>, cx: &mut Context) {
        for index in 0..self.instances.len() {
            let instance = &mut self.instances[index];
            // `--count` is also of the frames from stages without an input, which are given less room.
            let fired = match allowance.filter(|_| instance.desk.feeds.is_empty()) {
                None => instance.fire_timer(cx),
                Some(allowance) => {
                    let drawn = allowance.draw(self.limit);
                    let before = instance.books.created;
                    instance.desk.most_room = drawn;
                    let fired = instance.fire_timer(cx);
                    allowance.settle(drawn, drawn.min((instance.books.created - before) as usize));
                    fired
                }
            };
            if fired {
                self.collect(index, cx);
            }
        }
    }

    pub fn next_wake(&self, cx: &Context) -> Time {
        let wakes =
            self.instances.iter().map(|instance| instance.desk.next_wake(cx.now, &cx.ports));
        wakes.min().unwrap_or(Time::NEVER)
    }

    /// Takes what other threads have sent, and sends what is waiting for them. Returns whether
    /// anything moved.
    pub fn exchange(&mut self, cx: &mut Context) -> bool {
        let mut moved = false;
        for index in 0..self.wiring.inboxes.len() {
            for _ in 0..BATCHES {
                let (inlet, inbox) = &mut self.wiring.inboxes[index];
                if !inbox.pull(self.limit, &mut self.batch.0) {
                    break;
                }
                Frame::fetch_from_other_core(&self.batch);
                let inlet = *inlet;
                self.arrive(inlet, cx);
                self.run(cx);
                moved = true;
            }
        }
        moved |= self.answer_callers(cx) | self.take_answers(cx);
        for (inlet, outbox) in &mut self.wiring.outboxes {
            moved |= outbox.end_turn();
            let most = BACKLOG.max(self.limit);
            if outbox.backlog.len() > most && !self.patient[*inlet] {
                cx.stock.discard_all(outbox.backlog.drain(most..), reason::EDGE_FULL);
            }
        }
        let Wiring { callers, callees, .. } = &mut self.wiring;
        let calling = callers.iter_mut().flat_map(|caller| &mut caller.lines);
        let lines = calling.chain(callees.iter_mut().map(|(_, line)| line));
        lines.fold(moved, |moved, line| line.outbox.end_turn() | moved)
    }

    fn answer_callers(&mut self, cx: &mut Context) -> bool {
        let mut moved = false;
        for callee in 0..self.wiring.callees.len() {
            let (inlet, line) = &mut self.wiring.callees[callee];
            let Target::Stage { node, input, .. } = self.inlets.layout.inlets[*inlet].target else {
                continue;
            };
            let Some(index) = self.active[node] else { continue };
            if line.receive(&mut self.batch).is_none() {
                continue;
            }
            let instance = &mut self.instances[index];
            Frame::fetch_from_other_core(&self.batch);
            self.steps_left = self.steps_left.saturating_sub(self.batch.len() as u64);
            match self.steps_left {
                0 => cx.discard_all(&mut self.batch, reason::STOPPING),
                _ => instance.process(input, false, &mut self.batch, cx),
            }
            for (number, output) in instance.desk.outputs.iter_mut().enumerate() {
                if !output.frames.is_empty() {
                    instance.sent += output.frames.len() as u64;
                    line.send(&mut output.frames, Item::Output(number));
                }
            }
            line.send(&mut self.batch, Item::End);
            line.outbox.push();
            self.collect(index, cx);
            moved = true;
        }
        moved
    }

    fn take_answers(&mut self, cx: &mut Context) -> bool {
        let mut moved = false;
        for index in 0..self.wiring.callers.len() {
            moved |= self.wiring.callers[index].has_news();
            for _ in 0..STEPS {
                let caller = &mut self.wiring.callers[index];
                let Some(output) = caller.answer(&mut self.kept) else { break };
                let edge = self.inlets.layout.nodes[caller.node].edges[output];
                Frame::fetch_from_other_core(&self.kept);
                self.inlets.pass(edge, &mut self.kept, cx);
                self.run(cx);
            }
        }
        moved
    }

    /// Whether any frame is on its way through this thread.
    pub fn has_work(&self) -> bool {
        !self.inlets.due.is_empty()
            || self.wiring.has_news()
            || self.wiring.has_backlog()
            || self.wiring.callers.iter().any(|caller| caller.is_waiting())
    }

    /// The fullest of the rings that lead to the instance of `node` here: its frames and its size.
    pub fn fill(&self, node: usize) -> (usize, usize) {
        let leads_there = |inlet: usize| matches!(self.inlets.layout.inlets[inlet].target, Target::Stage { node: to, .. } if to == node);
        let plain = self.wiring.inboxes.iter().map(|(inlet, inbox)| (*inlet, inbox.fill()));
        let ordered = self.wiring.callees.iter().map(|(inlet, line)| {
            let size = line.inbox.fill().1 / 2;
            (*inlet, (line.queued().min(size), size))
        });
        let fills = plain.chain(ordered).filter(|(inlet, _)| leads_there(*inlet));
        fills.map(|(_, fill)| fill).max().unwrap_or_default()
    }
}
