//! Reads the certificates of a TLS handshake (RFC 5246 §7.4.2).

use super::encoding::write_hex;
use super::tls::counted;
use super::{Buffer, Fields};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use std::io::Write;
use x509_parser::certificate::X509CertificateParser;
use x509_parser::nom::Parser;

pub fn read_chain(mut body: &[u8], fields: &mut Fields) {
    let mut chain = counted(&mut body, 3).unwrap_or_default();
    let mut count = 0u16;
    while let Some(certificate) = counted(&mut chain, 3) {
        if count == 0 {
            read_first(certificate, fields);
        }
        fields.add_bytes(Buffer::Certificate, certificate);
        count += 1;
    }
    fields.add_bytes(Buffer::ChainLength, &count.to_be_bytes());
}

/// Rules name the fields of the peer's own certificate, which comes first.
fn read_first(der: &[u8], fields: &mut Fields) {
    fields.add(Buffer::Fingerprint, |out| {
        write_hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, der).as_ref(), ":", out)
    });
    if ![Buffer::Subject, Buffer::Issuer, Buffer::Serial].iter().any(|&it| fields.wanted.has(it)) {
        return;
    }
    let mut parser = X509CertificateParser::new().with_deep_parse_extensions(false);
    let Ok((_, certificate)) = parser.parse(der) else { return };
    fields.add(Buffer::Subject, |out| _ = write!(out, "{}", certificate.subject()));
    fields.add(Buffer::Issuer, |out| _ = write!(out, "{}", certificate.issuer()));
    fields.add(Buffer::Serial, |out| {
        let start = out.len();
        write_hex(certificate.raw_serial(), ":", out);
        out[start..].make_ascii_uppercase();
    });
}
