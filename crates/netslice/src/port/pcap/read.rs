//! A file as a source of frames. Slice 0 receives them, so that they stay in order.

use super::FileStatus;
use super::annotations::LazyGuard;
use super::scan::{Chunk, Entry, Scanner};
use crate::base::account::{PortCounts, reason};
use crate::base::error::OrExplain;
use crate::frame::{CountedPool, Offloads};
use crate::port::{
    Arrival, Backend, Capabilities, Driver, Host, Opened, PortSpec, Queue, QueueStats, RxSource,
    RxState, SliceResources,
};
use crate::sys::run_signals::RunSignals;
use crate::{Error, ErrorKind, Frame, Result, Time};
use netslice_wire::Offload;
use netslice_wire::capture::{LinkType, MAX_RECORD};
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};

const CHUNKS: usize = 4;

/// The driver of a `pcap:` port that reads.
pub struct PcapReader {
    spec: PortSpec,
    /// The first chunk of a regular file is read at once, so that a bad file fails the start.
    opened: Option<(Scanner, Chunk)>,
    /// `None` keeps packets as they were recorded. Otherwise they become Ethernet for this MTU.
    mtu: Option<usize>,
}

impl PcapReader {
    pub fn open(spec: &PortSpec, mtu: Option<usize>) -> Result<Self> {
        let may_block = spec
            .file
            .path
            .metadata()
            .is_ok_and(|file| file.file_type().is_fifo() || file.file_type().is_char_device());
        let mut opened = None;
        if !may_block && !spec.file.is_standard_stream() {
            let mut scanner = Scanner::open(spec, mtu.is_none())?;
            let mut chunk = Chunk::default();
            scanner.fill(&mut chunk);
            if let (Some(Err(error)), []) = (&chunk.end, &chunk.entries[..]) {
                return Err(error.clone());
            }
            opened = Some((scanner, chunk));
        }
        Ok(PcapReader { spec: spec.clone(), opened, mtu })
    }

    /// Fills chunks until the file ends or the port is closed.
    fn feed(
        self,
        full: &SyncSender<Chunk>,
        empty: &Receiver<Chunk>,
        signals: &RunSignals,
    ) -> Option<()> {
        let pass_on = |chunk: Chunk| {
            let last = chunk.end.is_some();
            full.send(chunk).ok()?;
            signals.wakers[0].wake();
            (!last).then_some(())
        };
        let mut scanner = match self.opened {
            Some((scanner, first)) => {
                pass_on(first)?;
                scanner
            }
            None => match Scanner::open(&self.spec, self.mtu.is_none()) {
                Ok(scanner) => scanner,
                Err(error) => return pass_on(Chunk { end: Some(Err(error)), ..Chunk::default() }),
            },
        };
        (1..CHUNKS).map(|_| Chunk::default()).chain(empty).try_for_each(|mut chunk| {
            scanner.fill(&mut chunk);
            pass_on(chunk)
        })
    }
}

impl Driver for PcapReader {
    fn longest_frame(&self) -> usize {
        MAX_RECORD + 14
    }

    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let status = Arc::<FileStatus>::default();
        let signals = &resources[0].signals;
        let (full, chunks) = sync_channel(CHUNKS + 1);
        let (used, empty) = sync_channel(CHUNKS + 1);
        let mut input = Some(Input {
            spec: self.spec.clone(),
            chunks,
            used,
            current: None,
            next: 0,
            progress: 0.0,
            mtu: self.mtu,
            untranslated: None,
            translated: false,
            ended: false,
            status: Arc::clone(&status),
            signals: Arc::clone(signals),
        });
        let spec = self.spec.clone();
        let signals = Arc::clone(signals);
        // The thread is never joined, since it may be waiting for a pipe.
        let thread = std::thread::Builder::new().name("reader".into());
        thread
            .spawn(move || self.feed(&full, &empty, &signals))
            .or_explain(spec, "start a thread")?;
        let queues = resources
            .iter()
            .map(|_| ReadQueue { input: input.take(), counts: PortCounts::default() });
        let opened = Opened { file: Some(status), ..Opened::new(Backend::Pcap, "read", "file") };
        Ok(Opened { queue_count: 1, ..opened.with_one_queue_each(queues.collect()) })
    }
}

/// Slice 0's end of the channels to the reader thread.
struct Input {
    spec: PortSpec,
    chunks: Receiver<Chunk>,
    used: SyncSender<Chunk>,
    current: Option<Chunk>,
    next: usize,
    /// The progress at the start of the current chunk.
    progress: f64,
    mtu: Option<usize>,
    /// The last link type that could not be made Ethernet. It fails the run if no packet could be.
    untranslated: Option<LinkType>,
    translated: bool,
    ended: bool,
    status: Arc<FileStatus>,
    signals: Arc<RunSignals>,
}

impl Input {
    /// Moves on until the current chunk has an entry left, if any has come.
    fn advance(&mut self) {
        while !self.ended
            && self.current.as_ref().is_none_or(|chunk| self.next == chunk.entries.len())
        {
            if let Some(mut chunk) = self.current.take() {
                if let Some(end) = chunk.end.take() {
                    return self.end(end);
                }
                self.progress = chunk.progress.unwrap_or(0.0);
                let _ = self.used.try_send(chunk);
            }
            match self.chunks.try_recv() {
                Ok(chunk) => {
                    self.current = Some(chunk);
                    self.next = 0;
                }
                Err(TryRecvError::Empty) => return,
                Err(TryRecvError::Disconnected) => {
                    let error = Error::new(&self.spec, "its thread is gone");
                    return self.end(Err(error.with_kind(ErrorKind::Panicked)));
                }
            }
        }
    }

