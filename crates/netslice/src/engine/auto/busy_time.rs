//! The time that a thread spends in turns that move frames.

use crate::Time;
use std::time::Duration;

const WINDOW: Duration = Duration::from_millis(50);
/// A thread that is busy for this much of a window wakes the mapper.
const SATURATED: Duration = Duration::from_millis(40);

#[derive(Default)]
pub struct BusyTime {
    pub total: Duration,
    /// The start of the last turn, if that was busy.
    busy_since: Option<Time>,
    /// When the present window began, and the total at that time.
    window: (Time, Duration),
}

impl BusyTime {
    /// Notes a turn that began at `start`. Returns true at the end of a window that was saturated.
    #[inline]
    pub fn note_turn(&mut self, start: Time, is_busy: bool) -> bool {
        let Some(since) = std::mem::replace(&mut self.busy_since, is_busy.then_some(start)) else {
            return false;
        };
        self.total += start.since(since);
        let (began, total_then) = self.window;
        if start < began + WINDOW {
            return false;
        }
        self.window = (start, self.total);
        (self.total - total_then).div_duration_f64(start.since(began))
            >= SATURATED.div_duration_f64(WINDOW)
    }
}
