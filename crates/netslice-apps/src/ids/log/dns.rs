//! DNS in version 2 of EVE's format.

use super::json::Json;
use crate::common::app_layer::dns::{self, HEADER, word};
use std::net::{Ipv4Addr, Ipv6Addr};

/// How many of a response's answers are logged, and how many bytes of each name.
const MAX_ANSWERS: u16 = 16;
const LONGEST_NAME: usize = 255;

const TYPES: [(u16, &str); 13] = [
    (1, "A"),
    (2, "NS"),
    (5, "CNAME"),
    (6, "SOA"),
    (10, "NULL"),
    (12, "PTR"),
    (15, "MX"),
    (16, "TXT"),
    (28, "AAAA"),
    (33, "SRV"),
    (65, "HTTPS"),
    (252, "AXFR"),
    (255, "ANY"),
];
const RESPONSE_CODES: [&str; 6] =
    ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"];

#[derive(Clone, Copy)]
pub struct Question {
    id: u16,
    opcode: u8,
    /// The type of the first question.
    kind: Option<u16>,
}

impl Question {
    /// Leaves the first question's name in `name`.
    pub fn of(message: &[u8], name: &mut Vec<u8>) -> Option<Self> {
        name.clear();
        let end = dns::name(message, HEADER, name).filter(|_| word(message, 4) > Some(0));
        let kind = end.and_then(|end| word(message, end));
        Some(Question { id: word(message, 0)?, opcode: dns::opcode(message), kind })
    }

    fn write(self, name: Option<&[u8]>, json: &mut Json<'_>) {
        json.number("id", self.id.into());
        if let Some((name, kind)) = name.zip(self.kind) {
            write_name_and_type(name, kind, json);
        }
        json.number("opcode", self.opcode.into());
    }

    fn write_query(self, name: Option<&[u8]>, transaction: u64, json: &mut Json<'_>) {
        json.text("type", "query");
        self.write(name, json);
        json.number("tx_id", transaction);
    }
}

fn shortened(name: &[u8]) -> &[u8] {
    &name[..name.len().min(LONGEST_NAME)]
}

fn write_name_and_type(name: &[u8], kind: u16, json: &mut Json<'_>) {
    json.bytes("rrname", shortened(name));
    match TYPES.iter().find(|it| it.0 == kind) {
        Some((_, known)) => json.text("rrtype", known),
        None => json.text("rrtype", kind),
    }
}

pub fn write_in_alert(
    question: Question,
    name: Option<&[u8]>,
    transaction: u64,
    json: &mut Json<'_>,
) {
    if name.is_some() {
        json.object("dns", |json| {
            json.number("version", 2);
            json.array("query", |json| {
                json.object("", |json| question.write_query(name, transaction, json))
            });
        });
    }
}

/// Adds the record at `at`, and returns where the next one starts.
fn write_answer(
    message: &[u8],
    at: usize,
    name: &mut Vec<u8>,
    json: &mut Json<'_>,
) -> Option<usize> {
    name.clear();
    let fixed = dns::name(message, at, name)?;
    let kind = word(message, fixed)?;
    let ttl = u32::from_be_bytes(*message.get(fixed + 4..)?.first_chunk()?);
    let start = fixed + 10;
    let data = message.get(start..start + usize::from(word(message, fixed + 8)?))?;
    json.object("", |json| {
        write_name_and_type(name, kind, json);
        json.number("ttl", ttl.into());
        name.clear();
        match (kind, data.try_into(), data.try_into()) {
            (1, Ok::<[u8; 4], _>(octets), _) => json.text("rdata", Ipv4Addr::from(octets)),
            (28, _, Ok::<[u8; 16], _>(octets)) => json.text("rdata", Ipv6Addr::from(octets)),
            (2 | 5 | 12 | 15, ..) => {
                // A mail exchanger has its preference before its name.
                dns::name(message, if kind == 15 { start + 2 } else { start }, name);
                json.bytes("rdata", shortened(name));
            }
            (16, ..) => json.bytes("rdata", shortened(data.get(1..).unwrap_or_default())),
            _ => {}
        }
    });
    Some(start + data.len())
}

/// Adds the object of a `dns` event. `name` is room to work in.
pub fn write_event(message: &[u8], transaction: u64, name: &mut Vec<u8>, json: &mut Json<'_>) {
    let Some((question, flags)) = Question::of(message, name).zip(word(message, 2)) else { return };
    json.object("dns", |json| {
        json.number("version", 2);
        if !dns::is_response(message) {
            return question.write_query(Some(name), transaction, json);
        }
        json.text("type", "answer");
        question.write(Some(name), json);
        json.text("flags", format_args!("{flags:x}"));
        match RESPONSE_CODES.get(usize::from(flags & 15)) {
            Some(known) => json.text("rcode", known),
            None => json.text("rcode", flags & 15),
        }
        let [questions, answers] = [4, 6].map(|at| word(message, at).unwrap_or(0).min(MAX_ANSWERS));
        let skip_question = |at, _| dns::name(message, at, name).map(|end| end + 4);
        if answers > 0
            && let Some(first) = (0..questions).try_fold(HEADER, skip_question)
        {
            json.array("answers", |json| {
                (0..answers).try_fold(first, |at, _| write_answer(message, at, name, json));
            });
        }
    });
}
