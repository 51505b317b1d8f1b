//! Our ESP against other people's.

use crate::site::Site;
use crate::support::*;
use crate::tunnels::*;
use netslice_apps::esp::{Cipher, Inbound, Keys, Outbound, Plaintext};
use netslice_lab::{Line, Process, Sites, transfer};
use std::process::Command;

#[test]
fn tshark_decrypts_what_a_manual_tunnel_sends() -> Test {
    needs_root!("ip", "tshark", "ping");
    for (family, encapsulation) in [(0, "udp"), (1, "esp"), (1, "udp")] {
        let lab = Lab::new(Sites::routed(1)?)?;
        lab.configure(PORTS, family, &format!("encapsulation = '{encapsulation}'\nmanual"))?;
        let _running = lab.join([1, 1])?;
        let Line { a, middle, .. } = &lab.sites.line;
        let capture = lab.folder.start_in(middle, "capture right -w $wan.pcap")?;
        a.output("ping -c 3 -i 0.01 -w 20 198.19.0.2")?;
        lab.folder.await_stats(&capture, "the pings", |it| it.account.received >= 6)?;
        capture.stop()?;
        let sas = [0, 1].map(|side| {
            let [key, auth_key] = manual_keys(side);
let ip = ["IPv4", "IPv6"][family];
            format!(r#"-o uat:esp_sa:"{ip}","*","*","0x0000100{side}","AES-CBC~[RFC3602]","0x{key}","HMAC-SHA-256-128~[RFC4868]","0x{auth_key}""#)
        });
        let switches =
            "-o esp.enable_encryption_decode:TRUE -o esp.enable_authentication_check:TRUE";
        let arguments = format!(
            "-r $wan.pcap {switches} {} -Y icmp -T fields -e icmp.type -e esp.icv_good",
            sas.join(" ")
        );
        let decoded = lab.folder.spawn(Command::new("tshark"), &arguments)?.wait()?.success()?;
        assert_eq!(decoded.stdout.replace("True", "1"), "8\t1\n0\t1\n".repeat(3));
    }
    Ok(())
}

#[test]
fn scapy_opens_what_every_cipher_seals_and_the_other_way_round() -> Test {
    let python = |arguments: &[&str]| {
        Process::spawn(Command::new("/usr/bin/python3").args(arguments))?.wait()?.success()
    };
    if python(&["-c", "import scapy, cryptography"]).is_err() {
        skip("scapy");
        return Ok(());
    }
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let folder = Site::new();
    let mut jobs = String::new();
    let mut cases = Vec::new();
    let all = Cipher::ALL.iter().flat_map(|&it| [(it, false), (it, true)]);
    for (cipher, extended) in all.chain([(Cipher::Aes128Gmac, false)]) {
        let [key, auth_key] = <[_; 2]>::from(cipher.key_lens()).map(transfer::pattern);
        let mut keys = Keys::new(0x1001, cipher, key.clone().into(), auth_key.clone().into());
        keys.extended = extended;
        let first = if extended { 7 << 32 | 5 } else { 5 };
        let inner: Vec<_> = (60..80)
            .chain([1400])
            .map(|len| udp("198.18.0.2:1", "198.19.0.2:2").min_len(len).build().split_off(14))
            .collect();
        let room = |inner: &Vec<u8>| {
            [&vec![0; cipher.header_len()], inner, &vec![0; cipher.trailer_len(inner.len())]]
                .map(Vec::as_slice)
                .concat()
        };
        let mut sealed: Vec<_> = inner.iter().map(room).collect();
        let plain = sealed.iter_mut().zip(&inner).map(|(bytes, inner)| Plaintext {
            bytes,
            len: inner.len(),
            next_header: 4,
        });
        Outbound::new(&keys, first)?.seal(plain);
        for (sealed, inner) in sealed.iter().zip(inner) {
            let high = if extended { "7" } else { "" };
            jobs +=
                &format!("{cipher},{},{},{high},5,{}\n", hex(&key), hex(&auth_key), hex(sealed));
            cases.push((Inbound::new(&keys, first)?, inner, (cipher, extended)));
        }
    }
    std::fs::write(folder.path("jobs"), jobs)?;
    let answers = python(&["-c", include_str!("scapy_esp.py"), &folder.path("jobs")])?.stdout;
    assert_eq!(answers.lines().count(), cases.len());
    for (answer, (mut inbound, inner, case)) in answers.lines().zip(cases) {
        let (opened, sealed) = answer.split_once(' ').unwrap();
        assert_eq!(opened, hex(&inner), "{case:?}");
        let byte = |at| u8::from_str_radix(&sealed[at..at + 2], 16).unwrap();
        let mut sealed: Vec<_> = (0..sealed.len()).step_by(2).map(byte).collect();
        let opened = inbound.open(&mut sealed).map_err(|reason| format!("{case:?}: {reason}"))?;
        assert_eq!(sealed[opened.payload], inner);
    }
    Ok(())
}
