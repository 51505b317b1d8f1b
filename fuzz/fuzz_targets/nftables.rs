//! Any bytes as the netlink messages of an nftables table, which is then compiled and given packets.
#![no_main]

use netslice::kernel::nftables::decode_messages;
use netslice::wire::Builder;
use netslice_apps::firewall::Classifier;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(ruleset) = decode_messages(bytes) else { return };
    let classifier = Classifier::new(&ruleset);
    for ends in [["198.18.0.2:1000", "198.19.0.2:80"], ["[2001:db8::2]:1000", "[2001:db8:1::2]:80"]]
    {
        let [from, to] = ends.map(|end| end.parse().unwrap());
        for builder in [Builder::tcp(from, to, 2), Builder::udp(from, to)] {
            let mut frame = builder.payload(&[0; 40]).build();
            classifier.accepts(&frame);
            // The input's end also stands in for all headers after the first bytes of IP.
            let start = frame.len().saturating_sub(bytes.len()).max(20);
            let len = frame.len() - start;
            frame[start..].copy_from_slice(&bytes[bytes.len() - len..]);
            classifier.accepts(&frame);
        }
    }
});
