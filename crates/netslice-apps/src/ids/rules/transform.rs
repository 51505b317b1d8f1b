//! Transforms, which change a buffer before a rule's steps see it.

use super::pcre::Extractor;
use super::text::{Parsed, pattern, quoted};
use crate::common::app_layer::encoding::percent_decode;
use md5::{Digest, Md5};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

#[derive(Clone, PartialEq)]
pub enum Transform {
    DotPrefix,
    StripWhitespace,
    CompressWhitespace,
    Lowercase,
    Uppercase,
    HeaderLowercase,
    StripPseudoHeaders,
    UrlDecode,
    Md5,
    Sha1,
    Sha256,
    Xor(Vec<u8>),
    Extract(Extractor),
}

/// C's `isspace`, which includes the vertical tab.
fn is_space(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == 0x0b
}

impl Transform {
    /// Returns `None` if the keyword is of another kind.
    pub fn parse(keyword: &str, value: &str) -> Option<Parsed<Self>> {
        let key = |digits| pattern(&format!("|{digits}|"), false);
        Some(Ok(match keyword {
            "dotprefix" => Transform::DotPrefix,
            "strip_whitespace" => Transform::StripWhitespace,
            "compress_whitespace" => Transform::CompressWhitespace,
            "to_lowercase" => Transform::Lowercase,
            "to_uppercase" => Transform::Uppercase,
            "header_lowercase" => Transform::HeaderLowercase,
            "strip_pseudo_headers" => Transform::StripPseudoHeaders,
            "url_decode" => Transform::UrlDecode,
            "to_md5" => Transform::Md5,
            "to_sha1" => Transform::Sha1,
            "to_sha256" => Transform::Sha256,
            "xor" => return Some(quoted(value).and_then(key).map(Transform::Xor)),
            "pcrexform" => {
                return Some(quoted(value).and_then(Extractor::new).map(Transform::Extract));
            }
            _ => return None,
        }))
    }

    fn apply(&self, text: &[u8], out: &mut Vec<u8>) {
        let bytes = text.iter().copied();
        let lines = || text.split_inclusive(|&byte| byte == b'\n');
        match self {
            Transform::DotPrefix => {
                out.push(b'.');
                out.extend_from_slice(text);
            }
            Transform::StripWhitespace => out.extend(bytes.filter(|&byte| !is_space(byte))),
            Transform::CompressWhitespace => {
                out.extend_from_slice(text);
                out.dedup_by(|next, last| is_space(*next) && is_space(*last));
            }
            Transform::Lowercase => out.extend(text.iter().map(u8::to_ascii_lowercase)),
            Transform::Uppercase => out.extend(text.iter().map(u8::to_ascii_uppercase)),
            Transform::HeaderLowercase => {
                for line in lines() {
                    let name_len = memchr::memchr(b':', line).unwrap_or(line.len());
                    out.extend(line[..name_len].iter().map(u8::to_ascii_lowercase));
                    out.extend_from_slice(&line[name_len..]);
                }
            }
            Transform::StripPseudoHeaders => {
                out.extend(lines().filter(|line| !line.starts_with(b":")).flatten());
            }
            Transform::UrlDecode => {
                for (index, word) in text.split(|&byte| byte == b'+').enumerate() {
                    out.extend((index > 0).then_some(b' '));
                    percent_decode(word, out);
                }
            }
            Transform::Md5 => out.extend(Md5::digest(text)),
            Transform::Sha1 => out.extend(digest(&SHA1_FOR_LEGACY_USE_ONLY, text).as_ref()),
            Transform::Sha256 => out.extend(digest(&SHA256, text).as_ref()),
            Transform::Xor(key) => {
                out.extend(bytes.zip(key.iter().cycle()).map(|(it, key)| it ^ key))
            }
            Transform::Extract(extractor) => {
                out.extend(extractor.first_group(text).unwrap_or(text))
            }
        }
    }
}

/// Returns `text` after all `transforms`, which work in `room`.
#[inline]
pub fn transformed<'a>(
    transforms: &[Transform],
    text: &'a [u8],
    room: &'a mut [Vec<u8>; 2],
) -> &'a [u8] {
    let Some((first, later)) = transforms.split_first() else { return text };
    let [result, spare] = room;
    result.clear();
    first.apply(text, result);
    for transform in later {
        spare.clear();
        transform.apply(result, spare);
        std::mem::swap(result, spare);
    }
    result
}
