//! Writes JSON in printable ASCII, whatever bytes a packet has, and without allocating.

use super::record::{has_ports, write_time};
use crate::common::app_layer::encoding::decimal;
use crate::ids::escape;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use netslice::Time;
use netslice::wire::FlowKey;
use std::fmt::Display;
use std::io::Write;

/// The members of an object, or the elements of an array, for which the key is empty.
pub struct Json<'a>(pub &'a mut Vec<u8>);

impl Json<'_> {
    /// Adds members that are JSON already.
    pub fn members(&mut self, text: &[u8]) {
        self.key("").extend_from_slice(text);
    }

    fn key(&mut self, key: &str) -> &mut Vec<u8> {
        if !matches!(self.0.last(), None | Some(b'{' | b'[' | b'\n')) {
            self.0.push(b',');
        }
        if !key.is_empty() {
            for part in ["\"", key, "\":"] {
                self.0.extend_from_slice(part.as_bytes());
            }
        }
        self.0
    }

    /// `write` must append only what needs no escape.
    pub fn string(&mut self, key: &str, write: impl FnOnce(&mut Vec<u8>)) {
        self.key(key).push(b'"');
        write(self.0);
        self.0.push(b'"');
    }

    pub fn bytes(&mut self, key: &str, bytes: &[u8]) {
        self.string(key, |out| escape::json(bytes.iter().map(|&byte| byte.into()), out));
    }

    /// For text of our own, which needs no escape.
    pub fn text(&mut self, key: &str, text: impl Display) {
        self.string(key, |out| _ = write!(out, "{text}"));
    }

    pub fn time(&mut self, key: &str, time: Time) {
        self.string(key, |out| write_time(time, out));
    }

    pub fn base64(&mut self, key: &str, bytes: &[u8]) {
        self.string(key, |out| write_base64(bytes, out));
    }

    pub fn number(&mut self, key: &str, number: u64) {
        decimal(number, self.key(key));
    }

    pub fn flag(&mut self, key: &str, is_set: bool) {
        let _ = write!(self.key(key), "{is_set}");
    }

    pub fn object(&mut self, key: &str, write: impl FnOnce(&mut Self)) {
        self.key(key).push(b'{');
        write(self);
        self.0.push(b'}');
    }

    pub fn array(&mut self, key: &str, write: impl FnOnce(&mut Self)) {
        self.key(key).push(b'[');
        write(self);
        self.0.push(b']');
    }

    pub fn endpoints(&mut self, key: FlowKey) {
        let ends =
            [("src_ip", "src_port", key.source()), ("dest_ip", "dest_port", key.destination())];
        for (address, port, end) in ends {
            self.text(address, end.ip());
            if has_ports(&key) {
                self.number(port, end.port().into());
            }
        }
    }
}

pub fn write_base64(bytes: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    let _ = BASE64_STANDARD.encode_slice(bytes, &mut out[start..]);
}
