//! Standard output and standard error, each written by its own thread. A pipe that nobody reads, or
//! a paused terminal, then blocks only that thread.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};

/// The queue's limit in bytes, beyond which [`Output::send_or_drop`] drops text and counts it.
const MAX_QUEUED: usize = 1 << 20;
/// A stream that takes nothing for this long counts as blocked.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// The size of one write. A long text is written in chunks, so that a slow reader does not count as
/// blocked.
const CHUNK: usize = 4096;

pub static STDOUT: Output = Output::new("stdout", |bytes| {
    let mut stream = io::stdout().lock();
    stream.write_all(bytes)?;
    stream.flush()
});
pub static STDERR: Output = Output::new("stderr", |bytes| io::stderr().write_all(bytes));

/// A stream, with the queue in front of it.
pub struct Output {
    name: &'static str,
    write: fn(&[u8]) -> io::Result<()>,
    queue: Mutex<Queue>,
    changed: Condvar,
    thread: Once,
}

struct Queue {
    texts: VecDeque<String>,
    /// The bytes in `texts`, and in the text that is being written.
    bytes: usize,
    lost: u64,
    /// When the write in progress began.
    writing_since: Option<Instant>,
    error: Option<io::Error>,
    /// Whether the writer thread runs. If it could not be started, `flush` does the writing.
    has_thread: bool,
}

impl Output {
    const fn new(name: &'static str, write: fn(&[u8]) -> io::Result<()>) -> Self {
        let queue = Queue {
            texts: VecDeque::new(),
            bytes: 0,
            lost: 0,
            writing_since: None,
            error: None,
            has_thread: false,
        };
        Output {
            name,
            write,
            queue: Mutex::new(queue),
            changed: Condvar::new(),
            thread: Once::new(),
        }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues `text` regardless of the limit. This is for text that is printed once, such as a
    /// summary.
    pub fn send(&'static self, text: String) {
        self.thread.call_once(|| {
            let thread = std::thread::Builder::new().name(self.name.into());
            self.queue().has_thread = thread.spawn(|| self.run()).is_ok();
        });
        let mut queue = self.queue();
        queue.bytes += text.len();
        queue.texts.push_back(text);
        self.changed.notify_all();
    }

    /// Queues `text`, or drops it if the queue is full.
    pub fn send_or_drop(&'static self, text: String) {
        let mut queue = self.queue();
        if queue.bytes > MAX_QUEUED {
            queue.lost += 1;
            return;
        }
        drop(queue);
        self.send(text);
    }

    /// Whether everything has been written.
    pub fn is_idle(&self) -> bool {
        self.queue().bytes == 0
    }

    /// Waits until everything has been written, or until the stream is blocked and `may_give_up`.
    /// Returns the first error since the last call.
    pub fn flush(&self, may_give_up: impl Fn() -> bool) -> io::Result<()> {
        let mut queue = self.queue();
        while queue.bytes > 0 {
            match queue.writing_since {
                Some(since) if since.elapsed() > STALL_TIMEOUT && may_give_up() => {
                    return Err(io::Error::other("nobody reads it"));
                }
                Some(_) => {
                    let waited = self.changed.wait_timeout(queue, STALL_TIMEOUT / 10);
                    queue = waited.unwrap_or_else(PoisonError::into_inner).0;
                }
                None if !queue.has_thread => queue = self.write_next(queue),
                None => queue = self.changed.wait(queue).unwrap_or_else(PoisonError::into_inner),
            }
        }
        queue.error.take().map_or(Ok(()), Err)
    }

    fn run(&self) {
        let mut queue = self.queue();
        loop {
            let has_no_work = |queue: &mut Queue| queue.texts.is_empty();
            queue =
                self.changed.wait_while(queue, has_no_work).unwrap_or_else(PoisonError::into_inner);
            queue = self.write_next(queue);
            if queue.texts.is_empty() && queue.lost > 0 {
                let lost = std::mem::take(&mut queue.lost);
                drop(queue);
                log::warn!("{}: {lost} lines were lost, because nobody read them", self.name);
                queue = self.queue();
            }
        }
    }

    /// Writes the oldest text, and releases the lock during each write.
    fn write_next<'a>(&'a self, mut queue: MutexGuard<'a, Queue>) -> MutexGuard<'a, Queue> {
        let text = queue.texts.pop_front().unwrap_or_default();
        for chunk in text.as_bytes().chunks(CHUNK) {
            queue.writing_since = Some(Instant::now());
            self.changed.notify_all();
            drop(queue);
            let outcome = (self.write)(chunk);
            queue = self.queue();
            if let Err(error) = outcome {
                queue.error.get_or_insert(error);
                break;
            }
        }
        queue.writing_since = None;
        queue.bytes -= text.len();
        self.changed.notify_all();
        queue
    }
}
