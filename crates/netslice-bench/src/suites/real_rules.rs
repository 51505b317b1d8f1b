//! The intrusion detector with Emerging Threats Open, beside Suricata.

use super::detector::{finish, ids_command};
use crate::peers::SURICATA;
use crate::programs::{pinned, summary};
use crate::scratch::CaptureWriter;
use crate::{Need, Rig, Row, programs, scratch};
use flate2::read::GzDecoder;
use netslice::wire::Builder;
use netslice::wire::header::Tcp;
use netslice_lab::Process;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Instant;

const REPEATS: u32 = 20;
/// The capture lasts less than this, so all its flows time out before it is repeated.
const SECONDS_BETWEEN_REPEATS: u32 = 86_400;
const DOWNLOAD_LEN: usize = 20_000_000;
const SEGMENT_LEN: usize = 1448;

/// The folder with the rules and the traffic, which lies beside the corpus.
pub fn folder() -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os("NETSLICE_CORPUS")?).join("../ids");
    path.exists().then_some(path)
}

fn unpacked(rig: &Rig, name: &str) -> io::Result<PathBuf> {
    let folder = folder().ok_or_else(|| io::Error::other("there is no corpus"))?;
    scratch::cached(rig, name, |path| {
        let mut packed = GzDecoder::new(File::open(folder.join(format!("{name}.gz")))?);
        io::copy(&mut packed, &mut File::create(path)?).map(drop)
    })
}

fn rules(rig: &Rig) -> io::Result<PathBuf> {
    unpacked(rig, "emerging-all.rules")
}

/// The ordinary traffic, `repeats` times over, each time a day later.
fn ordinary(rig: &Rig, repeats: u32) -> io::Result<PathBuf> {
    const FILE_HEADER: usize = 24;
    const RECORD_HEADER: usize = 16;
    scratch::cached(rig, &format!("ordinary-{repeats}.pcap"), |path| {
        let mut bytes = fs::read(unpacked(rig, "ordinary.pcap")?)?;
        let (header, records) = bytes.split_at_mut(FILE_HEADER);
        let mut file = File::create(path)?;
        file.write_all(header)?;
        for _ in 0..repeats {
            file.write_all(records)?;
            let mut at = 0;
            while let Some(header) = records.get_mut(at..at + RECORD_HEADER) {
                let (words, _) = header.as_chunks_mut::<4>();
                words[0] = (u32::from_le_bytes(words[0]) + SECONDS_BETWEEN_REPEATS).to_le_bytes();
                at += RECORD_HEADER + u32::from_le_bytes(words[2]) as usize;
            }
        }
        file.sync_all()
    })
}

/// Writes an HTTP download whose body is `unit`, repeated.
fn write_download(path: &Path, unit: &[u8]) -> io::Result<()> {
    const CLIENT: usize = 0;
    const SERVER: usize = 1;
    let ends: [SocketAddr; 2] = [([10, 0, 0, 1], 40_000).into(), ([198, 19, 0, 1], 80).into()];
    let mut capture = CaptureWriter::create(path)?;
    let mut next_sequence = [1000, 7000];
    let mut unix_nanos = 1_700_000_000_000_000_000;
    let mut send = |from: usize, flags: u8, payload: &[u8]| {
        let frame = Builder::tcp(ends[from], ends[1 - from], flags)
            .sequence(next_sequence[from], next_sequence[1 - from])
            .payload(payload)
            .build();
        next_sequence[from] += payload.len() as u32 + u32::from(flags & Tcp::SYN != 0);
        unix_nanos += 10_000;
        capture.write(unix_nanos, &frame)
    };
    send(CLIENT, Tcp::SYN, b"")?;
    send(SERVER, Tcp::SYN | Tcp::ACK, b"")?;
    send(CLIENT, Tcp::ACK, b"")?;
    send(CLIENT, Tcp::ACK, b"GET /file HTTP/1.1\r\nHost: web.example\r\n\r\n")?;
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {DOWNLOAD_LEN}\r\n\r\n");
    let mut response = head.into_bytes();
    response.extend(unit.iter().cycle().take(DOWNLOAD_LEN));
    for segment in response.chunks(SEGMENT_LEN) {
        send(SERVER, Tcp::ACK, segment)?;
        send(CLIENT, Tcp::ACK, b"")?;
    }
    capture.finish()
}

struct Outcome {
    /// Gbit/s of the capture file.
    rate: f64,
    /// The rest of the process's life, nearly all of which goes to loading the rules.
    load_seconds: f64,
    peak_mebibytes: f64,
}

impl Outcome {
    fn new(capture: &Path, started: Instant, seconds: f64, peak: f64) -> io::Result<Self> {
        Ok(Outcome {
            rate: 8.0 * capture.metadata()?.len() as f64 / seconds / 1e9,
            load_seconds: started.elapsed().as_secs_f64() - seconds,
            peak_mebibytes: peak,
        })
    }
}

