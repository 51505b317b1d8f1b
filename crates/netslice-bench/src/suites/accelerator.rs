//! What loss repair and deduplication cost and save, in memory.

use super::appliances::loaded;
use crate::loads::accelerator::stream;
use crate::peers::on_cpus;
use crate::{Need, Rig, Row};
use netslice_lab::Process;
use std::io;
use std::time::Instant;

fn ours(load: &'static str, field: &'static str) -> impl Fn(&Rig) -> io::Result<f64> {
    move |rig| loaded(rig, load, &[&[rig.cpu]], field)
}

pub fn repair() -> Vec<Row> {
    let row = |(title, field, esp)| {
        Row::in_memory(title, "Gbit/s")
            .with("loss repair, 8,3", &[], ours("repair --len 1500 --loss 1%", field))
            .with("the AES-GCM ESP path", &[], ours("gateway --len 1500", esp))
            .ratio_at_least(1.0)
    };
    [
        ("encoding 1,500 B", "sending", "sealing"),
        ("decoding 1,500 B at 1% loss", "receiving", "opening"),
    ]
    .map(row)
    .into()
}

fn zstd(rig: &Rig) -> io::Result<f64> {
    let path = rig.folder().join("stream");
    if !path.exists() {
        std::fs::write(&path, stream())?;
        std::fs::File::open(&path)?.sync_all()?;
    }
    let mut command = on_cpus(&[rig.cpu]);
    command.args("zstd -1 --long=30 --single-thread -q -f -o /dev/null".split(' ')).arg(&path);
    let started = Instant::now();
    Process::spawn(&mut command)?.wait()?.success()?;
    Ok(8.0 * path.metadata()?.len() as f64 / started.elapsed().as_secs_f64() / 1e9)
}

pub fn dedup() -> Vec<Row> {
    vec![
        Row::in_memory("1 GiB whose second half repeats the first", "Gbit/s")
            .with("deduplication, sending", &[], ours("dedup", "sending"))
            .with("deduplication, receiving", &[], ours("dedup", "receiving"))
            .with("zstd -1 --long=30", &[Need::Program("zstd")], zstd)
            .all_at_least(1.0),
        Row::in_memory("repeated payload that is removed", "%")
            .with("without loss", &[], ours("dedup", "removed"))
            .at_least(95.0)
            .with("at 1% loss", &[], ours("dedup --loss 1%", "removed"))
            .at_least(90.0),
        Row::in_memory("growth of random data", "%")
            .with("1,428 B packets", &[], ours("dedup", "growth"))
            .at_most(1.0),
        Row::in_memory("resident memory, for each byte of the caches", "bytes")
            .with("1 GiB each way", &[], ours("dedup", "memory"))
            .at_most(1.3),
    ]
}
