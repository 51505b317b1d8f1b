//! Replies, options, fragments and tunnels, in every offload state. Each result is compared with a packet
//! that was built whole.

use netslice::wire::header::Tcp;
use netslice::wire::{Builder, Mac, Offload, Packet, TcpOption};
use netslice::{Batch, Context, EditError, Frame, Harness, Needs, Offloads, Stage, TestPort};
use std::net::SocketAddr;

const ENDS: [[&str; 2]; 2] =
    [["198.18.0.1:1000", "198.19.0.1:53"], ["[2001:db8::1]:1000", "[2001:db8:1::1]:53"]];
const MACS: [Mac; 2] = [Mac([2, 0, 0, 0, 0, 1]), Mac([2, 0, 0, 0, 0, 2])];
const HEADER: &[u8] = b"a tunnel";

fn ends() -> impl Iterator<Item = [SocketAddr; 2]> {
    ENDS.into_iter().map(|pair| pair.map(|end| end.parse().unwrap()))
}

/// Sends what a function makes of each frame on output 1.
struct Apply<Edit>(Edit);

impl<Edit: FnMut(Frame, &mut Context, &mut Batch) + Send + 'static> Stage for Apply<Edit> {
    fn needs(&self) -> Needs {
        Needs::new().offloads(Offloads::SuperFrames).segments_super_frames()
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let mut out = Batch::default();
        batch.drain().for_each(|frame| (self.0)(frame, cx, &mut out));
        cx.send_all(1, &mut out);
    }
}

/// The packets on the wire, after `edit` has been given a frame.
fn apply(
    (frame, offload): (Vec<u8>, Offload),
    edit: impl FnMut(Frame, &mut Context, &mut Batch) + Send + 'static,
) -> Vec<Vec<u8>> {
    let mut harness = Harness::with_ports(Apply(edit), [(); 2].map(|()| TestPort::new().mtu(9000)));
    harness.push_offloaded(0, &frame, offload);
    assert!(harness.account().balanced());
    harness.take(1)
}

fn edited(
    frame: (Vec<u8>, Offload),
    mut edit: impl FnMut(&mut Frame) -> Result<(), EditError> + Send + 'static,
) -> Vec<Vec<u8>> {
    apply(frame, move |mut frame, _, out| {
        edit(&mut frame).unwrap();
        out.push(frame);
    })
}

fn finished_and_not(packet: Builder) -> [(Vec<u8>, Offload); 2] {
    [(packet.build(), Offload::NONE), packet.build_unfinished()]
}

fn super_frame([from, to]: [SocketAddr; 2]) -> (Vec<u8>, Offload) {
    let data: Vec<u8> = (0..20_000_u32).map(|at| (at % 251) as u8).collect();
    let (frame, offload) = Builder::tcp(from, to, Tcp::ACK).payload(&data).build_unfinished();
    (frame, offload.with_segment_size(1400))
}

#[test]
fn a_reply_is_the_packet_that_the_other_side_would_build() {
    for [client, server] in ends() {
        for answer in [&b""[..], b"odd", &[7; 900]] {
            let request = Builder::udp(client, server).macs(MACS[0], MACS[1]).vlan(5, 0).ttl(3);
            let expected = Builder::udp(server, client).macs(MACS[1], MACS[0]).vlan(5, 0);
            for request in finished_and_not(request.payload(b"a question")) {
                let write = move |payload: &mut [u8]| payload.copy_from_slice(answer);
                let replies = edited(request, move |frame| frame.reply(answer.len(), write));
                assert_eq!(replies, [expected.clone().payload(answer).build()]);
            }
        }
    }
}

#[test]
fn a_tcp_reply_acknowledges_data_and_syn() {
    for [client, server] in ends() {
        let syn = Builder::tcp(client, server, Tcp::SYN).sequence(u32::MAX, 0).payload(b"abc");
        let [reply] = &edited(syn.build_unfinished(), |frame| frame.reply(0, |_| {}))[..] else {
            panic!()
        };
        let reply = Packet::parse(&reply[..]).unwrap();
        assert!(reply.checksums_are_valid() && reply.payload().is_empty());
        assert_eq!(reply.tcp().map(|tcp| (tcp.acknowledgment(), tcp.flags())), Some((3, Tcp::ACK)));
    }
}

#[test]
fn a_reply_that_cannot_be_made_leaves_the_frame_as_it_was() {
    let [client, server] = ends().next().unwrap();
    let group = "224.0.0.251:53".parse().unwrap();
    for (request, len, error) in [
        (Builder::udp(client, group), 1, EditError::NotUnicast),
        (Builder::udp(client, server), 70_000, EditError::NoRoom),
        (Builder::udp(client, server), usize::MAX, EditError::NoRoom),
        (Builder::ip(client.ip(), server.ip(), 47), 1, EditError::WrongProtocol),
    ] {
        let after = edited((request.build(), Offload::NONE), move |frame| {
            assert_eq!(frame.reply(len, |_| {}), Err(error));
            Ok(())
        });
        assert_eq!(after, [request.build()]);
    }
}

#[test]
fn options_are_set_and_removed_in_every_offload_state() {
    const OPTIONS: [TcpOption; 2] = [TcpOption::Mss(1400), TcpOption::WindowScale(7)];
    for [from, to] in ends() {
        let plain = finished_and_not(Builder::tcp(from, to, Tcp::ACK).payload(b"odd"));
        for frame in plain.into_iter().chain([super_frame([from, to])]) {
            let before = edited(frame.clone(), |_| Ok(()));
            let with = edited(frame.clone(), |frame| frame.set_tcp_options(&OPTIONS));
            assert_eq!(with.len(), before.len());
            for (with, before) in with.iter().zip(&before) {
                let [with, before] = [with, before].map(|it| Packet::parse(&it[..]).unwrap());
                assert!(with.checksums_are_valid() && with.payload() == before.payload());
                assert_eq!(with.tcp_options().collect::<Vec<_>>(), OPTIONS);
            }
            let and_without =
                |frame: &mut Frame| frame.set_tcp_options(&OPTIONS).and(frame.set_tcp_options(&[]));
            assert_eq!(edited(frame, and_without), before);
        }
    }
}

