//! Shared by the property tests and the fuzz target.

use netslice_wire::capture::{Damage, Format, MAX_BLOCK, Parser, Record, Step};
use netslice_wire::{Mac, Offload, Segments, neighbour::Question};

pub type Contents = (Vec<(Record, Vec<u8>)>, Option<Damage>);

/// Reads a file. If `frugal`, the parser is given only as many bytes as it asks for.
pub fn read(mut bytes: &[u8], frugal: bool) -> Contents {
    let mut parser = Parser::default();
    let mut packets = Vec::new();
    let mut shown = 0;
    loop {
        let view = if frugal { &bytes[..shown] } else { bytes };
        let used = match parser.step(view) {
            Err(damage) => return (packets, Some(damage)),
            Ok(Step::Needs(needed)) => {
                assert!(needed > view.len() && needed <= MAX_BLOCK);
                if needed > bytes.len() {
                    return (packets, None);
                }
                shown = needed;
                continue;
            }
            Ok(Step::Other(used)) => used,
            Ok(Step::Packet(used, packet, record)) => {
                packets.push((record, view[..used][packet].to_vec()));
                used
            }
        };
        assert!(used > 0);
        bytes = &bytes[used..];
        shown = 0;
    }
}

/// Gives each packet an interface of its own.
pub fn write_pcapng(packets: &[(Record, Vec<u8>)]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Format::Pcapng.start(&mut bytes);
    for (interface, (record, packet)) in (0..).zip(packets) {
        Format::Pcapng.interface(record.link_type, 0, &mut bytes);
        Format::Pcapng.record(interface, *record, packet, &mut bytes);
    }
    bytes
}

/// Whatever the bytes: how they come makes no difference, and what was read survives writing.
pub fn exercise_file(bytes: &[u8]) {
    let contents = read(bytes, false);
    assert_eq!(contents, read(bytes, true));
    let packets = &contents.0[..contents.0.len().min(1000)];
    assert_eq!(read(&write_pcapng(packets), false), (packets.to_vec(), None));
    for (record, packet) in packets {
        let Some(translation) = record.link_type.to_ethernet(packet) else { continue };
        let frame =
            [translation.header.as_ref().map_or(&[][..], |new| new), &packet[translation.skip..]]
                .concat();
        if let Ok(segments) = Segments::new(&frame, Offload::to_fit(&frame, 100)) {
            (0..segments.count())
                .for_each(|index| segments.write(index, &mut vec![0; segments.len_of(index)]));
        }
        if let Some(question) = Question::read(&frame) {
            question.write_answer(Mac::default(), &mut vec![0; question.answer_len()]);
        }
    }
}
