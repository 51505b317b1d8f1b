//! A file as the destination of frames. Each slice fills buffers with finished records, and one
//! thread writes them out.

use super::annotations::{self, LazyGuard};
use super::files::Files;
use super::interfaces::{Interfaces, Origin};
use crate::base::account::{PortCounts, reason};
use crate::base::error::OrExplain;
use crate::files::{Series, folder_of};
use crate::frame::{CountedPool, Offloads};
use crate::port::classifier::Filter;
use crate::port::{
    Arrival, Backend, Capabilities, Driver, Host, Losses, Opened, PortSpec, Queue, QueueStats,
    Queues, RxSource, RxState, SliceResources,
};
use crate::sys::memory::prefetch_to_write;
use crate::sys::run_signals::RunSignals;
use crate::{Error, Frame, Result};
use netslice_wire::capture::{Format, LinkType, MAX_RECORD};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

const BUFFER: usize = 512 << 10;
const BUFFERS: usize = 8;

/// Finished records on their way from a slice to the writer thread, and back.
struct Buffer {
    records: Vec<u8>,
    count: u64,
    slice: usize,
    losses: Losses,
    /// Set by the writer: how many of the records are in no file.
    unwritten: u64,
}

type SharedInterfaces = Arc<Mutex<Interfaces>>;

/// The driver of a `pcap:` port that writes.
pub struct PcapWriter {
    spec: PortSpec,
    format: Format,
    filter: Option<Filter>,
    /// The link type, if frames come from a device. The file then appears before the first of them.
    live: Option<LinkType>,
}

impl PcapWriter {
    /// Checks that the file could be written. It is not touched until the run has started.
    pub fn check(spec: &PortSpec, live: Option<LinkType>) -> Result<Self> {
        let file = &spec.file;
        let refuse = |cause: &str, fix: &str| Err(Error::new(spec, cause).fix(fix));
        let extension = file.path.extension().unwrap_or_default().to_ascii_lowercase();
        let path = &file.path;
        if extension == "gz" {
            return refuse(
                "captures are not compressed as they are written",
                "write to - and pipe that into gzip",
            );
        } else if file.keep.is_some() && !file.rotates() {
            return refuse(
                "keeping some files needs rotation",
                "also give a size, time or count to rotate at",
            );
        } else if file.is_standard_stream() && file.rotates() {
            return refuse("standard output cannot be rotated", "write to a file");
        } else if file.is_standard_stream() && io::stdout().is_terminal() {
            return refuse(
                "standard output is a terminal",
                "pipe it into a program, such as `wireshark -k -i -`",
            );
        } else if path.is_dir() && !file.rotates() {
            return refuse("it is a folder", "name a file");
        } else if !file.is_standard_stream() {
            let target = if path.exists() && !file.rotates() { path } else { folder_of(path) };
            accessat(CWD, target, Access::WRITE_OK, AtFlags::EACCESS)
                .or_explain(spec, "write there")?;
        }
        if file.rotates() {
            Series::of_capture(path).existing().or_explain(spec, "list the earlier files")?;
        }
        let by_name =
            if extension == "pcap" || extension == "cap" { Format::Pcap } else { Format::Pcapng };
        let filter = spec.filter.as_deref().map(Filter::new).transpose()?;
        Ok(PcapWriter { spec: spec.clone(), format: file.format.unwrap_or(by_name), filter, live })
    }

    fn snap(&self) -> usize {
        self.spec.file.snap.unwrap_or(MAX_RECORD)
    }

    /// The writer thread. It writes each buffer, and returns it to its slice.
    fn run(
        &self,
        buffers: &Receiver<Buffer>,
        return_channels: &[SyncSender<Buffer>],
        interfaces: &SharedInterfaces,
        signals: &RunSignals,
    ) {
        let mut files = Files::new(self.spec.file.clone(), self.format, self.snap() as u32);
        let mut losses = vec![Losses::default(); return_channels.len()];
        let mut started = false;
        let mut result = Ok(());
        loop {
            let wait = match files.time_left() {
                Some(left) if result.is_ok() => left,
                _ => Duration::from_secs(3600),
            };
            let buffer = match buffers.recv_timeout(wait) {
                Ok(buffer) => Some(buffer),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => break,
            };
            let before = files.written;
            if let Some(buffer) = &buffer {
                started = true;
                losses[buffer.slice] = buffer.losses;
                files.losses = losses.iter().copied().fold(Losses::default(), Losses::plus);
                let interfaces = interfaces.lock().unwrap_or_else(PoisonError::into_inner);
                files.interfaces.extend(interfaces.since(files.interfaces.len()));
            }
            if result.is_ok() {
                if let Some(buffer) = &buffer
                    && buffer.count > 0
                {
                    result = files.write(&buffer.records, buffer.count);
                } else if started
                    && (self.live.is_some() || before > 0)
                    && signals.failure.get().is_none()
                {
                    result = files.tick();
                }
            }
            self.report(&result, signals);
            if let Some(mut buffer) = buffer {
                buffer.unwritten = buffer.count - (files.written - before);
                let _ = return_channels[buffer.slice].send(buffer);
            }
        }
        if result.is_ok() {
            // A run that failed before its first packet leaves an old file as it was.
            let empty = started
                && files.written == 0
                && self.live.is_none()
                && signals.failure.get().is_none();
            if empty {
                result = files.tick();
            }
            self.report(&result.and_then(|()| files.close()), signals);
        }
    }

