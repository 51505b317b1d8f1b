//! The identification field of outer IP packets.

/// One replica's share of the IDs. GSO numbers a super-frame's segments upwards from its ID, so the
/// share is one range.
#[derive(Default)]
pub struct IpIds {
    start: u32,
    end: u32,
    next: u32,
}

impl IpIds {
    /// Takes the range of `replica`, and goes on from the same ID if that is in it.
    pub fn share(&mut self, replica: usize, replicas: usize) {
        let len = (1 << 16) / replicas as u32;
        self.start = (replica % replicas) as u32 * len;
        self.end = self.start + len;
        if !(self.start..self.end).contains(&self.next) {
            self.next = self.start;
        }
    }

    /// The first of `count` consecutive IDs for IPv4.
    #[inline]
    pub fn take(&mut self, count: usize) -> u16 {
        if self.next + count as u32 > self.end {
            self.next = self.start;
        }
        let first = self.next;
        self.next += count as u32;
        first as u16
    }
}
