//! The ESP stage with UDP super-frames (GSO and GRO), in virtual time.

mod common;
mod pair;

use common::{Random, sound};
use netslice::TestPort;
use netslice::wire::header::Tcp;
use netslice::wire::{Builder, Offload, Segments};
use netslice_apps::esp::Cipher;
use netslice_apps::gateway::*;
use pair::*;
use std::time::Duration;

/// The length of the outer headers, and of the inner ones.
const OUTER: usize = 42;
const INNER: usize = 54;

type Offloaded = (Offload, Vec<u8>);

fn joined(cipher: Cipher) -> Pair {
    let tunnels = [0, 1].map(|side| tunnel(side, |keys| keys.cipher = cipher));
    let mut pair = Pair::on(TestPort::new().super_frames(), tunnels);
    pair.run(Duration::from_secs(1));
    pair
}

fn tcp_super_frame(payload: &[u8], mss: usize) -> Offloaded {
    let [from, to] = HOSTS.map(|host| host.parse().unwrap());
    let mut frame = Builder::tcp(from, to, Tcp::ACK).sequence(7, 9).payload(payload).build();
    frame[20] = 0x40;
    let mut frame = with_header_checksum(frame);
    let (source, destination) = frame[26..34].split_at(4);
    let sum = netslice::wire::checksum::pseudo_header(source, destination, 6, frame.len() - 34);
    frame[50..52].copy_from_slice(&sum.to_be_bytes());
    (Offload::unfinished(34, 16).with_segment_size(mss as u16), frame)
}

/// The packets of some frames as they would be on a wire.
fn on_the_wire(frames: &[Offloaded]) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    for (offload, frame) in frames {
        if offload.segment_size().is_none() {
            packets.push(frame.clone());
            continue;
        }
        let segments = Segments::new(frame, *offload).unwrap();
        for index in 0..segments.count() {
            let mut packet = vec![0; segments.len_of(index)];
            segments.write(index, &mut packet);
            packets.push(packet);
        }
    }
    packets
}

fn seal(pair: &mut Pair, (offload, frame): &Offloaded) -> Vec<Offloaded> {
    let near = &mut pair.sides[0];
    near.protect.push_with(LAN, frame, |frame| {
        frame.set_offload(*offload);
        frame.set_mark(near.id.mark());
    });
    near.protect.take_offloaded(WAN)
}

fn open(pair: &mut Pair, frames: &[Offloaded]) -> Vec<Offloaded> {
    let far = &mut pair.sides[1].protect;
    frames.iter().for_each(|(offload, frame)| far.push_offloaded(WAN, frame, *offload));
    far.take_offloaded(LAN)
}

fn payload_of(frames: &[Offloaded]) -> Vec<u8> {
    on_the_wire(frames).iter().flat_map(|packet| sound(packet).payload().to_vec()).collect()
}

#[test]
fn a_super_frame_crosses_whole_and_as_ordinary_packets() {
    let mut random = Random(1);
    for &cipher in Cipher::ALL {
        let mut pair = joined(cipher);
        for round in 0..60 {
            let mss = [1380, 536, 300 + random.below(1000)][round % 3];
            let len = mss + 1 + random.below(65_000 - INNER - mss);
            let payload: Vec<_> = (0..len).map(|_| random.below(256) as u8).collect();
            let sealed = seal(&mut pair, &tcp_super_frame(&payload, mss));
            let packets = on_the_wire(&sealed);
            assert_eq!(packets.len(), len.div_ceil(mss));
            assert!(sealed.len() <= packets.len() / 40 + 1, "{cipher} {mss} {len}");
            assert!(packets.iter().all(|it| it.len() <= 1514 && sound(it).udp().is_some()));

            let opened = if round % 2 == 0 {
                let opened = open(&mut pair, &sealed);
                assert!(opened.len() <= 2 * sealed.len(), "{cipher} {mss} {len}");
                opened
            } else {
                let singly: Vec<_> = packets.into_iter().map(|it| (Offload::NONE, it)).collect();
                open(&mut pair, &singly)
            };
            assert!(payload_of(&opened) == payload, "{cipher} {mss} {len}");
        }
        assert!(pair.sides.iter_mut().all(|side| side.protect.account().total_dropped() == 0));
    }
}

#[test]
fn a_bad_packet_in_a_super_frame_costs_only_itself() {
    const MSS: usize = 1000;
    let mut pair = joined(Cipher::Aes128Gcm);
    let payload: Vec<_> = (0..20 * MSS).map(|at| (at / MSS) as u8).collect();
    let without_fifth = [&payload[..5 * MSS], &payload[6 * MSS..]].concat();
    // The damage is to the ciphertext and to the SPI, and then makes a handshake's marker.
    for (reason, at, bytes) in
        [("bad_icv", 100, [0xa5; 4]), ("unknown_spi", 0, [0, 0, 1, 0]), ("unknown_peer", 0, [0; 4])]
    {
        let mut sealed = seal(&mut pair, &tcp_super_frame(&payload, MSS));
        let size = sealed[0].0.segment_size().unwrap();
        sealed[0].1[OUTER + 5 * size + at..][..4].copy_from_slice(&bytes);
        assert!(payload_of(&open(&mut pair, &sealed)) == without_fifth, "{reason}");
        assert_eq!(pair.sides[1].protect.dropped(reason), 1);
    }
    let sealed = seal(&mut pair, &tcp_super_frame(&payload, MSS));
    assert!(payload_of(&open(&mut pair, &[&sealed[..], &sealed].concat())) == payload);
    assert_eq!(pair.sides[1].protect.dropped("replayed"), 20);
    assert!(pair.sides[1].protect.account().balanced());
}

#[test]
fn a_super_frame_that_has_lost_its_offload_state_is_still_opened() {
    let mut pair = joined(Cipher::Aes128Gcm);
    let payload = vec![7; 9000];
    let mut sealed = seal(&mut pair, &tcp_super_frame(&payload, 1380));
    sealed[0].0 = Offload::NONE;
    assert!(payload_of(&open(&mut pair, &sealed)) == payload);
}
