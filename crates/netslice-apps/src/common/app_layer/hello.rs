//! Reads a ClientHello or a ServerHello (RFC 8446 §4.1): its server name, version and JA3 fingerprint.

use super::encoding::write_hex;
use super::tls::counted;
use super::{Buffer, Fields};
use md5::{Digest, Md5};

const SERVER_NAME: u16 = 0;
const SUPPORTED_GROUPS: u16 = 10;
const POINT_FORMATS: u16 = 11;
const SUPPORTED_VERSIONS: u16 = 43;
const RANDOM_LEN: usize = 32;

struct Hello<'a> {
    version: u16,
    cipher_suites: &'a [u8],
    extensions: &'a [u8],
}

/// The numbers of a list, without those that clients make up to keep servers tolerant (RFC 8701).
fn numbers(list: &[u8]) -> impl Iterator<Item = u16> {
    list.as_chunks().0.iter().map(|&it| u16::from_be_bytes(it)).filter(|&it| !is_grease(it))
}

fn is_grease(number: u16) -> bool {
    number & 0x0f0f == 0x0a0a && number >> 8 == number & 0xff
}

fn write_list(list: impl Iterator<Item = u16>, out: &mut Vec<u8>) {
    for (index, number) in list.enumerate() {
        if index > 0 {
            out.push(b'-');
        }
        super::encoding::decimal(number.into(), out);
    }
}

impl<'a> Hello<'a> {
    fn parse(mut rest: &'a [u8], is_server: bool) -> Option<Self> {
        let version = u16::from_be_bytes(*rest.split_off(..2 + RANDOM_LEN)?.first_chunk()?);
        let _session = counted(&mut rest, 1)?;
        let cipher_suites = if is_server { rest.split_off(..2)? } else { counted(&mut rest, 2)? };
        let _compression = if is_server { rest.split_off(..1)? } else { counted(&mut rest, 1)? };
        Some(Hello {
            version,
            cipher_suites,
            extensions: counted(&mut rest, 2).unwrap_or_default(),
        })
    }

    fn extensions(&self) -> impl Iterator<Item = (u16, &'a [u8])> + use<'a> {
        let mut rest = self.extensions;
        std::iter::from_fn(move || {
            let kind = u16::from_be_bytes(*rest.split_off(..2)?.first_chunk()?);
            Some((kind, counted(&mut rest, 2)?))
        })
    }

    fn extension(&self, kind: u16) -> Option<&'a [u8]> {
        self.extensions().find(|it| it.0 == kind).map(|it| it.1)
    }

    /// The list that is all of an extension.
    fn list(&self, kind: u16, width: usize) -> &'a [u8] {
        self.extension(kind).and_then(|mut body| counted(&mut body, width)).unwrap_or_default()
    }

    /// As rules name it.
    fn version_name(&self, is_server: bool) -> &'static str {
        let supported = match is_server {
            true => self.extension(SUPPORTED_VERSIONS).unwrap_or_default(),
            false => self.list(SUPPORTED_VERSIONS, 1),
        };
        match numbers(supported).next().unwrap_or(self.version) {
            0x0300 => "SSLv3",
            0x0301 => "TLSv1",
            0x0302 => "TLS 1.1",
            0x0303 => "TLS 1.2",
            0x0304 | 0x7f00..=0x7fff => "TLS 1.3",
            _ => "UNDETERMINED",
        }
    }

    fn write_ja3(&self, is_server: bool, out: &mut Vec<u8>) {
        write_list([self.version].into_iter(), out);
        out.push(b',');
        write_list(numbers(self.cipher_suites), out);
        out.push(b',');
        write_list(self.extensions().map(|it| it.0).filter(|&it| !is_grease(it)), out);
        if !is_server {
            out.push(b',');
            write_list(numbers(self.list(SUPPORTED_GROUPS, 2)), out);
            out.push(b',');
            write_list(self.list(POINT_FORMATS, 1).iter().map(|&it| it.into()), out);
        }
    }
}

pub fn read(body: &[u8], is_server: bool, fields: &mut Fields) {
    let Some(hello) = Hello::parse(body, is_server) else { return };
    fields.add_bytes(Buffer::TlsVersion, hello.version_name(is_server).as_bytes());
    // The list's first entry has a type, and then the name (RFC 6066 §3).
    let name = hello.list(SERVER_NAME, 2).get(1..).and_then(|mut entry| counted(&mut entry, 2));
    if !is_server && let Some(name) = name {
        fields.add_bytes(Buffer::ServerName, name);
    }
    let [text, hash] =
        if is_server { [Buffer::Ja3s, Buffer::Ja3sHash] } else { [Buffer::Ja3, Buffer::Ja3Hash] };
    fields.add(text, |out| hello.write_ja3(is_server, out));
    fields.add(hash, |out| {
        let start = out.len();
        hello.write_ja3(is_server, out);
        let digest = Md5::digest(&out[start..]);
        out.truncate(start);
        write_hex(&digest, "", out);
    });
}
