//! The buffers that a rule can inspect, and their names.

use super::App;

/// The data that a rule's step inspects. The variants are in the order of [`TABLE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    Payload,
    Method,
    Uri,
    RawUri,
    RequestLine,
    Host,
    RawHost,
    UserAgent,
    Accept,
    AcceptEncoding,
    AcceptLanguage,
    Referer,
    RequestHeader,
    RequestBody,
    Protocol,
    Start,
    /// A head as it was sent. No keyword names it.
    RawHead,
    Header,
    RawHeader,
    HeaderNames,
    Cookie,
    Connection,
    ContentLength,
    ContentType,
    ResponseLine,
    StatusCode,
    StatusMessage,
    Server,
    Location,
    ResponseHeader,
    ResponseBody,
    FileData,
    Query,
    DnsOpcode,
    ServerName,
    TlsVersion,
    Ja3,
    Ja3Hash,
    Ja3s,
    Ja3sHash,
    Subject,
    Issuer,
    Serial,
    Fingerprint,
    Certificate,
    ChainLength,
    SshProtocol,
    SshSoftware,
    Ipv4Header,
    Ipv6Header,
    TcpHeader,
    UdpHeader,
    Icmpv4Header,
    Icmpv6Header,
}

use Buffer::*;

/// The protocol that has a buffer, and whether it has it only towards the client, or only towards the server.
type Place = (Option<App>, Option<bool>);

const ANY: Place = (None, None);
const HTTP: Place = (Some(App::Http), None);
const REQUEST: Place = (Some(App::Http), Some(false));
const RESPONSE: Place = (Some(App::Http), Some(true));
const DNS: Place = (Some(App::Dns), None);
const DNS_QUERY: Place = (Some(App::Dns), Some(false));
const TLS: Place = (Some(App::Tls), None);
const TLS_CLIENT: Place = (Some(App::Tls), Some(false));
const TLS_SERVER: Place = (Some(App::Tls), Some(true));
const SSH: Place = (Some(App::Ssh), None);

