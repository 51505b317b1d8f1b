//! The log: the formats of its lines, and the last stage, which queues them for the thread that writes.

pub mod alert;
pub mod dns;
pub mod json;
pub mod lines;
pub mod record;
pub mod summary;

use crate::ids::health::Limit;
use crate::ids::{Ids, IdsShared, Mode};
use netslice::{Batch, Context, Needs, Stage};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Lines are queued in chunks of about this many bytes.
const CHUNK: usize = 128 << 10;
/// The extra capacity of a chunk, for the frame that crosses its size.
const SPARE: usize = netslice::Frame::MAX_LEN;
const MAX_CHUNKS: usize = 128;
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);

/// The stages' end of the alert queue. Chunks come back empty, to be reused.
pub struct AlertSender {
    full: SyncSender<Vec<u8>>,
    empty: Mutex<Receiver<Vec<u8>>>,
    pub lost: AtomicU64,
}

/// The queue of lines that a detector's [`Log`] stages have formatted.
pub struct Alerts {
    full: Receiver<Vec<u8>>,
    empty: SyncSender<Vec<u8>>,
}

pub fn alert_queue() -> (AlertSender, Alerts) {
    let (full_sender, full_receiver) = mpsc::sync_channel(MAX_CHUNKS);
    let (empty_sender, empty_receiver) = mpsc::sync_channel(MAX_CHUNKS);
    let sender = AlertSender { full: full_sender, empty: empty_receiver.into(), lost: 0.into() };
    (sender, Alerts { full: full_receiver, empty: empty_sender })
}

impl Alerts {
    /// Passes the next chunk of whole lines to `write`. Returns `None` if none arrives within
    /// `timeout`.
    pub fn take<T>(&self, timeout: Duration, write: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let mut lines = self.full.recv_timeout(timeout).ok()?;
        let result = write(&lines);
        lines.clear();
        let _ = self.empty.try_send(lines);
        Some(result)
    }
}

/// The stage that queues the log's lines. While the queue is full, alerts are dropped as `log_full`, unless
/// the detector is [offline](Mode::Offline) and can wait.
pub struct Log {
    shared: Arc<IdsShared>,
    lines: Vec<u8>,
}

impl Log {
    /// Creates one replica.
    pub fn new(ids: &Ids) -> Self {
        Log { shared: Arc::clone(&ids.0), lines: Vec::with_capacity(CHUNK + SPARE) }
    }

    /// Queues the current chunk, and returns whether the queue took it.
    fn flush(&mut self, may_wait: bool) -> bool {
        let alert_sender = &self.shared.alert_sender;
        let lines = std::mem::take(&mut self.lines);
        let refused = if may_wait || self.shared.settings.mode == Mode::Offline {
            alert_sender.full.send(lines).err().map(|error| error.0)
        } else {
            alert_sender
                .full
                .try_send(lines)
                .err()
                .map(|(TrySendError::Full(it) | TrySendError::Disconnected(it))| it)
        };
        let spare = || alert_sender.empty.try_lock().ok()?.try_recv().ok();
        self.lines = refused.or_else(spare).unwrap_or_else(|| Vec::with_capacity(CHUNK + SPARE));
        self.lines.is_empty()
    }
}

impl Stage for Log {
    fn needs(&self) -> Needs {
        // It gets alerts, and no frame of a port.
        Needs::new()
            .intake(netslice::port::Intake::nothing())
            .may_be_bypassed()
            .inputs(1..=1)
            .outputs(0..=0)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            if self.lines.len() < CHUNK || self.flush(false) {
                self.lines.extend_from_slice(&frame);
                cx.consume(frame);
            } else {
                let lines = memchr::memchr_iter(b'\n', &frame).count();
                self.shared.alert_sender.lost.fetch_add(lines as u64, Relaxed);
                self.shared.health.limits.note(Limit::Log, cx);
                cx.discard(frame, Limit::Log.name());
            }
        }
        cx.wake_at(cx.now() + FLUSH_INTERVAL);
    }

    fn timer(&mut self, cx: &mut Context) {
        if !self.lines.is_empty() && !self.flush(false) {
            cx.wake_at(cx.now() + FLUSH_INTERVAL);
        }
    }

    fn finish(&mut self, _: &mut Context) {
        if !self.lines.is_empty() {
            self.flush(true);
        }
    }
}