/// Fails unless the same rules have alerted as in the first run on `capture`, whichever program made
/// it. `before_sid` is what comes before the number in a line of `log`.
///
/// The counts are compared in the tests, on one pass. Over many, Suricata can miss a repeat.
fn check_alerts(rig: &Rig, capture: &Path, log: &Path, before_sid: &str) -> io::Result<()> {
    let text = fs::read_to_string(log)?;
    fs::remove_file(log)?;
    let rests = text.lines().filter_map(|line| Some(line.split_once(before_sid)?.1));
    let sids: BTreeSet<&str> = rests.filter_map(|rest| rest.split([':', ',']).next()).collect();
    let sids = format!("{sids:?}");
    let name = format!("{}.alerts", capture.file_name().unwrap_or_default().display());
    let first = fs::read_to_string(scratch::cached(rig, &name, |path| fs::write(path, &sids))?)?;
    if first != sids {
        return Err(io::Error::other(format!("the alerts differ: {first} and {sids}")));
    }
    Ok(())
}

/// Runs a process on `capture` for each set of CPUs.
fn netslice(rig: &Rig, capture: &Path, cpu_sets: &[&[usize]]) -> io::Result<Outcome> {
    let rules = rules(rig)?;
    let log = |index: usize| rig.folder().join(format!("real-{index}.json"));
    let started = Instant::now();
    let mut processes = Vec::new();
    for (index, cpus) in cpu_sets.iter().enumerate() {
        let mut command = ids_command(cpus, &rules, capture, &log(index))?;
        processes.push(Process::spawn(command.arg("--no-port-scans"))?);
    }
    let (mut seconds, mut peak) = (0f64, 0f64);
    for (index, process) in processes.into_iter().enumerate() {
        let (ended, own_peak) = finish(process)?;
        seconds = seconds.max(summary(ended)?.seconds);
        peak += own_peak;
        check_alerts(rig, capture, &log(index), "\"signature_id\":")?;
    }
    Outcome::new(capture, started, seconds / cpu_sets.len() as f64, peak)
}

fn on_ordinary(rig: &Rig) -> io::Result<Outcome> {
    netslice(rig, &ordinary(rig, REPEATS)?, &[&[rig.cpu]])
}

/// Suricata writes only its cheapest log, of one line for each alert.
fn suricata(rig: &Rig) -> io::Result<Outcome> {
    const SETTINGS: [&str; 5] = [
        // With chunks of random sizes, a rule with a negated content alerts only in some runs.
        "stream.reassembly.randomize-chunk-size=no",
        "unix-command.enabled=no",
        "stream.midstream=true",
        "outputs.1.eve-log.enabled=no",
        "stats.enabled=no",
    ];
    let capture = ordinary(rig, REPEATS)?;
    let mut command = pinned(None, &[rig.cpu], "suricata");
    command.args(["--runmode", "single", "-k", "none", "-v"]);
    command.arg("-r").arg(&capture).arg("-S").arg(rules(rig)?).arg("-l").arg(rig.folder());
    command.args(SETTINGS.iter().flat_map(|setting| ["--set", setting]));
    let started = Instant::now();
    let (ended, peak) = finish(Process::spawn(&mut command)?)?;
    let output = ended.success()?.stdout;
    let seconds = output
        .split_once("time elapsed ")
        .and_then(|(_, rest)| rest.split('s').next()?.parse().ok())
        .ok_or_else(|| io::Error::other("Suricata has not given its time"))?;
    check_alerts(rig, &capture, &rig.folder().join("fast.log"), "] [1:")?;
    Outcome::new(&capture, started, seconds, peak)
}

fn beside_suricata(title: &str, unit: &'static str, figure: fn(Outcome) -> f64) -> Row {
    Row::in_memory(title, unit)
        .with("netslice ids", &[Need::RuleSet], move |rig| on_ordinary(rig).map(figure))
        .with("Suricata", &[Need::RuleSet, SURICATA], move |rig| suricata(rig).map(figure))
}

fn download(name: &'static str, unit: fn() -> io::Result<Vec<u8>>) -> Row {
    Row::in_memory(format!("a 20 MB download of {name}"), "Gbit/s")
        .with("the download", &[Need::RuleSet], move |rig| {
            let file = format!("{name}.pcap");
            let capture = scratch::cached(rig, &file, |path| write_download(path, &unit()?))?;
            Ok(netslice(rig, &capture, &[&[rig.cpu]])?.rate)
        })
        .with("ordinary traffic", &[Need::RuleSet], |rig| Ok(on_ordinary(rig)?.rate))
        .ratio_at_least(0.3)
}

pub fn rows() -> Vec<Row> {
    vec![
        beside_suricata("ordinary traffic, one core", "Gbit/s", |it| it.rate).ratio_at_least(1.5),
        beside_suricata("loading the rules", "s", |it| it.load_seconds).ratio_at_most(0.3),
        beside_suricata("peak resident memory", "MiB", |it| it.peak_mebibytes).ratio_at_most(1.0),
        download("zeros", || Ok(vec![0])),
        download("one letter", || Ok(vec![b'A'])),
        download("an executable", || fs::read(programs::netslice()?)),
        Row::in_memory("ordinary traffic, two cores", "Gbit/s")
            .with("one process, `detect` on both", &[Need::RuleSet], |rig| {
                Ok(netslice(rig, &ordinary(rig, REPEATS)?, &[&[rig.hosts_cpu, rig.cpu]])?.rate)
            })
            .with("two processes, half of the traffic each", &[Need::RuleSet], |rig| {
                let half = ordinary(rig, REPEATS / 2)?;
                Ok(netslice(rig, &half, &[&[rig.hosts_cpu], &[rig.cpu]])?.rate)
            })
            .ratio_at_least(0.85),
    ]
}