    fn report(&self, result: &io::Result<()>, signals: &RunSignals) {
        if let (Err(error), None) = (result, signals.failure.get()) {
            signals.fail(
                Error::io(&self.spec, "write", error).fix("what was written before can be read"),
            );
        }
    }
}

/// Waits for the writer when the last queue lets go of it.
struct WriterThread(Option<JoinHandle<()>>);

impl Drop for WriterThread {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}

impl Driver for PcapWriter {
    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let this = Arc::<PcapWriter>::from(self);
        let interfaces = this.live.map(Interfaces::of_device).unwrap_or_default();
        let interfaces = SharedInterfaces::new(interfaces.into());
        let (writer, buffers) = sync_channel(BUFFERS * resources.len());
        let (return_channels, returns): (Vec<_>, Vec<_>) =
            resources.iter().map(|_| sync_channel(BUFFERS)).unzip();
        let port = Arc::clone(&this);
        let described = Arc::clone(&interfaces);
        let signals = Arc::clone(&resources[0].signals);
        let thread = std::thread::Builder::new().name("writer".into());
        let thread =
            thread.spawn(move || port.run(&buffers, &return_channels, &described, &signals));
        let thread = Arc::new(WriterThread(Some(thread.or_explain(&this.spec, "start a thread")?)));
        let queue = |(slice, returned)| {
            let buffer = |_| Buffer {
                records: Vec::with_capacity(BUFFER),
                count: 0,
                slice,
                losses: Losses::default(),
                unwritten: 0,
            };
            CaptureQueue {
                spare: (0..BUFFERS).map(buffer).collect(),
                writer: writer.clone(),
                returned,
                port: Arc::clone(&this),
                interfaces: Arc::clone(&interfaces),
                last_interface: None,
                indices: HashMap::new(),
                signals: Arc::clone(&resources[0].signals),
                has_failed: false,
                losses: None,
                counts: PortCounts::default(),
                _thread: Arc::clone(&thread),
            }
        };
        let queues: Vec<_> = returns.into_iter().enumerate().map(queue).map(Box::new).collect();
        drop(writer);
        let mode = if this.format == Format::Pcap { "write pcap" } else { "write pcapng" };
        Ok(Opened::new(Backend::Pcap, mode, "batch")
            .with_queues(queues.into_iter().map(Queues::Capture)))
    }
}

/// One slice's queue to the writer thread. `writer` is dropped before `_thread`, because the thread
/// ends only when all senders are gone.
pub struct CaptureQueue {
    /// The buffers that the writer does not have. The last one is being filled.
    spare: Vec<Buffer>,
    writer: SyncSender<Buffer>,
    returned: Receiver<Buffer>,
    port: Arc<PcapWriter>,
    interfaces: SharedInterfaces,
    /// The answers that `interfaces` has given, so that it is locked once for each.
    indices: HashMap<Origin, u32>,
    last_interface: Option<(Origin, u32)>,
    signals: Arc<RunSignals>,
    /// Whether a frame did not fit the format. Later ones are not written, so that the file has no
    /// gap.
    has_failed: bool,
    /// The slice's losses as they were last reported to the writer.
    losses: Option<Losses>,
    counts: PortCounts,
    _thread: Arc<WriterThread>,
}

impl CaptureQueue {
    /// Hands the buffer that is being filled to the writing thread, with the slice's losses so far.
    pub fn flush(&mut self, losses: Losses, pool: &mut CountedPool) {
        self.collect(pool);
        let losses_changed = self.losses.replace(losses) != Some(losses);
        if losses_changed || self.spare.last().is_some_and(|last| last.count > 0) {
            self.hand_over();
        }
    }

    /// The index of a frame's interface in the file. The error says why the format has none for it.
    #[inline]
    fn interface(&mut self, origin: Origin, annotations: &mut LazyGuard) -> Result<u32, String> {
        match self.last_interface {
            Some((last, index)) if last == origin => Ok(index),
            _ => self.look_up_interface(origin, annotations),
        }
    }

    #[inline(never)]
    fn look_up_interface(
        &mut self,
        origin: Origin,
        annotations: &mut LazyGuard,
    ) -> Result<u32, String> {
        let index = match self.indices.get(&origin) {
            Some(&index) => index,
            None => {
                let known = annotations.get();
                let mut interfaces = self.interfaces.lock().unwrap_or_else(PoisonError::into_inner);
                let index = interfaces.index_of(origin, self.port.format, known)?;
                self.indices.insert(origin, index);
                index
            }
        };
        self.last_interface = Some((origin, index));
        Ok(index)
    }

