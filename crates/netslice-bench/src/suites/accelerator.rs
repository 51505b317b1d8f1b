//! What loss repair (FEC) and deduplication cost and save, in memory.

use super::load_on_one_core as load;
use crate::loads::repeating_stream;
use crate::peers::ZSTD;
use crate::programs::pinned;
use crate::{Rig, Row, scratch};
use netslice_lab::Process;
use std::time::Instant;
use std::{fs, io};

fn repair_row(title: &str, repair_field: &'static str, esp_field: &'static str) -> Row {
    Row::in_memory(title, "Gbit/s")
        .with("loss repair, 8,3", &[], load("repair --len 1500 --loss 1%", repair_field))
        .with("the AES-GCM ESP path", &[], load("gateway --len 1500", esp_field))
        .ratio_at_least(1.0)
}

pub fn repair() -> Vec<Row> {
    vec![
        repair_row("encoding 1,500 B", "sending", "sealing"),
        repair_row("decoding 1,500 B at 1% loss", "receiving", "opening"),
    ]
}

/// Gbit/s of input that zstd compresses, with a window as large as our cache.
fn zstd(rig: &Rig) -> io::Result<f64> {
    let input = scratch::cached(rig, "stream", |path| {
        fs::write(path, repeating_stream())?;
        fs::File::open(path)?.sync_all()
    })?;
    let mut command = pinned(None, &[rig.cpu], "zstd");
    command.args("-1 --long=30 --single-thread -q -f -o /dev/null".split(' ')).arg(&input);
    let started = Instant::now();
    Process::spawn(&mut command)?.wait()?.success()?;
    Ok(8.0 * input.metadata()?.len() as f64 / started.elapsed().as_secs_f64() / 1e9)
}

pub fn dedup() -> Vec<Row> {
    vec![
        Row::in_memory("1 GiB whose second half repeats the first", "Gbit/s")
            .with("deduplication, sending", &[], load("dedup", "sending"))
            .with("deduplication, receiving", &[], load("dedup", "receiving"))
            .with("zstd -1 --long=30", &[ZSTD], zstd)
            .all_at_least(1.0),
        Row::in_memory("repeated payload that is removed", "%")
            .with("without loss", &[], load("dedup", "removed"))
            .at_least(95.0)
            .with("at 1% loss", &[], load("dedup --loss 1%", "removed"))
            .at_least(90.0),
        Row::in_memory("growth of random data", "%")
            .with("1,428 B packets", &[], load("dedup", "growth"))
            .at_most(1.0),
        Row::in_memory("resident memory, for each byte of the caches", "bytes")
            .with("1 GiB each way", &[], load("dedup", "memory"))
            .at_most(1.3),
    ]
}
