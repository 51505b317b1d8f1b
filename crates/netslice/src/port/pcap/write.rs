//! A file as the destination of frames. Each slice fills buffers with finished records, and one
//! thread writes them out.

use super::files::Files;
use crate::account::{PortCounts, reason};
use crate::error::OrExplain;
use crate::port::classifier::Filter;
use crate::port::{Arrival, Backend, Host, Losses, Opened, PortSpec, Queue, Seat, Source};
use crate::slice::Signals;
use crate::stage::{Offloads, Stock};
use crate::sys::memory::prefetch_to_write;
use crate::{Error, Frame, Result};
use netslice_wire::capture::{Format, LinkType, MAX_RECORD};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use std::io::{self, IsTerminal};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

const BUFFER: usize = 512 << 10;
const BUFFERS: usize = 8;

struct Buffer {
    records: Vec<u8>,
    count: u64,
    slice: usize,
    losses: Losses,
    /// Set by the writer: how many of the records are in no file.
    unwritten: u64,
}

/// The link types seen so far. A record's interface is its type's place here.
type LinkTypes = Arc<Mutex<Vec<LinkType>>>;

pub struct Writing {
    spec: PortSpec,
    format: Format,
    filter: Option<Filter>,
    /// Whether frames come from a device, so that the file is to appear before the first of them.
    live: bool,
}

impl Writing {
    /// Checks that the file could be written. It is not touched until the run has started.
    pub fn check(spec: &PortSpec, live: bool) -> Result<Self> {
        let (file, refuse) =
            (&spec.file, |cause: &str, fix: &str| Err(Error::new(spec, cause).fix(fix)));
        let extension = file.path.extension().unwrap_or_default().to_ascii_lowercase();
        let path = Files::path(file, 1);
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
        } else if path.is_dir() {
            return refuse("it is a folder", "name a file");
        } else if !file.is_standard_stream() {
            let folder = path
                .parent()
                .filter(|folder| !folder.as_os_str().is_empty())
                .unwrap_or(".".as_ref());
            let target = if path.exists() { &path } else { folder };
            accessat(CWD, target, Access::WRITE_OK, AtFlags::EACCESS)
                .or_explain(spec, "write there")?;
        }
        let by_name =
            if extension == "pcap" || extension == "cap" { Format::Pcap } else { Format::Pcapng };
        let filter = spec.filter.as_deref().map(Filter::new).transpose()?;
        Ok(Writing { spec: spec.clone(), format: file.format.unwrap_or(by_name), filter, live })
    }

    fn snap(&self) -> usize {
        self.spec.file.snap.unwrap_or(MAX_RECORD)
    }

    fn run(
        &self,
        buffers: &Receiver<Buffer>,
        homes: &[SyncSender<Buffer>],
        link_types: &LinkTypes,
        signals: &Signals,
    ) {
        let mut files = Files::new(self.spec.file.clone(), self.format, self.snap() as u32);
        let (mut losses, mut started, mut result) =
            (vec![Losses::default(); homes.len()], false, Ok(()));
        loop {
            let wait =
                files.time_left().filter(|_| result.is_ok()).unwrap_or(Duration::from_secs(3600));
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
                files
                    .link_types
                    .clone_from(&link_types.lock().unwrap_or_else(PoisonError::into_inner));
            }
            result = result.and_then(|()| match &buffer {
                Some(buffer) if buffer.count > 0 => files.write(&buffer.records, buffer.count),
                _ if started && (self.live || before > 0) && signals.failure.get().is_none() => {
                    files.tick()
                }
                _ => Ok(()),
            });
            self.report(&result, signals);
            if let Some(mut buffer) = buffer {
                buffer.unwritten = buffer.count - (files.written - before);
                let _ = homes[buffer.slice].send(buffer);
            }
        }
        if result.is_ok() {
            // A run that failed before its first packet leaves an old file as it was.
            let empty =
                started && files.written == 0 && !self.live && signals.failure.get().is_none();
            self.report(
                &if empty { files.tick() } else { Ok(()) }.and_then(|()| files.close()),
                signals,
            );
        }
    }

    fn report(&self, result: &io::Result<()>, signals: &Signals) {
        if let (Err(error), None) = (result, signals.failure.get()) {
            signals.fail(
                Error::io(&self.spec, "write", error).fix("what was written before can be read"),
            );
        }
    }
}

/// Waits for the writer when the last queue lets go of it.
struct Thread(Option<JoinHandle<()>>);

