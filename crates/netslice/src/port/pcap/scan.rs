//! Turning a file into chunks of whole records.

use super::{FileSpec, annotations};
use crate::base::error::OrExplain;
use crate::port::{PortSpec, classifier::Filter};
use crate::{Error, Result};
use flate2::read::MultiGzDecoder;
use netslice_wire::capture::{Interface, LinkType, Parser, Record, Step};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::fd::AsFd;

/// A chunk is small enough to still be in a cache when the slice comes to it.
const CHUNK: usize = 256 << 10;
/// A time later than this, three years after the epoch, is taken to come from a real clock.
const REAL_CLOCK: u64 = 100_000_000_000_000_000;
const GZIP: [u8; 2] = [0x1f, 0x8b];

/// One packet in a [`Chunk`].
pub struct Entry {
    pub packet: Range<usize>,
    pub record: Record,
    /// How many bytes at the end of the original packet are its FCS.
    pub fcs_len: u8,
    /// The number of its interface in [`annotations`].
    pub interface: u16,
    /// Where its comments and other options are in [`Chunk::options`].
    pub options: Range<usize>,
    /// Which pass over the file this is, with `loop=`.
    pub round: u32,
    /// False if the filter cannot judge its link type.
    pub usable: bool,
}

/// A piece of the file, with the packets in it that match the filter.
#[derive(Default)]
pub struct Chunk {
    pub bytes: Vec<u8>,
    pub entries: Vec<Entry>,
    pub options: Vec<u8>,
    /// The share of all rounds that is read with this chunk, if that is known.
    pub progress: Option<f64>,
    /// In the last chunk: a warning if the file was cut short, or what went wrong.
    pub end: Option<Result<Option<String>>>,
}

/// Moves the times of each round to after those of the one before.
#[derive(Default)]
struct Timeline {
    span: Option<(u64, u64)>,
    packets: u64,
    shift: u64,
}

impl Timeline {
    fn place(&mut self, nanos: u64) -> u64 {
        self.packets += 1;
        // A zero is a record without a time, unless the file's clock really starts there.
        let (first, latest) = self.span.get_or_insert((nanos, nanos));
        if nanos == 0 && *latest > REAL_CLOCK {
            return 0;
        } else if *first == 0 && nanos > REAL_CLOCK {
            *first = nanos;
        }
        *latest = nanos.max(*latest);
        nanos.saturating_add(self.shift)
    }

    /// Starts a round one average inter-packet gap after the end of the last.
    fn next_round(&mut self) {
        let span = self.span.map_or(0, |(first, latest)| latest - first);
        let gap = span / std::mem::take(&mut self.packets).saturating_sub(1).max(1);
        self.shift = self.shift.saturating_add(span).saturating_add(gap);
    }
}

/// The reader thread's state.
pub struct Scanner {
    spec: PortSpec,
    /// The file and its length, if it can be read again.
    regular: Option<(File, u64)>,
    input: Box<dyn Read + Send>,
    parser: Parser,
    /// Whether packets stay as they were recorded, and do not become Ethernet without an FCS.
    is_verbatim: bool,
    /// The numbers in [`annotations`] of the current section's interfaces.
    interfaces: Vec<u16>,
    /// The start of a record that the last chunk could not hold.
    carried: Vec<u8>,
    /// Bytes of this round that have been parsed, after any decompression.
    offset: u64,
    round: u64,
    timeline: Timeline,
    /// The filter, compiled for each link type and byte order that has been met.
    filters: Vec<((LinkType, bool), Result<Filter>)>,
    warning: Option<String>,
}

impl Scanner {
    /// Blocks until a FIFO has a writer.
    pub fn open(spec: &PortSpec, is_verbatim: bool) -> Result<Self> {
        let file = if spec.file.is_standard_stream() {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(&spec.file.path)
        };
        let file = file.or_explain(spec, "open it")?;
        let len = file.metadata().ok().filter(|about| about.is_file()).map(|about| about.len());
        if len.is_none() && spec.file.loops.is_some_and(|loops| loops != 1) {
            return Err(Error::new(spec, "a pipe can be read only once").fix("loop over a file"));
        }
        let regular = match len {
            Some(len) => Some((file.try_clone().or_explain(spec, "open it")?, len)),
            None => None,
        };
        Ok(Scanner {
            regular,
            input: decompressed(file).or_explain(spec, "read it")?,
            spec: spec.clone(),
            parser: Parser::default(),
            is_verbatim,
            interfaces: Vec::new(),
            carried: Vec::new(),
            offset: 0,
            round: 0,
            timeline: Timeline::default(),
            filters: Vec::new(),
            warning: None,
        })
    }

    fn rounds(&self) -> u64 {
        let FileSpec { loops, .. } = self.spec.file;
        loops.map_or(1, |loops| if loops == 0 { u64::MAX } else { loops })
    }

    pub fn fill(&mut self, chunk: &mut Chunk) {
        chunk.entries.clear();
        chunk.options.clear();
        chunk.end = self.scan(chunk).map(|ended| ended.then(|| self.warning.take())).transpose();
        let rounds = self.rounds();
        let round = self.round as f64;
        chunk.progress = None;
        if rounds < u64::MAX
            && let Some((file, len)) = &mut self.regular
        {
            let within = file.stream_position().unwrap_or(0) as f64 / (*len).max(1) as f64;
            chunk.progress = Some(((round + within) / rounds as f64).min(1.0));
        }
    }