    fn end(&mut self, end: Result<Option<String>>) {
        self.ended = true;
        let untranslated = if self.translated { None } else { self.untranslated };
        let failure = match (end, untranslated) {
            (Err(error), _) => error,
            (Ok(_), Some(link_type)) => {
                Error::new(&self.spec, format!("its link type {link_type} cannot be made Ethernet"))
                    .with_kind(ErrorKind::Unsupported)
                    .fix("use a capture of Ethernet, Linux cooked, raw IP or loopback")
            }
            (Ok(warning), None) => {
                if let Some(text) = warning {
                    let _ = self.status.warning.set(text);
                }
                return;
            }
        };
        self.signals.fail(failure);
    }

    fn show_progress(&self) {
        if let Some(Chunk { progress: Some(end), entries, .. }) = &self.current {
            let share = self.progress
                + (end - self.progress) * self.next as f64 / entries.len().max(1) as f64;
            self.status.progress.get_or_init(Default::default).store((share * 1e6) as u32, Relaxed);
        }
    }
}

/// The outcome of making a frame of a record.
enum Made {
    Frame(Frame),
    NoBuffer,
    Unusable,
}

#[inline]
fn make(packet: &[u8], entry: &Entry, mtu: Option<usize>, pool: &mut CountedPool) -> Made {
    if !entry.usable {
        return Made::Unusable;
    }
    let Some(mtu) = mtu else {
        let Some(mut frame) = pool.buffers.alloc(packet.len()) else { return Made::NoBuffer };
        frame.copy_from_slice(packet);
        frame.set_captured(entry.record.missing as usize, entry.record.direction);
        frame.set_link_type(entry.record.link_type);
        return Made::Frame(frame);
    };
    // The device that sends the frame computes its own FCS.
    let original_len = packet.len() + entry.record.missing as usize;
    let original_len = original_len.saturating_sub(entry.fcs_len.into());
    let packet = &packet[..packet.len().min(original_len)];
    let Some(translation) = entry.record.link_type.to_ethernet(packet) else {
        return Made::Unusable;
    };
    let header = translation.header.as_ref().map_or(&[][..], |header| header);
    let body = &packet[translation.skip..];
    // What the snap length cut off comes back as zeros, so that sizes and rates stay true.
    let captured = header.len() + body.len();
    let len = (captured + original_len - packet.len()).min(MAX_RECORD).max(captured);
    let Some(mut frame) = pool.buffers.alloc(len) else { return Made::NoBuffer };
    frame[..header.len()].copy_from_slice(header);
    frame[header.len()..captured].copy_from_slice(body);
    if len > captured {
        frame[captured..].fill(0);
        pool.counters.custom.add("padded_with_zeros", 1);
    }
    frame.set_captured(0, entry.record.direction);
    frame.set_zero_padding(len - captured);
    if len > mtu + 14 {
        frame.set_offload(Offload::to_fit(&frame, mtu));
    }
    Made::Frame(frame)
}

struct ReadQueue {
    input: Option<Input>,
    counts: PortCounts,
}

impl Queue for ReadQueue {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        let Some(input) = &mut self.input else { return };
        input.advance();
        let Some(chunk) = &input.current else { return };
        let mut annotations = LazyGuard::default();
        for entry in chunk.entries[input.next..].iter().take(limit) {
            let packet = &chunk.bytes[entry.packet.clone()];
            let made = match make(packet, entry, input.mtu, pool) {
                Made::NoBuffer => break,
                Made::Unusable => None,
                Made::Frame(frame) => Some(frame),
            };
            input.next += 1;
            self.counts.count_received(made.as_ref().map_or(packet.len(), |frame| frame.len()));
            let Some(mut frame) = made else {
                if entry.usable {
                    input.untranslated = Some(entry.record.link_type);
                }
                pool.counters.dropped.add(reason::LINK_TYPE, 1);
                continue;
            };
            input.translated = true;
            frame.set_origin(arrival.port, Time::from_nanos(entry.record.unix_nanos));
            frame.set_mark(entry.round);
            let mut annotation = entry.interface;
            if !entry.options.is_empty() {
                let options = &chunk.options[entry.options.clone()];
                let fcs_len = if input.mtu.is_none() { entry.fcs_len } else { 0 };
                annotation = annotations.get().add_packet(
                    frame.timestamp(),
                    entry.interface,
                    fcs_len,
                    options,
                );
            }
            frame.set_annotation(annotation);
            let is_large = frame.is_large();
            out.push(frame);
            // The pool has room for the segments of one frame of this size, not of a batch.
            if is_large {
                break;
            }
        }
        input.show_progress();
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        pool.discard_all(frames.drain(..), reason::READ_ONLY);
        0
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::new(Offloads::SuperFrames)
    }

    fn rx_state(&self) -> RxState<'_> {
        let source = match &self.input {
            None => RxSource::TxOnly,
            Some(Input { ended: true, .. }) => RxSource::Ended,
            Some(input) => RxSource::OnDemand { ready: input.current.is_some() },
        };
        source.into()
    }

    fn stats(&mut self) -> QueueStats {
        self.counts.into()
    }
}
