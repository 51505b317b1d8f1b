//! Helpers for tests with capture files.

use crate::support::*;
use netslice::wire::capture::{Format, LinkType, Parser, Record, Step};
use netslice_lab::{Ended, Process};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Every capture of the corpus, or none if the test has to be skipped.
pub fn corpus() -> Vec<PathBuf> {
    let mut files = Vec::new();
    let mut pending = Vec::from_iter(std::env::var_os("NETSLICE_CORPUS").map(PathBuf::from));
    while let Some(path) = pending.pop() {
        if let Ok(entries) = path.read_dir() {
            pending.extend(entries.map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|end| end == "pcap" || end == "pcapng") {
            files.push(path);
        }
    }
    if files.is_empty() {
        skip("the corpus, in NETSLICE_CORPUS");
    }
    files.sort();
    files
}

/// A scratch folder, whose paths are strings for use in command lines.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Folder(tempfile::tempdir().unwrap())
    }

    pub fn file(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    pub fn put(&self, name: &str, bytes: &[u8]) -> String {
        std::fs::write(self.file(name), bytes).unwrap();
        self.file(name)
    }

    pub fn list(&self, prefix: &str) -> Vec<String> {
        let names = self
            .0
            .path()
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut files: Vec<_> =
            names.filter(|name| name.starts_with(prefix)).map(|name| self.file(&name)).collect();
        files.sort();
        files
    }
}

/// A file of `packets`, each as its link type, the number of bytes cut off its end, and its bytes.
pub fn recording(format: Format, packets: &[(u16, u32, Vec<u8>)]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut known = Vec::new();
    format.start(&mut bytes);
    for (index, (link_type, missing, packet)) in packets.iter().enumerate() {
        if !known.contains(link_type) {
            format.interface(LinkType(*link_type), 262_144, &mut bytes);
            known.push(*link_type);
        }
        let mut record = Record::default();
        record.unix_nanos = 1_700_000_000_000_000_001 + 1000 * index as u64;
        record.missing = *missing;
        format.record(
            known.iter().position(|one| one == link_type).unwrap() as u32,
            record,
            packet,
            &mut bytes,
        );
    }
    bytes
}

pub fn ethernet_recording(format: Format, frames: &[Vec<u8>]) -> Vec<u8> {
    recording(format, &frames.iter().map(|frame| (1, 0, frame.clone())).collect::<Vec<_>>())
}

/// The records of a file, which must end with a whole one.
pub fn records(path: impl AsRef<Path>) -> Vec<(Record, Vec<u8>)> {
    let bytes = std::fs::read(path).unwrap();
    let mut parser = Parser::default();
    let mut at = 0;
    let mut records = Vec::new();
    while at < bytes.len() {
        at += match parser.step(&bytes[at..]).unwrap() {
            Step::Needs(_) => panic!("cut short at {at}"),
            Step::Other(used) => used,
            Step::Packet(used, packet, record) => {
                records.push((record, bytes[at..][packet].to_vec()));
                used
            }
        };
    }
    records
}

pub fn packets(path: impl AsRef<Path>) -> Vec<Vec<u8>> {
    records(path).into_iter().map(|(_, packet)| packet).collect()
}

/// Runs a shell command in which `netslice` is the binary under test.
pub fn shell(script: &str) -> io::Result<Ended> {
    let script = format!("netslice() {{ '{NETSLICE}' \"$@\"; }}; {script}");
    Process::spawn(Command::new("sh").args(["-c", &script]))?.wait()
}

/// What tshark shows of `fields`, for each packet of a file that it must read without complaint.
pub fn tshark(file: &str, fields: &str) -> io::Result<Vec<String>> {
    let options =
        "-o frame.generate_md5_hash:TRUE -o ip.check_checksum:TRUE -o tcp.check_checksum:TRUE";
    let fields = fields.replace(' ', " -e ");
    let shown =
        shell(&format!("tshark -n -r {file} {options} -Y frame.encap_type -T fields -e {fields}"))?;
    Ok(shown.success()?.stdout.lines().map(String::from).collect())
}
