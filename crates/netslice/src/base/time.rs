//! The time that stages are handed.

use rustix::time::{ClockId, clock_gettime};
use std::ops::{Add, AddAssign};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

/// Nanoseconds since the Unix epoch, on a clock that never steps.
///
/// It is the monotonic clock, set against the wall clock once per process, so one value serves
/// timers, capture files, and latency between processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    pub(crate) const NEVER: Time = Time(u64::MAX);
    pub(crate) const LATEST: Time = Time(u64::MAX - 1);

    /// The time `nanos` after the Unix epoch.
    #[inline]
    pub const fn from_nanos(nanos: u64) -> Self {
        Time(nanos)
    }

    /// Nanoseconds since the Unix epoch.
    #[inline]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// How long after `earlier` this is, or zero.
    #[inline]
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    #[inline]
    pub(crate) fn now() -> Self {
        Self::from_monotonic(read(ClockId::Monotonic))
    }

    #[inline]
    pub(crate) fn from_monotonic(nanos: u64) -> Self {
        static BOOT: LazyLock<u64> = LazyLock::new(boot_time);
        Time(BOOT.wrapping_add(nanos))
    }
}

/// Saturates, so that a very long delay means never.
impl Add<Duration> for Time {
    type Output = Time;

    #[inline]
    fn add(self, delay: Duration) -> Time {
        Time(self.0.saturating_add(delay.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl AddAssign<Duration> for Time {
    #[inline]
    fn add_assign(&mut self, delay: Duration) {
        *self = *self + delay;
    }
}

/// Where a run reads the time.
#[derive(Clone, Debug)]
pub(crate) enum Clock {
    System,
    /// Nanoseconds that only the harness moves.
    Virtual(Arc<AtomicU64>),
}

impl Clock {
    pub fn virtual_from(start: Time) -> Self {
        Clock::Virtual(Arc::new(AtomicU64::new(start.0)))
    }

    pub fn is_virtual(&self) -> bool {
        matches!(self, Clock::Virtual(_))
    }

    #[inline]
    pub fn now(&self) -> Time {
        match self {
            Clock::System => Time::now(),
            Clock::Virtual(nanos) => Time(nanos.load(Relaxed)),
        }
    }

    /// Moves a virtual clock forward to `time`.
    pub fn advance_to(&self, time: Time) {
        if let Clock::Virtual(nanos) = self {
            nanos.fetch_max(time.0, Relaxed);
        }
    }
}

/// The CPU time that this process has used.
pub(crate) fn cpu_time() -> Duration {
    Duration::from_nanos(read(ClockId::ProcessCPUTime))
}

#[inline]
fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The wall clock when the monotonic one read zero, from the least disturbed of a few readings.
fn boot_time() -> u64 {
    let reading = |_| {
        let before = read(ClockId::Monotonic);
        let wall = read(ClockId::Realtime);
        let spread = read(ClockId::Monotonic) - before;
        (spread, wall.wrapping_sub(before + spread / 2))
    };
    (0..5).map(reading).min().map_or(0, |(_, boot)| boot)
}
