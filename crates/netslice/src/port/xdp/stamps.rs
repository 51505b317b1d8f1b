//! The arrival times that the XDP program writes in front of frames.

use crate::port::classifier::{STAMP_CHECK, STAMP_LEN};
use crate::{Frame, Time};

/// Two clocks are taken to drift apart by at most one part in this many, which is 244 ppm.
const MAX_DRIFT: u64 = 4096;
/// If a frame seems to have waited longer than this in the NIC, then its clock has been set back.
const MAX_WAIT_NANOS: i64 = 100_000_000;

/// Turns the NIC's timestamps into the kernel's time.
///
/// A NIC's clock may show anything, so only the intervals are its own. The offset between the clocks
/// comes from the frame that got to the XDP program soonest, like NTP's minimum filter.
#[derive(Default)]
pub struct NicClock {
    /// The kernel's time less the NIC's, and the kernel's time when that was measured.
    offset: Option<(u64, u64)>,
}

impl NicClock {
    /// The time of arrival, unless the driver has no room for a stamp. Reading clears the stamp.
    #[inline]
    pub fn take_stamp(&mut self, frame: &mut Frame) -> Option<Time> {
        let stamp = std::mem::take(frame.before::<STAMP_LEN>()?);
        let [nic_time, kernel_time, check]: [u64; 3] = zerocopy::transmute!(stamp);
        if kernel_time ^ check != STAMP_CHECK {
            return None;
        }
        let time = if nic_time == 0 { kernel_time } else { self.convert(nic_time, kernel_time) };
        Some(Time::from_monotonic(time))
    }

    /// The result is never later than `kernel_time`, when the program saw the frame.
    fn convert(&mut self, nic_time: u64, kernel_time: u64) -> u64 {
        if let Some((offset, measured_at)) = self.offset {
            let drift = kernel_time.saturating_sub(measured_at) / MAX_DRIFT;
            let arrival = nic_time.wrapping_add(offset).wrapping_add(drift);
            let waited = kernel_time.wrapping_sub(arrival) as i64;
            if (0..MAX_WAIT_NANOS).contains(&waited) {
                return arrival;
            }
        }
        self.offset = Some((kernel_time.wrapping_sub(nic_time), kernel_time));
        kernel_time
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::{Pool, PoolSize};
    use zerocopy::IntoBytes;

    #[test]
    fn a_stamp_in_front_of_a_frame_counts_once() {
        let mut pool = Pool::new(PoolSize { small: 1, large: 0 }, 0, None).unwrap();
        let mut frame = pool.alloc(60).unwrap();
        frame.before::<STAMP_LEN>().unwrap().copy_from_slice([0, 5, 5 ^ STAMP_CHECK].as_bytes());
        let times = [(); 2].map(|()| NicClock::default().take_stamp(&mut frame));
        assert_eq!(times, [Some(Time::from_monotonic(5)), None]);
    }

    #[test]
    fn frames_of_one_interrupt_get_their_own_times_whatever_the_nics_clock_shows() {
        for (nic_start, ppm) in [(1, 0), (1 << 62, 100), (1 << 40, -100)] {
            let mut clock = NicClock::default();
            for arrival in (0..10_000_000_000u64).step_by(10_000) {
                let drifted = arrival.wrapping_add_signed(arrival as i64 * ppm / 1_000_000);
                // An interrupt comes every 100 µs, and the program runs 2 µs after it.
                let seen = arrival.next_multiple_of(100_000) + 2_000;
                let time = clock.convert(nic_start + drifted, seen);
                assert!(time <= seen && time.abs_diff(arrival) <= 2_200, "{time} for {arrival}");
            }
        }
    }

    #[test]
    fn a_clock_that_is_set_is_followed_at_once() {
        let mut clock = NicClock::default();
        let second = 1_000_000_000;
        assert_eq!(clock.convert(50 * second, second), second);
        assert_eq!(clock.convert(90 * second, second + 1000), second + 1000);
        assert_eq!(clock.convert(10 * second, second + 2000), second + 2000);
        assert_eq!(clock.convert(10 * second + 500, second + 4000), second + 2500);
    }
}
