//! The receiver's side of deduplication: resolves references, and reports what the log has.

use super::log::{BLOCK, ByteLog};
use super::{HAS_REFERENCES, HEADER, POSITION_BITS, Reference, SweepBudget};
use netslice::wire::header::Ethernet;
use netslice::{Context, Frame};
use std::ops::Range;

/// Each block is acknowledged in this many reports, since reports can be lost too.
const REPEATS: usize = 4;
const MAX_RUNS: usize = 96;

/// The receiver's log for one tunnel.
pub struct Decompressor {
    log: ByteLog,
    /// Limits the work that jumps in the sender's position can cause.
    jumps: SweepBudget,
    /// The positions of the latest bytes that arrived without a gap.
    run: Range<u64>,
    /// The log's top at each of the last few reports, oldest first.
    reported: [u64; REPEATS],
}

impl Decompressor {
    pub fn new(size: u64) -> Self {
        Decompressor {
            log: ByteLog::new(size),
            jumps: SweepBudget::new(size),
            run: 0..0,
            reported: [0; REPEATS],
        }
    }

    pub fn reset(&mut self) {
        self.log.restart();
        self.run = 0..0;
        self.reported = [0; REPEATS];
    }

    /// Whether some bytes have not been in all their reports yet.
    pub fn has_unreported(&self) -> bool {
        self.reported[0] < self.log.top()
    }

    /// Appends the acknowledgements: a position, and then for each run the number of absent blocks
    /// before it and of present blocks in it.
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

    /// Copies the literal bytes and the referenced bytes into a new frame.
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
        let skipped: usize = references.clone().map(|reference| reference.skip).sum();
        let copied: usize = references.clone().map(|reference| reference.len).sum();
        let source = |reference: Reference| {
            Some(self.log.after(position.checked_sub(reference.distance)?, reference.len))
                .filter(|bytes| bytes.len() == reference.len)
        };
        if skipped > literal.len() || literal.len() + copied > 0xffff {
            return Err("malformed");
        }
        if !references.clone().all(|reference| source(reference).is_some()) {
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

    /// Restores the packet and logs its payload. The caller still has to write the Ethernet header.
    pub fn decompress(&mut self, frame: &mut Frame, cx: &mut Context) -> Result<(), &'static str> {
        let word = frame[Ethernet::LEN..]
            .first_chunk()
            .copied()
            .map(u64::from_be_bytes)
            .ok_or("malformed")?;
        let position = word & ((1 << POSITION_BITS) - 1);
        let headers = 4 * (word >> POSITION_BITS & 63) as usize;
        if word & HAS_REFERENCES == 0 {
            frame.trim_front(HEADER);
        } else {
            let whole = self.rebuild(frame, position, cx)?;
            cx.consume(std::mem::replace(frame, whole));
        }
        let payload = frame.get(Ethernet::LEN + headers..).ok_or("malformed")?;
        let end = position + payload.len() as u64;
        let skipped = position.saturating_sub(self.log.top());
        if skipped > 0 && !self.jumps.spend(skipped, cx.now()) {
            // The packet is still delivered, but later packets cannot refer to it.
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
