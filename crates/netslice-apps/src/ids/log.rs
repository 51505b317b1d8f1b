//! The last stage: lines of text, for a thread that writes them.

use super::alert::Writer;
use super::health::Limit;
use super::{Format, Ids, Mode, Shared};
use netslice::{Batch, Context, Needs, Stage};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const CHUNK: usize = 128 << 10;
/// Room for one more line.
const SPARE: usize = 32 << 10;
const QUEUED: usize = 128;
const FLUSH: Duration = Duration::from_millis(50);

pub struct Outbox {
    full: SyncSender<Vec<u8>>,
    empty: Mutex<Receiver<Vec<u8>>>,
    pub lost: AtomicU64,
}

/// The lines that a detector's [`Log`] stages have made.
pub struct Alerts {
    full: Receiver<Vec<u8>>,
    empty: SyncSender<Vec<u8>>,
}

pub fn outbox() -> (Outbox, Alerts) {
    let (send, receive) = mpsc::sync_channel(QUEUED);
    let (give_back, take_back) = mpsc::sync_channel(QUEUED);
    (
        Outbox { full: send, empty: take_back.into(), lost: 0.into() },
        Alerts { full: receive, empty: give_back },
    )
}

impl Alerts {
    /// Gives `write` some whole lines, unless none come within `patience`.
    pub fn take<T>(&self, patience: Duration, write: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let mut lines = self.full.recv_timeout(patience).ok()?;
        let result = write(&lines);
        lines.clear();
        let _ = self.empty.try_send(lines);
        Some(result)
    }
}

/// Turns alerts into lines. If those are not taken in time, further alerts are dropped as `log_full`,
/// unless the detector is [offline](Mode::Offline) and can wait.
pub struct Log {
    shared: Arc<Shared>,
    format: Format,
    writer: Writer,
    lines: Vec<u8>,
}

impl Log {
    /// One replica.
    pub fn new(ids: &Ids) -> Self {
        Log {
            shared: Arc::clone(&ids.0),
            format: ids.0.settings.alert_format(),
            writer: Writer::default(),
            lines: Vec::with_capacity(CHUNK + SPARE),
        }
    }

    /// Returns whether the lines are gone.
    fn hand_over(&mut self, may_wait: bool) -> bool {
        let outbox = &self.shared.outbox;
        let lines = std::mem::take(&mut self.lines);
        let refused = if may_wait || self.shared.settings.mode == Mode::Offline {
            outbox.full.send(lines).err().map(|error| error.0)
        } else {
            outbox
                .full
                .try_send(lines)
                .err()
                .map(|(TrySendError::Full(it) | TrySendError::Disconnected(it))| it)
        };
        let spare = || outbox.empty.try_lock().ok()?.try_recv().ok();
        self.lines = refused.or_else(spare).unwrap_or_else(|| Vec::with_capacity(CHUNK + SPARE));
        self.lines.is_empty()
    }
}

impl Stage for Log {
    fn needs(&self) -> Needs {
        Needs::new().inputs(1..=1).outputs(0..=0)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            if self.lines.len() < CHUNK || self.hand_over(false) {
                self.writer.write(&frame, frame.timestamp(), self.format, &mut self.lines);
                cx.consume(frame);
            } else {
                self.shared.outbox.lost.fetch_add(1, Relaxed);
                self.shared.health.limits.note(Limit::Log, cx);
                cx.discard(frame, Limit::Log.name());
            }
        }
        cx.wake_at(cx.now() + FLUSH);
    }

    fn timer(&mut self, cx: &mut Context) {
        if !self.lines.is_empty() && !self.hand_over(false) {
            cx.wake_at(cx.now() + FLUSH);
        }
    }

    fn finish(&mut self, _: &mut Context) {
        if !self.lines.is_empty() {
            self.hand_over(true);
        }
    }
}
