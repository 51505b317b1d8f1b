//! A map from ranges of numbers to values, which is looked up in nearly constant time.

/// A map of fewer intervals than this has room for more buckets, so that hardly any is crowded.
const CACHED_INTERVALS: usize = 1 << 15;

/// Divides all numbers into intervals, each with a value.
///
/// The top bits of a number pick a bucket, which names the few intervals that it could be in. A
/// binary search among those does the rest, so that crowded keys cost no more than one over all.
pub struct IntervalMap<Key> {
    /// Each interval's first number and value, in order. The numbers before the first have zero.
    intervals: Box<[(Key, u32)]>,
    /// For each bucket and one more, how many intervals start before it.
    buckets: Box<[u32]>,
    first: Key,
    shift: u32,
}

impl<Key: Copy + Ord + Default + Into<u128>> IntervalMap<Key> {
    /// Takes each interval's first number and its value, in order. Of two with the same number the
    /// later one counts.
    pub fn new(starts: impl IntoIterator<Item = (Key, u32)>) -> Self {
        let mut intervals: Vec<(Key, u32)> = Vec::new();
        for (start, value) in starts {
            intervals.pop_if(|(last, _)| *last == start);
            if value != intervals.last().map_or(0, |(_, last)| *last) {
                intervals.push((start, value));
            }
        }
        let first = intervals.first().map_or(Key::default(), |(start, _)| *start);
        let span = intervals.last().map_or(0, |&(start, _)| start.into() - first.into());
        let spare_bits = if intervals.len() < CACHED_INTERVALS { 2 } else { 0 };
        let bucket_bits = intervals.len().max(2).next_power_of_two().ilog2() + spare_bits;
        let shift = (u128::BITS - span.leading_zeros()).saturating_sub(bucket_bits);
        let mut buckets = Vec::with_capacity((span >> shift) as usize + 2);
        for (before, &(start, _)) in intervals.iter().enumerate() {
            buckets.resize(((start.into() - first.into()) >> shift) as usize + 1, before as u32);
        }
        buckets.push(intervals.len() as u32);
        IntervalMap { intervals: intervals.into(), buckets: buckets.into(), first, shift }
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> u32 {
        let Some(offset) = key.into().checked_sub(self.first.into()) else { return 0 };
        let bucket = usize::try_from(offset >> self.shift).unwrap_or(usize::MAX);
        let reached = match self.buckets.get(bucket..) {
            Some(&[from, to, ..]) => {
                let is_reached = |(start, _): &(Key, u32)| *start <= key;
                let more = match &self.intervals[from as usize..] {
                    // Counting takes no branch that depends on the key.
                    [one, two, ..] if to - from <= 2 => {
                        usize::from(is_reached(one)) + usize::from(is_reached(two))
                    }
                    rest => rest[..(to - from) as usize].partition_point(is_reached),
                };
                from as usize + more
            }
            _ => self.intervals.len(),
        };
        self.intervals.get(reached.wrapping_sub(1)).map_or(0, |(_, value)| *value)
    }
}

impl IntervalMap<u128> {
    /// Takes ranges that do not overlap, each as its first number, its last and its value.
    pub fn of_ranges(mut ranges: Vec<(u128, u128, u32)>) -> Self {
        ranges.sort_unstable();
        Self::new(ranges.into_iter().flat_map(|(first, last, value)| {
            std::iter::once((first, value)).chain(last.checked_add(1).map(|after| (after, 0)))
        }))
    }
}