    /// Ends the run, because of a frame that only pcapng can hold.
    #[cold]
    fn refuse(&mut self, cause: String, pool: &mut CountedPool) {
        self.has_failed = true;
        self.signals.fail(Error::new(&self.port.spec, cause).fix("write pcapng"));
        pool.counters.dropped.add(reason::WRITE_FAILED, 1);
    }

    fn hand_over(&mut self) {
        if let Some(buffer) = self.spare.pop() {
            let _ = self.writer.send(Buffer { losses: self.losses.unwrap_or_default(), ..buffer });
        }
    }

    fn take_back(&mut self, mut buffer: Buffer, pool: &mut CountedPool) {
        self.counts.sent -= buffer.unwritten;
        pool.counters.dropped.add(reason::WRITE_FAILED, buffer.unwritten);
        buffer.records.clear();
        buffer.count = 0;
        // The buffer is used next, while it is still in a cache.
        let filling = self.spare.last().is_some_and(|last| last.count > 0);
        self.spare.insert(self.spare.len() - usize::from(filling), buffer);
    }

    fn collect(&mut self, pool: &mut CountedPool) {
        while let Ok(buffer) = self.returned.try_recv() {
            self.take_back(buffer, pool);
        }
    }

    /// Appends the record of `frame`, or counts it as dropped. Returns false if no buffer is free.
    #[inline]
    fn write(
        &mut self,
        frame: &Frame,
        annotations: &mut LazyGuard,
        pool: &mut CountedPool,
    ) -> bool {
        let mut record = frame.record();
        let len = frame.len() + record.missing as usize;
        if self.port.filter.as_ref().is_some_and(|filter| !filter.matches(frame, len)) {
            pool.counters.dropped.add(reason::FILTERED, 1);
            return true;
        }
        if self.has_failed {
            pool.counters.dropped.add(reason::WRITE_FAILED, 1);
            return true;
        }
        if record.unix_nanos > self.port.format.latest_time() {
            self.refuse(too_late(record.unix_nanos), pool);
            return true;
        }

        let number = frame.annotation();
        let has_options = annotations::names_packet(number);
        let mut origin = Origin { interface: number, link_type: record.link_type, fcs_len: None };
        if has_options {
            let noted = annotations.get().packet(number, frame.timestamp());
            origin.interface = noted.map_or(annotations::NONE, |noted| noted.interface);
            origin.fcs_len = noted.map(|noted| noted.fcs_len);
        }
        let interface = match self.interface(origin, annotations) {
            Ok(index) => index,
            Err(cause) => {
                self.refuse(cause, pool);
                return true;
            }
        };
        let noted =
            if has_options { annotations.get().packet(number, frame.timestamp()) } else { None };

        let packet = &frame[..frame.len().min(self.port.snap())];
        record.missing = (len - packet.len()) as u32;
        let needed =
            packet.len() + noted.map_or(0, |it| it.options.len()) + Format::RECORD_OVERHEAD;
        if self
            .spare
            .last()
            .is_some_and(|last| last.count > 0 && last.records.len() + needed > BUFFER)
        {
            self.hand_over();
        }
        let Some(buffer) = self.spare.last_mut() else { return false };
        let format = self.port.format;
        let out = &mut buffer.records;
        prefetch_to_write(out.as_ptr_range().end.wrapping_add(1024));
        match noted {
            None => format.record(interface, record, packet, out),
            Some(noted) => format.annotated_record(interface, record, packet, &noted.options, out),
        }
        if has_options && (noted.is_none() || format == Format::Pcap) {
            pool.counters.custom.add("options_not_copied", 1);
        }
        buffer.count += 1;
        self.counts.count_sent(packet.len());
        true
    }
}

#[cold]
fn too_late(unix_nanos: u64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_nanos(unix_nanos);
    format!(
        "a packet's time is {}, and pcap's clock ends in 2106",
        humantime::format_rfc3339_seconds(time)
    )
}

impl Queue for CaptureQueue {
    fn receive(&mut self, _: usize, _: Arrival, _: &mut Vec<Frame>, _: &mut CountedPool) {}

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        self.collect(pool);
        let mut annotations = LazyGuard::default();
        let taken =
            frames.iter().take_while(|frame| self.write(frame, &mut annotations, pool)).count();
        for frame in frames.drain(..taken) {
            pool.buffers.free(frame);
        }
        0
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::new(Offloads::SuperFrames)
    }

    fn rx_state(&self) -> RxState<'_> {
        RxSource::TxOnly.into()
    }

    fn stats(&mut self) -> QueueStats {
        self.counts.into()
    }

    fn close(mut self: Box<Self>, _: &'static str, pool: &mut CountedPool) -> PortCounts {
        // This runs twice, since at first there may be no buffer to carry the last counts.
        for _ in 0..2 {
            self.hand_over();
            while self.spare.len() < BUFFERS
                && let Ok(buffer) = self.returned.recv()
            {
                self.take_back(buffer, pool);
            }
        }
        self.counts
    }
}