    /// Returns whether the last round has ended.
    fn scan(&mut self, chunk: &mut Chunk) -> Result<bool> {
        let mut at = 0;
        let mut len = self.carried.len();
        chunk.bytes.resize(CHUNK.max(len), 0);
        chunk.bytes.shrink_to(2 * CHUNK);
        chunk.bytes[..len].copy_from_slice(&self.carried);
        loop {
            let needed = self.parse(chunk, &mut at, len)?;
            if at == 0 && needed > chunk.bytes.len() {
                chunk.bytes.resize(needed, 0);
            }
            // A pipe may stay silent for long, so what it gave goes on at once.
            if at + needed > chunk.bytes.len()
                || (self.regular.is_none() && !chunk.entries.is_empty())
            {
                self.carried.clear();
                self.carried.extend(&chunk.bytes[at..len]);
                return Ok(false);
            }
            let cut = match self.input.read(&mut chunk.bytes[len..]) {
                Ok(0) => at < len || self.offset == 0,
                Ok(more) => {
                    len += more;
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => true,
                Err(error) => return Err(Error::io(&self.spec, "read it", &error)),
            };
            if cut {
                let end = self.offset + (len - at) as u64;
                let whole = self.offset;
                self.warning = Some(format!(
                    "it is cut short at byte {end}; all before offset {whole} was read"
                ));
            }
            len = at;
            // A filter that suits none of the link types in the file is an error.
            if self.filters.iter().all(|(_, filter)| filter.is_err())
                && let Some((_, Err(error))) = self.filters.pop()
            {
                return Err(error);
            }
            if !self.rewind().or_explain(&self.spec, "read it again")? {
                return Ok(true);
            }
        }
    }

    /// Lists the whole records from `at` to `len`, and returns how many bytes the next one needs.
    fn parse(&mut self, chunk: &mut Chunk, at: &mut usize, len: usize) -> Result<usize> {
        loop {
            let step = self.parser.step(&chunk.bytes[*at..len]).map_err(|damage| {
                Error::new(&self.spec, format!("at offset {}, {damage}", self.offset))
                    .fix("name a pcap or pcapng file, plain or gzipped; `pcapfix` may mend a damaged one")
            })?;
            let used = match step {
                Step::Needs(needed) => return Ok(needed),
                Step::Other(used) => {
                    if let Some(interface) = self.parser.take_interface() {
                        self.add_interface(interface);
                    }
                    used
                }
                Step::Packet(used, packet, mut record) => {
                    let packet = *at + packet.start..*at + packet.end;
                    let verdict = self.matches(&chunk.bytes[packet.clone()], record)?;
                    if verdict != Some(false) {
                        record.unix_nanos = self.timeline.place(record.unix_nanos);
                        let details = self.parser.details();
                        let interface = self.interfaces.get(details.interface).copied();
                        let options_start = chunk.options.len();
                        let block = &chunk.bytes[*at..*at + used];
                        self.parser.copy_options(block, self.is_verbatim, &mut chunk.options);
                        chunk.entries.push(Entry {
                            packet,
                            record,
                            fcs_len: details.fcs_len,
                            interface: interface.unwrap_or(annotations::NONE),
                            options: options_start..chunk.options.len(),
                            round: self.round as u32,
                            usable: verdict.is_some(),
                        });
                    }
                    used
                }
            };
            *at += used;
            self.offset += used as u64;
        }
    }

    fn add_interface(&mut self, mut interface: Interface) {
        if !self.is_verbatim {
            interface.link_type = LinkType::ETHERNET;
            interface.fcs_len = 0;
        }
        // A new section, or a new round, numbers its interfaces from zero.
        self.interfaces.truncate(self.parser.interface_count().saturating_sub(1));
        let previous = self.interfaces.last().copied().unwrap_or(annotations::NONE);
        let number = annotations::lock().add_interface(interface, previous);
        if number.is_none() {
            self.warning = Some("it has too many interfaces for a copy to keep them apart".into());
        }
        self.interfaces.push(number.unwrap_or(annotations::NONE));
    }

    /// Whether the filter matches a packet as it was recorded, like `tcpdump -r`. The answer is
    /// `None` if the filter does not compile for its link type.
    fn matches(&mut self, packet: &[u8], record: Record) -> Result<Option<bool>> {
        let Some(text) = &self.spec.filter else { return Ok(Some(true)) };
        let key = (record.link_type, self.parser.is_big_endian());
        let index = match self.filters.iter().position(|(known, _)| *known == key) {
            Some(index) => index,
            None => {
                let filter = Filter::compile(text, record.link_type, self.parser.is_big_endian());
                // An expression that fails for Ethernet too is a mistake, not an odd link type.
                if filter.is_err() {
                    Filter::new(text)?;
                }
                self.filters.push((key, filter));
                self.filters.len() - 1
            }
        };
        let (_, Ok(filter)) = &self.filters[index] else { return Ok(None) };
        Ok(Some(filter.matches(packet, packet.len() + record.missing as usize)))
    }

    /// Starts the next round, if there is one and it can hold any packet.
    fn rewind(&mut self) -> io::Result<bool> {
        let more = self.round + 1 < self.rounds() && self.timeline.packets > 0;
        if !more {
            return Ok(false);
        }
        let Some((file, _)) = &mut self.regular else { return Ok(false) };
        file.rewind()?;
        self.input = decompressed(file.try_clone()?)?;
        self.parser = Parser::default();
        self.offset = 0;
        self.round += 1;
        self.timeline.next_round();
        Ok(true)
    }
}

fn decompressed(file: File) -> io::Result<Box<dyn Read + Send>> {
    let mut magic = Vec::new();
    (&file).take(GZIP.len() as u64).read_to_end(&mut magic)?;
    let is_gzip = magic == GZIP;
    let whole = io::Cursor::new(magic).chain(file);
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) })
}
