//! Putting back what was left out.

use super::log::{BLOCK, Log};
use super::{Budget, HAS_COPIES, HEADER, POSITION_BITS, Reference};
use netslice::wire::header::Ethernet;
use netslice::{Context, Frame};
use std::ops::Range;

/// How many reports tell of each block, since reports get lost too.
const REPEATS: usize = 4;
const MAX_RUNS: usize = 96;

pub struct Expander {
    log: Log,
    jumps: Budget,
    /// The latest bytes that came without a gap.
    run: Range<u64>,
    /// The log's top at the last few reports.
    reported: [u64; REPEATS],
}

impl Expander {
    pub fn new(size: u64) -> Self {
        Expander {
            log: Log::new(size),
            jumps: Budget::new(size),
            run: 0..0,
            reported: [0; REPEATS],
        }
    }

    pub fn reset(&mut self) {
        self.log.restart();
        self.run = 0..0;
        self.reported = [0; REPEATS];
    }

    pub fn has_news(&self) -> bool {
        self.reported[0] < self.log.top()
    }

    /// Appends a position, and then for each run the blocks before it and in it.
    pub fn report(&mut self, out: &mut Vec<u8>) {
        let mut end = self.reported[0].max(self.log.oldest()) / BLOCK;
        out.extend((end * BLOCK).to_be_bytes());
        for run in self.log.runs(end * BLOCK).take(MAX_RUNS) {
            out.extend(((run.start - end) << 32 | (run.end - run.start)).to_be_bytes());
            end = run.end;
        }
        self.reported.rotate_left(1);
        self.reported[REPEATS - 1] = self.log.top();
    }

    fn rebuild(
        &self,
        frame: &Frame,
        position: u64,
        cx: &mut Context,
    ) -> Result<Frame, &'static str> {
        let (&count, rest) = frame[Ethernet::LEN + HEADER..].split_first().ok_or("malformed")?;
        let (table, mut literal) =
            rest.split_at_checked(usize::from(count) * Reference::LEN).ok_or("malformed")?;
        let references = table.as_chunks().0.iter().map(Reference::from_bytes);
        let (skipped, copied) =
            references.clone().fold((0, 0), |(skip, len), it| (skip + it.skip, len + it.len));
        let source = |it: Reference| {
            Some(self.log.after(position.checked_sub(it.distance)?, it.len))
                .filter(|bytes| bytes.len() == it.len)
        };
        if skipped > literal.len() || literal.len() + copied > 0xffff {
            return Err("malformed");
        } else if !references.clone().all(|it| source(it).is_some()) {
            return Err("not_cached");
        }
        let mut whole =
            cx.alloc_like(frame, Ethernet::LEN + literal.len() + copied).ok_or("no_buffer")?;
        let mut at = Ethernet::LEN;
        let mut put = |bytes: &[u8]| {
            whole[at..][..bytes.len()].copy_from_slice(bytes);
            at += bytes.len();
        };
        for reference in references {
            put(literal.split_off(..reference.skip).unwrap_or_default());
            put(source(reference).unwrap_or_default());
        }
        put(literal);
        Ok(whole)
    }

    /// Leaves the packet behind an Ethernet header that is yet to be written.
    pub fn expand(&mut self, frame: &mut Frame, cx: &mut Context) -> Result<(), &'static str> {
        let word = frame[Ethernet::LEN..]
            .first_chunk()
            .copied()
            .map(u64::from_be_bytes)
            .ok_or("malformed")?;
        let position = word & ((1 << POSITION_BITS) - 1);
        let headers = 4 * (word >> POSITION_BITS & 63) as usize;
        if word & HAS_COPIES == 0 {
            frame.trim_front(HEADER);
        } else {
            let whole = self.rebuild(frame, position, cx)?;
            cx.consume(std::mem::replace(frame, whole));
        }
        let payload = frame.get(Ethernet::LEN + headers..).ok_or("malformed")?;
        let end = position + payload.len() as u64;
        let skipped = position.saturating_sub(self.log.top());
        if skipped > 0 && !self.jumps.spend(skipped, cx.now()) {
            // The packet is whole. Only later ones cannot refer to it.
            cx.count("not_logged", 1);
            return Ok(());
        }
        self.log.write(position, payload);
        if position < self.log.oldest() {
            return Ok(());
        }
        let start = if position == self.run.end { self.run.start } else { position };
        if position >= self.run.end {
            self.run = start..end;
        }
        self.log.confirm(start.max(position / BLOCK * BLOCK)..end);
        Ok(())
    }
}
