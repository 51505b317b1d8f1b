//! What all of EVE's events have in common.

use super::json::{Json, write_base64};
use crate::common::app_layer::App;
use crate::ids::network::Layers;
use netslice::Time;
use netslice::wire::{FlowKey, protocol};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, UNIX_EPOCH};

/// The types of ICMP that answer each other, for version 4 and for version 6.
const ICMP_PAIRS: [&[(u8, u8)]; 2] = [
    &[(8, 0), (13, 14), (15, 16), (10, 9), (17, 18)],
    &[(128, 129), (133, 134), (135, 136), (130, 131), (139, 140), (144, 145)],
];

pub fn has_ports(key: &FlowKey) -> bool {
    [protocol::TCP, protocol::UDP].contains(&key.protocol())
}

pub fn write_time(time: Time, out: &mut Vec<u8>) {
    let time = UNIX_EPOCH + Duration::from_nanos(time.as_nanos());
    let _ = write!(out, "{}", humantime::format_rfc3339_micros(time));
    // Suricata has an offset in the place of the Z.
    out.pop();
    out.extend(b"+0000");
}

pub fn write_protocol(number: u8, out: &mut Vec<u8>) {
    match number {
        protocol::TCP => out.extend(b"TCP"),
        protocol::UDP => out.extend(b"UDP"),
        protocol::ICMP => out.extend(b"ICMP"),
        protocol::ICMPV6 => out.extend(b"IPv6-ICMP"),
        47 => out.extend(b"GRE"),
        _ => _ = write!(out, "{number:03}"),
    }
}

/// The packets of a flow so far. Arrays have the direction to the server first.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub start: Time,
    pub packets: [u64; 2],
    pub bytes: [u64; 2],
}

impl Traffic {
    pub fn write(&self, json: &mut Json<'_>) {
        json.number("pkts_toserver", self.packets[0]);
        json.number("pkts_toclient", self.packets[1]);
        json.number("bytes_toserver", self.bytes[0]);
        json.number("bytes_toclient", self.bytes[1]);
        json.time("start", self.start);
    }
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub key: FlowKey,
    pub time: Time,
    /// The packet that has caused the event, unless a flow's end has.
    pub packet: Option<&'a Layers<'a>>,
    pub app: Option<App>,
    /// The type and the code, if it is ICMP.
    pub icmp: Option<[u8; 2]>,
}

impl Record<'_> {
    pub fn new(key: FlowKey, time: Time) -> Self {
        Record { key, time, packet: None, app: None, icmp: None }
    }

    /// Appends an event, whose own members come from `more`.
    pub fn write(&self, kind: &str, out: &mut Vec<u8>, more: impl FnOnce(&mut Json<'_>)) {
        let origin = self.packet.and_then(|packet| packet.origin);
        Json(out).object("", |json| {
            json.time("timestamp", self.time);
            json.number("flow_id", self.key.symmetric_hash().into());
            json.text("event_type", kind);
            if let Some(number) = origin.and_then(|origin| origin.number()) {
                json.number("pcap_cnt", number);
            }
            json.endpoints(self.key);
            json.string("proto", |out| write_protocol(self.key.protocol(), out));
            if let Some([kind, code]) = self.icmp {
                json.number("icmp_type", kind.into());
                json.number("icmp_code", code.into());
            }
            json.string("community_id", |out| self.write_community_id(out));
            if let Some((origin, outer)) = origin.and_then(|it| Some((it, it.tunnel()?))) {
                json.object("tunnel", |json| {
                    json.endpoints(outer);
                    json.string("proto", |out| write_protocol(outer.protocol(), out));
                    json.number("depth", origin.depth.into());
                });
            }
            if let Some(app) = self.app {
                json.text("app_proto", app.name());
            }
            more(json);
        });
    }

    /// Version 1 of the Community ID flow hash, with the seed 0.
    fn write_community_id(&self, out: &mut Vec<u8>) {
        let mut ends = [self.key.source(), self.key.destination()];
        let mut is_two_way = true;
        if let Some([kind, code]) = self.icmp {
            let pairs = ICMP_PAIRS[usize::from(self.key.protocol() == protocol::ICMPV6)].iter();
            let answer = pairs.flat_map(|&(a, b)| [(a, b), (b, a)]).find(|it| it.0 == kind);
            ends[0].set_port(kind.into());
            ends[1].set_port(answer.map_or(code, |it| it.1).into());
            is_two_way = answer.is_some();
        }
        if is_two_way {
            ends.sort_by_key(|end: &SocketAddr| (end.ip(), end.port()));
        }
        let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        hash.update(&[0, 0]);
        for end in ends {
            match end.ip() {
                IpAddr::V4(address) => hash.update(&address.octets()),
                IpAddr::V6(address) => hash.update(&address.octets()),
            }
        }
        hash.update(&[self.key.protocol(), 0]);
        if has_ports(&self.key) || self.icmp.is_some() {
            ends.iter().for_each(|end| hash.update(&end.port().to_be_bytes()));
        }
        out.extend(b"1:");
        write_base64(hash.finish().as_ref(), out);
    }
}
