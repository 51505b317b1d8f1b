//! A value that every slice reads and a control thread replaces, in the manner of RCU.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A shared, read-only value that is swapped between batches, such as a rule set.
///
/// ```
/// let blocked = netslice::Table::new(vec![23]);
/// let mut reader = blocked.reader(); // one for each stage instance
/// blocked.publish(vec![23, 445]);
/// assert_eq!(reader.current(), &[23, 445]);
/// ```
#[derive(Debug)]
pub struct Table<T>(Arc<Versions<T>>);

/// Every slice reads `number`, so nothing that they write may share its cache line.
#[derive(Debug)]
#[repr(align(128))]
struct Versions<T> {
    number: AtomicU64,
    /// The newest, and older ones that were in use when it came, which the publisher frees later
    /// so that no slice has to.
    values: Mutex<(Arc<T>, Vec<Arc<T>>)>,
}

impl<T> Versions<T> {
    fn lock(&self) -> MutexGuard<'_, (Arc<T>, Vec<Arc<T>>)> {
        self.values.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Table<T> {
    /// A table that starts with `value`.
    pub fn new(value: T) -> Self {
        let values = Mutex::new((Arc::new(value), Vec::new()));
        Table(Arc::new(Versions { number: AtomicU64::new(0), values }))
    }

    /// Replaces the value. Readers move to it at their next look.
    pub fn publish(&self, value: T) {
        let value = Arc::new(value);
        let unused: Vec<_> = {
            let (newest, retired) = &mut *self.0.lock();
            retired.push(std::mem::replace(newest, value));
            self.0.number.fetch_add(1, Ordering::Relaxed);
            retired.extract_if(.., |old| Arc::strong_count(old) == 1).collect()
        };
        drop(unused);
    }

    /// A handle for one stage instance.
    pub fn reader(&self) -> TableReader<T> {
        let values = self.0.lock();
        let number = self.0.number.load(Ordering::Relaxed);
        TableReader { versions: Arc::clone(&self.0), number, value: Arc::clone(&values.0) }
    }
}

impl<T> Clone for Table<T> {
    fn clone(&self) -> Self {
        Table(Arc::clone(&self.0))
    }
}

/// One stage instance's view of a [`Table`].
#[derive(Debug)]
pub struct TableReader<T> {
    versions: Arc<Versions<T>>,
    number: u64,
    value: Arc<T>,
}

impl<T> Clone for TableReader<T> {
    fn clone(&self) -> Self {
        Table(Arc::clone(&self.versions)).reader()
    }
}

impl<T> TableReader<T> {
    /// The newest value. Call it once for a batch; it costs one load unless the value changed.
    #[inline]
    pub fn current(&mut self) -> &T {
        if self.versions.number.load(Ordering::Relaxed) != self.number {
            self.catch_up();
        }
        &self.value
    }

    #[cold]
    fn catch_up(&mut self) {
        let values = self.versions.lock();
        self.number = self.versions.number.load(Ordering::Relaxed);
        self.value = Arc::clone(&values.0);
    }
}