/// A buffer's place, its sticky keywords, and its content modifier with its `pcre` flag.
type Row = (Buffer, Place, &'static [&'static str], Option<(&'static str, char)>);

const TABLE: [Row; Buffer::COUNT] = [
    (Payload, ANY, &[], None),
    (Method, REQUEST, &["http.method"], Some(("http_method", 'M'))),
    (Uri, REQUEST, &["http.uri"], Some(("http_uri", 'U'))),
    (RawUri, REQUEST, &["http.uri.raw"], Some(("http_raw_uri", 'I'))),
    (RequestLine, REQUEST, &["http.request_line", "http_request_line"], None),
    (Host, REQUEST, &["http.host"], Some(("http_host", 'W'))),
    (RawHost, REQUEST, &["http.host.raw"], Some(("http_raw_host", 'Z'))),
    (UserAgent, REQUEST, &["http.user_agent"], Some(("http_user_agent", 'V'))),
    (Accept, REQUEST, &["http.accept", "http_accept"], None),
    (AcceptEncoding, REQUEST, &["http.accept_enc", "http_accept_enc"], None),
    (AcceptLanguage, REQUEST, &["http.accept_lang", "http_accept_lang"], None),
    (Referer, REQUEST, &["http.referer", "http_referer"], None),
    (RequestHeader, REQUEST, &["http.request_header"], None),
    (RequestBody, REQUEST, &["http.request_body"], Some(("http_client_body", 'P'))),
    (Protocol, HTTP, &["http.protocol", "http_protocol"], None),
    (Start, HTTP, &["http.start", "http_start"], None),
    (RawHead, HTTP, &[], None),
    (Header, HTTP, &["http.header"], Some(("http_header", 'H'))),
    (RawHeader, HTTP, &["http.header.raw"], Some(("http_raw_header", 'D'))),
    (HeaderNames, HTTP, &["http.header_names", "http_header_names"], None),
    (Cookie, HTTP, &["http.cookie"], Some(("http_cookie", 'C'))),
    (Connection, HTTP, &["http.connection", "http_connection"], None),
    (ContentLength, HTTP, &["http.content_len", "http_content_len"], None),
    (ContentType, HTTP, &["http.content_type", "http_content_type"], None),
    (ResponseLine, RESPONSE, &["http.response_line", "http_response_line"], None),
    (StatusCode, RESPONSE, &["http.stat_code"], Some(("http_stat_code", 'S'))),
    (StatusMessage, RESPONSE, &["http.stat_msg"], Some(("http_stat_msg", 'Y'))),
    (Server, RESPONSE, &["http.server"], None),
    (Location, RESPONSE, &["http.location"], None),
    (ResponseHeader, RESPONSE, &["http.response_header"], None),
    (ResponseBody, RESPONSE, &["http.response_body"], Some(("http_server_body", 'Q'))),
    (FileData, ANY, &["file.data", "file_data"], None),
    (Query, DNS_QUERY, &["dns.query", "dns_query"], None),
    (DnsOpcode, DNS, &[], None),
    (ServerName, TLS_CLIENT, &["tls.sni", "tls_sni"], None),
    (TlsVersion, TLS, &[], None),
    (Ja3, TLS_CLIENT, &["ja3.string", "ja3_string"], None),
    (Ja3Hash, TLS_CLIENT, &["ja3.hash", "ja3_hash"], None),
    (Ja3s, TLS_SERVER, &["ja3s.string"], None),
    (Ja3sHash, TLS_SERVER, &["ja3s.hash"], None),
    (Subject, TLS, &["tls.cert_subject", "tls_cert_subject"], None),
    (Issuer, TLS, &["tls.cert_issuer", "tls_cert_issuer"], None),
    (Serial, TLS, &["tls.cert_serial", "tls_cert_serial"], None),
    (Fingerprint, TLS, &["tls.cert_fingerprint", "tls_cert_fingerprint"], None),
    (Certificate, TLS, &["tls.certs"], None),
    (ChainLength, TLS, &[], None),
    (SshProtocol, SSH, &["ssh.proto", "ssh_proto"], None),
    (SshSoftware, SSH, &["ssh.software", "ssh_software"], None),
    (Ipv4Header, ANY, &["ipv4.hdr"], None),
    (Ipv6Header, ANY, &["ipv6.hdr"], None),
    (TcpHeader, ANY, &["tcp.hdr"], None),
    (UdpHeader, ANY, &["udp.hdr"], None),
    (Icmpv4Header, ANY, &["icmpv4.hdr"], None),
    (Icmpv6Header, ANY, &["icmpv6.hdr"], None),
];

impl Buffer {
    pub const COUNT: usize = Icmpv6Header as usize + 1;

    /// The buffer that `keyword` names, and whether the keyword is sticky and not a content modifier.
    pub fn named(keyword: &str) -> Option<(Self, bool)> {
        TABLE.iter().find_map(|&(buffer, _, sticky, modifier)| {
            let is_sticky = sticky.contains(&keyword);
            (is_sticky || modifier.is_some_and(|it| it.0 == keyword)).then_some((buffer, is_sticky))
        })
    }

    pub fn of_flag(flag: char) -> Option<Self> {
        TABLE.iter().find(|row| row.3.is_some_and(|it| it.1 == flag)).map(|row| row.0)
    }

    pub fn app(self) -> Option<App> {
        TABLE[self as usize].1.0
    }

    pub fn to_client(self) -> Option<bool> {
        TABLE[self as usize].1.1
    }

    /// Whether it is a header of a single packet.
    pub fn is_header(self) -> bool {
        self as usize >= Ipv4Header as usize
    }

    /// Whether an application-layer parser fills it.
    pub fn is_field(self) -> bool {
        self != Payload && !self.is_header()
    }
}

#[derive(Clone, Copy, Default)]
pub struct BufferSet(u64);

const _: () = assert!(Buffer::COUNT <= u64::BITS as usize);

impl BufferSet {
    #[inline]
    pub fn has(self, buffer: Buffer) -> bool {
        self.0 & 1 << buffer as u32 != 0
    }

    #[inline]
    pub fn has_all(self, others: BufferSet) -> bool {
        others.0 & !self.0 == 0
    }

    pub fn add(&mut self, buffer: Buffer) {
        self.0 |= 1 << buffer as u32;
    }
}

impl FromIterator<Buffer> for BufferSet {
    fn from_iter<Buffers: IntoIterator<Item = Buffer>>(buffers: Buffers) -> Self {
        BufferSet(buffers.into_iter().fold(0, |set, buffer| set | 1 << buffer as u32))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_table_is_in_the_order_of_the_variants() {
        assert!(super::TABLE.iter().enumerate().all(|(index, row)| row.0 as usize == index));
    }
}
