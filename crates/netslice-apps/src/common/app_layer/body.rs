//! Collects the start of an HTTP body, and decompresses it.

use super::{Buffer, BufferEnd, Fields, mime};
use flate2::{Decompress, FlushDecompress, Status};

/// Only this much of a body is inspected, counted after decompression. Suricata has the same limit.
const LIMIT: usize = 100 << 10;
/// Inline, new bytes are inspected at once, together with this many before them.
const OVERLAP: usize = 4 << 10;
/// About what zlib allocates.
const INFLATER_BYTES: usize = 44 << 10;
const INFLATED_AT_ONCE: usize = 8 << 10;
/// A gzip file can have several members (RFC 1952 §2.2). Each costs a new inflater, so later ones stay packed.
const MAX_MEMBERS: u8 = 16;
const GZIP_MAGIC: u8 = 0x1f;

enum Decoder {
    Identity,
    /// The first byte tells gzip, zlib and bare deflate apart.
    Undecided,
    Inflating(Decompress),
}

pub struct Body {
    /// Where it begins in the bytes of its [`Fields`].
    start: usize,
    decoder: Decoder,
    /// How many compressed streams have ended.
    members: u8,
    is_response: bool,
    /// The boundary, if it is a form with several parts.
    boundary: Option<Vec<u8>>,
}

impl Body {
    /// Returns `None` if no rule reads such a body.
    pub fn new(is_response: bool, is_compressed: bool, fields: &Fields) -> Option<Self> {
        let is_wanted = fields.wanted.has(Buffer::FileData)
            || (!is_response && fields.wanted.has(Buffer::RequestBody));
        let boundary = if is_response { None } else { fields.get(Buffer::ContentType) };
        is_wanted.then(|| Body {
            start: fields.bytes.len(),
            decoder: if is_compressed { Decoder::Undecided } else { Decoder::Identity },
            members: 0,
            is_response,
            boundary: boundary.and_then(mime::boundary).map(Vec::from),
        })
    }

    pub fn memory(&self) -> usize {
        if matches!(self.decoder, Decoder::Inflating(_)) { INFLATER_BYTES } else { 0 }
    }

    /// Returns whether it takes more.
    pub fn push(&mut self, bytes: &[u8], fields: &mut Fields) -> bool {
        let limit = self.start + LIMIT;
        let out = &mut fields.bytes;
        if let (Decoder::Undecided, Some(first)) = (&self.decoder, bytes.first()) {
            self.decoder = match (first, self.members) {
                (&GZIP_MAGIC, ..MAX_MEMBERS) => Decoder::Inflating(Decompress::new_gzip(15)),
                // zlib's first byte names deflate and a window (RFC 1950 §2.2).
                (_, 0) => Decoder::Inflating(Decompress::new(first & 0x8f == 8)),
                // Most servers ignore a request's encoding, so what follows the stream counts too.
                _ => Decoder::Identity,
            };
        }
        let Decoder::Inflating(inflater) = &mut self.decoder else {
            out.extend_from_slice(&bytes[..bytes.len().min(limit - out.len())]);
            return out.len() < limit;
        };
        let first = inflater.total_in();
        while out.len() < limit {
            let rest = &bytes[(inflater.total_in() - first) as usize..];
            let (len, written) = (out.len(), inflater.total_out());
            out.resize(limit.min(len + INFLATED_AT_ONCE), 0);
            let room = out.len() - len;
            let status = inflater.decompress(rest, &mut out[len..], FlushDecompress::None);
            let new = (inflater.total_out() - written) as usize;
            out.truncate(len + new);
            match status {
                Ok(Status::Ok) if new == room => {}
                Ok(Status::Ok | Status::BufError) => return true,
                Ok(Status::StreamEnd) => {
                    let rest = &bytes[(inflater.total_in() - first) as usize..];
                    self.decoder = Decoder::Undecided;
                    self.members += 1;
                    return self.push(rest, fields);
                }
                // Browsers show a body that only claims to be compressed.
                Err(_) => {
                    self.decoder = Decoder::Identity;
                    return self.push(bytes, fields);
                }
            }
        }
        false
    }

    pub fn is_full(&self, fields: &Fields) -> bool {
        fields.bytes.len() >= self.start + LIMIT
    }

    /// Adds the buffers for the bytes from `new` on, while the body is still growing.
    pub fn show_since(&self, new: usize, fields: &mut Fields) {
        self.add_buffers(new.saturating_sub(OVERLAP).max(self.start), BufferEnd::Open, fields);
    }

    pub fn finish(self, end: BufferEnd, fields: &mut Fields) {
        let range = self.start..fields.bytes.len();
        self.add_buffers(self.start, end, fields);
        if let Some(boundary) = &self.boundary
            && !range.is_empty()
        {
            mime::add_files_of_parts(range, boundary, end, fields);
        }
    }

    fn add_buffers(&self, from: usize, end: BufferEnd, fields: &mut Fields) {
        let range = from..fields.bytes.len();
        if range.is_empty() {
            return;
        }
        if !self.is_response {
            fields.add_range(Buffer::RequestBody, range.clone(), from - self.start, end);
        }
        if self.boundary.is_none() {
            fields.add_range(Buffer::FileData, range, from - self.start, end);
        }
    }
}
