//! One end of a device test: a generator, a sink, or with traffic both ways one of each.

use netslice::{Batch, Context, Needs, Stage, Time};
use netslice_apps::generator::Generator;
use netslice_apps::sink::Sink;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// How often an end looks whether it may begin.
const POLL: Duration = Duration::from_micros(500);

/// How long a port may take to get its link, which attaching to a NIC can reset.
pub const CARRIER_TIMEOUT: Duration = Duration::from_secs(15);

/// What the two ends of a trial tell each other. The near end's run decides when both begin and end.
#[derive(Debug, Default)]
pub struct Progress {
    has_begun: AtomicBool,
    is_over: AtomicBool,
    /// Of the far end's generator: the replicas that are still sending, and the packets of the others.
    far_senders: AtomicUsize,
    far_sent: AtomicU64,
    /// The distinct packets that have reached the near and the far end.
    arrived: [AtomicU64; 2],
}

impl Progress {
    /// How many distinct packets have reached the far end.
    pub fn arrived(&self) -> u64 {
        self.arrived[1].load(SeqCst)
    }
}

/// A stage on one port of the tester.
pub struct Endpoint {
    /// What it sends with.
    pub generator: Option<Generator>,
    /// What it measures with.
    pub sink: Option<Sink>,
    is_far: bool,
    progress: Arc<Progress>,
    /// How long the near end waits for a missing packet after its own last one.
    drain: Duration,
    /// When it began and ceased to send.
    began: Option<Time>,
    ceased: Option<Time>,
    started: Time,
    last_arrival: Time,
}

impl Endpoint {
    /// The end that sends in every test.
    pub fn near(
        generator: Generator,
        sink: Option<Sink>,
        progress: &Arc<Progress>,
        drain: Duration,
    ) -> Self {
        Endpoint {
            generator: Some(generator),
            sink,
            is_far: false,
            progress: Arc::clone(progress),
            drain,
            began: None,
            ceased: None,
            started: Time::default(),
            last_arrival: Time::default(),
        }
    }

    /// The end that receives in every test. It is started first, and stopped last.
    pub fn far(generator: Option<Generator>, sink: Sink, progress: &Arc<Progress>) -> Self {
        Endpoint {
            generator,
            sink: Some(sink),
            is_far: true,
            progress: Arc::clone(progress),
            drain: Duration::ZERO,
            began: None,
            ceased: None,
            started: Time::default(),
            last_arrival: Time::default(),
        }
    }

    /// For how long it has sent.
    pub fn sending_time(&self) -> Duration {
        self.ceased.zip(self.began).map_or(Duration::ZERO, |(ceased, began)| ceased.since(began))
    }

    fn cease(&mut self, cx: &mut Context) {
        if self.ceased.is_some() {
            return;
        }
        let Some(generator) = &mut self.generator else { return };
        self.ceased = Some(cx.now());
        generator.finish(cx);
        if self.is_far {
            self.progress.far_sent.fetch_add(generator.sent().packets(), SeqCst);
            self.progress.far_senders.fetch_sub(1, SeqCst);
        }
    }
}

impl Stage for Endpoint {
    fn needs(&self) -> Needs {
        match (&self.generator, &self.sink) {
            (Some(_), Some(sink)) => sink.needs().stays_in_slices().outputs(1..=1),
            (None, Some(sink)) => sink.needs(),
            (generator, None) => generator.as_ref().map_or_else(Needs::new, Stage::needs),
        }
    }

    fn start(&mut self, cx: &mut Context) {
        self.started = cx.now();
        if let Some(sink) = &mut self.sink {
            sink.start(cx);
        }
        if let Some(generator) = &mut self.generator {
            generator.start(cx);
            self.progress.far_senders.fetch_add(self.is_far.into(), SeqCst);
        }
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Some(sink) = &mut self.sink else { return cx.consume_all(batch) };
        let before = sink.distinct();
        sink.process(batch, cx);
        if sink.distinct() > before {
            self.progress.arrived[usize::from(self.is_far)]
                .fetch_add(sink.distinct() - before, SeqCst);
            self.last_arrival = cx.now();
        }
    }

    fn timer(&mut self, cx: &mut Context) {
        if self.ceased.is_some() {
            return;
        }
        let Some(generator) = &mut self.generator else { return };
        if self.progress.is_over.load(SeqCst) {
            return self.cease(cx);
        }
        if !self.progress.has_begun.load(SeqCst) {
            // A port without a link has no room.
            if !self.is_far && cx.now().since(self.started) > CARRIER_TIMEOUT {
                return cx.done();
            }
            if self.is_far || cx.room(0) == 0 {
                return cx.wake_at(cx.now() + POLL);
            }
            self.progress.has_begun.store(true, SeqCst);
        }
        self.began.get_or_insert(cx.now());
        if generator.send_due(cx) {
            self.cease(cx);
            if !self.is_far {
                cx.done();
            }
        }
    }

    fn stopping(&mut self, cx: &mut Context) -> bool {
        // A far end with a count of its own may finish that, if the near end has finished its.
        if self.ceased.is_none() {
            self.progress.is_over.store(true, SeqCst);
        }
        self.cease(cx);
        if self.is_far || self.sink.is_none() {
            return true;
        }
        let Some(ceased) = self.ceased else { return true };
        let Progress { far_senders, far_sent, arrived, .. } = &*self.progress;
        let has_all =
            far_senders.load(SeqCst) == 0 && arrived[0].load(SeqCst) >= far_sent.load(SeqCst);
        has_all || cx.now().since(ceased.max(self.last_arrival)) > self.drain
    }
}