impl Drop for Thread {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl Backend for Writing {
    fn open(self: Box<Self>, seats: &mut [Seat<'_>], _: &Host) -> Result<Opened> {
        let this = Arc::<Writing>::from(self);
        let link_types = LinkTypes::new(Mutex::new(
            this.live.then_some(LinkType::ETHERNET).into_iter().collect(),
        ));
        let (writer, buffers) = sync_channel(BUFFERS * seats.len());
        let (homes, returns): (Vec<_>, Vec<_>) =
            seats.iter().map(|_| sync_channel(BUFFERS)).unzip();
        let (port, types, signals) =
            (Arc::clone(&this), Arc::clone(&link_types), Arc::clone(&seats[0].signals));
        let thread = std::thread::Builder::new().name("writer".into());
        let thread = thread.spawn(move || port.run(&buffers, &homes, &types, &signals));
        let thread = Arc::new(Thread(Some(thread.or_explain(&this.spec, "start a thread")?)));
        let queue = |(slice, returned)| {
            let buffer = |_| Buffer {
                records: Vec::with_capacity(BUFFER),
                count: 0,
                slice,
                losses: Losses::default(),
                unwritten: 0,
            };
            WriteQueue {
                spare: (0..BUFFERS).map(buffer).collect(),
                writer: writer.clone(),
                returned,
                port: Arc::clone(&this),
                link_types: Arc::clone(&link_types),
                interface: None,
                losses: None,
                counts: PortCounts::default(),
                _thread: Arc::clone(&thread),
            }
        };
        let queues = returns.into_iter().enumerate().map(queue).collect();
        drop(writer);
        let mode = if this.format == Format::Pcap { "write pcap" } else { "write pcapng" };
        Ok(Opened::new("pcap", mode, "batch").with_one_queue_each(queues))
    }
}

/// The sender comes before the thread, which ends when all senders are gone.
struct WriteQueue {
    /// The last one is being filled.
    spare: Vec<Buffer>,
    writer: SyncSender<Buffer>,
    returned: Receiver<Buffer>,
    port: Arc<Writing>,
    link_types: LinkTypes,
    /// The last link type written, and its interface if the format allows it one.
    interface: Option<(LinkType, Option<u32>)>,
    /// As last told to the writer.
    losses: Option<Losses>,
    counts: PortCounts,
    _thread: Arc<Thread>,
}

impl WriteQueue {
    #[inline]
    fn interface(&mut self, link_type: LinkType) -> Option<u32> {
        if self.interface.is_none_or(|(last, _)| last != link_type) {
            let mut known = self.link_types.lock().unwrap_or_else(PoisonError::into_inner);
            if !known.contains(&link_type)
                && (known.is_empty() || self.port.format == Format::Pcapng)
            {
                known.push(link_type);
            }
            self.interface = Some((
                link_type,
                known.iter().position(|&one| one == link_type).map(|id| id as u32),
            ));
        }
        self.interface?.1
    }

    fn hand_over(&mut self) {
        if let Some(buffer) = self.spare.pop() {
            let _ = self.writer.send(Buffer { losses: self.losses.unwrap_or_default(), ..buffer });
        }
    }

    fn take_back(&mut self, mut buffer: Buffer, stock: &mut Stock) {
        self.counts.sent -= buffer.unwritten;
        stock.books.dropped.add(reason::WRITE_FAILED, buffer.unwritten);
        buffer.records.clear();
        buffer.count = 0;
        // Next in line, while it is still in a cache.
        let filling = self.spare.last().is_some_and(|last| last.count > 0);
        self.spare.insert(self.spare.len() - usize::from(filling), buffer);
    }

    fn collect(&mut self, stock: &mut Stock) {
        while let Ok(buffer) = self.returned.try_recv() {
            self.take_back(buffer, stock);
        }
    }

    /// Returns false if there is no buffer for it now.
    #[inline]
    fn write(&mut self, frame: &Frame, stock: &mut Stock) -> bool {
        let mut record = frame.record();
        let len = frame.len() + record.missing as usize;
        if self.port.filter.as_ref().is_some_and(|filter| !filter.matches(frame, len)) {
            stock.books.dropped.add(reason::FILTERED, 1);
            return true;
        }
        let Some(interface) = self.interface(record.link_type) else {
            stock.books.dropped.add(reason::LINK_TYPE, 1);
            return true;
        };
        let packet = &frame[..frame.len().min(self.port.snap())];
        record.missing = (len - packet.len()) as u32;
        if self.spare.last().is_some_and(|last| {
            last.records.len() + packet.len() + Format::RECORD_OVERHEAD > BUFFER
        }) {
            self.hand_over();
        }
        let Some(buffer) = self.spare.last_mut() else { return false };
        prefetch_to_write(buffer.records.as_ptr_range().end.wrapping_add(1024));
        self.port.format.record(interface, record, packet, &mut buffer.records);
        buffer.count += 1;
        self.counts.count_sent(packet.len());
        true
    }
}

impl Queue for WriteQueue {
    fn receive(&mut self, _: usize, _: Arrival, _: &mut Vec<Frame>, _: &mut Stock) {}

    fn send(&mut self, frames: &mut Vec<Frame>, stock: &mut Stock) {
        self.collect(stock);
        let taken = frames.iter().take_while(|frame| self.write(frame, stock)).count();
        frames.drain(..taken).for_each(|frame| stock.pool.free(frame));
    }

    fn offloads(&self) -> Offloads {
        Offloads::SuperFrames
    }

    fn records(&self) -> bool {
        true
    }

    fn rest(&mut self, losses: Losses, stock: &mut Stock) {
        self.collect(stock);
        let news = self.losses.replace(losses) != Some(losses);
        if news || self.spare.last().is_some_and(|last| last.count > 0) {
            self.hand_over();
        }
    }

    fn source(&self) -> Source<'_> {
        Source::Silent
    }

    fn counts(&mut self) -> PortCounts {
        self.counts
    }

    fn close(mut self: Box<Self>, _: &'static str, stock: &mut Stock) -> PortCounts {
        // Twice, since at first there may be no buffer to carry the last counts.
        for _ in 0..2 {
            self.hand_over();
            while let Some(buffer) =
                (self.spare.len() < BUFFERS).then(|| self.returned.recv().ok()).flatten()
            {
                self.take_back(buffer, stock);
            }
        }
        self.counts
    }
}
