//! Any bytes as a frame in any offload state, through all that reads, edits or cuts one.
#![no_main]

use netslice_apps::conntrack::{Datagram, Headers};
use netslice_wire::icmp::{Complaint, Problem};
use netslice_wire::{Offload, Packet, Segments};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [start, offset, size, frame @ ..] = bytes else { return };
    let given =
        Offload::unfinished((*start).into(), (*offset).into()).with_segment_size((*size).into());
    for offload in
        [Offload::NONE, given, Offload::recognise(frame, 100), Offload::to_fit(frame, 100)]
    {
        let _ = (offload.longest_packet(frame), offload.finish(&mut frame.to_vec()));
        if let Ok(segments) = Segments::new(frame, offload) {
            (0..segments.count())
                .for_each(|index| segments.write(index, &mut vec![0; segments.len_of(index)]));
        }
        let mut copy = frame.to_vec();
        let Ok(mut packet) = Packet::parse_offloaded(&mut copy[..], offload) else { continue };
        let _ =
            (packet.flow(), packet.payload(), packet.tcp(), packet.udp(), packet.traffic_class());
        let was_valid = packet.checksums_are_valid();
        let _ =
            (packet.set_source(packet.destination()), packet.write_payload((*size).into(), b"new"));
        packet.set_source_port((*start).into());
        packet.set_ttl(*offset);
        packet.set_traffic_class(*size);
        assert!(packet.checksums_are_valid() || !was_valid || !offload.is_none());
        packet.recompute_checksums();
    }
    let _ = (Headers::read(frame), Datagram::of(frame, 0));
    if let Some(complaint) = Complaint::about(frame, Problem::Expired) {
        let mut error = vec![0; complaint.frame_len()];
        complaint.write(complaint.destination(), 1, &mut error);
        assert!(Packet::parse(&error[..]).unwrap().checksums_are_valid());
    }
});
