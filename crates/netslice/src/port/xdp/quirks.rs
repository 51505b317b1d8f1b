//! Cases in which a driver accepts zero-copy, although its source shows that frames would be
//! damaged.

use crate::frame::SMALL_FRAME;

/// These drivers round the buffer size down to whole KiB. Of ixgbe that is true for the 82599.
const ROUNDING_DOWN: [&str; 3] = ["igb", "igc", "ixgbe"];

/// The risk for frames of up to `longest` bytes, if there is one.
pub fn against_zero_copy(driver: &str, longest: usize) -> Option<String> {
    if longest > SMALL_FRAME {
        // The kernel may queue the start of a chain without its end, and a socket that shares a
        // UMEM is not always asked whether its driver can chain. We copy such frames in any case.
        Some("in zero-copy, jumbo frames can be spliced when a ring is full".into())
    } else if longest > SMALL_FRAME / 1024 * 1024 && ROUNDING_DOWN.contains(&driver) {
        Some(format!("in zero-copy, {driver} may cut or drop frames of over 1,024 bytes"))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_frames_that_the_driver_can_hold_in_one_buffer_are_safe() {
        let is_safe = |(driver, longest)| against_zero_copy(driver, longest).is_none();
        assert!([("ice", 1522), ("mlx5_core", 1792), ("igc", 1024)].into_iter().all(is_safe));
        assert!(![("ice", 1793), ("igc", 1025), ("ixgbe", 1522)].into_iter().any(is_safe));
    }
}