#[test]
fn a_frame_knows_its_size_on_the_wire() {
    for frame in ends().map(super_frame) {
        let packets = edited(frame.clone(), |_| Ok(()));
        edited(frame, move |frame| {
            assert_eq!(frame.on_wire().packets, packets.len());
            assert_eq!(frame.on_wire().bytes, packets.concat().len());
            Ok(())
        });
    }
}

#[test]
fn a_tunnel_carries_the_same_packets_in_every_offload_state() {
    for (outer, [from, to]) in ends().flat_map(|outer| ends().map(move |inner| (outer, inner))) {
        let plain = finished_and_not(Builder::udp(from, to).vlan(9, 0).payload(b"odd"));
        for frame in plain.into_iter().chain([super_frame([from, to])]) {
            let packets = edited(frame.clone(), |_| Ok(()));
            let wrapped = apply(frame.clone(), move |frame, cx, out| {
                cx.push_udp(frame, outer.into(), HEADER, out);
                assert_eq!(out.len(), 1, "a super-frame stays one");
            });
            assert_eq!(wrapped.len(), packets.len());
            for (wrapped, packet) in wrapped.iter().zip(&packets) {
                let datagram = Packet::parse(&wrapped[..]).unwrap();
                assert!(datagram.checksums_are_valid());
                assert_eq!(datagram.payload(), [HEADER, packet].concat());
            }
            let there_and_back = apply(frame, move |frame, cx, out| {
                let mut wrapped = Batch::default();
                cx.push_udp(frame, outer.into(), HEADER, &mut wrapped);
                wrapped.drain().for_each(|frame| cx.pop_udp(frame, out, |_| Ok(HEADER.len())));
                assert_eq!(out.len(), 1);
            });
            assert_eq!(there_and_back, packets);
        }
    }
}

#[test]
fn datagrams_that_gro_has_joined_are_unwrapped_one_by_one() {
    for [from, to] in ends() {
        let inner = [1, 2, 3].map(|byte| Builder::udp(from, to).payload(&[byte; 100]).build());
        let payloads = inner.clone().map(|inner| [HEADER, &inner].concat());
        let (joined, offload) =
            Builder::udp(from, to).payload(&payloads.concat()).build_unfinished();
        let joined = (joined, offload.with_segment_size(payloads[0].len() as u16));
        assert_eq!(
            apply(joined, |frame, cx, out| cx.pop_udp(frame, out, |_| Ok(HEADER.len()))),
            inner
        );
    }
}

#[test]
fn a_damaged_or_short_datagram_is_not_unwrapped() {
    for [from, to] in ends() {
        let inner = Builder::udp(from, to).build();
        let mut damaged = Builder::udp(from, to).payload(&[HEADER, &inner].concat()).build();
        *damaged.last_mut().unwrap() ^= 1;
        for frame in [damaged, Builder::udp(from, to).payload(b"short").build()] {
            let pop = |frame, cx: &mut Context, out: &mut Batch| {
                cx.pop_udp(frame, out, |_| Ok(HEADER.len()))
            };
            assert!(apply((frame, Offload::NONE), pop).is_empty());
        }
    }
}

#[test]
fn unwrapping_follows_the_table_of_rfc_6040_and_needs_no_checksum() {
    // For each inner field, what it becomes under each outer one. 9 is a drop.
    const TABLE: [[u8; 4]; 4] = [[0, 0, 0, 9], [1, 1, 1, 3], [2, 1, 2, 3], [3, 3, 3, 3]];
    let with_ecn = |mut frame: Vec<u8>, ecn: usize| {
        Packet::parse(&mut frame[..]).unwrap().set_traffic_class(ecn as u8);
        frame
    };
    for ([from, to], checksum_at) in ends().zip([40, 60]) {
        for (inner, outer) in (0..16).map(|both| (both / 4, both % 4)) {
            let carried = with_ecn(Builder::udp(from, to).build(), inner);
            let mut datagram = with_ecn(Builder::udp(from, to).payload(&carried).build(), outer);
            datagram[checksum_at..][..2].fill(0);
            let out = apply((datagram, Offload::NONE), |frame, cx, out| {
                cx.pop_udp(frame, out, |_| Ok(0))
            });
            let ecn = out.first().map_or(9, |it| Packet::parse(it).unwrap().traffic_class());
            assert_eq!(ecn, TABLE[inner][outer]);
        }
    }
}

#[test]
fn a_tunnel_s_payload_that_is_kept_has_its_checksum_finished() {
    for [from, to] in ends() {
        let inner = Builder::udp(from, to).payload(b"odd");
        let sent = apply(inner.build_unfinished(), move |frame, cx, out| {
            cx.push_udp(frame, (from, to), HEADER, out);
            let len = out[0].packet().unwrap().payload().len();
            out[0].set_payload(len, |payload| payload[0] = b'A').unwrap();
        });
        let datagram = Packet::parse(&sent[0]).unwrap();
        assert!(datagram.checksums_are_valid());
        assert_eq!(datagram.payload(), [b"A tunnel", &inner.build()[..]].concat());
    }
}
